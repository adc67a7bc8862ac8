"""Finds the tensors of a Hugging Face model's layers of experts, and checks their shapes."""

import dataclasses
import re
from collections.abc import Container, Sequence
from typing import Self

from ..kernels.quantized import MX_BLOCK
from .errors import CheckpointError
from .families import MOE_FAMILIES, UNMISTAKABLE, ExpertLayout, Family
from .hf_layouts import FAMILIES, StoredMlp, in_layer_order
from .hub import Model
from .names import words_in
from .tensor_checks import Scales, expect_no_more, expect_tensor, scales_of

# Any expert's, in any format, so that a layer that cannot be read still keeps its number.
_AN_EXPERT = re.compile(r"(.*?)\.experts\..*|(.*)\.router\.layer\.weight|(.*\.moe)\.down_proj\..*")


@dataclasses.dataclass(frozen=True)
class StoredMoe:
    """The full names of what one layer of experts has. `Family` says what each is."""

    prefix: str
    family: Family
    layout: ExpertLayout
    router: str
    selection_bias: str | None
    logit_bias: str | None
    shared: StoredMlp | None
    shared_gate: str | None

    @classmethod
    def published(cls, prefix: str, family: Family, present: Container[str] = ()) -> Self:
        """As the family is written, but by any of its other names that are `present`."""

        def choose(names: Sequence[str]) -> str | None:
            full = [inside(prefix, name) for name in names]
            return min(full, key=lambda name: name not in present, default=None)

        shared = choose(family.shared)
        return cls(
            prefix,
            family,
            family.layouts[0],
            str(choose(family.router)),
            choose(family.selection_bias),
            choose(family.logit_bias),
            StoredMlp(shared, family.shared_layout) if shared else None,
            choose(family.shared_gate),
        )

    @classmethod
    def found(cls, model: Model, prefix: str, family: Family) -> Self:
        """As this model has it. What it lacks keeps its usual name, for `sizes` to report."""
        for name, cause in family.refused.items():
            if inside(prefix, name) in model.tensors:
                raise CheckpointError(
                    f"{prefix} has {name}, so it {cause}. Moe cannot do that. Build your own layer "
                    "from its tensors."
                )
        stored, shared = (
            cls.published(prefix, family, model.tensors),
            _shared(model, prefix, family),
        )
        shared_gate = stored.shared_gate if shared else None
        stored = dataclasses.replace(stored, shared=shared, shared_gate=shared_gate)
        options = [dataclasses.replace(stored, layout=layout) for layout in family.layouts]
        return max(options, key=lambda option: option._fit(model))

    @classmethod
    def guessed(cls, model: Model, prefix: str) -> Self | None:
        """For a model of an unknown type. Stacked tensors do not show how to cut them."""
        usual = (cls.published(prefix, MOE_FAMILIES[name]) for name in UNMISTAKABLE)
        alike = [
            stored
            for stored in usual
            if {stored.router, stored.name(0, 0), stored.selection_bias or stored.router}
            <= model.tensors.keys()
        ]
        return cls.found(model, prefix, alike[-1].family) if alike else None

    def _fit(self, model: Model) -> tuple[int, bool]:
        """Two layouts may differ only in the order of their axes, which D then tells."""
        names = self.name(0, 0), self.name(0, -1), self.router
        if (count := sum(name in model.tensors for name in names)) < len(names):
            return count, False
        up, down, router = map(model.shape, names)
        if self.layout.inputs_first:
            up, down = down, up
        return count, up[-1:] == down[-2:-1] == router[-1:]

    def name(self, expert: int, part: int) -> str:
        """The tensor that holds one of an expert's `layout.weights`."""
        return f"{self.prefix}.{self.layout.weights[part].format(expert)}"

    def weights(self, experts: int) -> list[str]:
        parts = range(len(self.layout.weights))
        return list(dict.fromkeys(self.name(i, part) for i in range(experts) for part in parts))

    @property
    def biases(self) -> list[str]:
        return [f"{self.prefix}.{name}" for name in self.layout.biases]

    @property
    def shared_weights(self) -> tuple[str, ...]:
        if self.shared is None:
            return ()
        return self.shared.names()[0 if self.layout.gated else 1 :]

    def shared_features(self, model: Model) -> int:
        """The shared expert's F. Its other shapes are checked as it is read."""
        return model.shape(self.shared_weights[-1])[-1]

    def scales(self, model: Model, experts: int) -> Scales | None:
        """Those of the routed experts, if they are in fp8."""
        return scales_of(model, self.weights(experts), self.layout.inputs_first)

    def sizes(self, model: Model) -> tuple[int, int, int]:
        """E, D and F, after checking that every tensor agrees on them and none is left over."""
        router, down = model.tensor(self.router).shape, model.shape(self.name(0, -1))
        if len(router) != 2 or len(down) < 2 or 0 in router + down:
            raise CheckpointError(
                f"Tensor {self.router!r} has shape {router} and {self.name(0, -1)!r} has {down}, "
                "which are not a router's [E, D] and experts' down projections."
            )
        (e, d), f = router, down[-2 if self.layout.inputs_first else -1]
        if self.layout.mxfp4:
            f = down[-2] * MX_BLOCK
        wanted = self._shapes(e, d, f)
        scales = self.scales(model, e)
        for name, shape in wanted.items():
            expect_tensor(model, name, shape)
        known = {*wanted, *(scales.names if scales else ()), *self.shared_weights}
        names = model.under(self.prefix)
        if self.shared:
            last = self.shared_weights[-1]
            expect_tensor(model, last, (d, *(model.shape(last)[-1:] or (f,))))
            shared = scales_of(model, self.shared_weights)
            if (scales and scales.per) != (shared and shared.per):
                raise CheckpointError(
                    f"{self.shared.prefix} and the other experts are not quantised alike, as they "
                    "are in a layer. Read the tensors with linear()."
                )
            known.update(shared.names if shared else ())
            names += model.under(self.shared.prefix)
        expect_no_more(names, known, "this model's layers of experts")
        return e, d, f

    def _shapes(self, e: int, d: int, f: int) -> dict[str, tuple[int, ...]]:
        """Those of all its tensors, but for the shared expert and the scales of fp8."""
        layout = self.layout
        first = (2 * f if layout.joined else f, d)
        matrices = [first] * (len(layout.weights) - 1) + [(d, f)]
        lead = (e,) if layout.stacked else ()
        shapes: dict[str | None, tuple[int, ...]] = {}
        for part, (outs, ins) in enumerate(matrices):
            shape: tuple[int, ...] = (ins, outs) if layout.inputs_first else (outs, ins)
            if layout.mxfp4:
                shape = outs, -(-ins // MX_BLOCK), MX_BLOCK // 2
                shapes[mxfp4_scales(self.name(0, part))] = (e, *shape[:-1])
            shapes |= {self.name(i, part): lead + shape for i in range(e)}
            if layout.biases:
                shapes[self.biases[part]] = (e, outs)
        shapes[self.selection_bias] = (1, e) if self.family.bias_is_row else (e,)
        shapes |= {self.router: (e, d), self.logit_bias: (e,), self.shared_gate: (1, d)}
        return {name: shape for name, shape in shapes.items() if name}


def mxfp4_scales(blocks: str) -> str:
    return blocks.removesuffix("_blocks") + "_scales"


def inside(prefix: str, name: str) -> str:
    """One of a `Family`'s names in full, for the layer at `prefix`."""
    if name.startswith("../"):
        prefix, name = prefix.rpartition(".")[0], name.removeprefix("../")
    return f"{prefix}.{name}"


def _shared(model: Model, prefix: str, family: Family) -> StoredMlp | None:
    for module in (inside(prefix, name) for name in family.shared):
        if model.under(module):
            options = [StoredMlp(module, layout) for layout in (family.shared_layout, *FAMILIES)]
            return max(options, key=lambda mlp: sum(name in model.tensors for name in mlp.names()))
    return None


def find_moes(model: Model) -> list[str]:
    """The modules that are layers of experts, in order. JetMoE's attention has experts too."""
    matches = filter(None, map(_AN_EXPERT.fullmatch, model.tensors))
    prefixes = {"".join(match.groups("")) for match in matches}
    return in_layer_order(prefix for prefix in prefixes if "attention" not in words_in(prefix))
