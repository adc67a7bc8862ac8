"""Where Hugging Face models keep the tensors of their gated MLPs."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from .hub import CheckpointError, Model

# The modules for gate, up and down. Phi-3 stacks gate on up in one.
FAMILIES = {
    "llama": ("gate_proj", "up_proj", "down_proj"),
    "t5": ("wi_0", "wi_1", "wo"),
    "phi3": ("gate_up_proj", "gate_up_proj", "down_proj"),
}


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

    def widths(self, model: Model) -> tuple[int, int]:
        """D and F, after checking that the three weights agree on them."""
        gate, up, down = self.names()
        shape = tuple(model.tensor(down).get_shape())
        if len(shape) != 2 or 0 in shape:
            raise CheckpointError(f"Tensor {down!r} has shape {shape}, not [D, F].")
        d, f = shape
        for name in (gate, up):
            expect_tensor(model, name, (2 * f if self.stacked else f, d))
        return d, f


def expect_tensor(model: Model, name: str, shape: tuple[int, ...]) -> None:
    if (found := tuple(model.tensor(name).get_shape())) != shape:
        raise CheckpointError(
            f"Tensor {name!r} has shape {found}, but the layer needs {shape}. Check that the files "
            "are all of one model."
        )


def find_mlps(model: Model) -> list[StoredMlp]:
    """The model's gated MLPs in layer order, an encoder's before a decoder's."""
    found = {
        StoredMlp(name.removesuffix(suffix), family)
        for name in model.tensors
        for family, modules in FAMILIES.items()
        for module in modules[:2]
        if name.endswith(suffix := f".{module}.weight")
    }
    if not found:
        raise CheckpointError(
            f"{model.source} has no gated MLP: no tensor is a gate_proj, a gate_up_proj or a "
            "wi_0. Use a model such as Llama, Gemma, Phi-3 or Flan-T5."
        )
    return in_layer_order(found)


def in_layer_order(found: Iterable[Any]) -> list[Any]:
    def order(each: Any) -> tuple[bool, str]:
        return each.prefix.startswith("decoder"), re.sub(
            r"\d+", lambda n: n[0].zfill(9), each.prefix
        )

    return sorted(found, key=order)
