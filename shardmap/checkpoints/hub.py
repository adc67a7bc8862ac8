"""Opens a Hugging Face model, by its name on the hub or from a folder."""

import os
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # noqa: F401  Registers bfloat16 with NumPy, which safetensors needs.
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


class CheckpointError(FileError):
    """A checkpoint is missing, damaged, or not what was asked for."""


class HubUnreachableError(CheckpointError):
    """The hub cannot be reached, and the file is not in the local cache."""


class Model:
    """A model's config and safetensors files. From the hub, files are fetched as they are used."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = os.fspath(source)
        folder = Path(self.source).expanduser()
        self._folder = folder if folder.is_dir() else None
        is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.\-]*(/\w[\w.\-]*)?", source)
        if self._folder is None and (folder.exists() or not is_name):
            raise CheckpointError(
                f"{self.source!r} is neither a folder nor a name on the hub. Pass the folder that "
                "holds config.json, or a name such as 'google/flan-t5-small'."
            )
        self._downloaded: dict[str, Path | None] = {}  # Even a cached file costs a request.
        self.config = read_json(self.file("config.json"), CheckpointError)
        self._files: dict[str, str] | None = None
        self._opened: dict[str, Any] = {}  # Opening a file reads the names of all its tensors.

    @property
    def activation(self) -> str:
        return activation_of(self.config)

    @property
    def tensors(self) -> dict[str, str]:
        """The file that holds each tensor."""
        if self._files is None:
            if index := self._find("model.safetensors.index.json"):
                self._files = _weight_map(index)
            else:
                names = self._open("model.safetensors").keys()
                self._files = dict.fromkeys(names, "model.safetensors")
        return self._files

    def tensor(self, name: str) -> Any:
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
        if view.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise CheckpointError(
                f"Tensor {name!r} has type {view.get_dtype()}. Quantised weights need scales, "
                "which are not supported. Use the model's bf16, f16 or f32 checkpoint."
            )
        return view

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
            f"{self.source} has no {name}. Pass a model that is saved with a config.json and "
            "safetensors weights."
        )

    def _find(self, name: str) -> Path | None:
        if self._folder is None:
            if name not in self._downloaded:
                self._downloaded[name] = _download(self.source, name)
            return self._downloaded[name]
        return self._folder / name if (self._folder / name).is_file() else None


def _download(model: str, name: str) -> Path | None:
    try:
        return Path(hf_hub_download(model, name, etag_timeout=_HUB_SECONDS))
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status not in (401, 403, 404):
            if name.endswith(".index.json"):
                return None  # The cache may hold the single file.
            raise HubUnreachableError(
                f"The Hugging Face hub cannot be reached, and {name} of {model} is not cached."
            ) from error
        refusal: Exception = error
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        refusal = error
    if name.endswith(".index.json"):
        return None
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
    config = text_config(config)
    keys = ("hidden_activation", "hidden_act", "dense_act_fn", "feed_forward_proj")
    key = next((key for key in keys if config.get(key)), None)
    if key is None:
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
