"""A Hugging Face model's config, and the tensors in its safetensors files."""

import functools
import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..kernels.files import read_json
from .errors import CheckpointError
from .names import names_under
from .sources import Source
from .views import FLOATS, TYPES, Mapped


class Model:
    """A model's config and safetensors files. From the hub, files are fetched as they are used."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        config: str = "config.json",
        weights: str = "model.safetensors",
    ) -> None:
        files = Source(source, config)
        self.source, self.file, self._find = files.name, files.file, files.find
        self.config = read_json(self.file(config), CheckpointError)
        self._weights_name = weights
        self._headers: dict[str, dict[str, Mapped]] = {}

    @functools.cached_property
    def tensors(self) -> dict[str, str]:
        """The file that holds each tensor. As in transformers, a single file beats an index."""
        whole, index = self._weights_name, f"{self._weights_name}.index.json"
        if not self._find(whole, optional=True) and self._find(index, optional=True):
            return _weight_map(self.file(index))
        return dict.fromkeys(self._header(whole), whole)

    @functools.cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.tensors)

    def under(self, module: str) -> list[str]:
        """The tensors of a module and its submodules."""
        return names_under(module, self._sorted_names)

    def tensor(self, name: str) -> Mapped:
        """`any_tensor`, of a type that needs no scale."""
        view = self.any_tensor(name)
        if view.dtype not in FLOATS:
            raise CheckpointError(
                f"Tensor {name!r} has type {view.dtype}. Use the model's bf16, f16 or f32 "
                "checkpoint. Of quantised weights, HfCheckpoint reads fp8 with its scales."
            )
        return view

    def any_tensor(self, name: str) -> Mapped:
        """A lazy view of a tensor of any type that can be read."""
        if name not in self.tensors:
            module = name.rpartition(".")[0]
            packed = [t for t in self.under(module) if t.endswith((".qweight", ".weight_packed"))]
            advice = "Check the layer's name."
            if packed:
                advice = f"{packed[0]!r} is in a packed format. Use the model's bf16 checkpoint."
            raise CheckpointError(f"{self.source} has no tensor {name!r}. {advice}")
        if (view := self._header(self.tensors[name]).get(name)) is None:
            raise CheckpointError(
                f"{self.tensors[name]} in {self.source} lacks {name!r}, which the index puts "
                "there. Download the model again."
            )
        if view.dtype not in TYPES:
            raise CheckpointError(f"Tensor {name!r} has type {view.dtype}, which is not read.")
        return view

    def shape(self, name: str) -> tuple[int, ...]:
        return self.any_tensor(name).shape

    def _header(self, file: str) -> dict[str, Mapped]:
        if file not in self._headers:
            try:
                self._headers[file] = _tensors_in(self.file(file))
            except (SafetensorError, OSError) as error:
                raise CheckpointError(
                    f"{file} in {self.source} is damaged or cut off ({error}). Download it again."
                ) from error
        return self._headers[file]


def _tensors_in(path: Path) -> dict[str, Mapped]:
    """safetensors checks the header, but gives no offsets, and cannot hand fp8 to NumPy."""
    with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118
    return {
        name: Mapped(
            path, 8 + length + each["data_offsets"][0], tuple(each["shape"]), each["dtype"]
        )
        for name, each in entries.items()
    }


def _weight_map(index: Path) -> dict[str, str]:
    files = read_json(index, CheckpointError).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(file, str) and Path(file).name == file for file in files.values()
    ):
        raise CheckpointError(
            f"{index} needs a weight_map from tensor names to files in its own folder."
        )
    return files
