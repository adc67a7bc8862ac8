"""Writes parameters as a Hugging Face checkpoint."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from jax.experimental import multihost_utils
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ..layers.scales import BLOCK
from .folders import drafting
from .hf_experts import MOE_FAMILIES, StoredMoe
from .hf_layouts import FAMILIES, SCALE
from .hub import CheckpointError
from .packing import fuse, pack, split


def to_hf(
    parameters: Mapping[str, Any],
    name: str,
    family: str = "llama",
    *,
    contract: int | None = None,
    interleave: int | None = None,
    layer_axis: int | None = None,
) -> dict[str, Any]:
    """The tensors of one gated `Mlp`, `Moe` or `Linear`, under their Hugging Face names.

    Args:
        parameters: the layer's tree.
        name: the module's name, such as `"model.layers.0.mlp"`.
        family: for an MLP, `"llama"` (Gemma's too), `"t5"` or `"phi3"`. For experts,
            `"mixtral"`, `"qwen3_moe"`, `"deepseek_v3"` or `"granite"`.
        contract: for a `Linear` whose kernel is not a matrix, how many leading axes are inputs.
        interleave: for `"phi3"`, alternates gate and up in blocks of this size.
        layer_axis: for stacked layers, the axis that counts them. `name` then has `{}` where a
            layer's number goes.
    """
    parameters = unboxed(parameters)
    if layer_axis is not None:
        options: dict[str, Any] = {"contract": contract, "interleave": interleave}
        layers = unstacked(parameters, name, layer_axis)
        return {k: v for layer in layers for k, v in to_hf(*layer, family, **options).items()}
    known = MOE_FAMILIES if "gate" in parameters else FAMILIES
    if family not in known:
        raise CheckpointError(f"family={family!r} is unknown. Use one of {', '.join(known)}.")
    if interleave is not None and family != "phi3":
        raise CheckpointError(f"interleave is given, but {family!r} keeps gate and up apart.")
    if family in MOE_FAMILIES:
        return _experts(parameters, StoredMoe(name, family))
    if "kernel" in parameters:
        return _linear(parameters, name, contract)

    modules = fuse(parameters)
    if modules.keys() != {"wi", "wo"}:
        raise CheckpointError(
            f"parameters has the modules {list(parameters)}. Pass just an MLP's wi and wo: a norm "
            "goes under its own name."
        )
    expect_one_layer(modules["wo"].get("kernel"))
    apart = split(modules)
    if family == "phi3":
        both = {leaf: pack(array, interleave) for leaf, array in _but_scale(modules["wi"]).items()}
        if (scale := modules["wi"].get("kernel_scale")) is not None:
            if (run := interleave or modules["wi"]["kernel"].shape[-1]) % BLOCK:
                raise CheckpointError(
                    f"Gate and up would be in runs of {run} rows, and so share blocks of {BLOCK}. "
                    "Export to a family that keeps them apart."
                )
            both["kernel_scale"] = pack(scale, run // BLOCK)
        apart |= {"wi_0": both, "wi_1": both}
    return {
        key: tensor
        for module, ours in zip(FAMILIES[family], ("wi_0", "wi_1", "wo"), strict=True)
        for key, tensor in _linear(apart[ours], f"{name}.{module}", None).items()
    }


def _but_scale(module: Mapping[str, Any]) -> dict[str, Any]:
    return {leaf: array for leaf, array in module.items() if leaf != "kernel_scale"}


def unboxed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Plain dicts of arrays, without Linen's boxes and without entries that are None."""
    return {
        key: unboxed(value)
        if isinstance(value, Mapping)
        else value.value
        if hasattr(value, "unbox")
        else value
        for key, value in parameters.items()
        if value is not None
    }


def unstacked(parameters: dict[str, Any], name: str, axis: int) -> list[tuple[dict[str, Any], str]]:
    """Each layer's tree, on the host, and its name."""
    counts = {leaf.shape[axis:][:1] for leaf in jax.tree.leaves(parameters)}
    if "{}" not in name or axis < 0 or len(counts) != 1 or () in counts:
        raise CheckpointError(
            f"layer_axis is {axis}, so every array needs one size on that axis, from 0 up, and "
            f"name needs {{}} for the layer's number. They have {sorted(counts)} and {name!r}."
        )
    on_host = jax.tree.map(to_host, parameters)
    return [
        (jax.tree.map(lambda x, i=i: x.take(i, axis), on_host), name.replace("{}", str(i)))
        for i in range(counts.pop()[0])
    ]


def expect_one_layer(matrix: Any) -> None:
    if matrix is not None and matrix.ndim != 2:
        raise CheckpointError(
            f"wo holds an array of shape {matrix.shape}, not a matrix. For stacked layers, pass "
            "layer_axis, which is 1 in MaxText, and put {} in the name for the layer's number."
        )


def _linear(parameters: Mapping[str, Any], name: str, contract: int | None) -> dict[str, Any]:
    if odd := sorted(parameters.keys() - {"bias", "kernel_scale"} ^ {"kernel"}):
        raise CheckpointError(
            f"{name} {'has' if odd[0] in parameters else 'lacks'} {odd[0]}. Pass a kernel, with "
            "its bias and scale if it has them. Adapters go through to_peft."
        )
    kernel, bias, scale = map(parameters.get, ("kernel", "bias", "kernel_scale"))
    assert kernel is not None
    contract = 1 if contract is None and kernel.ndim == 2 else contract
    if contract not in range(1, kernel.ndim):
        raise CheckpointError(
            f"{name} has a kernel of shape {kernel.shape}, and contract is {contract}. Pass "
            "contract, the number of its leading axes that are inputs. For stacked layers, pass "
            "layer_axis."
        )
    ins, outs = kernel.shape[:contract], kernel.shape[contract:]
    tensors = {f"{name}.weight": kernel.reshape(math.prod(ins), -1).T}
    if bias is not None:
        if bias.shape != outs:
            raise CheckpointError(
                f"{name} has a bias of shape {bias.shape}, but with contract={contract} the "
                f"kernel's outputs are {outs}. Check contract."
            )
        tensors[f"{name}.bias"] = bias.ravel()
    if scale is not None:
        steps = tuple(slice(None, None, BLOCK if len(side) > 1 else 1) for side in (ins, outs))
        flat = to_host(scale).reshape(math.prod(scale.shape[:contract]), -1)
        tensors[f"{name}.weight{SCALE}"] = flat[steps].T
    return tensors


def _experts(parameters: Mapping[str, Any], stored: StoredMoe) -> dict[str, Any]:
    router, is_deepseek = parameters["gate"], bool(stored.selection_bias)
    first = ("wi",) if "wi" in parameters else ("wi_0", "wi_1")
    have = {*parameters, *(f"gate/{key}" for key in router)}
    scaled = "wo_scale" in have and not stored.stacked
    wanted = {"gate", "gate/kernel", *first, "wo", *["gate/bias"] * is_deepseek}
    wanted |= {f"{key}_scale" for key in (*first, "wo") if scaled}
    if odd := sorted((have ^ wanted) - ({"shared_experts"} if is_deepseek else set())):
        raise CheckpointError(
            f"parameters {'has' if odd[0] in have else 'lacks'} {odd[0]}, unlike a "
            f"{stored.family} layer. Pass the family that the layer was built as."
        )
    wo = parameters["wo"]
    (e, f, d), shapes = (*wo.shape, 0, 0)[:3], [parameters[key].shape for key in first]
    if wo.ndim != 3 or set(shapes) != {(e, d, 2 * f // len(first))}:
        raise CheckpointError(
            f"parameters has {first[0]} of shape {shapes[0]} and wo of {wo.shape}. Pass one layer "
            "of gated experts, or for stacked ones, layer_axis."
        )
    tensors = {stored.router: router["kernel"].T}
    if stored.selection_bias:
        tensors[stored.selection_bias] = router["bias"]
    if "shared_experts" in have:
        tensors |= to_hf(parameters["shared_experts"], f"{stored.prefix}.shared_experts")
    for ours, theirs in {"": "", "_scale": SCALE}.items() if scaled else [("", "")]:
        # On the host, since a sharded axis cannot be indexed or joined to another.
        wi = np.concatenate([to_host(parameters[key + ours]) for key in first], 2)
        wo = to_host(parameters["wo" + ours])
        if stored.stacked:
            return tensors | {stored.name(0, 0): wi.mT, stored.name(0, 2): wo.mT}
        for part, array in enumerate((*np.split(wi, 2, 2), wo)):
            tensors |= {stored.name(i, part) + theirs: matrix.T for i, matrix in enumerate(array)}
    return tensors


def save_hf(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    config: Mapping[str, Any],
    *,
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes config.json and safetensors files. The folder appears whole or not at all.

    With several processes, all call this, and the first one writes.

    Args:
        folder: a new or empty folder.
        tensors: arrays by their Hugging Face names, as from `to_hf`.
        config: for config.json.
        shard_bytes: a new file starts after this many bytes. One file is in host memory at a time.
    """
    write_folder(folder, tensors, config, "config.json", "model", shard_bytes)


def write_folder(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    config: Mapping[str, Any],
    config_name: str,
    stem: str,
    shard_bytes: int,
) -> None:
    folder, writes = Path(path).expanduser().resolve(), jax.process_index() == 0
    try:
        config_text = json.dumps(dict(config), indent=2) + "\n"
        taken = writes and folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    except (TypeError, OSError) as error:
        raise CheckpointError(f"{folder} cannot be written ({error}). Nothing was left.") from error
    if (
        multihost_utils.broadcast_one_to_all(np.asarray(taken))
        if jax.process_count() > 1
        else taken
    ):
        raise CheckpointError(f"{folder} is not an empty folder. Export to a new one.")
    shards = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=shard_bytes,
    )
    try:
        with drafting(folder, config_name) if writes else contextlib.nullcontext() as draft:
            for file, names in (shards.filename_to_tensors or {f"{stem}.safetensors": []}).items():
                on_host = {name: to_host(tensors[name]) for name in names}
                if draft:
                    save_file(on_host, draft / file, metadata={"format": "pt"})
            if draft and shards.is_sharded:
                index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
                text = json.dumps(index, indent=2) + "\n"
                (draft / f"{stem}.safetensors.index.json").write_text(text)
            if draft:
                (draft / config_name).write_text(config_text)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{folder} cannot be written ({error}). Nothing was left.") from error
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("shardmap.save_hf")


def to_host(tensor: Any) -> np.ndarray:
    if isinstance(tensor, jax.Array) and not tensor.is_fully_addressable:
        tensor = multihost_utils.process_allgather(tensor, tiled=True)
    # safetensors writes an array's memory as it lies, whatever its strides.
    return np.asarray(tensor, order="C")
