"""Reads the layers of a Hugging Face checkpoint onto a mesh."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from ..comm import meshes
from ..layers.config import Features, fused_in, sizes
from ..layers.moe_config import experts_fused_in, side_by_side
from ..layers.scales import BLOCK, blocks, scale_side
from ..specs import GemmSpecs, MlpSpecs, MoeSpecs, make_spec
from .hf_experts import StoredMoe, find_moes
from .hf_layouts import (
    SCALE,
    StoredMlp,
    dense_among,
    expect_no_more,
    expect_plain_settings,
    expect_tensor,
    gated_modules,
    scales_of,
)
from .hub import CheckpointError, Model
from .packing import block_size, unpack
from .reading import Index, Reader

_IN_FP8 = {"param_dtype": jnp.float8_e4m3fn}


class HfCheckpoint(Reader):
    """A model in safetensors, in one file or several, by its name on the hub or from a folder.

    A layer is read whole or not at all. Weights in fp8 stay in fp8, each with its scale beside it.

    Args:
        source: the name or the folder.
        mesh: where to put the arrays, by default the mesh of `jax.set_mesh`.
        dtype: the type to cast wider floats to. By default they keep their own, bit for bit.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        mesh: Mesh | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(Model(source), mesh, dtype)

    @property
    def activation(self) -> str:
        """Our name for the activation in its config.json."""
        return self._model.activation

    @property
    def mlps(self) -> list[str]:
        """The names of its dense gated MLPs, in layer order."""
        return [stored.prefix for stored in self._dense]

    def mlp_options(self, layer: int | str) -> dict[str, Any]:
        """The sizes, activation and storage of one MLP, as keywords of `nnx.Mlp`."""
        stored, model = self._mlp(layer), self._model
        d, f = stored.widths(model)
        options = {"in_features": d, "hidden_features": f, "activation": self.activation}
        options["use_bias"] = any(name in model.tensors for name in stored.names("bias"))
        return options | (_IN_FP8 if scales_of(model, stored.names()) else {})

    def mlp(
        self,
        layer: int | str,
        specs: MlpSpecs | None = None,
        *,
        fused: bool | None = None,
        interleave: int | None = None,
    ) -> dict[str, dict[str, Array]]:
        """One MLP's parameters, in the tree of the `Mlp` layers, with biases if it has them.

        Args:
            layer: its place in `mlps`, or its name.
            specs: the layout to load into.
            fused: whether to give `wi`, or `wi_0` and `wi_1`. By default, as a layer would have.
            interleave: for a `gate_up_proj` whose gate and up alternate in blocks of this size.
        """
        stored, model = self._mlp(layer), self._model
        (d, f), weights, biases = stored.widths(model), stored.names(), stored.names("bias")
        scales = scales_of(model, weights)
        expect_plain_settings(model)
        expect_no_more(model, stored.prefix, {*weights, *biases, *scales}, "a gated MLP")
        if interleave is not None and not stored.stacked:
            raise CheckpointError(
                f"interleave is given, but {stored.prefix} keeps gate and up apart."
            )
        run = block_size(interleave, f)
        fused = fused_in(specs, self._concrete_mesh()) if fused is None else fused
        wi = self._spec(specs, MlpSpecs, "wi", (d, 2, f) if fused else (d, f))
        wo = self._spec(specs, MlpSpecs, "wo", (f, d))
        first = functools.partial(self._gate_and_up, stacked=stored.stacked, fused=fused)

        leaves = {
            "kernel": (first(weights, (d, f), run, wi), self._matrix(weights[2], (f,), (d,), wo))
        }
        if any(name in model.tensors for name in biases):
            for name in biases[:2]:
                expect_tensor(model, name, (2 * f if stored.stacked else f,))
            expect_tensor(model, biases[2], (d,))
            leaves["bias"] = first(biases, (f,), run, P(*wi[1:])), self.array(biases[2])
        if scales:
            if stored.stacked and run % BLOCK:
                raise CheckpointError(
                    f"{weights[0]!r} has gate and up in runs of {run} rows, so they share blocks "
                    f"of {BLOCK}. Use the model's bf16 checkpoint."
                )
            of_wi = first(scales, (blocks(d), blocks(f)), blocks(run), P(), is_scale=True)
            leaves["kernel_scale"] = of_wi, self._scale(scales[2], (f,), (d,))
        return {
            module: {leaf: [*of_wi, of_wo][i] for leaf, (of_wi, of_wo) in leaves.items()}
            for i, module in enumerate(("wi", "wo") if fused else ("wi_0", "wi_1", "wo"))
        }

    @property
    def moes(self) -> list[str]:
        """The names of its layers of experts, in order."""
        return [stored.prefix for stored in self._experts]

    def moe_options(self, layer: int | str) -> dict[str, Any]:
        """The sizes, activation and routing of one layer of experts, as keywords of `nnx.Moe`."""
        stored, model = _pick(self._experts, self._experts_by_name, layer), self._model
        (e, d, f), shared = stored.sizes(model), stored.shared(model)
        options: dict[str, Any] = {"in_features": d, "hidden_features": f, "num_experts": e}
        options |= {"shared_features": shared.widths(model)[1]} if shared else {}
        options |= _IN_FP8 if stored.scales(model, e) else {}
        return options | {"activation": self.activation} | stored.routing(model)

    def moe(
        self, layer: int | str, specs: MoeSpecs | None = None, *, fused: bool | None = None
    ) -> dict[str, Any]:
        """One layer of experts, with its router, in the tree of the `Moe` layers.

        Args:
            layer: its place in `moes`, or its name.
            specs: the layout to load into.
            fused: whether to give `wi` as `[E, D, 2F]`, or `wi_0` and `wi_1`. By default, as a
                layer would have.
        """
        stored, model = _pick(self._experts, self._experts_by_name, layer), self._model
        e, d, f = stored.sizes(model)
        fused = experts_fused_in(specs) if fused is None else fused
        self._expect_one_type(stored.weights(e))
        found: dict[str, Any] = {"gate": {"kernel": self._matrix(stored.router, (d,), (e,), P())}}
        if stored.selection_bias:
            # It is kept in its own type, since its differences are smaller than bf16's steps.
            view = model.tensor(stored.selection_bias)
            found["gate"]["bias"] = self._place((e,), P(), view.__getitem__, cast=False)
        shape = (e, d, 2, f) if fused else (e, d, f)
        layout = meshes.stored_layout(specs, MoeSpecs, "wi", shape, self._concrete_mesh())
        wi = make_spec(side_by_side(specs, layout) if fused else layout)
        wo = self._spec(specs, MoeSpecs, "wo", (e, f, d))
        found |= self._stacks(stored, "", (e, d, f), wi, wo, fused)
        if stored.scales(model, e):
            scales = self._stacks(stored, SCALE, (e, blocks(d), blocks(f)), P(), P(), fused)
            found |= {f"{name}_scale": scale for name, scale in scales.items()}
        if shared := stored.shared(model):
            dense = specs.dense(max(len(specs.x), 2), fused=fused) if specs else None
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
        weight, bias, model = f"{name}.weight", f"{name}.bias", self._model
        scales = scales_of(model, [weight])
        expect_no_more(model, name, {weight, bias, *scales}, "a linear layer")
        spec = self._spec(specs, GemmSpecs, "w", ins + outs)
        found = {"kernel": self._matrix(weight, ins, outs, spec)}
        if bias in model.tensors:
            expect_tensor(model, bias, (math.prod(outs),))
            found["bias"] = self.array(bias).reshape(outs)
        return found | ({"kernel_scale": self._scale(scales[0], ins, outs)} if scales else {})

    # Each is found once, so that reading every layer takes time in proportion to the tensors.

    @functools.cached_property
    def _gated_by_name(self) -> dict[str, StoredMlp]:
        return {stored.prefix: stored for stored in gated_modules(self._model)}

    @functools.cached_property
    def _dense(self) -> list[StoredMlp]:
        return dense_among(set(self._gated_by_name.values()), self._model)

    @functools.cached_property
    def _experts(self) -> list[StoredMoe]:
        return find_moes(self._model)

    @functools.cached_property
    def _experts_by_name(self) -> dict[str, StoredMoe]:
        return {stored.prefix: stored for stored in self._experts}

    def _mlp(self, layer: int | str) -> StoredMlp:
        if layer in self._gated_by_name:
            return self._gated_by_name[str(layer)]
        if self._model.under(f"{layer}.experts"):
            raise CheckpointError(f"{layer} is a layer of experts. Read it with moe().")
        return _pick(self._dense, {}, layer)

    def _expect_one_type(self, names: Sequence[str]) -> None:
        types = {self._weight(name).get_dtype(): repr(name) for name in names}
        if len(types) > 1 and self._dtype is None:
            raise CheckpointError(f"{' and '.join(types.values())} differ in type. Pass dtype.")

    def _gate_and_up(
        self,
        names: Sequence[str],
        shape: tuple[int, ...],
        run: int,
        spec: P,
        *,
        stacked: bool,
        fused: bool,
        is_scale: bool = False,
    ) -> list[Array]:
        """Kernels, biases or scales, each of `shape`. If `stacked`, in runs of `run` rows."""
        self._expect_one_type(names[:2])
        views, (*front, f) = [self._weight(name) for name in names[:2]], shape

        def rows(part: int, start: int, stop: int, index: Index) -> np.ndarray:
            found = views[part][slice(start, stop), *index[: len(front)]].T
            return found.astype(np.float32) if is_scale else found

        def half(part: int, index: Index) -> np.ndarray:
            start, stop = index[-1].start, index[-1].stop
            if not stacked or run == f:
                return rows(part, stacked * part * f + start, stacked * part * f + stop, index)
            low, high = start // run, -(-stop // run)
            both = unpack(rows(part, 2 * low * run, 2 * high * run, index), run)
            return both[..., part, start - low * run : stop - low * run]

        def together(index: Index) -> np.ndarray:
            return np.stack([half(0, index), half(1, index)], -2)[..., index[-2], :]

        if fused:
            return [self._place((*front, 2, f), spec, together, not is_scale)]
        return [self._place(shape, spec, functools.partial(half, i), not is_scale) for i in (0, 1)]

    def _stacks(
        self, stored: StoredMoe, suffix: str, shape: tuple[int, ...], wi: P, wo: P, fused: bool
    ) -> dict[str, Array]:
        """The experts' weights, or with `suffix` their scales. A gate has `shape`."""
        e, d, f = shape

        def read(part: int, index: Index) -> np.ndarray:
            experts, ins, outs = index
            if stored.stacked:
                outs = slice(outs.start + f, outs.stop + f) if part == 1 else outs
                return self._weight(stored.name(0, part))[experts, outs, ins].swapaxes(1, 2)
            each = (stored.name(i, part) + suffix for i in range(experts.start, experts.stop))
            found = np.stack([self._weight(name)[outs, ins].T for name in each])
            return found.astype(np.float32) if suffix else found

        def both(index: Index) -> np.ndarray:
            return np.concatenate([read(part, (*index[:2], slice(0, f))) for part in (0, 1)], 2)

        place = functools.partial(self._place, cast=not suffix)
        if fused:
            found = {"wi": place((e, d, 2 * f), wi, both)}
        else:
            found = {f"wi_{i}": place(shape, wi, functools.partial(read, i)) for i in (0, 1)}
        return found | {"wo": place((e, f, d), wo, functools.partial(read, 2))}

    def _scale(self, name: str, ins: tuple[int, ...], outs: tuple[int, ...]) -> Array:
        """The scales of an `[out, in]` weight that is held as `[*ins, *outs]`, on every device."""
        scale = self._model.tensor(name)[:].T.astype(np.float32)
        for axis, side in enumerate((ins, outs)):
            if len(side) > 1:
                scale = scale.take(np.arange(math.prod(side)) // BLOCK, axis)
        scale = scale.reshape(scale_side(ins) + scale_side(outs))
        return self._place(scale.shape, P(), scale.__getitem__, cast=False)


def _pick[S: (StoredMlp, StoredMoe)](
    in_order: Sequence[S], by_name: Mapping[str, S], layer: int | str
) -> S:
    if layer in by_name:
        return by_name[str(layer)]
    if not isinstance(layer, str) and layer in range(len(in_order)):
        return in_order[int(layer)]
    raise CheckpointError(
        f"layer is {layer!r}. Use 0 to {len(in_order) - 1}, or a name such as "
        f"{in_order[0].prefix!r}."
    )
