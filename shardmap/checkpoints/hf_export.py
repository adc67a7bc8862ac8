"""Writes parameters as a Hugging Face checkpoint."""

import dataclasses
import math
import os
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from ..kernels.quantized import E2M1
from ..layers.moe_config import ROUTER, SHARED
from ..layers.scales import BLOCK, scale_side
from .errors import CheckpointError
from .families import MOE_FAMILIES
from .fusing import Tree, fuse, split
from .hf_experts import StoredMoe
from .hf_import import HfCheckpoint, expect_checkpoint
from .hf_layouts import OURS, StoredMlp, expect_family
from .hosts import failing_together
from .moe_export import export_experts
from .packing import pack
from .tensor_checks import SCALE, SCALE_INV, quantization_configs
from .trees import expect_one_layer, unboxed, unstacked
from .writing import Tensor, to_host, write_folder


def to_hf(
    parameters: Mapping[str, Any],
    name: str,
    family: str | None = None,
    *,
    base: HfCheckpoint | None = None,
    contract: int | None = None,
    interleave: int | None = None,
    layer_axis: int | None = None,
) -> dict[str, Tensor]:
    """The tensors of one gated `Mlp`, `Moe` or `Linear`, under their Hugging Face names.

    Args:
        parameters: the layer's tree.
        name: the module's name, such as `"model.layers.0.mlp"`.
        family: for an MLP, its modules' names. `"llama"` (the default, and Gemma's too) has
            gate_proj, up_proj and down_proj, and `"hy_v4"` linear_gate for the first. `"t5"` has
            wi_0, wi_1 and wo, and `"lfm2"` w1, w3 and w2. `"phi3"` has gate_up_proj and down_proj,
            and `"granite_mlp"` input_linear and output_linear. For experts, the `model_type`.
        base: in place of `family`, a checkpoint that has this module, whose layout is followed.
        contract: for a `Linear` whose kernel is not a matrix, how many leading axes are inputs.
        interleave: for `"phi3"`, alternates gate and up in blocks of this size.
        layer_axis: for stacked layers, the axis that counts them. `name` then has `{}` where a
            layer's number goes.
    """
    expect_checkpoint(base)
    if base is not None and family is not None:
        raise CheckpointError("family and base are both given. Pass one of them.")
    tree = unboxed(parameters)
    layers = [(tree, name)] if layer_axis is None else unstacked(tree, name, layer_axis)
    tensors: dict[str, Tensor] = {}
    for layer, module in layers:
        stored = (
            _like(base, layer, module) if base else _published(layer, module, family or "llama")
        )
        if interleave is not None and not (isinstance(stored, StoredMlp) and stored.joined):
            raise CheckpointError(f"interleave is given, but {module} keeps gate and up apart.")
        if isinstance(stored, StoredMoe):
            tensors |= export_experts(layer, stored, family or "base")
            tensors |= _shared_expert(layer, stored)
        elif stored:
            tensors |= _mlp(layer, stored, interleave)
        else:
            tensors |= _linear(layer, module, contract)
    return _with_scale_names(tensors, set(base.tensor_names)) if base else tensors


def _published(parameters: Tree, name: str, family: str) -> StoredMoe | StoredMlp | None:
    if ROUTER in parameters:
        expect_family(family, MOE_FAMILIES)
        return StoredMoe.published(name, MOE_FAMILIES[family])
    expect_family(family)
    return None if "kernel" in parameters else StoredMlp(name, family)


def _like(base: HfCheckpoint, parameters: Tree, name: str) -> StoredMoe | StoredMlp | None:
    stored = base.stored(name)
    ours = (
        StoredMoe if ROUTER in parameters else type(None) if "kernel" in parameters else StoredMlp
    )
    if not isinstance(stored, ours):
        kinds = {StoredMoe: "a layer of experts", StoredMlp: "a gated MLP"}
        raise CheckpointError(
            f"parameters is {kinds.get(ours, 'a linear layer')}, but {name} in base is not. Check "
            "the name."
        )
    if isinstance(stored, StoredMoe):
        if stored.shared and SHARED not in parameters:
            raise CheckpointError(f"parameters lacks {SHARED}, which {name} in base has.")
        if stored.layout.mxfp4 and "wo_scale" not in parameters:  # It was widened as it was read.
            return dataclasses.replace(stored, layout=stored.family.layouts[0])
    return stored


def _with_scale_names(tensors: Mapping[str, Tensor], known: Container[str]) -> dict[str, Tensor]:
    """Scales under whichever of their two names is among those `known`."""

    def renamed(name: str) -> str:
        for ours, other in ((SCALE_INV, SCALE), (SCALE, SCALE_INV)):
            if name.endswith(ours) and name.removesuffix(ours) + other in known:
                return name.removesuffix(ours) + other
        return name

    return {renamed(name): tensor for name, tensor in tensors.items()}


def _shared_expert(parameters: Tree, stored: StoredMoe) -> dict[str, Tensor]:
    if stored.shared is None or SHARED not in parameters:
        return {}
    if stored.layout.gated:
        return _mlp(parameters[SHARED], stored.shared, None)
    return _linears([parameters[SHARED][ours] for ours in ("wi", "wo")], stored.shared_weights)


def _mlp(parameters: Tree, stored: StoredMlp, interleave: int | None) -> dict[str, Tensor]:
    modules = fuse(parameters)
    if modules.keys() != {"wi", "wo"}:
        raise CheckpointError(
            f"parameters has the modules {list(parameters)}. Pass just an MLP's wi and wo: a norm "
            "goes under its own name."
        )
    expect_one_layer(modules["wo"].get("kernel"))
    apart = split(modules)
    if stored.joined:
        apart["wi_0"] = apart["wi_1"] = _packed(modules["wi"], interleave)
    return _linears([apart[ours] for ours in OURS], stored.names())


def _linears(modules: Sequence[Tree], weights: Sequence[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for module, weight in zip(modules, weights, strict=True):
        tensors |= _linear(module, weight.removesuffix(".weight"), None)
    return tensors


def _packed(wi: Tree, interleave: int | None) -> dict[str, Tensor]:
    """A fused `wi`, with gate and up side by side."""
    by_block = "kernel_scale" in wi and wi["kernel_scale"].shape[-1] != wi["kernel"].shape[-1]
    both = {
        k: pack(array, interleave) for k, array in wi.items() if k != "kernel_scale" or not by_block
    }
    if by_block:
        run = interleave or wi["kernel"].shape[-1]
        if run % BLOCK:
            raise CheckpointError(
                f"Gate and up would be in runs of {run} rows, and so share blocks of {BLOCK}. "
                "Export to a family that keeps them apart."
            )
        both["kernel_scale"] = pack(wi["kernel_scale"], run // BLOCK)
    return both


def _linear(parameters: Mapping[str, Tensor], name: str, contract: int | None) -> dict[str, Tensor]:
    if odd := sorted((parameters.keys() - {"bias", "kernel_scale"}) ^ {"kernel"}):
        raise CheckpointError(
            f"{name} {'has' if odd[0] in parameters else 'lacks'} {odd[0]}. Pass a kernel, with "
            "its bias and scale if it has them. Adapters go through to_peft."
        )
    kernel = parameters["kernel"]
    if kernel.dtype == E2M1:
        raise CheckpointError(
            f"{name} is in 4 bits, in which only experts are written. Export its kernel times its "
            "scales: shardmap.Quantized(kernel, kernel_scale).dequantize()."
        )
    contract = 1 if contract is None and kernel.ndim == 2 else contract
    if contract not in range(1, kernel.ndim):
        raise CheckpointError(
            f"{name} has a kernel of shape {kernel.shape}, and contract is {contract}. Pass "
            "contract, the number of its leading axes that are inputs. For stacked layers, pass "
            "layer_axis."
        )
    ins, outs = kernel.shape[:contract], kernel.shape[contract:]
    tensors: dict[str, Tensor] = {f"{name}.weight": kernel.reshape(math.prod(ins), -1).T}
    if (bias := parameters.get("bias")) is not None:
        if bias.shape != outs:
            raise CheckpointError(
                f"{name} has a bias of shape {bias.shape}, but with contract={contract} the "
                f"kernel's outputs are {outs}. Check contract."
            )
        tensors[f"{name}.bias"] = bias.ravel()
    if (scale := parameters.get("kernel_scale")) is not None:
        suffix, flat = _flat_scale(to_host(scale), ins, outs)
        tensors[f"{name}.weight{suffix}"] = flat.T
    return tensors


def _flat_scale(
    scale: np.ndarray, ins: tuple[int, ...], outs: tuple[int, ...]
) -> tuple[str, np.ndarray]:
    """The end of its name, and the scale as `[in, out]`: one for each block, or each output."""
    flat = scale.reshape(math.prod(scale.shape[: len(ins)]), -1)
    if scale.shape != scale_side(ins) + scale_side(outs):
        return SCALE, flat
    rows, columns = (BLOCK if len(side) > 1 else 1 for side in (ins, outs))
    by_block = flat[::rows, ::columns]
    # With one block of inputs and several axes of outputs, the two have the same shape.
    if len(flat) == 1 and (by_block.repeat(columns, 1)[:, : flat.size] != flat).any():
        return SCALE, flat
    return SCALE_INV, by_block


def _expect_described(tensors: Mapping[str, Tensor], config: Mapping[str, object]) -> None:
    """transformers would look for other names than these, and draw what it does not find."""
    for settings in quantization_configs(config):
        method = settings.get("quant_method")
        for name in tensors:
            if method == "mxfp4" and name.endswith("experts.down_proj"):
                fix = "It is no longer in MXFP4: leave quantization_config out"
            elif method == "compressed-tensors" and name.endswith(SCALE_INV):
                fix = "Pass base to to_hf, for that format's names"
            else:
                continue
            raise CheckpointError(
                f"config has quant_method={method!r}, and there is {name!r}. {fix}."
            )


def save_hf(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, Tensor],
    config: Mapping[str, object],
    *,
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes config.json and safetensors files. The folder appears whole or not at all.

    With several processes, all call this, and the first one writes. If one fails, all raise.

    Args:
        folder: a new or empty folder.
        tensors: arrays by their Hugging Face names, as from `to_hf`.
        config: for config.json.
        shard_bytes: a new file starts after this many bytes. One file is in host memory at a time.
    """
    with failing_together():
        _expect_described(tensors, config)
        write_folder(folder, tensors, config, "config.json", "model", shard_bytes)
