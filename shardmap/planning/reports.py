"""What `shardmap explain` prints: for one layout, or for a search."""

import dataclasses
import math
import textwrap
from typing import Any

from ..ops.options import MoeOptions, Options
from ..specs import GemmSpecs
from ..tables import format_bytes, format_table, printable
from . import plots
from .explain import Explanation, explain
from .links import Links
from .models import Model
from .search import Candidate, specs_for
from .steps import LEFT_OUT, LayerSpecs, Step, StepModel, Training


@dataclasses.dataclass(frozen=True)
class LayoutReport:
    """`layers` has the dense layer if there is one, and then the experts'. A GEMM has no `step`."""

    model: Model
    links: Links
    training: Training
    layers: list[Explanation]
    step: Step | None

    @classmethod
    def of(
        cls, model: Model, specs: LayerSpecs | GemmSpecs, links: Links, training: Training
    ) -> "LayoutReport":
        step = (
            None if isinstance(specs, GemmSpecs) else StepModel(model, specs, links).step(training)
        )
        dense, tokens = Options.among(vars(training.options)), training.tokens
        if isinstance(specs, GemmSpecs):
            return cls(
                model, links, training, [explain(specs, links, model.dense, tokens, dense)], None
            )
        layers = (
            [explain(specs.dense, links, model.dense, tokens, dense)] if model.dense.layers else []
        )
        if model.experts and specs.experts:
            layers.append(explain(specs.experts, links, model.experts, tokens, training.options))
        return cls(model, links, training, layers, step)

    @property
    def notes(self) -> list[str]:
        links, model, notes = self.links, self.model, []
        used = self.step.bytes if self.step else self.layers[0].memory.total(model.layers)
        if used > (self.step.usable_memory if self.step else links.chip.memory):
            how = "over" if used > links.chip.memory else "too near"
            notes.append(
                f"That is {how} the {format_bytes(links.chip.memory)} of one {links.chip.name}. "
                "Try --remat full, --microbatches, more FSDP, or --search."
            )
        if links.crossing:
            notes.append(f"{_rates(links)} These axes cross: {', '.join(links.crossing)}.")
        if self.step and not (model.attention and model.vocabulary):
            notes.append(_MISSING)
        return notes

    def to_dict(self) -> dict[str, Any]:
        """The first layer's keys stand at the top."""
        found = {"format": "shardmap-explain", "version": 1, **self.layers[0].to_dict()}
        found |= _common(self.model, self.links) | {"mesh": self.links.mesh, "notes": self.notes}
        found["quant"] = self.training.options.quant
        found["expert_layer"] = self.layers[-1].to_dict() if self.model.experts else None
        return found | {"step": self.step and _settings(self.training) | self.step.to_dict()}

    def __str__(self) -> str:
        parts = list(map(str, self.layers))
        if self.step:
            training = self.training
            title = (
                f"The whole model has {self.model}. Its step on {training.batch} x "
                f"{training.sequence} tokens, with remat={training.remat}, microbatches="
                f"{training.microbatches} and {training.optimizer} in {training.weight_dtype}, "
                "is modelled so:"
            )
            parts += [_fill(title), str(self.step)]
        return "\n\n".join([*parts, *map(_fill, [*self.notes, *[LEFT_OUT] * bool(self.step)])])


@dataclasses.dataclass(frozen=True)
class SearchReport:
    """`ranked` has those that fit first. `top` of them are listed."""

    model: Model
    ranked: list[Candidate]
    top: int

    @property
    def fitting(self) -> list[Candidate]:
        return [candidate for candidate in self.ranked if candidate.step.fits]

    @property
    def title(self) -> str:
        links = self.ranked[0].links
        return f"{math.prod(links.mesh.values())} x {links.chip.name}, modelled"

    @property
    def notes(self) -> list[str]:
        whole = self.model.attention and self.model.vocabulary
        crosses = self.ranked[0].links.crossing
        return (
            [_rates(self.ranked[0].links)] * bool(crosses) + [_MISSING] * (not whole) + [LEFT_OUT]
        )

    def to_dict(self) -> dict[str, Any]:
        def entry(candidate: Candidate) -> dict[str, Any]:
            specs = specs_for(self.model, candidate.roles)
            return {
                "mesh": candidate.mesh,
                "roles": candidate.roles,
                "specs": str(specs.dense),
                "expert_specs": specs.experts and str(specs.experts),
                "maxtext": candidate.maxtext_flags,
                **_settings(candidate.training),
                **candidate.step.to_dict(),
            }

        head = {
            "format": "shardmap-search",
            "version": 1,
            **_common(self.model, self.ranked[0].links),
        }
        return head | {"candidates": list(map(entry, self.ranked)), "notes": self.notes}

    def __str__(self) -> str:
        fitting, training = self.fitting, self.ranked[0].training
        parts = [
            _fill(
                f"The model has {self.model}. On {self.title}, for a step of {training.batch} x "
                f"{training.sequence} tokens, {len(fitting)} of {len(self.ranked)} layouts fit."
            ),
            self._table((fitting or self.ranked)[: self.top]),
        ]
        if fitting:
            parts += [plots.draw(self.ranked, self.top), *self._to_paste(fitting[0])]
        else:
            parts.append(
                f"Each needs over {format_bytes(self.ranked[0].step.usable_memory)}. Try more "
                "--devices, a shorter --sequence, or for experts --capacity-factor or --chunks."
            )
        return "\n\n".join([*parts, *map(_fill, self.notes)])

    def _table(self, candidates: list[Candidate]) -> str:
        rows = [["", "mesh", "remat", "microbatches", "step", "in traffic", "memory"]]
        for rank, c in enumerate(candidates, start=1):
            traffic = sum(time for part, time in c.step.seconds.items() if "traffic" in part)
            settings = [
                str(rank),
                _pairs(c.mesh, ","),
                c.training.remat,
                str(c.training.microbatches),
            ]
            figures = (
                f"{c.step.time:.4g} s",
                f"{traffic / c.step.time:.1%}",
                format_bytes(c.step.bytes),
            )
            rows.append([*settings, *figures])
        return format_table(rows, right=4)

    def _to_paste(self, best: Candidate) -> list[str]:
        roles = ", ".join(f"{role}={axis!r}" for role, axis in best.roles.items())
        ungated = "" if self.model.dense.gated else ", fused=False"
        lines = [
            f"mesh = jax.make_mesh({tuple(best.mesh.values())}, {tuple(best.mesh)})",
            f"specs = shardmap.MlpSpecs.from_axes({roles}{ungated})",
        ]
        if self.model.experts:
            lines.append(f"moe_specs = shardmap.MoeSpecs.from_axes({roles})")
        training = best.training
        lines.append(f"# Microbatches: {training.microbatches}, with {_SAVES[training.remat]}.")
        given = {n: getattr(training.options, n) for n in ("quant", "capacity_factor", "chunks")}
        if keywords := {n: repr(v) for n, v in given.items() if v != getattr(MoeOptions, n)}:
            lines.append(f"# Pass {_pairs(keywords, ', ')} to the layers.")
        flags = textwrap.wrap(_pairs(best.maxtext_flags, " "), 94, break_long_words=False)
        return [
            "\n    ".join(["The first, in JAX:", *lines]),
            "As MaxText's flags:\n    " + " \\\n    ".join(flags),
        ]


_SAVES = {
    "minimal": "each layer saving its projections and pre-activations",
    "save_dot_except_mlp": "each layer saving only attention's projections",
    "full": "each layer saving only its input",
}
_MISSING = "Attention or the embedding is not counted. Pass --config, or --heads and --vocabulary."


def _common(model: Model, links: Links) -> dict[str, Any]:
    sizes = dataclasses.asdict(model)
    return {
        "model": sizes.pop("dense"),
        "whole_model": sizes | {"layers": model.layers, "parameters": model.parameters},
        "chip": links.chip.name,
        "links": {"node": links.node, "inside": links.chip.link, "between": links.network},
    }


def _settings(training: Training) -> dict[str, Any]:
    found = {name: value for name, value in vars(training).items() if name != "options"}
    return found | {"quant": training.options.quant}


def _rates(links: Links) -> str:
    node = "slice" if links.chip.platform == "tpu" else "node"
    return (
        f"Links carry {links.chip.link / 1e9:g} GB/s inside a {node} of {links.node}, and "
        f"{links.network / 1e9:g} GB/s between {node}s."
    )


def _pairs(values: dict[str, Any], separator: str) -> str:
    return separator.join(f"{name}={value}" for name, value in values.items())


def _fill(text: str) -> str:
    return textwrap.fill(printable(text), 100, break_on_hyphens=False)
