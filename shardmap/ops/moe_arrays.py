"""The arrays of a mixture of experts, and checks that they fit each other."""

from typing import Any, NamedTuple

from jax import Array

from ..kernels.spec import Parts
from ..sharding.layouts import MeshSizes
from ..sharding.moe_planner import MoePlan, plan_moe
from ..specs import MoeSpecs, make_spec
from .arguments import as_float_array, as_integer_array, as_weight, expect_shape, expect_widths
from .mlp_arrays import first_bias, one_or_pair
from .weights import spec_of


class MoeArrays(NamedTuple):
    """Without biases, `bi` is empty. A gradient has no `ids`."""

    x: Array
    wi: Any
    wo: Any
    ids: Any
    weights: Array
    bi: Parts
    bo: Array | None

    @classmethod
    def parse(
        cls, x: Any, wi: Any, wo: Any, ids: Any, weights: Any, bi: Any, bo: Any
    ) -> "MoeArrays":
        x, wi, wo = as_float_array("x", x), one_or_pair("wi", wi, as_weight), as_weight("wo", wo)
        ids = as_integer_array("expert_ids", ids, "it comes before expert_weights")
        weights = as_float_array("expert_weights", weights)
        if x.ndim < 1:
            raise ValueError("x is a scalar. Give it the shape [..., D].")
        shape = wi[0].shape
        fused = len(wi) == 1 and len(shape) == 4
        if len(shape) != 3 and not (fused and shape[2] == 2):
            raise ValueError(
                f"wi has shape {shape}. Pass a (gate, up) pair of [E, D, F], one [E, D, 2, F], or "
                "one [E, D, F] for ungated experts."
            )
        expect_widths("wi", shape)
        e, d, f, of_x = shape[0], x.shape[-1], shape[-1], f"x has shape {x.shape}"
        expect_shape(
            "wi", shape, (e, d, *shape[2:]), "[E, D, 2, F]" if fused else "[E, D, F]", of_x
        )
        because = f"wi has shape {shape}"
        if len(wi) == 1 and not fused and wo.shape == (e, f / 2, d):
            because += " (if that is gate and up side by side, reshape it to [E, D, 2, F])"
        expect_shape("wo", wo.shape, (e, f, d), "[E, F, D]", because)
        k = max(ids.shape[-1], 1) if ids.ndim == x.ndim else 1
        expect_shape("expert_ids", ids.shape, (*x.shape[:-1], k), "[..., k]", of_x)
        of_ids = f"expert_ids has shape {ids.shape}"
        expect_shape("expert_weights", weights.shape, ids.shape, "[..., k]", of_ids)
        bi = first_bias(bi, wi, (e, *shape[2:]), "[E, 2, F]" if fused else "[E, F]")
        if bo is not None:
            bo = as_float_array("bo", bo)
            expect_shape("bo", bo.shape, (e, d), "[E, D]", f"wo has shape {wo.shape}")
        return cls(x, wi, wo, ids, weights, bi, bo)

    @property
    def stacked(self) -> bool:
        return self.wi[0].ndim == 4

    @property
    def gated(self) -> bool:
        return len(self.wi) == 2 or self.stacked

    @property
    def specs_type(self) -> type[MoeSpecs]:
        return MoeSpecs

    def plan(self, specs: MoeSpecs, mesh: MeshSizes) -> MoePlan:
        return plan_moe(specs, mesh, self.x.shape, self.wi[0].shape)

    @property
    def parameters(self) -> dict[str, Any]:
        """By their names in the plan."""
        return {"wi": self.wi, "wo": self.wo, "bi": self.bi, "bo": self.bo}

    def partition_specs(self, plan: MoePlan) -> Any:
        """A PartitionSpec in place of each array."""
        own = {name: spec_of(getattr(plan, name), x) for name, x in self.parameters.items()}
        tokens: list[Any] = [make_spec(each.stored) for each in (plan.x, plan.gather.choices)]
        return MoeArrays(x=tokens[0], ids=tokens[1], weights=tokens[1], **own)
