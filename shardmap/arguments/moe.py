"""The arrays of a mixture of experts, and checks that they fit each other."""

import dataclasses
from typing import ClassVar, Self

import jax
from jax import Array

from ..sharding.layouts import MeshSizes
from ..sharding.moe_planner import MoePlan, plan_moe
from ..specs import MoeSpecs, make_spec
from .adapters import Adapters
from .checks import as_float_array, as_integer_array, expect_shape
from .mlp import LayerArrays, parse_layer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MoeArrays(LayerArrays):
    """`ids` and `weights` are each token's choices of experts, `[..., k]`."""

    ids: Array
    weights: Array

    specs_type: ClassVar = MoeSpecs
    preact_names: ClassVar = ("moe_mlpwi_0", "moe_mlpwi_1", "mlpwi_0", "mlpwi_1")

    @classmethod
    def parse(
        cls,
        x: object,
        wi: object,
        wo: object,
        ids: object,
        weights: object,
        bi: object,
        bo: object,
        lora: object = None,
        scale: object = 1,
    ) -> Self:
        own = parse_layer(x, wi, wo, bi, bo, has_experts=True)
        chosen = as_integer_array("expert_ids", ids, "it comes before expert_weights")
        shares, shape = as_float_array("expert_weights", weights), own.x.shape
        k = max(chosen.shape[-1], 1) if chosen.ndim == len(shape) else 1
        of_x, of_ids = f"x has shape {shape}", f"expert_ids has shape {chosen.shape}"
        expect_shape("expert_ids", chosen.shape, (*shape[:-1], k), "[..., k]", of_x)
        expect_shape("expert_weights", shares.shape, chosen.shape, "[..., k]", of_ids)
        own = dataclasses.replace(own, lora=Adapters.parse(lora, scale, own.wo.shape, own.gated))
        return cls(**vars(own), ids=chosen, weights=shares)

    @property
    def beside_weights(self) -> dict[str, object]:
        return {"x": self.x, "ids": self.ids, "weights": self.weights}

    def plan(self, specs: MoeSpecs, mesh: MeshSizes) -> MoePlan:
        return plan_moe(specs, mesh, self.x.shape, self.wi[0].shape)

    def partition_specs(self, plan: MoePlan) -> Self:
        """With a PartitionSpec in the place of each array."""
        specs = self.parameter_specs(plan)
        specs["x"] = make_spec(plan.x.stored)
        specs["ids"] = specs["weights"] = make_spec(plan.gather.choices.stored)
        return dataclasses.replace(self, **specs)
