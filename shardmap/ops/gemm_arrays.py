"""The arrays of a GEMM, and checks that they fit each other."""

import dataclasses
from typing import Any

import jax
from jax import Array

from ..sharding.layouts import MeshSizes
from ..sharding.planner import GemmPlan, plan_gemm
from ..specs import GemmSpecs, make_spec
from .arguments import as_float_array, as_weight, expect_shape, expect_widths
from .weights import spec_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GemmArrays:
    x: Array
    w: Any
    bias: Array | None
    contract: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def parse(cls, x: Any, w: Any, bias: Any, contract: int) -> "GemmArrays":
        x, w = as_float_array("x", x), as_weight("w", w)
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

    @property
    def parameters(self) -> dict[str, Any]:
        """By their names in the plan."""
        return {"w": self.w, "bias": self.bias}

    def partition_specs(self, plan: GemmPlan) -> Any:
        """A PartitionSpec in place of each array."""
        x: Any = make_spec(plan.x.stored)
        return GemmArrays(x, spec_of(plan.w, self.w), spec_of(plan.bias, self.bias), self.contract)
