"""Where Hugging Face models keep the tensors of their gated MLPs."""

import dataclasses
import re
from collections.abc import Container, Iterable
from typing import Any

from ..layers.scales import BLOCK, blocks
from .hub import CheckpointError, Model, text_config

# The modules for gate, up and down. Phi-3 stacks gate on up in one.
FAMILIES = {
    "llama": ("gate_proj", "up_proj", "down_proj"),
    "t5": ("wi_0", "wi_1", "wo"),
    "phi3": ("gate_up_proj", "gate_up_proj", "down_proj"),
}
SCALE = "_scale_inv"  # After a weight's name. Despite it, the scale multiplies the weight.

# Settings that change what an MLP computes, and the value with which each changes nothing.
_NOT_APPLIED = {
    "mlp_multipliers": 1,  # Falcon-H1
    "activation_sparsity_pattern": 0,  # Gemma 3n
    "swiglu_limit": 0,  # GPT-OSS
    "swiglu_alpha": 1,
}
_EXPERT = re.compile(r"(.*\.)?(experts\.\d+|shared_experts?)")


@dataclasses.dataclass(frozen=True)
class StoredMlp:
    """One MLP of a model. Its weights are stored as `[out, in]`."""

    prefix: str
    family: str

    def names(self, kind: str = "weight") -> tuple[str, ...]:
        """The tensors of gate, up and down."""
        return tuple(f"{self.prefix}.{module}.{kind}" for module in FAMILIES[self.family])

    @property
    def stacked(self) -> bool:
        return self.family == "phi3"

    @property
    def is_expert(self) -> bool:
        """Whether it is only a part of a layer of experts."""
        return bool(_EXPERT.fullmatch(self.prefix))

    def widths(self, model: Model) -> tuple[int, int]:
        """D and F, after checking that the three weights agree on them."""
        gate, up, down = self.names()
        shape = tuple(model.any_tensor(down).get_shape())
        if len(shape) != 2 or 0 in shape:
            raise CheckpointError(f"Tensor {down!r} has shape {shape}, not [D, F].")
        d, f = shape
        for name in (gate, up):
            expect_tensor(model, name, (2 * f if self.stacked else f, d))
        return d, f


def expect_tensor(model: Model, name: str, shape: tuple[int, ...]) -> None:
    if (found := tuple(model.any_tensor(name).get_shape())) != shape:
        raise CheckpointError(
            f"Tensor {name!r} has shape {found}, but the layer needs {shape}. Check that the files "
            "are all of one model."
        )


def expect_no_more(model: Model, module: str, known: Container[str], kind: str) -> None:
    for name in model.under(module):
        if name not in known:
            raise CheckpointError(
                f"Tensor {name!r} has no place in {kind}, and would be ignored. Read this "
                "module's tensors one by one, with array()."
            )


def expect_plain_settings(model: Model) -> None:
    for key, neutral in _NOT_APPLIED.items():
        value = text_config(model.config).get(key)
        if any(each not in (None, neutral) for each in (value if type(value) is list else [value])):
            raise CheckpointError(
                f"config.json has {key}={value!r}, which the layers would ignore. Read the "
                "tensors with linear(), and apply it in your own layer."
            )


def scales_of(model: Model, weights: Iterable[str]) -> list[str]:
    """The scale of each of these fp8 matrices, or none if they are all wider."""
    weights = list(weights)
    if not any(name + SCALE in model.tensors for name in weights):
        return []
    settings = model.config.get("quantization_config")
    size = settings.get("weight_block_size") if isinstance(settings, dict) else None
    if size not in (None, [BLOCK, BLOCK]):
        raise CheckpointError(
            f"config.json has weight_block_size={size!r}. Only [{BLOCK}, {BLOCK}] is read."
        )
    for name in weights:
        view = model.any_tensor(name)
        if view.get_dtype() != "F8_E4M3":
            raise CheckpointError(
                f"Tensor {name!r} has type {view.get_dtype()}, but its layer has scales. A "
                "layer's weights must be all F8_E4M3, or all without scales."
            )
        expect_tensor(model, name + SCALE, tuple(map(blocks, view.get_shape())))
    return [name + SCALE for name in weights]


def find_mlps(model: Model) -> list[StoredMlp]:
    """The model's dense gated MLPs in layer order, an encoder's before a decoder's."""
    return dense_among(gated_modules(model), model)


def gated_modules(model: Model) -> set[StoredMlp]:
    """Those inside layers of experts too."""
    return {
        StoredMlp(name.removesuffix(suffix), family)
        for name in model.tensors
        for family, modules in FAMILIES.items()
        for module in modules[:2]
        if name.endswith(suffix := f".{module}.weight")
    }


def dense_among(modules: set[StoredMlp], model: Model) -> list[StoredMlp]:
    found = [stored for stored in modules if not stored.is_expert]
    if modules and not found:
        raise CheckpointError(
            f"{model.source} has no dense MLP, only layers of experts, such as "
            f"{in_layer_order(modules)[0].prefix!r}. Read each whole, with moe()."
        )
    if not found:
        raise CheckpointError(
            f"{model.source} has no gated MLP: no tensor is a gate_proj, a gate_up_proj or a "
            "wi_0. Use a model such as Llama, Gemma, Phi-3 or Flan-T5, or for experts, moe()."
        )
    return in_layer_order(found)


def in_layer_order(found: Iterable[Any]) -> list[Any]:
    def order(each: Any) -> tuple[bool, str]:
        return each.prefix.startswith("decoder"), re.sub(
            r"\d+", lambda n: n[0].zfill(9), each.prefix
        )

    return sorted(found, key=order)
