"""The PEFT adapters of one layer of experts: their base layer, and how they are read."""

import functools
import re
from collections.abc import Mapping

import numpy as np

from ..layers.moe_config import ROUTER, SHARED, SHARED_GATE
from . import peft_stacks as stacks
from .errors import CheckpointError
from .hf_experts import StoredMoe, inside
from .hf_import import HfCheckpoint
from .hf_layouts import OURS
from .peft_factors import Factors
from .peft_format import CONFIG, Pair


class BaseLayer:
    """A layer of experts in an adapter's base model."""

    def __init__(self, base: HfCheckpoint | None, name: str) -> None:
        if base is None:
            raise CheckpointError(
                f"{name} is a layer of experts, whose adapters are laid out as their model's "
                "weights are. Pass that model as base=."
            )
        if name not in base.moes or not isinstance(stored := base.stored(name), StoredMoe):
            raise CheckpointError(
                f"{name!r} is not among the base model's moes. Use its name there."
            )
        self._base, self.stored = base, stored
        self.model_type = base.config.get("model_type")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each weight's `[in, out]`, after any E, by the layer's name for it."""
        options = self._base.moe_options(self.stored.prefix)
        e, d, f = options["num_experts"], options["in_features"], options["hidden_features"]
        first = OURS[:2] if self.stored.layout.gated else ("wi",)
        found = {ROUTER: (d, e), "wo": (e, f, d)} | dict.fromkeys(first, (e, d, f))
        if self.stored.shared:
            width = options["shared_features"]
            found |= {f"{SHARED}/wo": (width, d)} | {f"{SHARED}/{k}": (d, width) for k in first}
        if self.stored.shared_gate:
            found[SHARED_GATE] = (d, 1)
        return found


class ExpertAdapters:
    """Those under `name`. Each is known by the layer's name for it, as in `lora_targets`."""

    def __init__(self, factors: Factors, name: str, base: BaseLayer) -> None:
        self._factors, self._experts = factors, f"{name}.experts"
        self._model_type, self._shapes, stored = base.model_type, base.shapes(), base.stored
        self._e, self.layout = self._shapes["wo"][0], stored.layout

        self._stacks = self._find_stacks()
        numbered = [f"{self._experts}.{i}" for i in range(0 if self._stacks else self._e)]
        self._one_by_one = [self._projections(expert) for expert in numbered]
        self._shared = self._find_shared(name, stored)
        self._gates = self._find_gates(name, stored)

        groups = [*self._one_by_one, self._shared, self._gates]
        self._modules = [module for group in groups for module in group.values()]
        known = [*self._modules, *self._stacks.values()]
        factors.expect_only(name, known, f"the LoRA adapter of a layer of {self._e} experts")

    @functools.cached_property
    def rank(self) -> int:
        """The largest of any."""
        parameters = [f"{self._experts}.{parameter}" for parameter in self._stacks]
        return max(map(self._factors.rank, [*self._modules, *parameters]))

    @property
    def targets(self) -> tuple[str, ...]:
        routed = {ours for expert in self._one_by_one for ours in expert}
        routed |= {ours for parameter in self._stacks for ours in _OURS[parameter]}
        shared = (f"{SHARED}/{ours}" for ours in self._shared)
        return (*sorted(routed), *shared, *self._gates)

    def routed(self) -> dict[str, Pair]:
        """Each `[E, in, rank]` and `[E, rank, out]`. An expert that has none gets zeros."""
        if self._stacks:
            return self._read_stacks()
        experts = [self._read(modules) for modules in self._one_by_one]
        found = {}
        for ours, like in {k: pair for expert in experts for k, pair in expert.items()}.items():
            zeros = np.zeros_like(like[0]), np.zeros_like(like[1])
            a, b = map(np.stack, zip(*(each.get(ours, zeros) for each in experts), strict=True))
            found[ours] = a, b
        return found

    def shared(self) -> dict[str, Pair]:
        return self._read(self._shared, f"{SHARED}/")

    def gates(self) -> dict[str, Pair]:
        return self._read(self._gates)

    def _projections(self, mlp: str) -> dict[str, str]:
        found = self._factors.projections(mlp)
        if self.layout.gated:
            return found
        return {"wi" if k == "wi_1" else k: module for k, module in found.items() if k != "wi_0"}

    def _read(self, modules: Mapping[str, str], prefix: str = "") -> dict[str, Pair]:
        for ours, module in modules.items():
            ins, outs = self._shapes[prefix + ours][-2:]
            outs *= list(modules.values()).count(module)  # Gate and up may be one module.
            self._factors.expect_sizes(module, ins, outs)
        return self._factors.mlp_pairs(modules, self.rank)

    def _find_shared(self, name: str, stored: StoredMoe) -> dict[str, str]:
        for own in stored.family.shared if stored.shared else ():
            if self._factors.children(module := inside(name, own)):
                return self._projections(module)
        return {}

    def _find_gates(self, name: str, stored: StoredMoe) -> dict[str, str]:
        weights = [(ROUTER, weight) for weight in stored.family.router]
        if stored.shared_gate:
            weights += [(SHARED_GATE, weight) for weight in stored.family.shared_gate]
        modules = ((ours, f"{name}.{weight.removesuffix('.weight')}") for ours, weight in weights)
        return {ours: module for ours, module in modules if self._factors.has(module)}

    def _find_stacks(self) -> dict[str, str]:
        """The module that adapts each stacked parameter. Only the config tells which is which."""
        if not self._factors.has(self._experts):
            return {}
        parameters = (stacks.GATE_UP if self.layout.gated else stacks.UP, stacks.DOWN)
        targeted = [p for p in parameters if self._factors.is_targeted(f"{self._experts}.{p}")]
        if not targeted:
            raise CheckpointError(
                f"{self._experts} has an adapter, but target_parameters in {CONFIG} names neither "
                f"its {' nor its '.join(parameters)}. Use the config that PEFT saved with it."
            )
        return stacks.modules_for(self._experts, targeted)

    def _read_stacks(self) -> dict[str, Pair]:
        targets = {parameter: f"{self._experts}.{parameter}" for parameter in self._stacks}
        pairs = {
            parameter: self._factors.stored(
                module, self._e * self._factors.rank(targets[parameter])
            )
            for parameter, module in self._stacks.items()
        }
        is_flipped = self._are_flipped(pairs)
        found: dict[str, Pair] = {}
        for parameter, pair in pairs.items():
            pair = stacks.unstacked(pair, self._e)
            pair = stacks.flipped(pair) if is_flipped else pair
            a, b = self._factors.fitted(pair, targets[parameter], self.rank)
            if parameter == stacks.GATE_UP:
                columns = stacks.gate_up_columns(b.shape[-1] // 2, self.layout.interleaved)
                found |= {f"wi_{i}": (a, b[..., columns[i]]) for i in (0, 1)}
            else:
                found[_OURS[parameter][0]] = a, b
        return found

    def _are_flipped(self, pairs: Mapping[str, Pair]) -> bool:
        """Whether A is on the weights' outputs. That depends on the model and on PEFT's version."""
        sizes = [(len(a), b.shape[1]) for a, b in pairs.values()]
        wanted = []
        for parts in (_OURS[parameter] for parameter in pairs):
            _, ins, outs = self._shapes[parts[0]]
            wanted.append((ins, outs * len(parts)))
        fits, fits_flipped = sizes == wanted, [size[::-1] for size in sizes] == wanted
        if not fits and not fits_flipped:
            raise CheckpointError(
                f"The adapters of {self._experts} are for weights of sizes {sizes}, but the base "
                f"model's have {wanted}. Check that it is this model's adapter."
            )
        if fits != fits_flipped:
            return fits_flipped
        version = self._factors.config.get("peft_version")
        if version is None or self._model_type in stacks.TRANSPOSED:
            return False  # Before PEFT stated its version, every stack was `[E, in, out]`.
        if tuple(map(int, re.findall(r"\d+", str(version))[:2])) < stacks.PEFT_VERSION:
            raise CheckpointError(
                f"PEFT {version} adapted only square weights of {self._experts}, so their inputs "
                "cannot be told from their outputs. Merge the adapter into its model with that "
                "version of PEFT."
            )
        return self._model_type in stacks.FLIPPED


_OURS = {stacks.GATE_UP: ("wi_0", "wi_1"), stacks.UP: ("wi",), stacks.DOWN: ("wo",)}
