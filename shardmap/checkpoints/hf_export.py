"""Writes parameters as a Hugging Face checkpoint."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from jax.experimental import multihost_utils
from safetensors import SafetensorError
from safetensors.numpy import save_file

from .hf_experts import MOE_FAMILIES, StoredMoe
from .hf_layouts import FAMILIES
from .hub import CheckpointError
from .packing import fuse, pack, split


def to_hf(
    parameters: Mapping[str, Any],
    name: str,
    family: str = "llama",
    *,
    contract: int = 1,
    interleave: int | None = None,
) -> dict[str, Any]:
    """The tensors of one gated `Mlp`, `Moe` or `Linear`, under their Hugging Face names.

    Args:
        parameters: the layer's tree.
        name: the module's name, such as `"model.layers.0.mlp"`.
        family: for an MLP, `"llama"` (Gemma's too), `"t5"` or `"phi3"`. For experts,
            `"mixtral"`, `"qwen3_moe"`, `"deepseek_v3"` or `"granite"`.
        contract: for a `Linear`, how many leading axes of its kernel are inputs.
        interleave: for `"phi3"`, alternates gate and up in blocks of this size.
    """
    known = MOE_FAMILIES if "gate" in parameters else FAMILIES
    if family not in known:
        raise CheckpointError(f"family={family!r} is unknown. Use one of {', '.join(known)}.")
    if interleave is not None and family != "phi3":
        raise CheckpointError(f"interleave is given, but {family!r} keeps gate and up apart.")
    parameters = jax.tree.map(
        lambda x: getattr(x, "value", x), parameters, is_leaf=lambda x: hasattr(x, "unbox")
    )
    if family in MOE_FAMILIES:
        return _experts(parameters, StoredMoe(name, family))
    if "kernel" in parameters:
        kernel = parameters["kernel"]
        tensors = {f"{name}.weight": kernel.reshape(math.prod(kernel.shape[:contract]), -1).T}
        if parameters.get("bias") is not None:
            tensors[f"{name}.bias"] = parameters["bias"].ravel()
        return tensors

    modules = fuse(parameters)
    if modules.keys() != {"wi", "wo"}:
        raise CheckpointError(
            f"parameters has the modules {list(parameters)}. Pass just an MLP's wi and wo: a norm "
            "goes under its own name."
        )
    apart = split(modules)
    if family == "phi3":
        both = {leaf: pack(array, interleave) for leaf, array in modules["wi"].items()}
        apart |= {"wi_0": both, "wi_1": both}
    return {
        key: tensor
        for module, ours in zip(FAMILIES[family], ("wi_0", "wi_1", "wo"), strict=True)
        for key, tensor in to_hf(apart[ours], f"{name}.{module}").items()
    }


def _experts(parameters: Mapping[str, Any], stored: StoredMoe) -> dict[str, Any]:
    router, is_deepseek = parameters["gate"], bool(stored.selection_bias)
    first = ("wi",) if "wi" in parameters else ("wi_0", "wi_1")
    have = {key for key, value in parameters.items() if value is not None}
    have |= {f"gate/{key}" for key, value in router.items() if value is not None}
    wanted = {"gate", "gate/kernel", *first, "wo", *["gate/bias"] * is_deepseek}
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
            "of gated experts."
        )
    tensors = {stored.router: router["kernel"].T}
    if stored.selection_bias:
        tensors[stored.selection_bias] = router["bias"]
    if "shared_experts" in have:
        tensors |= to_hf(parameters["shared_experts"], f"{stored.prefix}.shared_experts")
    # On the host, since a sharded axis cannot be indexed or joined to another.
    wi, wo = np.concatenate([_to_host(parameters[key]) for key in first], 2), _to_host(wo)
    if stored.stacked:
        return tensors | {stored.name(0, 0): wi.mT, stored.name(0, 2): wo.mT}
    for part, array in enumerate((*np.split(wi, 2, 2), wo)):
        tensors |= {stored.name(expert, part): matrix.T for expert, matrix in enumerate(array)}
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
    folder, writes = Path(folder).resolve(), jax.process_index() == 0
    taken = writes and folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    if (
        multihost_utils.broadcast_one_to_all(np.asarray(taken))
        if jax.process_count() > 1
        else taken
    ):
        raise CheckpointError(f"{folder} is not an empty folder. Export to a new one.")
    shards = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    draft = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        if writes:
            draft.mkdir(parents=True)
            (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for file, names in (shards.filename_to_tensors or {"model.safetensors": []}).items():
            on_host = {name: _to_host(tensors[name]) for name in names}
            if writes:
                save_file(on_host, draft / file, metadata={"format": "pt"})
        if writes and shards.is_sharded:
            index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
            (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
        if writes:
            draft.replace(folder)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{folder} cannot be written ({error}). Nothing was left.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("shardmap.save_hf")


def _to_host(tensor: Any) -> np.ndarray:
    if isinstance(tensor, jax.Array) and not tensor.is_fully_addressable:
        tensor = multihost_utils.process_allgather(tensor, tiled=True)
    # safetensors writes an array's memory as it lies, whatever its strides.
    return np.asarray(tensor, order="C")
