"""Writes LoRA adapters in the files of Hugging Face's PEFT."""

import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..layers.base import LORA_A, LORA_B, adapter_names
from ..layers.moe_config import ROUTER, SHARED, SHARED_GATE
from .errors import CheckpointError
from .hf_import import HfCheckpoint, expect_checkpoint
from .hf_layouts import FAMILIES, OURS, expect_family
from .hosts import failing_together
from .peft_experts import BaseLayer
from .peft_export_experts import expert_targets
from .peft_format import (
    CONFIG,
    ROOT,
    STEM,
    Pair,
    Target,
    expect_plain_lora,
    side_by_side,
    tensor_name,
)
from .peft_names import names_for_peft, spellings
from .peft_stacks import PEFT_VERSION
from .trees import expect_one_layer, unboxed, unstacked
from .writing import Tensor, to_host, write_folder

_EXPERTS = ("wi", *OURS)


def to_peft(
    parameters: Mapping[str, Any],
    name: str,
    family: str = "llama",
    *,
    layer_axis: int | None = None,
) -> dict[str, np.ndarray]:
    """The adapters of one gated `Mlp`, `Moe` or `Linear`, under PEFT's names.

    Where a `Moe`'s go depends on the model, so they have names that `save_peft` replaces.

    Args:
        parameters: the layer's tree, with or without its frozen weights.
        name: the module's name in the base model, such as `"model.layers.0.mlp"`.
        family: for an MLP, as for `to_hf`.
        layer_axis: as for `to_hf`.
    """
    expect_family(family)
    tree = unboxed(parameters)
    if layer_axis is not None:
        tensors: dict[str, np.ndarray] = {}
        for layer, layer_name in unstacked(tree, name, layer_axis):
            tensors |= to_peft(layer, layer_name, family)
        return tensors

    if _is_moe(tree):
        return _named({f"{name}/{ours}": pair for ours, pair in _moe_pairs(tree, name).items()})
    pairs = _dense_pairs(tree, name)
    if not pairs:
        a, b = _pair(tree, name)
        # The axis that counts stacked layers is in both factors, and only once in the kernel.
        if "kernel" in tree and tree["kernel"].shape != a.shape[:-1] + b.shape[1:]:
            raise CheckpointError(
                f"{name} has adapters of shapes {a.shape} and {b.shape}, which do not fit its "
                f"kernel of {tree['kernel'].shape}. For stacked layers, pass layer_axis."
            )
        return _named({name: (a.reshape(-1, len(b)), b.reshape(len(b), -1))})
    if odd := sorted(pairs.keys() - set(OURS)):
        raise CheckpointError(
            f"{name} adapts {odd[0]}, which is no gate, up or down. Pass one gated MLP or one "
            "Linear, or for stacked layers, layer_axis."
        )
    for _, b in pairs.values():
        expect_one_layer(b)
    theirs = dict(zip(OURS, FAMILIES[family], strict=True))
    is_joined = theirs["wi_0"] == theirs["wi_1"]
    if is_joined and (first := [pairs.pop(key) for key in OURS[:2] if key in pairs]):
        if len(first) != 2:
            raise CheckpointError(f"{name} adapts only one of gate and up, which {family} joins.")
        pairs["wi_0"] = side_by_side(*first)
    return _named({f"{name}.{theirs[ours]}": each for ours, each in pairs.items()})


def _pair(module: Mapping[str, Tensor], name: str, weight: str = "kernel") -> Pair:
    first, second = adapter_names(weight)
    if first not in module or second not in module:
        raise CheckpointError(f"{name} needs {first} and {second}. Give it a lora_rank.")
    a, b = to_host(module[first]), to_host(module[second])
    if (a.shape[-1],) != b.shape[0 if weight == "kernel" else 1 :][:1]:
        raise CheckpointError(
            f"{name} has adapters of shapes {a.shape} and {b.shape}, which differ in rank. For "
            "stacked layers, pass layer_axis."
        )
    return a, b


def _apart(pairs: Mapping[str, Pair], ndim: int) -> dict[str, Pair]:
    """With a fused `wi` as gate and up. An adapter for one of those has this rank."""
    found = dict(pairs)
    if "wi" in found and all(x.shape[ndim - 1 : -1] == (2,) for x in found["wi"]):
        a, b = found.pop("wi")
        found |= {f"wi_{i}": (a[..., i, :], b[..., i, :]) for i in (0, 1)}
    return found


def _dense_pairs(tree: Mapping[str, Any], name: str) -> dict[str, Pair]:
    """Those of its submodules."""
    found = {
        key: _pair(module, name)
        for key, module in tree.items()
        if isinstance(module, Mapping) and module.keys() & {LORA_A, LORA_B}
    }
    return _apart(found, 2)


def _is_moe(tree: Mapping[str, Any]) -> bool:
    own = {ROUTER, SHARED, SHARED_GATE, *(key for ours in _EXPERTS for key in adapter_names(ours))}
    return bool(own & tree.keys())


def _moe_pairs(tree: Mapping[str, Any], name: str) -> dict[str, Pair]:
    """By the layer's names for them, as in `lora_targets`."""
    adapted = [ours for ours in _EXPERTS if tree.keys() & adapter_names(ours)]
    routed = _apart({ours: _pair(tree, name, ours) for ours in adapted}, 3)
    shared = {f"{SHARED}/{k}": x for k, x in _dense_pairs(tree.get(SHARED, {}), name).items()}
    found = routed | shared | _dense_pairs(tree, name)
    if not found:
        raise CheckpointError(f"{name} has no adapters. Give it a lora_rank.")
    for ours, (a, _) in found.items():
        if a.ndim != (3 if ours in routed else 2):
            raise CheckpointError(
                f"{name} has an adapter of shape {a.shape} for {ours}. For stacked layers, pass "
                "layer_axis."
            )
    return found


def _named(pairs: Mapping[str, Pair]) -> dict[str, np.ndarray]:
    return {
        tensor_name(module, factor): array.swapaxes(-1, -2)
        for module, pair in pairs.items()
        for factor, array in zip("AB", pair, strict=True)
    }


def save_peft(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, Tensor],
    *,
    lora_alpha: float | Mapping[str, float],
    base: HfCheckpoint | None = None,
    stack_experts: bool = True,
    **config: object,
) -> None:
    """Writes adapter_config.json and adapter_model.safetensors, as `save_hf` writes a model.

    Args:
        folder: a new or empty folder.
        tensors: from `to_peft`, for every adapted layer.
        lora_alpha: that of the layers. Where they were given none, it is their rank. If they
            differ, a mapping from each name that `to_peft` was given to that layer's.
        base: the model that it adapts. Experts need it. So do a few dense models, such as
            Qwen2-VL, for PEFT to find their layers, which transformers renames.
        stack_experts: whether to write experts as transformers 5 holds them, or one by one, as
            transformers 4 does.
        **config: more for adapter_config.json, such as `base_model_name_or_path` and `task_type`.
    """
    with failing_together():
        expect_checkpoint(base)
        targets = list(_targets(_pairs_in(tensors), base, stack_experts))
        model_type = base.config.get("model_type") if base else None
        names = names_for_peft([target.module for _, target in targets], model_type)
        renamed = [target._replace(module=names[target.module]) for _, target in targets]
        own = _config_for(renamed, [_alpha_of(module, lora_alpha) for module, _ in targets])
        if clash := sorted(
            config.keys() & {*own, "alpha_pattern", "use_rslora", "target_parameters"}
        ):
            raise CheckpointError(
                f"{clash[0]} follows from the tensors and lora_alpha. Leave it out."
            )
        expect_plain_lora(own | config, "The call of save_peft")
        stored = _named({target.module: target.pair for target in renamed})
        write_folder(folder, stored, own | config, CONFIG, STEM, sys.maxsize)  # PEFT reads one.


def _pairs_in(tensors: Mapping[str, Tensor]) -> dict[str, Pair]:
    suffix = ".lora_A.weight"
    modules = [n.removeprefix(ROOT).removesuffix(suffix) for n in tensors if n.endswith(suffix)]
    wanted = {tensor_name(module, factor) for module in modules for factor in "AB"}
    if odd := sorted(tensors.keys() ^ wanted):
        raise CheckpointError(
            f"tensors {'has' if odd[0] in tensors else 'lacks'} {odd[0]!r}. Make it with to_peft."
        )
    if not modules:
        raise CheckpointError("tensors holds no adapter. Make it with to_peft.")

    def factor(module: str, which: str) -> np.ndarray:
        # One that spans hosts is gathered later, once every process has passed the checks.
        return tensors[tensor_name(module, which)].swapaxes(-1, -2)  # type: ignore[return-value]

    return {module: (factor(module, "A"), factor(module, "B")) for module in modules}


def _targets(
    pairs: Mapping[str, Pair], base: HfCheckpoint | None, stack_experts: bool
) -> Iterator[tuple[str, Target]]:
    """Each, after the name that its `lora_alpha` goes by."""
    moes: dict[str, dict[str, Pair]] = defaultdict(dict)
    for module, pair in pairs.items():
        name, _, ours = module.partition("/")
        if ours:
            moes[name][ours] = pair
        else:
            yield module, Target(module, pair)
    for name, own in moes.items():
        for target in expert_targets(BaseLayer(base, name), own, stack_experts):
            yield name, target


def _config_for(targets: Sequence[Target], of_each: Sequence[float]) -> dict[str, object]:
    ranks, alphas, modules, parameters = {}, {}, set[str](), set[str]()
    for target, alpha in zip(targets, of_each, strict=True):
        name = target.module
        if target.parameter:
            name = f"{name.removesuffix('.base_layer')}.{target.parameter}"
        ranks[name], alphas[name] = target.rank, alpha
        listed = [name.rpartition(".")[2]] if target.by_last_name else spellings(name)
        (parameters if target.parameter else modules).update(listed)
    # To load experts that are stored one by one, PEFT stacks them at the config's rank and alpha.
    shared = {(t.rank, alpha) for t, alpha in zip(targets, of_each, strict=True) if t.by_last_name}
    if len(shared) > 1:
        raise CheckpointError(
            f"The layers of experts have these ranks and alphas: {sorted(shared)}. One by one, "
            "PEFT needs them all alike. Leave stack_experts on."
        )
    rank, alpha = shared.pop() if shared else (min(ranks.values()), min(alphas.values()))
    config: dict[str, object] = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(modules),
        "rank_pattern": _patterns(ranks, rank),
    }
    if alpha_pattern := _patterns(alphas, alpha):
        config["alpha_pattern"] = alpha_pattern
    if parameters:
        config["target_parameters"] = sorted(parameters)
        config["peft_version"] = "{}.{}.0".format(*PEFT_VERSION)
    return config


def _alpha_of(module: str, lora_alpha: float | Mapping[str, float]) -> float:
    alpha: object = lora_alpha
    if isinstance(lora_alpha, Mapping):
        alpha = lora_alpha.get(module, lora_alpha.get(module.rpartition(".")[0]))
    if not isinstance(alpha, int | float | np.number) or not 0 < alpha < math.inf:
        raise CheckpointError(
            f"{module} has lora_alpha={alpha!r}. Pass a number over 0, or one for each layer."
        )
    return int(alpha) if alpha == int(alpha) else float(alpha)


def _patterns(by_module: Mapping[str, float], default: float) -> dict[str, float]:
    """PEFT gives a module the value of the first pattern that matches the end of its name."""
    odd = [module for module, value in by_module.items() if value != default]
    endings = tuple(f".{name}" for module in odd for name in spellings(module))
    # One that has the default needs a pattern too, if another's would match it.
    needed = [module for module in by_module if f".{module}".endswith(endings)]
    return {
        "|".join(map(re.escape, spellings(module))): by_module[module]
        for module in sorted(needed, key=len, reverse=True)
    }
