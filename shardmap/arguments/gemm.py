"""The arrays of a GEMM, and checks that they fit each other."""

import dataclasses
from typing import ClassVar, Self

import jax
from jax import Array

from ..sharding.layouts import MeshSizes
from ..sharding.planner import GemmPlan, plan_gemm
from ..specs import GemmSpecs, make_spec
from .checks import Weight, as_float_array, as_weight, expect_shape, expect_widths
from .parameters import specs_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GemmArrays:
    x: Array
    w: Weight
    bias: Array | None
    contract: int = dataclasses.field(metadata={"static": True})

    specs_type: ClassVar = GemmSpecs

    @classmethod
    def parse(cls, tokens: object, weight: object, offset: object, contract: int) -> Self:
        x, w = as_float_array("x", tokens), as_weight("w", weight)
        bias = None if offset is None else as_float_array("bias", offset)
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
            expect_shape("bias", bias.shape, features, "[N]", f"w has shape {w.shape}")
        return cls(x, w, bias, contract)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.x.shape[: -self.contract] + self.w.shape[self.contract :]

    def plan(self, specs: GemmSpecs, mesh: MeshSizes) -> GemmPlan:
        return plan_gemm(specs, mesh, self.x.shape, self.w.shape, self.contract)

    @property
    def parameters(self) -> dict[str, object]:
        """By their names in the plan."""
        return {"w": self.w, "bias": self.bias}

    def partition_specs(self, plan: GemmPlan) -> Self:
        """With a PartitionSpec in the place of each array."""
        specs = specs_of(plan, self.parameters)
        specs["x"] = make_spec(plan.x.stored)
        return dataclasses.replace(self, **specs)
