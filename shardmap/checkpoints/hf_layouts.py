"""Where Hugging Face models keep the tensors of their gated MLPs."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from .errors import CheckpointError
from .hub import Model
from .names import split_at_layer, words_in
from .tensor_checks import expect_tensor

# The modules for gate, up and down. Phi-3 and Granite join gate and up in one.
FAMILIES = {
    "llama": ("gate_proj", "up_proj", "down_proj"),
    "t5": ("wi_0", "wi_1", "wo"),
    "phi3": ("gate_up_proj", "gate_up_proj", "down_proj"),
    "hy_v4": ("linear_gate", "up_proj", "down_proj"),
    "lfm2": ("w1", "w3", "w2"),
    "granite_mlp": ("input_linear", "input_linear", "output_linear"),
}
OURS = ("wi_0", "wi_1", "wo")  # The layers' names for the same three.

_MODULES = "|".join(sorted({module for modules in FAMILIES.values() for module in modules}))
_PROJECTION = re.compile(rf"(.*)\.({_MODULES})\.\D.*")
_ROUTERS = ("gate", "router", "router_gate", "experts")


@dataclasses.dataclass(frozen=True)
class StoredMlp:
    """One MLP of a model. Its weights are stored as `[out, in]`."""

    prefix: str
    family: str

    def names(self, kind: str = "weight") -> tuple[str, ...]:
        """The tensors of gate, up and down."""
        return tuple(f"{self.prefix}.{module}.{kind}" for module in FAMILIES[self.family])

    @property
    def joined(self) -> bool:
        """Whether gate and up are one tensor."""
        gate, up, _ = FAMILIES[self.family]
        return gate == up

    def is_expert(self, model: Model) -> bool:
        """Whether it is only a part of a layer of experts, as a shared expert is."""
        _, layer, inside = split_at_layer(self.prefix)
        parent, _, own = self.prefix.rpartition(".")
        if {"expert", "experts"} & set(words_in(own if layer is None else inside)):
            return True
        if parent.rpartition(".")[2] == "experts":
            return True
        # A layer's own dense MLP may stand beside its experts, as in Gemma 4.
        return inside != own and bool(model.under(f"{parent}.experts"))

    def widths(self, model: Model) -> tuple[int, int]:
        """D and F, after checking that the three weights agree on them."""
        gate, up, down = self.names()
        shape = model.shape(down)
        if len(shape) != 2 or 0 in shape:
            raise CheckpointError(f"Tensor {down!r} has shape {shape}, not [D, F].")
        d, f = shape
        for name in (gate, up):
            expect_tensor(model, name, (2 * f if self.joined else f, d))
        return d, f


def expect_family(family: str, known: Collection[str] = FAMILIES) -> None:
    if family not in known:
        raise CheckpointError(f"family={family!r} is unknown. Use one of {', '.join(known)}.")


def find_mlps(model: Model) -> list[StoredMlp]:
    """The model's dense gated MLPs in layer order, an encoder's before a decoder's. Never none."""
    modules = gated_modules(model)
    if found := dense_among(modules, model):
        return found
    if experts := [stored for stored in modules if stored.is_expert(model)]:
        raise CheckpointError(
            f"{model.source} has no dense MLP, only layers of experts, such as "
            f"{in_layer_order(each.prefix for each in experts)[0]!r}. Read each whole, with moe()."
        )
    raise CheckpointError(
        f"{model.source} has no gated MLP: no module has all of gate_proj, up_proj and down_proj, "
        "of gate_up_proj and down_proj, of w1, w3 and w2, or of wi_0, wi_1 and wo. Use a model "
        "such as Llama, Gemma, Phi-3 or Flan-T5, or for experts, moe()."
    )


def gated_modules(model: Model) -> set[StoredMlp]:
    """The modules with a gate, an up and a down, inside layers of experts too.

    One that lacks a tensor, or is quantised, counts if its like in another layer is complete. So
    it is refused when it is read, and the later layers keep their numbers.
    """
    projections = projections_by_module(model)
    families = {
        _in_any_layer(prefix): family
        for prefix, found in projections.items()
        for family, modules in FAMILIES.items()
        if found.issuperset(modules)
    }
    return {
        StoredMlp(prefix, family_among(found) or families[kind])
        for prefix, found in projections.items()
        if (kind := _in_any_layer(prefix)) in families
    }


def projections_by_module(model: Model) -> dict[str, set[str]]:
    """For each module, those of its children that have the name of an MLP's projection."""
    found = defaultdict(set)
    for name in model.tensors:
        if match := _PROJECTION.fullmatch(name):
            found[match[1]].add(match[2])
    return found


def family_among(projections: set[str]) -> str | None:
    """The family that has a gate, or else an up, of one of these names."""
    found = (name for part in (0, 1) for name in FAMILIES if FAMILIES[name][part] in projections)
    return next(found, None)


def _in_any_layer(prefix: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", prefix)


def dense_among(modules: set[StoredMlp], model: Model) -> list[StoredMlp]:
    """Leaves out experts, and layers that stack their experts under an MLP's names."""
    dense = {
        stored.prefix: stored
        for stored in modules
        if not stored.is_expert(model)
        and not any(model.under(f"{stored.prefix}.{router}") for router in _ROUTERS)
    }
    return [dense[prefix] for prefix in in_layer_order(dense)]


def in_layer_order(modules: Iterable[str]) -> list[str]:
    def order(module: str) -> tuple[bool, str]:
        padded = re.sub(r"\d+", lambda number: number[0].zfill(9), module)
        return module.startswith("decoder"), padded

    return sorted(modules, key=order)
