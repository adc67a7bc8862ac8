"""Reads and writes LoRA adapters in the files of Hugging Face's PEFT."""

import math
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from ..layers.config import LORA_A, LORA_B, Features, fused_in, sizes
from ..specs import GemmSpecs, MlpSpecs
from .hf_export import expect_one_layer, to_host, unboxed, unstacked, write_folder
from .hf_layouts import FAMILIES, expect_no_more, expect_tensor
from .hub import CheckpointError, Model
from .reading import Reader

type Pair = tuple[np.ndarray, np.ndarray]  # A as `[in, r]`, and B as `[r, out]`.

_CONFIG, _STEM, _ROOT = "adapter_config.json", "adapter_model", "base_model.model."
_OURS = ("wi_0", "wi_1", "wo")
# With any of these on, an adapter is more than `scale * (x @ a) @ b` on the published weights.
_VARIANTS = (
    "use_dora use_qalora use_bdlora lora_bias alora_invocation_tokens layer_replication "
    "target_parameters arrow_config kasa_config monteclora_config"
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


def _tensors_of(module: str) -> tuple[str, str]:
    return f"{_ROOT}{module}.lora_A.weight", f"{_ROOT}{module}.lora_B.weight"


class PeftAdapter(Reader):
    """A LoRA adapter as PEFT saves it, by its name on the hub or from a folder.

    Modules go by their names in the base model, such as `"model.layers.0.mlp"`.

    Args:
        source: the name or the folder.
        mesh: where to put the arrays, by default the mesh of `jax.set_mesh`.
        dtype: the type to cast them to. By default they keep their own.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        mesh: Mesh | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(Model(source, _CONFIG, f"{_STEM}.safetensors"), mesh, dtype)
        plain: dict[str, Any] = dict.fromkeys(_VARIANTS.split(), (None, False, [], {}))
        plain |= {"peft_type": ["LORA"], "bias": [None, "none"], "init_lora_weights": _PLAIN_STARTS}
        for key, values in plain.items():
            if self.config.get(key) not in values:
                raise CheckpointError(
                    f"{_CONFIG} has {key}={self.config.get(key)!r}, which the layers would not "
                    "apply. Use a plain LoRA adapter, or merge this one into its model with PEFT."
                )

    @property
    def modules(self) -> list[str]:
        """Every linear module that it adapts."""
        pattern = re.compile(rf"{re.escape(_ROOT)}(.*)\.lora_A\.weight")
        return [match[1] for name in self._model.tensors if (match := pattern.fullmatch(name))]

    def options(self, name: str) -> dict[str, Any]:
        """The LoRA keywords of the layer for an MLP or a linear module, if it has an adapter."""
        adapted = {"": name} if self._has(name) else self._projections(name)
        if not adapted:
            return {}
        rank, alpha = max(map(self._rank_and_alpha, adapted.values()))
        targets = {} if "" in adapted else {"lora_targets": tuple(adapted)}
        return {"lora_rank": rank, "lora_alpha": alpha} | targets

    def mlp(
        self, name: str, specs: MlpSpecs | None = None, *, fused: bool | None = None
    ) -> dict[str, dict[str, Array]]:
        """An MLP's adapters, in the tree of an `Mlp` with `options(name)`.

        Where its projections differ in rank or scale, the smaller are padded and rescaled.
        """
        adapted = self._projections(name)
        if not adapted:
            raise CheckpointError(f"{self._model.source} adapts no gated MLP called {name!r}.")
        options = self.options(name)
        pairs = {ours: self._pair(module, options) for ours, module in adapted.items()}
        if adapted.get("wi_0", "").endswith(FAMILIES["phi3"][0]):
            a, b = pairs["wi_0"]
            pairs |= {f"wi_{i}": (a, half) for i, half in enumerate(np.array_split(b, 2, 1))}
        widths = {(len(a), b.shape[1])[:: -1 if k == "wo" else 1] for k, (a, b) in pairs.items()}
        if len(widths) > 1:
            raise CheckpointError(f"The adapters of {name} disagree on D and F: {sorted(widths)}.")
        ((d, f),) = widths
        fused = fused_in(specs, self._concrete_mesh()) if fused is None else fused
        if fused and len(first := pairs.keys() - {"wo"}) == 1:
            raise CheckpointError(
                f"Of gate and up, only {adapted[first.pop()]} is adapted. Pass fused=False."
            )
        if fused and "wi_0" in pairs:
            a, b = (np.stack(x, 1) for x in zip(pairs.pop("wi_0"), pairs.pop("wi_1"), strict=True))
            pairs["wi"] = a, b
        wi = self._spec(specs, MlpSpecs, "wi", (d, 2, f) if fused else (d, f))
        wo = self._spec(specs, MlpSpecs, "wo", (f, d))
        return {k: self._placed(pair, wo if k == "wo" else wi, 1) for k, pair in pairs.items()}

    def linear(
        self,
        name: str,
        in_features: Features,
        out_features: Features,
        specs: GemmSpecs | None = None,
    ) -> dict[str, Array]:
        """A linear module's adapter, in the tree of a `Linear` with `options(name)`."""
        ins, outs = sizes("in_features", in_features), sizes("out_features", out_features)
        (rank, _), (first, second) = self._rank_and_alpha(name), _tensors_of(name)
        expect_no_more(self._model, _ROOT + name, (first, second), "a LoRA adapter")
        expect_tensor(self._model, first, (rank, math.prod(ins)))
        expect_tensor(self._model, second, (math.prod(outs), rank))
        a, b = self._pair(name, self.options(name))
        spec = self._spec(specs, GemmSpecs, "w", ins + outs)
        return self._placed((a.reshape(*ins, rank), b.reshape(rank, *outs)), spec, len(ins))

    def _has(self, module: str) -> bool:
        return any(name in self._model.tensors for name in _tensors_of(module))

    def _projections(self, name: str) -> dict[str, str]:
        """The adapted modules of an MLP, by our names for them."""
        each = (pair for modules in FAMILIES.values() for pair in zip(_OURS, modules, strict=True))
        found = {ours: f"{name}.{theirs}" for ours, theirs in each if self._has(f"{name}.{theirs}")}
        known = {tensor for module in found.values() for tensor in _tensors_of(module)}
        expect_no_more(self._model, _ROOT + name, known, "a gated MLP's LoRA adapter")
        return dict(sorted(found.items()))

    def _rank_and_alpha(self, module: str) -> tuple[int, float]:
        """With alpha such that the scale is `alpha / rank`."""

        def setting(key: str, patterns: str, *kinds: type) -> Any:
            try:
                matches = (
                    value
                    for pattern, value in (self.config.get(patterns) or {}).items()
                    if re.fullmatch(rf"(.*\.)?({pattern})", module)
                )
                value: Any = next(matches, self.config.get(key))
            except (re.error, AttributeError) as error:
                raise CheckpointError(f"{_CONFIG} has a bad {patterns}: {error}.") from error
            if type(value) not in kinds or not 0 < value < math.inf:
                raise CheckpointError(f"{_CONFIG} has {key}={value!r}. It needs a number over 0.")
            return value

        rank = setting("r", "rank_pattern", int)
        alpha = setting("lora_alpha", "alpha_pattern", int, float)
        return rank, alpha * math.sqrt(rank) if self.config.get("use_rslora") else alpha

    def _pair(self, module: str, options: Mapping[str, Any]) -> Pair:
        """For a layer with these options, whose rank and scale may be another projection's."""
        rank, alpha = self._rank_and_alpha(module)
        first, second = _tensors_of(module)
        ins, outs = (self._model.tensor(name).get_shape() for name in (first, second))
        expect_tensor(self._model, first, (rank, *ins[-1:]))
        expect_tensor(self._model, second, (*outs[:1], rank))
        a, b = (self._model.tensor(name)[:].T for name in (first, second))
        if (ratio := alpha / rank / (options["lora_alpha"] / options["lora_rank"])) != 1:
            b = (b.astype(np.float64) * ratio).astype(b.dtype)
        more = options["lora_rank"] - rank
        return np.pad(a, [(0, 0), (0, more)]), np.pad(b, [(0, more), (0, 0)])

    def _placed(self, pair: Pair, kernel: P, contract: int) -> dict[str, Array]:
        (a, b), axes = pair, kernel.partitions
        return {
            LORA_A: self._place(a.shape, P(*axes[:contract]), a.__getitem__),
            LORA_B: self._place(b.shape, P(None, *axes[contract:]), b.__getitem__),
        }


def to_peft(
    parameters: Mapping[str, Any],
    name: str,
    family: str = "llama",
    *,
    layer_axis: int | None = None,
) -> dict[str, np.ndarray]:
    """The adapters of one gated `Mlp` or one `Linear`, under PEFT's names.

    Args:
        parameters: the layer's tree, with or without its frozen weights.
        name: the module's name in the base model, such as `"model.layers.0.mlp"`.
        family: for an MLP, as for `to_hf`.
        layer_axis: as for `to_hf`.
    """
    if family not in FAMILIES:
        raise CheckpointError(f"family={family!r} is unknown. Use one of {', '.join(FAMILIES)}.")
    tree = unboxed(parameters)
    if layer_axis is not None:
        layers = unstacked(tree, name, layer_axis)
        return {k: v for layer in layers for k, v in to_peft(*layer, family).items()}

    def pair(module: Mapping[str, Any]) -> Pair:
        if LORA_A not in module or LORA_B not in module:
            raise CheckpointError(f"{name} needs {LORA_A} and {LORA_B}. Give it a lora_rank.")
        a, b = to_host(module[LORA_A]), to_host(module[LORA_B])
        if a.shape[-1] != len(b):
            raise CheckpointError(
                f"{name} has adapters of shapes {a.shape} and {b.shape}, which differ in rank. For "
                "stacked layers, pass layer_axis."
            )
        return a, b

    pairs = {
        key: pair(module)
        for key, module in tree.items()
        if isinstance(module, Mapping) and module.keys() & {LORA_A, LORA_B}
    }
    if not pairs:
        a, b = pair(tree)
        return _named({name: (a.reshape(-1, len(b)), b.reshape(len(b), -1))})
    if "wi" in pairs and pairs["wi"][0].shape[1:-1] == pairs["wi"][1].shape[1:-1] == (2,):
        a, b = pairs.pop("wi")
        pairs |= {f"wi_{i}": (a[:, i], b[:, i]) for i in (0, 1)}
    if odd := sorted(pairs.keys() - set(_OURS)):
        raise CheckpointError(
            f"{name} adapts {odd[0]}, which is no gate, up or down. Pass one gated MLP or one "
            "Linear, or for stacked layers, layer_axis."
        )
    for _, b in pairs.values():
        expect_one_layer(b)
    if family == "phi3" and (first := [pairs.pop(key) for key in _OURS[:2] if key in pairs]):
        pairs["wi_0"] = _as_one(name, first)
    theirs = dict(zip(_OURS, FAMILIES[family], strict=True))
    return _named({f"{name}.{theirs[ours]}": each for ours, each in pairs.items()})


def _as_one(name: str, first: list[Pair]) -> Pair:
    """One adapter for gate and up side by side. It has twice the rank unless they share their A."""
    if len(first) != 2:
        raise CheckpointError(f"{name} adapts only one of gate and up, which phi3 keeps as one.")
    (a0, b0), (a1, b1) = first
    if np.array_equal(a0, a1):
        return a0, np.concatenate([b0, b1], 1)
    zeros = np.zeros_like(b0)  # Twice the rank halves PEFT's scale, so B is doubled.
    return np.concatenate([a0, a1], 1), np.block([[b0 + b0, zeros], [zeros, b1 + b1]])


def _named(pairs: Mapping[str, Pair]) -> dict[str, np.ndarray]:
    return {
        tensor: array.T
        for module, pair in pairs.items()
        for tensor, array in zip(_tensors_of(module), pair, strict=True)
    }


def save_peft(
    folder: str | os.PathLike[str], tensors: Mapping[str, Any], *, lora_alpha: float, **config: Any
) -> None:
    """Writes adapter_config.json and adapter_model.safetensors, as `save_hf` writes a model.

    Args:
        folder: a new or empty folder.
        tensors: from `to_peft`, for every adapted layer.
        lora_alpha: that of the layers. Where they were given none, it is their rank.
        **config: more for adapter_config.json, such as `base_model_name_or_path` and `task_type`.
    """
    suffix = ".lora_A.weight"
    ranks = {
        name.removeprefix(_ROOT).removesuffix(suffix): len(tensor)
        for name, tensor in tensors.items()
        if name.endswith(suffix)
    }
    if odd := sorted(tensors.keys() ^ {name for module in ranks for name in _tensors_of(module)}):
        raise CheckpointError(
            f"tensors {'has' if odd[0] in tensors else 'lacks'} {odd[0]!r}. Make it with to_peft."
        )
    if not ranks or not 0 < lora_alpha < math.inf:
        raise CheckpointError(
            f"There are {len(ranks)} adapters and lora_alpha={lora_alpha!r}. Both must be over 0."
        )
    rank = min(ranks.values())
    own = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": lora_alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": {re.escape(module): r for module, r in ranks.items() if r != rank},
    }
    if clash := sorted(config.keys() & {*own, "alpha_pattern", "use_rslora"}):
        raise CheckpointError(f"{clash[0]} follows from the tensors and lora_alpha. Leave it out.")
    write_folder(folder, tensors, own | config, _CONFIG, _STEM, sys.maxsize)  # PEFT reads one file.
