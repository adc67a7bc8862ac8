"""Reads a Hugging Face checkpoint onto a mesh. Each device reads only its own slice."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from ..comm import meshes
from ..layers.config import Features, sizes
from ..layers.moe_config import side_by_side
from ..specs import GemmSpecs, MlpSpecs, MoeSpecs, make_spec
from .hf_experts import StoredMoe, find_moes
from .hf_layouts import StoredMlp, expect_tensor, find_mlps
from .hub import CheckpointError, Model
from .packing import block_size, unpack

type Index = tuple[slice, ...]


class HfCheckpoint:
    """A model in safetensors, in one file or several, by its name on the hub or from a folder.

    Args:
        source: the name or the folder.
        mesh: where to put the arrays, by default the mesh of `jax.set_mesh`.
        dtype: the type to cast them to. By default they keep their own, bit for bit.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        mesh: Mesh | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._model, self._mesh, self._dtype = Model(source), mesh, dtype

    @property
    def config(self) -> dict[str, Any]:
        """Its config.json."""
        return self._model.config

    @property
    def activation(self) -> str:
        """Our name for the activation in its config.json."""
        return self._model.activation

    @property
    def mlps(self) -> list[str]:
        """The names of its gated MLPs, in layer order."""
        return [stored.prefix for stored in find_mlps(self._model)]

    def mlp(
        self,
        layer: int | str,
        specs: MlpSpecs | None = None,
        *,
        fused: bool = True,
        interleave: int | None = None,
    ) -> dict[str, dict[str, Array]]:
        """One MLP's parameters, in the tree of the `Mlp` layers, with biases if it has them.

        Args:
            layer: its place in `mlps`, or its name.
            specs: the layout to load into.
            fused: whether to give `wi`, or `wi_0` and `wi_1`.
            interleave: for a `gate_up_proj` whose gate and up alternate in blocks of this size.
        """
        stored, model = _pick(find_mlps(self._model), layer), self._model
        d, f = stored.widths(model)
        if interleave is not None and not stored.stacked:
            raise CheckpointError(
                f"interleave is given, but {stored.prefix} keeps gate and up apart."
            )
        block = block_size(interleave, f)
        wi, wo = (
            self._spec(specs, MlpSpecs, *of)
            for of in [("wi", (d, 2, f) if fused else (d, f)), ("wo", (f, d))]
        )

        def first(names: Sequence[str], front: tuple[int, ...], spec: P) -> list[Array]:
            """The arrays of wi's kernels, with `front` as `(D,)`, or of its biases."""
            views = [model.tensor(name) for name in names[:2]]
            if len({view.get_dtype() for view in views}) > 1 and self._dtype is None:
                raise CheckpointError(f"{names[0]!r} and {names[1]!r} differ in type. Pass dtype.")

            def half(part: int, index: Index) -> np.ndarray:
                start, stop, across = index[-1].start, index[-1].stop, index[: len(front)]
                if not stored.stacked:
                    return views[part][slice(start, stop), *across].T
                if block == f:
                    return views[part][slice(part * f + start, part * f + stop), *across].T
                low, high = start // block, -(-stop // block)
                rows = views[part][slice(2 * low * block, 2 * high * block), *across].T
                return unpack(rows, block)[..., part, start - low * block : stop - low * block]

            if fused:
                return [
                    self._place(
                        (*front, 2, f),
                        spec,
                        lambda i: np.stack([half(0, i), half(1, i)], -2)[..., i[-2], :],
                    )
                ]
            return [
                self._place((*front, f), spec, functools.partial(half, part)) for part in (0, 1)
            ]

        modules = ("wi",) if fused else ("wi_0", "wi_1")
        found = {
            name: {"kernel": a}
            for name, a in zip(modules, first(stored.names(), (d,), wi), strict=True)
        }
        found["wo"] = {"kernel": self._matrix(stored.names()[2], (f,), (d,), wo)}
        biases = stored.names("bias")
        if any(name in model.tensors for name in biases):
            for name in biases[:2]:
                expect_tensor(model, name, (2 * f if stored.stacked else f,))
            for name, bias in zip(modules, first(biases, (), P(*wi[1:])), strict=True):
                found[name]["bias"] = bias
            expect_tensor(model, biases[2], (d,))
            found["wo"]["bias"] = self.array(biases[2])
        return found

    @property
    def moes(self) -> list[str]:
        """The names of its layers of experts, in order."""
        return [stored.prefix for stored in find_moes(self._model)]

    def moe_options(self, layer: int | str) -> dict[str, Any]:
        """The sizes, activation and routing of one layer of experts, as keywords of `nnx.Moe`."""
        stored, model = _pick(find_moes(self._model), layer), self._model
        (e, d, f), shared = stored.sizes(model), stored.shared(model)
        options = {"in_features": d, "hidden_features": f, "num_experts": e}
        options |= {"shared_features": shared.widths(model)[1]} if shared else {}
        return options | {"activation": self.activation} | stored.routing(model)

    def moe(
        self, layer: int | str, specs: MoeSpecs | None = None, *, fused: bool = False
    ) -> dict[str, Any]:
        """One layer of experts, with its router, in the tree of the `Moe` layers.

        Args:
            layer: its place in `moes`, or its name.
            specs: the layout to load into.
            fused: whether to give `wi` as `[E, D, 2F]`, or `wi_0` and `wi_1`.
        """
        stored, model = _pick(find_moes(self._model), layer), self._model
        e, d, f = stored.sizes(model)
        names = [stored.name(expert, part) for expert in range(e) for part in range(3)]
        types = {model.tensor(name).get_dtype(): name for name in names}
        if len(types) > 1 and self._dtype is None:
            raise CheckpointError(f"{' and '.join(types.values())} differ in type. Pass dtype.")

        def read(part: int, index: Index) -> np.ndarray:
            experts, ins, outs = index
            if stored.stacked:
                outs = slice(outs.start + f, outs.stop + f) if part == 1 else outs
                return model.tensor(stored.name(0, part))[experts, outs, ins].swapaxes(1, 2)
            each = (stored.name(expert, part) for expert in range(experts.start, experts.stop))
            return np.stack([model.tensor(name)[outs, ins].T for name in each])

        def both(index: Index) -> np.ndarray:
            return np.concatenate([read(part, (*index[:2], slice(0, f))) for part in (0, 1)], 2)

        found: dict[str, Any] = {"gate": {"kernel": self._matrix(stored.router, (d,), (e,), P())}}
        if stored.selection_bias:
            # It is kept in its own type, since its differences are smaller than bf16's steps.
            view = model.tensor(stored.selection_bias)
            found["gate"]["bias"] = self._place((e,), P(), view.__getitem__, cast=False)
        if fused:
            layout = meshes.stored_layout(
                specs, MoeSpecs, "wi", (e, d, 2, f), self._concrete_mesh()
            )
            found["wi"] = self._place((e, d, 2 * f), make_spec(side_by_side(specs, layout)), both)
        for part, name in enumerate(("wi_0", "wi_1", "wo")):
            if name == "wo" or not fused:
                shape = (e, f, d) if name == "wo" else (e, d, f)
                spec = self._spec(specs, MoeSpecs, name[:2], shape)
                found[name] = self._place(shape, spec, functools.partial(read, part))
        if shared := stored.shared(model):
            dense = specs and specs.dense(max(len(specs.x), 2), fused=fused)
            found["shared_experts"] = self.mlp(shared.prefix, dense, fused=fused)
        return found

    def linear(
        self,
        name: str,
        in_features: Features,
        out_features: Features,
        specs: GemmSpecs | None = None,
    ) -> dict[str, Array]:
        """The parameters of the `torch.nn.Linear` called `name`, for a `Linear` or a `Dense`."""
        ins, outs = sizes("in_features", in_features), sizes("out_features", out_features)
        spec = self._spec(specs, GemmSpecs, "w", ins + outs)
        found = {"kernel": self._matrix(f"{name}.weight", ins, outs, spec)}
        if f"{name}.bias" in self._model.tensors:
            expect_tensor(self._model, f"{name}.bias", (math.prod(outs),))
            found["bias"] = self.array(f"{name}.bias").reshape(outs)
        return found

    def array(self, name: str, spec: P | None = None) -> Array:
        """Any tensor, as it is stored."""
        view = self._model.tensor(name)
        return self._place(tuple(view.get_shape()), spec or P(), lambda index: view[index])

    def _concrete_mesh(self) -> Mesh:
        return self._mesh or jax.sharding.get_mesh()

    def _spec(self, specs: Any, kind: type, name: str, shape: tuple[int, ...]) -> P:
        return make_spec(meshes.stored_layout(specs, kind, name, shape, self._concrete_mesh()))

    def _matrix(self, name: str, ins: tuple[int, ...], outs: tuple[int, ...], spec: P) -> Array:
        """An `[out, in]` tensor as `[*ins, *outs]`."""
        expect_tensor(self._model, name, (math.prod(outs), math.prod(ins)))
        view = self._model.tensor(name)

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
            return np.ascontiguousarray(read(bounded), self._dtype if cast else None)

        mesh = self._concrete_mesh()
        if mesh.empty:
            return jax.device_put(shard((slice(None),) * len(shape)))
        return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), shard)


def _pick[S: (StoredMlp, StoredMoe)](found: Sequence[S], layer: int | str) -> S:
    for number, stored in enumerate(found):
        if layer in (number, stored.prefix):
            return stored
    raise CheckpointError(
        f"layer is {layer!r}. Use 0 to {len(found) - 1}, or a name such as {found[0].prefix!r}."
    )
