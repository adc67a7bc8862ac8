"""Opens a Hugging Face model, by its name on the hub or from a folder."""

import bisect
import functools
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # It registers bfloat16 with NumPy, which safetensors needs.
import numpy as np
from huggingface_hub import errors, hf_hub_download
from safetensors import SafetensorError, safe_open

from ..kernels.files import FileError, read_json

_HUB_SECONDS = 10

# Hugging Face's names for activations, and ours.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu_exact",
    "gelu_python": "gelu_exact",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "sigmoid": "sigmoid",
    "linear": "linear",
}
# By `model_type`, what transformers takes when config.json names none, as a nested one often does.
_DEFAULT_ACTIVATIONS = {
    "gelu_tanh": "gemma gemma2 gemma3 gemma3_text gemma3n_text",
    "silu": "llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe phi3 granite granitemoe "
    "deepseek_v2 deepseek_v3",
}
# The types that safetensors cannot hand to NumPy.
_EIGHT_BITS = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}
_OTHER_TYPES = {"BOOL", "C64", *(f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64))}
_FLOATS = ("F64", "F32", "F16", "BF16")


class CheckpointError(FileError):
    """A checkpoint is missing, damaged, or not what was asked for."""


class HubUnreachableError(CheckpointError):
    """The hub cannot be reached, and the file is not in the local cache."""


class Model:
    """A model's config and safetensors files. From the hub, files are fetched as they are used."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        config: str = "config.json",
        weights: str = "model.safetensors",
    ) -> None:
        self.source, self._config_name, self._weights_name = os.fspath(source), config, weights
        folder = Path(self.source).expanduser()
        self._folder = folder if folder.is_dir() else None
        is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.\-]*(/\w[\w.\-]*)?", source)
        if self._folder is None and (folder.exists() or not is_name):
            raise CheckpointError(
                f"{self.source!r} is neither a folder nor a name on the hub. Pass the folder that "
                f"holds {config}, or a name such as 'google/flan-t5-small'."
            )
        # Even a cached file costs a request.
        self._downloaded: dict[str, Path | CheckpointError | None] = {}
        self.config = read_json(self.file(config), CheckpointError)
        self._headers: dict[str, tuple[int, dict[str, Any]]] = {}
        self._opened: dict[str, Any] = {}  # Opening a file reads the names of all its tensors.

    @property
    def activation(self) -> str:
        return activation_of(self.config)

    @functools.cached_property
    def tensors(self) -> dict[str, str]:
        """The file that holds each tensor. As in transformers, one whole file beats an index."""
        whole = self._weights_name
        if not self._find(whole, optional=True) and (
            index := self._find(f"{whole}.index.json", optional=True)
        ):
            return _weight_map(index)
        return dict.fromkeys(self._open(whole).keys(), whole)

    @functools.cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.tensors)

    def under(self, module: str) -> list[str]:
        """The tensors of a module and its submodules, found without going through the rest."""
        names, prefix = self._sorted_names, f"{module}."
        rest = (names[i] for i in range(bisect.bisect_left(names, prefix), len(names)))
        return list(itertools.takewhile(lambda name: name.startswith(prefix), rest))

    def tensor(self, name: str) -> Any:
        """`any_tensor`, of a type that needs no scale."""
        view = self.any_tensor(name)
        if view.get_dtype() not in _FLOATS:
            raise CheckpointError(
                f"Tensor {name!r} has type {view.get_dtype()}. Use the model's bf16, f16 or f32 "
                "checkpoint. Of quantised weights, HfCheckpoint reads fp8 with a weight_scale_inv."
            )
        return view

    def any_tensor(self, name: str) -> Any:
        """A lazy view, with `get_shape()` and `get_dtype()`. Indexing it reads only that part."""
        if name not in self.tensors:
            raise CheckpointError(f"{self.source} has no tensor {name!r}. Check the layer's name.")
        try:
            view = self._open(self.tensors[name]).get_slice(name)
        except SafetensorError as error:
            raise CheckpointError(
                f"{self.tensors[name]} in {self.source} lacks {name!r}, which the index puts "
                "there. Download the model again."
            ) from error
        if view.get_dtype() in _EIGHT_BITS:
            return _Mapped(view, self.file(self.tensors[name]), self._offset(name))
        if view.get_dtype() not in {*_FLOATS, *_OTHER_TYPES}:
            raise CheckpointError(
                f"Tensor {name!r} has type {view.get_dtype()}, which is not read."
            )
        return view

    def _offset(self, name: str) -> int:
        """Where a tensor starts in its file, whose header `safe_open` has checked."""
        file = self.tensors[name]
        if file not in self._headers:
            with self.file(file).open("rb") as opened:
                length = int.from_bytes(opened.read(8), "little")
                self._headers[file] = 8 + length, json.loads(opened.read(length))
        start, header = self._headers[file]
        return start + header[name]["data_offsets"][0]

    def _open(self, name: str) -> Any:
        path = self.file(name)
        try:
            if name not in self._opened:
                self._opened[name] = safe_open(path, framework="numpy")
            return self._opened[name]
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{name} in {self.source} is damaged or cut off ({error}). Download it again."
            ) from error

    def file(self, name: str) -> Path:
        if path := self._find(name):
            return path
        raise CheckpointError(
            f"{self.source} has no {name}. Pass one that is saved as {self._config_name} and "
            "safetensors weights."
        )

    def _find(self, name: str, optional: bool = False) -> Path | None:
        """With `optional`, a hub that fails to serve the file is as one that lacks it."""
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        if name not in self._downloaded:
            try:
                self._downloaded[name] = _download(self.source, name)
            except CheckpointError as error:
                self._downloaded[name] = error
        found = self._downloaded[name]
        if not isinstance(found, CheckpointError):
            return found
        if optional:
            return None
        del self._downloaded[name]  # The next use tries again.
        raise found


class _Mapped:
    """A view of an 8-bit tensor, straight from its file."""

    def __init__(self, view: Any, path: Path, offset: int) -> None:
        self.get_shape, self.get_dtype = view.get_shape, view.get_dtype
        self._path, self._offset = path, offset

    def __getitem__(self, index: Any) -> np.ndarray:
        mapped = np.memmap(self._path, np.uint8, "r", self._offset, tuple(self.get_shape()))
        return np.array(mapped[index]).view(_EIGHT_BITS[self.get_dtype()])


def _download(model: str, name: str) -> Path | None:
    try:
        return Path(hf_hub_download(model, name, etag_timeout=_HUB_SECONDS))
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status not in (401, 403, 404):
            raise HubUnreachableError(
                f"The Hugging Face hub cannot be reached, and {name} of {model} is not cached."
            ) from error
        refusal: Exception = error
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        refusal = error
    raise CheckpointError(
        f"The hub does not serve {name} of {model!r}, and there is no such folder. Check the "
        "name, or log in with `hf auth login` if the model is gated."
    ) from refusal


def _weight_map(index: Path) -> dict[str, str]:
    files = read_json(index, CheckpointError).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(file, str) and Path(file).name == file for file in files.values()
    ):
        raise CheckpointError(
            f"{index} needs a weight_map from tensor names to files in its own folder."
        )
    return files


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model nests its language model's config."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def activation_of(config: dict[str, Any]) -> str:
    """Our name for the activation in a config.json."""
    outer, config = config.get("model_type"), text_config(config)
    keys = ("hidden_activation", "hidden_act", "dense_act_fn", "feed_forward_proj")
    key = next((key for key in keys if config.get(key)), None)
    if key is None:
        for default, families in _DEFAULT_ACTIVATIONS.items():
            if config.get("model_type", outer) in families.split():
                return default
        raise CheckpointError(f"config.json names no activation. Give it one of {', '.join(keys)}.")
    name = str(config[key])
    # T5's "gated-gelu" and the first Gemma's "gelu" both stand for the tanh form.
    if name == "gated-gelu" or (name, key, config.get("model_type")) == (
        "gelu",
        "hidden_act",
        "gemma",
    ):
        return "gelu_tanh"
    if (ours := _ACTIVATIONS.get(name.removeprefix("gated-"))) is None:
        raise CheckpointError(
            f"config.json has {key}={name!r}, an unknown activation. The known ones are "
            f"{', '.join(_ACTIVATIONS)}."
        )
    return ours
