"""Puts a file's tensors on a mesh. Each device reads only its own slice."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from ..comm import meshes
from ..layers.base import Shape
from ..layers.scales import BLOCK, ScalePer, scale_side
from ..specs import AnySpecs, make_spec
from .errors import CheckpointError
from .hub import Model
from .tensor_checks import Scales, expect_tensor, scale_of
from .views import Index, Mapped, Read, dequantized

_TYPES = ("bfloat16", "float16", "float32", "float64")


@dataclasses.dataclass(frozen=True)
class Loader:
    """A model's tensors, and the mesh and type to load them in."""

    model: Model
    given_mesh: Mesh | None
    dtype: DTypeLike | None
    dequantize: bool = False

    def __post_init__(self) -> None:
        if self.dtype is not None and not any(self.dtype == jnp.dtype(name) for name in _TYPES):
            raise CheckpointError(
                f"dtype is {self.dtype!r}. Use one of {', '.join(_TYPES)}: a cast to integers or "
                "to 8 bits would need scales, as shardmap.quantize makes."
            )

    @property
    def mesh(self) -> Mesh:
        return self.given_mesh or jax.sharding.get_mesh()

    def spec(self, specs: AnySpecs | None, kind: type[AnySpecs], name: str, shape: Shape) -> P:
        return make_spec(meshes.stored_layout(specs, kind, name, shape, self.mesh))

    def kept(self, scales: Scales | None) -> Scales | None:
        """A layer's scales, if it stays in fp8."""
        return None if self.dequantize else scales

    def type_for(self, stored: np.ndarray) -> DTypeLike:
        return (
            self.dtype if self.dtype is not None and stored.dtype.name in _TYPES else stored.dtype
        )

    def expect_one_type(self, names: Sequence[str]) -> None:
        types = {self._values(name).dtype: repr(name) for name in names}
        if len(types) > 1 and self.dtype is None:
            raise CheckpointError(f"{' and '.join(types.values())} differ in type. Pass dtype.")

    def weight(self, name: str) -> Read:
        values = self._values(name)
        if self.dequantize and (scale := scale_of(self.model, name)):
            return functools.partial(dequantized, values, self.model.tensor(scale))
        return values.__getitem__

    def _values(self, name: str) -> Mapped:
        """A weight may be in 8 bits only if it has a scale."""
        model = self.model
        return model.any_tensor(name) if scale_of(model, name) else model.tensor(name)

    def array(self, name: str, spec: P | None = None) -> Array:
        view = self.model.any_tensor(name)

        def read(index: Index) -> np.ndarray:
            found = view[index]
            held = jax.dtypes.canonicalize_dtype(found.dtype)
            if found.dtype.kind in "iu" and (found.astype(held) != found).any():
                raise CheckpointError(
                    f"Tensor {name!r} has values that {held} cannot hold. Set jax_enable_x64."
                )
            return found

        if 0 in (shape := view.shape):
            raise CheckpointError(f"Tensor {name!r} has shape {shape}, and so nothing to read.")
        return self.place(shape, spec or P(), read)

    def matrix(self, name: str, ins: Shape, outs: Shape, spec: P) -> Array:
        """An `[out, in]` tensor as `[*ins, *outs]`."""
        expect_tensor(self.model, name, (math.prod(outs), math.prod(ins)))
        weight = self.weight(name)

        def read(index: Index) -> np.ndarray:
            (first_in, *other_ins), (first_out, *other_outs) = index[: len(ins)], index[len(ins) :]
            block = weight((_flat_range(first_out, outs), _flat_range(first_in, ins))).T
            block = block.reshape(first_in.stop - first_in.start, *ins[1:], -1, *outs[1:])
            return block[:, *other_ins, :, *other_outs]

        return self.place(ins + outs, spec, read)

    def scale(self, name: str, per: ScalePer, ins: Shape, outs: Shape) -> Array:
        """The scales of an `[out, in]` weight that is held as `[*ins, *outs]`, replicated."""
        scale = self.model.tensor(name)[:].T
        if per == "channel":
            scale = scale.reshape((1,) * len(ins) + outs)
        else:
            for axis, side in enumerate((ins, outs)):
                if len(side) > 1:
                    scale = scale.take(np.arange(math.prod(side)) // BLOCK, axis)
            scale = scale.reshape(scale_side(ins) + scale_side(outs))
        return self.place(scale.shape, P(), scale.__getitem__, np.float32)

    def place(self, shape: Shape, spec: P, read: Read, dtype: DTypeLike | None = None) -> Array:
        """`read` gives each shard. `dtype` is for an array that the loader's own must not cast."""

        def shard(index: Index | None) -> np.ndarray:
            bounded = (slice(*i.indices(n)[:2]) for i, n in zip(index or (), shape, strict=True))
            found = read(tuple(bounded))
            return np.asarray(found, self.type_for(found) if dtype is None else dtype, order="C")

        if self.mesh.empty:
            return jax.device_put(shard((slice(None),) * len(shape)))
        return jax.make_array_from_callback(shape, NamedSharding(self.mesh, spec), shard)


def _flat_range(first: slice, side: Shape) -> slice:
    """A slice of the first axis of one side is one range of the file's rows or columns."""
    inner = math.prod(side[1:])
    return slice(first.start * inner, first.stop * inner)


class Reader:
    """What a model's checkpoint and an adapter's have in common."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._model = loader, loader.model

    @property
    def config(self) -> dict[str, Any]:
        """Its JSON config."""
        return self._model.config

    @property
    def tensor_names(self) -> list[str]:
        """The names that `array` takes."""
        return list(self._model.tensors)

    def array(self, name: str, spec: P | None = None) -> Array:
        """Any tensor, as it is stored. `dtype` applies to floats of 16 bits or more."""
        return self._loader.array(name, spec)
