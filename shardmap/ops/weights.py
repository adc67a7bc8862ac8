"""What a weight may have beside its values: scales, and mesh axes that its gradient is not summed
over. A weight is rounded to 8 bits before it travels, to the values that one device would get."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from ..comm.collectives import all_reduce_max, reshard
from ..kernels.quantized import (
    INT8,
    Blocks,
    Quantized,
    expand,
    maxima,
    rounded,
    scale_of,
    scale_shape,
)
from ..kernels.varying import vary
from ..sharding.layouts import Layout, MeshSizes, flat, only
from ..sharding.planner import OperandPlan
from ..sharding.resharding import plan_resharding
from ..specs import SpecError, make_spec
from .arguments import reduced_axes
from .recipes import Kind, Quant


def fit_plan(name: str, plan: OperandPlan, arrays: Any, mesh: MeshSizes, quant: Quant) -> Any:
    """`plan` for these parts of one parameter, which may have scales or `reduced` axes."""
    parts = arrays if isinstance(arrays, tuple) else (arrays,)
    if isinstance(w := next(iter(parts), None), Quantized):
        if quant.rounds and (w.dtype == INT8) != (quant.weight_qtype == INT8):
            raise TypeError(
                f"{name} is stored in {w.dtype.name}, and quant has {quant.weight_qtype.name}. "
                "Pass the recipe that it was quantised with, or quant=None."
            )
        shape, blocks = (
            s if len(s) == len(plan.stored) else s[:-2] + s[-1:] for s in (w.shape, w.blocks)
        )
        layout = _scale_layout(name, plan, shape, blocks, mesh, stored=True)
        return dataclasses.replace(plan, scale=layout)
    reduced = [reduced_axes(part) for part in parts if part is not None]
    return plan.deferring(only(plan.summed, frozenset.intersection(*reduced))) if reduced else plan


def spec_of(plan: OperandPlan, array: Any) -> Any:
    """The PartitionSpec of a parameter, or of its parts. `plan` may lack the gate/up axis."""
    if array is None or isinstance(array, tuple):
        return array and tuple(spec_of(plan, part) for part in array)

    def spec(layout: Layout) -> P:
        return make_spec((*layout[:-1], (), layout[-1]) if array.ndim > len(layout) else layout)

    if isinstance(array, Quantized):
        return Quantized(spec(plan.stored), spec(plan.scale), array.block)
    return spec(plan.stored).update(reduced=frozenset(plan.deferred))


def for_travel(
    name: str, plan: OperandPlan, w: Any, mesh: MeshSizes, quant: Quant, kind: Kind
) -> Quantized:
    """This device's shard in 8 bits, with the scales of all that it will multiply by."""
    source = plan.gather.source
    shape = tuple(size * mesh.count(axes) for size, axes in zip(w.shape, source, strict=True))
    if isinstance(w, Quantized):
        blocks = w.blocks
    else:
        split = plan.gather.columns_from
        lead, split = (0, split) if split else (w.ndim - 2, w.ndim - 1)
        blocks = quant.weight_blocks(shape, lead, split, kind)
    layout = _scale_layout(name, plan, shape, blocks, mesh)
    if not isinstance(w, Quantized):
        w = _round(name, lax.stop_gradient(w), blocks, source, layout, shape, quant.weight_qtype)
    used = tuple(axes if side else () for axes, side in zip(plan.used, blocks, strict=True))
    scale = reshard(f"{name}_scale", plan_resharding(layout, used), w.scale.astype(jnp.float32))
    return Quantized(w.qvalue, scale, blocks)


def _scale_layout(
    name: str,
    plan: OperandPlan,
    shape: tuple[int, ...],
    blocks: Blocks,
    mesh: MeshSizes,
    stored: bool = False,
) -> Layout:
    """Scales are split as their weight is, along each dimension whose shards are whole blocks."""
    found = []
    for dim, (size, side) in enumerate(zip(shape, blocks, strict=True)):
        home, source, used = plan.stored[dim], plan.gather.source[dim], plan.used[dim]
        # Stored blocks cannot be gathered in another order than their own.
        axes = home if stored and home != source else used
        if side and axes and (shard := size // mesh.count(axes)) % side:
            raise SpecError(
                f"specs split dimension {dim} of {name}, of size {size}, over {axes} into shards "
                f"of {shard}, which are not whole blocks of {side} that share a scale. Use fewer "
                f"shards, pad it to a multiple of {side * mesh.count(axes)}, or use a scale for "
                "each row, as quant='fp8_row' has."
            )
        is_whole = side and size // mesh.count(source) % side == 0
        found.append((home if stored else source) if is_whole else ())
    return tuple(found)


def _round(
    name: str,
    w: Array,
    blocks: Blocks,
    source: Layout,
    layout: Layout,
    shape: tuple[int, ...],
    qtype: jnp.dtype,
) -> Quantized:
    """Where a block spans shards, each puts its pieces' maxima in their place among all blocks."""
    spanned = [d for d, side in enumerate(blocks) if side and source[d] != layout[d]]
    pieces = tuple(
        math.gcd(side, w.shape[d]) if d in spanned else side for d, side in enumerate(blocks)
    )
    counts = tuple(blocks[d] // pieces[d] if d in spanned else 1 for d in range(w.ndim))
    largest = maxima(w, pieces)
    own, starts = largest.shape, [jnp.int32(0)] * w.ndim
    if spanned:
        every = list(own)
        for d in spanned:
            every[d] = scale_shape(shape, blocks)[d] * counts[d]
            starts[d] = lax.axis_index(source[d]) * own[d]
        zeros = vary(jnp.zeros(every, jnp.float32), frozenset(flat(source)))
        largest = maxima(lax.dynamic_update_slice(zeros, largest, starts), counts)
    across = flat(axes for axes, kept in zip(source, layout, strict=True) if not kept)
    scale = local = scale_of(all_reduce_max(f"{name}_max", largest, across), qtype)
    if spanned:
        local = lax.dynamic_slice(
            vary(expand(scale, counts, every), frozenset(across)), starts, own
        )
    return Quantized(rounded(w, local, pieces, qtype), scale, blocks)
