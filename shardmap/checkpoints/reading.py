"""Puts a file's tensors on a mesh. Each device reads only its own slice."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from ..comm import meshes
from ..specs import make_spec
from .hf_layouts import SCALE, expect_tensor
from .hub import CheckpointError, Model

type Index = tuple[slice, ...]

_TYPES = ("bfloat16", "float16", "float32", "float64")


class Reader:
    """What a model's checkpoint and an adapter's have in common."""

    def __init__(self, model: Model, mesh: Mesh | None, dtype: DTypeLike | None) -> None:
        if dtype is not None and not any(dtype == jnp.dtype(name) for name in _TYPES):
            raise CheckpointError(
                f"dtype is {dtype!r}. Use one of {', '.join(_TYPES)}: a cast to integers or to 8 "
                "bits would need scales, as shardmap.quantize makes."
            )
        self._model, self._mesh, self._dtype = model, mesh, dtype

    @property
    def config(self) -> dict[str, Any]:
        """Its JSON config."""
        return self._model.config

    def array(self, name: str, spec: P | None = None) -> Array:
        """Any tensor, as it is stored. `dtype` applies to floats of 16 bits or more."""
        view = self._model.any_tensor(name)

        def read(index: Index) -> np.ndarray:
            found = view[index]
            held = jax.dtypes.canonicalize_dtype(found.dtype)
            if found.dtype.kind in "iu" and (found.astype(held) != found).any():
                raise CheckpointError(
                    f"Tensor {name!r} has values that {held} cannot hold. Set jax_enable_x64."
                )
            return found

        if 0 in (shape := tuple(view.get_shape())):
            raise CheckpointError(f"Tensor {name!r} has shape {shape}, and so nothing to read.")
        return self._place(shape, spec or P(), read)

    def _concrete_mesh(self) -> Mesh:
        return self._mesh or jax.sharding.get_mesh()

    def _spec(self, specs: Any, kind: type, name: str, shape: tuple[int, ...]) -> P:
        return make_spec(meshes.stored_layout(specs, kind, name, shape, self._concrete_mesh()))

    def _weight(self, name: str) -> Any:
        """A view of a weight, which may be in 8 bits only if it has a scale."""
        model = self._model
        return model.any_tensor(name) if name + SCALE in model.tensors else model.tensor(name)

    def _matrix(self, name: str, ins: tuple[int, ...], outs: tuple[int, ...], spec: P) -> Array:
        """An `[out, in]` tensor as `[*ins, *outs]`."""
        expect_tensor(self._model, name, (math.prod(outs), math.prod(ins)))
        view = self._weight(name)

        def read(index: Index) -> np.ndarray:
            # A slice of the first axis of each side is one range of the file's rows or columns.
            sides = [(index[: len(ins)], ins), (index[len(ins) :], outs)]
            columns, rows = (
                slice(i[0].start * math.prod(s[1:]), i[0].stop * math.prod(s[1:])) for i, s in sides
            )
            block = view[rows, columns].T.reshape(
                index[0].stop - index[0].start, *ins[1:], -1, *outs[1:]
            )
            return block[
                tuple(slice(None) if dim in (0, len(ins)) else i for dim, i in enumerate(index))
            ]

        return self._place(ins + outs, spec, read)

    def _place(
        self,
        shape: tuple[int, ...],
        spec: P,
        read: Callable[[Index], np.ndarray],
        cast: bool = True,
    ) -> Array:
        def shard(index: Index | None) -> np.ndarray:
            bounded = tuple(
                slice(*i.indices(n)[:2]) for i, n in zip(index or (), shape, strict=True)
            )
            found = read(bounded)
            is_wide = found.dtype.name in _TYPES
            return np.asarray(found, self._dtype if cast and is_wide else None, order="C")

        mesh = self._concrete_mesh()
        if mesh.empty:
            return jax.device_put(shard((slice(None),) * len(shape)))
        return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), shard)
