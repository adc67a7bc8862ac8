"""The arrays of a GEMM, and checks that they fit each other."""

from typing import Any, NamedTuple

from jax import Array

from ..sharding.planner import GemmPlan
from ..specs import make_spec
from .arguments import as_float_array, expect_shape, expect_widths


class GemmArrays(NamedTuple):
    x: Array
    w: Array
    bias: Array | None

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
        return cls(x, w, bias)

    def specs(self, plan: GemmPlan) -> Any:
        """A PartitionSpec in place of each array."""
        specs: list[Any] = [make_spec(route.stored) for route in (plan.x, plan.w, plan.bias)]
        return GemmArrays(specs[0], specs[1], None if self.bias is None else specs[2])
