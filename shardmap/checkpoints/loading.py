"""Loads the tensors of a linear layer, an MLP or a layer of experts into the layers' tree."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from ..kernels.quantized import MX_BLOCK
from ..layers.base import Shape
from ..layers.config import fused_in
from ..layers.moe_config import ROUTER, SHARED_GATE, experts_layout
from ..layers.scales import BLOCK
from ..specs import MlpSpecs, MoeSpecs, make_spec
from . import views
from .errors import CheckpointError
from .families import ExpertLayout
from .hf_experts import StoredMoe, mxfp4_scales
from .hf_layouts import OURS, StoredMlp
from .packing import block_size, pack, unpack
from .reading import Loader
from .tensor_checks import Scales, expect_no_more, expect_tensor, scales_of
from .views import Index, Mapped, Read

type Placement = tuple[Shape, P]  # `first` is that of each of a layer's wi, and `last` of its wo.


def load_linear(loader: Loader, name: str, ins: Shape, outs: Shape, spec: P) -> dict[str, Array]:
    weight, bias, model = f"{name}.weight", f"{name}.bias", loader.model
    scales = scales_of(model, [weight])
    known = {weight, bias, *(scales.names if scales else ())}
    expect_no_more(model.under(name), known, "a linear layer")
    found = {"kernel": loader.matrix(weight, ins, outs, spec)}
    if bias in model.tensors:
        expect_tensor(model, bias, (math.prod(outs),))
        found["bias"] = loader.array(bias).reshape(outs)
    if scales := loader.kept(scales):
        found["kernel_scale"] = loader.scale(scales.names[0], scales.per, ins, outs)
    return found


def load_ungated(
    loader: Loader, stored: StoredMlp, d: int, f: int, specs: MlpSpecs | None
) -> dict[str, dict[str, Array]]:
    """An MLP that has only the up and the down of `stored`."""
    up, down = (name.removesuffix(".weight") for name in stored.names()[1:])
    return {
        "wi": load_linear(loader, up, (d,), (f,), loader.spec(specs, MlpSpecs, "wi", (d, f))),
        "wo": load_linear(loader, down, (f,), (d,), loader.spec(specs, MlpSpecs, "wo", (f, d))),
    }


def load_mlp(
    loader: Loader,
    stored: StoredMlp,
    specs: MlpSpecs | None,
    fused: bool | None,
    interleave: int | None,
) -> dict[str, dict[str, Array]]:
    model, weights, biases = loader.model, stored.names(), stored.names("bias")
    d, f = stored.widths(model)
    scales = scales_of(model, weights)
    known = {*weights, *biases, *(scales.names if scales else ())}
    expect_no_more(model.under(stored.prefix), known, "a gated MLP")
    if interleave is not None and not stored.joined:
        raise CheckpointError(f"interleave is given, but {stored.prefix} keeps gate and up apart.")
    run = block_size(interleave, f) if stored.joined else 0  # See `_by_module`.
    fused = fused_in(specs, loader.mesh) if fused is None else fused
    pair = (2,) if fused else ()
    wi = loader.spec(specs, MlpSpecs, "wi", (d, *pair, f))
    wo = loader.spec(specs, MlpSpecs, "wo", (f, d))
    found: dict[str, dict[str, Array]] = defaultdict(dict)

    def add(leaf: str, names: Sequence[str], run: int, first: Placement, last: Placement) -> None:
        loader.expect_one_type(names[:2])
        reads = [partial(_transposed, loader.weight(name)) for name in names]
        dtype = np.float32 if leaf == "kernel_scale" else None
        for module, read in _by_module(reads, run, fused).items():
            found[module][leaf] = loader.place(*(last if module == "wo" else first), read, dtype)

    add("kernel", weights, run, ((d, *pair, f), wi), ((f, d), wo))
    if any(name in model.tensors for name in biases):
        width = 2 * f if stored.joined else f
        for name, size in zip(biases, (width, width, d), strict=True):
            expect_tensor(model, name, (size,))
        add("bias", biases, run, ((*pair, f), P(*wi[1:])), ((d,), P()))
    if scales := loader.kept(scales):
        rows, columns = scales.shape(d, f)
        first, last = ((rows, *pair, columns), P()), (scales.shape(f, d), P())
        add("kernel_scale", scales.names, _run_of_scales(scales, run), first, last)
    return dict(found)


def load_gates(loader: Loader, stored: StoredMoe, d: int, e: int) -> dict[str, dict[str, Array]]:
    """The router, and any gate on the shared expert."""
    found = {ROUTER: {"kernel": loader.matrix(stored.router, (d,), (e,), P())}}
    if stored.selection_bias:
        # It is kept in its own type, since its differences are smaller than bf16's steps.
        bias = loader.model.tensor(stored.selection_bias)[:].ravel()
        found[ROUTER]["bias"] = loader.place((e,), P(), bias.__getitem__, bias.dtype)
    if stored.logit_bias:
        bias = loader.model.tensor(stored.logit_bias)[:]
        found[ROUTER]["logit_bias"] = loader.place((e,), P(), bias.__getitem__)
    if stored.shared_gate:
        found[SHARED_GATE] = {"kernel": loader.matrix(stored.shared_gate, (d,), (1,), P())}
    return found


def load_experts(
    loader: Loader, stored: StoredMoe, sizes: Shape, specs: MoeSpecs | None, fused: bool
) -> dict[str, Array]:
    """The routed experts' weights, biases and scales. `sizes` are E, D and F."""
    (e, d, f), model, layout = sizes, loader.model, stored.layout
    # A fused `wi` is held as `[E, D, 2F]`, whose last axis is not sharded.
    wi = experts_layout(specs, "wi", (e, d, 2, f) if fused else (e, d, f), loader.mesh)[:3]
    wo = experts_layout(specs, "wo", (e, f, d), loader.mesh)
    run = 1 if layout.interleaved else f if layout.joined else 0
    copies, found = 2 if fused else 1, {}

    def add(
        suffix: str,
        find: Callable[[str], Read],
        run: int,
        first: Placement,
        last: Placement,
        dtype: DTypeLike | None = None,
    ) -> None:
        """`find` gives what is read for a weight: itself, its bias or its scales."""
        by_module: dict[str, list[Read]] = defaultdict(list)
        for i in range(e):
            names = [stored.name(i, part) for part in range(len(layout.weights))]
            parts = [partial(_of_expert, find(name), layout, i) for name in names]
            for module, read in _by_module(parts, run, fused).items():
                is_pair = fused and module == "wi"
                by_module[module].append(partial(_side_by_side, read) if is_pair else read)
        for module, reads in by_module.items():
            read = partial(_stacked, loader, reads, dtype)
            found[module + suffix] = loader.place(*(last if module == "wo" else first), read, dtype)

    def weight(name: str) -> Read:
        if not layout.mxfp4:
            return loader.weight(name)
        blocks, scales = _mxfp4(loader, name)
        if loader.dequantize:
            return partial(views.widened, blocks, scales)
        return partial(views.unpacked, blocks)

    if not layout.mxfp4:
        loader.expect_one_type(stored.weights(e))
    first: Placement = (e, d, copies * f), make_spec(wi)
    last: Placement = (e, f, d), make_spec(wo)
    add("", weight, run, first, last)
    if layout.biases:
        biases = {stored.name(0, part): model.tensor(x) for part, x in enumerate(stored.biases)}
        first, last = ((e, copies * f), make_spec(wi[::2])), ((e, d), make_spec(wo[:1]))
        add("_bias", lambda name: biases[name].__getitem__, run, first, last)
    if layout.mxfp4 and not loader.dequantize:
        first = (e, d // MX_BLOCK, copies * f), make_spec((wi[0], (), wi[2]))
        last = (e, f // MX_BLOCK, d), make_spec((wo[0], (), wo[2]))
        powers = {
            name: partial(views.powers, _mxfp4(loader, name)[1]) for name in stored.weights(e)
        }
        add("_scale", powers.__getitem__, run, first, last, jnp.bfloat16)
    if scales := loader.kept(stored.scales(model, e)):
        run, (rows, columns) = _run_of_scales(scales, run), scales.shape(d, f)
        first, last = ((e, rows, copies * columns), P()), ((e, *scales.shape(f, d)), P())
        names = dict(zip(stored.weights(e), scales.names, strict=True))
        add("_scale", lambda name: loader.weight(names[name]), run, first, last, np.float32)
    return found


def _mxfp4(loader: Loader, blocks: str) -> list[Mapped]:
    """A weight's blocks and its scales."""
    tensors = {name: loader.model.any_tensor(name) for name in (blocks, mxfp4_scales(blocks))}
    for name, tensor in tensors.items():
        if tensor.dtype != "U8":
            raise CheckpointError(f"Tensor {name!r} has type {tensor.dtype}. MXFP4 is in U8.")
    return list(tensors.values())


def _run_of_scales(scales: Scales, run: int) -> int:
    """The runs in which gate and up alternate in the scales, from those in the weight."""
    if scales.per == "channel":
        return run
    if run % BLOCK:
        raise CheckpointError(
            f"The weight of {scales.names[0]!r} has gate and up in runs of {run} rows, so they "
            f"share blocks of {BLOCK}. Pass dequantize=True, or use the model's bf16 checkpoint."
        )
    return run // BLOCK


def _by_module(reads: Sequence[Read], run: int, fused: bool) -> dict[str, Read]:
    """From any gate, the up and the down, each with its outputs last, to the layer's modules.

    Unless `run` is 0, gate and up are one tensor, in which they alternate in runs of that size.
    """
    *first, down = reads
    if run:
        first = [partial(_half, read, part, run) for part, read in enumerate(first)]
    if len(first) == 1:
        return {"wi": first[0], "wo": down}
    if fused:
        return {"wi": partial(_paired, first), "wo": down}
    return dict(zip(OURS, (*first, down), strict=True))


def _transposed(read: Read, index: Index) -> np.ndarray:
    return read(index[::-1]).T


def _of_expert(read: Read, layout: ExpertLayout, expert: int, index: Index) -> np.ndarray:
    """One expert's array, with its outputs last."""
    index = index if layout.inputs_first else index[::-1]
    found = read((slice(expert, expert + 1), *index))[0] if layout.stacked else read(index)
    return found if layout.inputs_first else found.T


def _half(read: Read, part: int, run: int, index: Index) -> np.ndarray:
    """The gate, which is part 0, or the up, of a tensor in which they alternate in runs."""
    front, start, stop = index[:-1], index[-1].start, index[-1].stop
    if run == 1:
        return read((*front, slice(2 * start + part, 2 * stop, 2)))
    if stop <= run:
        return read((*front, slice(part * run + start, part * run + stop)))
    low, high = start // run * run, -(-stop // run) * run  # Out to the ends of the runs.
    both = unpack(read((*front, slice(2 * low, 2 * high))), run)
    return both[..., part, start - low : stop - low]


def _paired(halves: Sequence[Read], index: Index) -> np.ndarray:
    """Gate and up, as `[..., 2, F]`."""
    *front, pair, columns = index
    return np.stack([read((*front, columns)) for read in halves[pair]], -2)


def _side_by_side(paired: Read, index: Index) -> np.ndarray:
    """As `[..., 2F]`, with all of that axis."""
    return pack(paired((*index[:-1], slice(0, 2), slice(0, index[-1].stop // 2))))


def _stacked(
    loader: Loader, reads: Sequence[Read], dtype: DTypeLike | None, index: Index
) -> np.ndarray:
    """As `[E, ...]`. The experts are read one at a time, into their final type."""
    reads, rest = reads[index[0]], index[1:]
    first = reads[0](rest)
    found = np.empty((len(reads), *first.shape), loader.type_for(first) if dtype is None else dtype)
    found[0] = first
    for place, read in enumerate(reads[1:], 1):
        found[place] = read(rest)
    return found
