"""Where Hugging Face models keep the tensors of their mixtures of experts, and how they route."""

import dataclasses
import re
from typing import Any, NamedTuple

from .hf_layouts import (
    FAMILIES,
    StoredMlp,
    expect_no_more,
    expect_plain_settings,
    expect_tensor,
    in_layer_order,
    scales_of,
)
from .hub import CheckpointError, Model, text_config


class Family(NamedTuple):
    """The router's module, the experts' for gate, up and down, and its config's `model_type`."""

    router: str
    modules: tuple[str, str, str]
    model_type: str


# Granite stacks its experts in one tensor, and gate on up.
MOE_FAMILIES = {
    "mixtral": Family("gate", ("w1", "w3", "w2"), "mixtral"),
    "qwen3_moe": Family("gate", FAMILIES["llama"], "qwen3_moe"),
    "deepseek_v3": Family("gate", FAMILIES["llama"], "deepseek_v3"),
    "granite": Family("router.layer", ("input_linear",) * 2 + ("output_linear",), "granitemoe"),
}
_SELECTION_BIAS = "gate.e_score_correction_bias"


@dataclasses.dataclass(frozen=True)
class StoredMoe:
    """One layer of experts. Its weights are stored as `[out, in]`."""

    prefix: str
    family: str

    @property
    def stacked(self) -> bool:
        return self.family == "granite"

    @property
    def router(self) -> str:
        return f"{self.prefix}.{MOE_FAMILIES[self.family].router}.weight"

    @property
    def selection_bias(self) -> str | None:
        return f"{self.prefix}.{_SELECTION_BIAS}" if self.family == "deepseek_v3" else None

    def name(self, expert: int, part: int) -> str:
        """The tensor that holds an expert's gate, up or down."""
        inside = "" if self.stacked else f"experts.{expert}."
        return f"{self.prefix}.{inside}{MOE_FAMILIES[self.family].modules[part]}.weight"

    def weights(self, experts: int) -> list[str]:
        return [self.name(expert, part) for expert in range(experts) for part in range(3)]

    def scales(self, model: Model, experts: int) -> list[str]:
        return [] if self.stacked else scales_of(model, self.weights(experts))

    def shared(self, model: Model) -> StoredMlp | None:
        found = StoredMlp(f"{self.prefix}.shared_experts", "llama")
        there = self.selection_bias and any(name in model.tensors for name in found.names())
        return found if there else None

    def sizes(self, model: Model) -> tuple[int, int, int]:
        """E, D and F, after checking that every tensor agrees on them and none is left over."""
        expect_plain_settings(model)
        router = tuple(model.tensor(self.router).get_shape())
        down = tuple(model.any_tensor(self.name(0, 2)).get_shape())
        if len(router) != 2 or not down or 0 in router + down:
            raise CheckpointError(
                f"Tensor {self.router!r} has shape {router} and {self.name(0, 2)!r} has {down}, "
                "not [E, D] and [D, F]."
            )
        (e, d), f = router, down[-1]
        shapes: list[tuple[int, ...]] = [(f, d), (f, d), (d, f)]
        if self.stacked:
            shapes = [(e, 2 * f, d), (e, 2 * f, d), (e, d, f)]
        wanted = {self.name(i, part): shapes[part] for i in range(e) for part in range(3)}
        wanted |= {self.selection_bias: (e,)} if self.selection_bias else {}
        for name, shape in wanted.items():
            expect_tensor(model, name, shape)
        known = {self.router, *wanted, *(scales := self.scales(model, e))}
        if shared := self.shared(model):
            known |= {*shared.names(), *scales_of(model, shared.names())}
            if bool(scales) != bool(scales_of(model, shared.names())):
                raise CheckpointError(
                    f"Of {shared.prefix} and the other experts, only one is in fp8. A layer "
                    "stores both alike: read the tensors with linear()."
                )
        expect_no_more(model, self.prefix, known, f"a {self.family} layer")
        return e, d, f

    def routing(self, model: Model) -> dict[str, Any]:
        """The layers' options for its router, from config.json."""
        config, family = text_config(model.config), MOE_FAMILIES[self.family]
        if config.get("model_type") != family.model_type:
            raise CheckpointError(
                f"config.json has model_type={config.get('model_type')!r}, and the tensors are a "
                f"{family.model_type}'s, so its routing is not known. Give the layer its options."
            )

        def setting(key: str, *kinds: type, default: Any = None) -> Any:
            if type(value := config.get(key, default)) not in kinds:
                raise CheckpointError(
                    f"config.json has {key}={value!r}. It needs a {kinds[0].__name__}."
                )
            return value

        options = {"k": setting("num_experts_per_tok", int)}
        if self.family == "qwen3_moe":
            options["renormalize"] = setting("norm_topk_prob", bool, default=False)
        if self.family == "deepseek_v3":
            options |= {
                "score": "sigmoid",
                "use_selection_bias": True,
                "renormalize": setting("norm_topk_prob", bool, default=True),
                "groups": setting("n_group", int),
                "top_groups": setting("topk_group", int),
                "scale": setting("routed_scaling_factor", float, int),
            }
        return options


def find_moes(model: Model) -> list[StoredMoe]:
    """The model's layers of experts, in order."""
    found = set()
    for name in model.tensors:
        if match := re.fullmatch(r"(.*)\.(input_linear|experts\.0\.(w1|gate_proj))\.weight", name):
            family = {None: "granite", "w1": "mixtral", "gate_proj": "qwen3_moe"}[match[3]]
            if family == "qwen3_moe" and f"{match[1]}.{_SELECTION_BIAS}" in model.tensors:
                family = "deepseek_v3"
            # Some of Granite's dense MLPs have its experts' names.
            if not match[1].endswith("shared_mlp"):
                found.add(StoredMoe(match[1], family))
    if not found:
        raise CheckpointError(
            f"{model.source} has no layer of experts. Use a model such as Mixtral, Qwen3-MoE, "
            "DeepSeek-V3 or Granite MoE."
        )
    return in_layer_order(found)
