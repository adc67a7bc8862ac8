"""The arrays of a GEMM, and checks that they fit each other."""

import dataclasses
from typing import Any

import jax
from jax import Array

from ..sharding.layouts import MeshSizes
from ..sharding.planner import GemmPlan, plan_gemm
from ..specs import GemmSpecs, make_spec
from .arguments import as_float_array, expect_shape, expect_widths


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GemmArrays:
    x: Array
    w: Array
    bias: Array | None
    contract: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def parse(cls, x: Any, w: Any, bias: Any, contract: int) -> "GemmArrays":
        x, w = as_float_array("x", x), as_float_array("w", w)
        if type(contract) is not int or not 1 <= contract <= min(x.ndim, w.ndim):
            raise ValueError(
                f"contract is {contract!r}, while x has rank {x.ndim} and w has rank {w.ndim}. "
                "Pass a whole number from 1 up to the smaller rank."
            )
        expect_widths("w", w.shape)
        features = w.shape[contract:]
        because = f"x has shape {x.shape} and contract={contract}"
        expect_shape("w", w.shape, x.shape[-contract:] + features, "[K, N]", because)
        if bias is not None:
            bias = as_float_array("bias", bias)
            expect_shape("bias", bias.shape, features, "[N]", f"w has shape {w.shape}")
        return cls(x, w, bias, contract)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.x.shape[: -self.contract] + self.w.shape[self.contract :]

    @property
    def specs_type(self) -> type[GemmSpecs]:
        return GemmSpecs

    def plan(self, specs: GemmSpecs, mesh: MeshSizes) -> GemmPlan:
        return plan_gemm(specs, mesh, self.x.shape, self.w.shape, self.contract)

    def partition_specs(self, plan: GemmPlan) -> Any:
        """A PartitionSpec in place of each array."""
        specs: list[Any] = [make_spec(each.stored) for each in (plan.x, plan.w, plan.bias)]
        return GemmArrays(
            specs[0], specs[1], None if self.bias is None else specs[2], self.contract
        )
