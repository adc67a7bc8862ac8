"""The A and B of each module in a PEFT adapter's files, with their ranks and scales."""

import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from .adapter_names import unwrapped
from .errors import CheckpointError
from .hf_layouts import FAMILIES, OURS
from .hub import Model
from .names import names_under
from .peft_format import CONFIG, Pair, tensor_name
from .tensor_checks import expect_no_more, expect_tensor

# A state dict that is saved without PEFT keeps the adapter's own name, "default".
_FACTOR = re.compile(r"(.*)\.lora_([AB])(?:\.default)?\.weight")


class Factors:
    """Modules go by the adapter's own names, without wrappers."""

    def __init__(self, model: Model) -> None:
        self._model, self.config = model, model.config
        self.tensors: dict[str, str] = {}  # Each one's stored name.
        for name in model.tensors:
            if self.tensors.setdefault(plain := unwrapped(name), name) != name:
                raise CheckpointError(
                    f"{model.source} has both {self.tensors[plain]!r} and {name!r}. Remove one."
                )
        self._sorted_names = sorted(self.tensors)
        matches = ((_FACTOR.fullmatch(plain), name) for plain, name in self.tensors.items())
        self._factors = {(match[1], match[2]): name for match, name in matches if match}

    @property
    def modules(self) -> list[str]:
        return [module for module, factor in self._factors if factor == "A"]

    def has(self, module: str) -> bool:
        return any((module, factor) in self._factors for factor in "AB")

    def children(self, parent: str) -> set[str]:
        """The last names of the modules just inside `parent` that hold a tensor."""
        inside = names_under(parent, self._sorted_names)
        return {name.removeprefix(f"{parent}.").partition(".")[0] for name in inside}

    def expect_only(self, parent: str, modules: Iterable[str], kind: str) -> None:
        known = {tensor for module in modules for tensor in self._tensors_of(module)}
        inside = (self.tensors[plain] for plain in names_under(parent, self._sorted_names))
        expect_no_more(inside, known, kind)

    def expect_sizes(self, module: str, ins: int, outs: int) -> None:
        rank, (first, second) = self.rank(module), self._tensors_of(module)
        expect_tensor(self._model, first, (rank, ins))
        expect_tensor(self._model, second, (outs, rank))

    def projections(self, name: str) -> dict[str, str]:
        """The adapted modules of an MLP, by our names for them."""
        each = (pair for modules in FAMILIES.values() for pair in zip(OURS, modules, strict=True))
        found = {ours: f"{name}.{theirs}" for ours, theirs in each if self.has(f"{name}.{theirs}")}
        self.expect_only(name, found.values(), "a gated MLP's LoRA adapter")
        return dict(sorted(found.items()))

    def is_targeted(self, parameter: str) -> bool:
        """Whether `target_parameters` names it."""
        targets = self.config.get("target_parameters") or []
        if not isinstance(targets, list) or not all(isinstance(each, str) for each in targets):
            raise CheckpointError(f"{CONFIG} has target_parameters={targets!r}. It needs a list.")
        return f".{parameter}".endswith(tuple(f".{unwrapped(target)}" for target in targets))

    def rank(self, target: str) -> int:
        """A module's or a parameter's."""
        return int(self._setting("r", "rank_pattern", target, int))

    def alpha(self, target: str | None = None) -> float:
        """A module's or a parameter's, or by default the config's."""
        return self._setting("lora_alpha", "alpha_pattern", target, int, float)

    def stored(self, module: str, rank: int) -> Pair:
        """As it is in the file, where it must have this rank."""
        first, second = self._tensors_of(module)
        ins, outs = (self._model.tensor(name).shape for name in (first, second))
        expect_tensor(self._model, first, (rank, *ins[-1:]))
        expect_tensor(self._model, second, (*outs[:1], rank))
        return self._model.tensor(first)[:].T, self._model.tensor(second)[:].T

    def pair(self, module: str, layer_rank: int) -> Pair:
        return self.fitted(self.stored(module, self.rank(module)), module, layer_rank)

    def fitted(self, pair: Pair, target: str, layer_rank: int) -> Pair:
        """For a layer of this rank, which scales it by the config's `lora_alpha / layer_rank`."""
        (a, b), rank = pair, self.rank(target)
        scale = self.alpha(target) / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        if (ratio := scale / (self.alpha() / layer_rank)) != 1:
            b = (b.astype(np.float64) * ratio).astype(b.dtype)
        experts, more = [(0, 0)] * (a.ndim - 2), (0, layer_rank - rank)
        return np.pad(a, [*experts, (0, 0), more]), np.pad(b, [*experts, more, (0, 0)])

    def mlp_pairs(self, projections: Mapping[str, str], layer_rank: int) -> dict[str, Pair]:
        """Where gate and up are one module, each gets its A and half of its B."""
        pairs = {ours: self.pair(module, layer_rank) for ours, module in projections.items()}
        if "wi_0" in projections and projections["wi_0"] == projections.get("wi_1"):
            a, b = pairs["wi_0"]
            pairs |= {f"wi_{i}": (a, half) for i, half in enumerate(np.array_split(b, 2, 1))}
        return pairs

    def _tensors_of(self, module: str) -> list[str]:
        return [self._factors.get((module, factor), tensor_name(module, factor)) for factor in "AB"]

    def _setting(self, key: str, patterns: str, target: str | None, *kinds: type) -> float:
        """A target's value of `key`, from the first pattern that matches the end of its name."""
        if target and self.is_targeted(f"{target}.weight"):
            target = f"{target}.weight"
        try:
            matches = (
                value
                for pattern, value in (self.config.get(patterns) or {}).items()
                if target and re.fullmatch(rf"(.*\.)?({unwrapped(pattern)})", target)
            )
            value = next(matches, self.config.get(key))
        except (re.error, AttributeError) as error:
            raise CheckpointError(f"{CONFIG} has a bad {patterns}: {error}.") from error
        if value is None or type(value) not in kinds or not 0 < value < math.inf:
            raise CheckpointError(f"{CONFIG} has {key}={value!r}. It needs a number over 0.")
        return value
