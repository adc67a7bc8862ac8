"""Quantises weights' shards before they are gathered, to the values that one device would get.

One all-reduce gives a pass all its weights' scales. Each device puts the scales of what it holds in
their places among zeros, so the same maximum joins blocks that span shards and gathers the rest.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..comm.collectives import all_reduce_max, reshard
from ..kernels import forms
from ..kernels.problem import Operand
from ..kernels.quantized import (
    E2M1,
    E8M0,
    MX_BLOCK,
    Blocks,
    Format,
    Quantized,
    TwiceScaled,
    expand,
    in_e8m0,
    maxima,
    scale_shape,
)
from ..kernels.varying import vary, varying_axes
from ..sharding.layouts import Axes, Layout, MeshSizes, flat
from ..sharding.planner import OperandPlan
from ..sharding.resharding import plan_resharding
from ..specs import SpecError
from . import one_read
from .operands import FEW_ROWS, Quantizer
from .recipes import Kind, Quant


class Shard(NamedTuple):
    """One device's part of a weight.

    With `both_forms`, the other pass's form is made in the same read. Both passes then hold the
    same kernel, and XLA runs it once.
    """

    name: str
    plan: OperandPlan
    w: Array | Quantized
    both_forms: bool = False


def quantize_shards(
    shards: Sequence[Shard], mesh: MeshSizes, quantizer: Quantizer, kind: Kind
) -> list[Quantized]:
    """Each quantised shard, with the scales of all that this device will multiply by."""
    done, begun = {}, {}
    for number, (name, plan, w, both_forms) in enumerate(shards):
        if isinstance(w, Quantized):
            done[number] = _stored(name, plan, w, mesh)
            continue
        w = lax.collapse(w, len(plan.stored) - 1)  # Any gate and up go side by side.
        if (ready := _in_one_read(plan, w, both_forms, quantizer, kind)) is not None:
            done[number] = ready
        else:
            begun[number] = _Begun.of(name, plan, w, mesh, quantizer, kind)

    shared = {number: each for number, each in begun.items() if each.axes}
    axes = tuple(dict.fromkeys(flat(each.axes for each in shared.values())))
    done |= {n: each.finished(each.own, ()) for n, each in begun.items() if n not in shared}
    if shared:
        placed = [each.placed(axes) for each in shared.values()]
        vectors = vary([x.ravel() for x in placed], varying_axes(placed) | set(axes))
        joined = all_reduce_max("weight_scales", jnp.concatenate(vectors), axes)
        pieces = lax.split(joined, [x.size for x in placed])
        for (number, each), piece, like in zip(shared.items(), pieces, placed, strict=True):
            done[number] = each.finished(piece.reshape(like.shape), axes)
    return [_in_shape(done[number], shard.w.shape) for number, shard in enumerate(shards)]


def _in_shape(w: Quantized, shape: tuple[int, ...]) -> Quantized:
    """With the axis for gate and up again, if `shape` has one."""
    if w.ndim == len(shape):
        return w
    scale = w.scale.reshape(*w.scale.shape[:-1], 2, -1)
    return Quantized(w.qvalue.reshape(shape), scale, (*w.blocks[:-1], 1, w.blocks[-1]))


def can_stay_stacked(
    plan: OperandPlan, w: Array | Quantized, mesh: MeshSizes, quantizer: Quantizer, rows: float
) -> bool:
    """Whether 8-bit matmuls of this many `rows` take a whole `[..., D, 2, F]` as it is stored.

    Otherwise gate and up are copied apart, and each has its own collectives.
    """
    d, f = mesh.block((w.shape[-3], w.shape[-1]), plan.used[-2:])
    quant, dispatcher = quantizer.quant, quantizer.dispatcher
    if plan.stored[-1] != plan.used[-1] or dispatcher.for_tpu:
        return False
    takes_any_width = (
        isinstance(w, Quantized)
        and not quant.quantizes
        and quantizer.kernel_dequantizes(w.format, w.ndim - 3, d, f)
    )
    if not (takes_any_width or forms.is_whole(d, f)):
        return False
    if isinstance(w, Quantized):
        return isinstance(rows, int | float) and rows <= FEW_ROWS and f % (w.blocks[-1] or 1) == 0
    return quant.is_tile_local and one_read.has_kernels(dispatcher, quant)


def scale_layout(
    name: str,
    plan: OperandPlan,
    shape: tuple[int, ...],
    blocks: Blocks,
    mesh: MeshSizes,
    stored: bool = False,
) -> Layout:
    """Scales are sharded as their weight is, along each dimension whose shards are whole blocks."""
    found = []
    for dim, (size, side) in enumerate(zip(shape, blocks, strict=True)):
        home, source, axes = plan.stored[dim], plan.gather.source[dim], plan.used[dim]
        if side and axes and (shard := size // mesh.count(axes)) % side and not stored:
            raise SpecError(
                f"specs split dimension {dim} of {name}, of size {size}, over {axes} into shards "
                f"of {shard}, which are not whole blocks of {side} that share a scale. Use fewer "
                f"shards, pad it to a multiple of {side * mesh.count(axes)}, or use a scale for "
                "each row, as quant='fp8_row' has."
            )
        is_whole = side and size // mesh.count(source) % side == 0
        found.append((home if stored else source) if is_whole else ())
    return tuple(found)


def _stored(name: str, plan: OperandPlan, w: Quantized, mesh: MeshSizes) -> Quantized:
    """Where shards cut its blocks, it gets smaller ones that repeat the scales."""
    is_narrow = w.dtype == E2M1 or w.scale.dtype == E8M0
    scale = w.scale if is_narrow else w.scale.astype(jnp.float32)
    blocks, layout, own = list(w.blocks), [], []
    for dim, home in enumerate(plan.stored):
        source, used = plan.gather.source[dim], plan.used[dim]
        at = w.ndim - 1 if dim == len(plan.stored) - 1 else dim  # Past any axis for gate and up.
        side, held = blocks[at], w.shape[at]
        size, is_whole = held * mesh.count(source), side and held % side == 0
        # Blocks that are gathered in another order than their own must be whole before that.
        is_reordered = bool(side) and home != source and not is_whole
        if side and (used or is_reordered):
            blocks[at] = math.gcd(side, size // mesh.count(used), held if is_reordered else 0)
            count = (held if is_whole else size) // blocks[at]
            scale = lax.slice_in_dim(scale.repeat(side // blocks[at], at), 0, count, axis=at)
        own.append(home if is_reordered else ())
        layout.append(source if is_whole or is_reordered else ())
    scale = reshard(f"{name}_scale", plan_resharding(((),) * len(own), tuple(own)), scale)
    to_used = plan_resharding(tuple(layout), _used(plan, blocks[: len(own) - 1] + blocks[-1:]))
    scale = reshard(f"{name}_scale", to_used, scale)
    if not isinstance(w, TwiceScaled):
        return Quantized(w.qvalue, scale, tuple(blocks))
    return TwiceScaled(w.qvalue, scale, tuple(blocks), tensor_scale=_tensor_scale(name, plan, w))


def _tensor_scale(name: str, plan: OperandPlan, w: TwiceScaled) -> Array:
    """Of the matrices that this device will multiply by. It moves only if whole matrices do."""
    shape, source, used = list(w.tensor_scale.shape), [], []
    for dim, (here, there) in enumerate(zip(plan.gather.source[:-1], plan.used[:-1], strict=True)):
        moves = w.blocks[dim] == 1 and here != there
        shape[dim] = w.shape[dim] if moves else shape[dim]
        source.append(here if moves else ())
        used.append(there if moves else ())
    way = plan_resharding((*source, ()), (*used, ()))
    return reshard(f"{name}_scale", way, jnp.broadcast_to(w.tensor_scale, shape))


def _used(plan: OperandPlan, blocks: Sequence[int]) -> Layout:
    """The layout of the scales in the matmuls."""
    return tuple(axes if side else () for axes, side in zip(plan.used, blocks, strict=True))


def _is_matrices(plan: OperandPlan) -> bool:
    """Whether the weight's last two dimensions are its rows and columns."""
    return not plan.gather.columns_from or len(plan.stored) == 2


def _in_a_tile(quant: Quant, kind: Kind) -> Format:
    """A matrix's format as kernels write it, with scales in f32."""
    assert quant.weight_qtype is not None
    runs = (MX_BLOCK, 1) if kind == "y" else (1, MX_BLOCK)
    blocks = runs if quant.microscaled else (forms.TILE, forms.TILE)
    return Format(jnp.dtype(quant.weight_qtype), blocks, powers_of_two=quant.microscaled)


def _in_one_read(
    plan: OperandPlan, w: Array, both_forms: bool, quantizer: Quantizer, kind: Kind
) -> Quantized | None:
    """On a GPU, a weight that shares no scale with another device, and is not gathered."""
    quant, dispatcher = quantizer.quant, quantizer.dispatcher
    can_read_once = _is_matrices(plan) and one_read.can_read_once(dispatcher, quant, w)
    if plan.gather.steps or not can_read_once:
        return None
    kinds: tuple[Kind, ...] = ("dx", "y") if both_forms else (kind,)
    if quant.is_tile_local:
        targets = {each == "y": _in_a_tile(quant, each) for each in kinds}
        found = one_read.in_tiles(dispatcher, w, targets)[kind == "y"]
        scale = in_e8m0(found.scale) if quant.microscaled else found.scale
        return dataclasses.replace(found, scale=scale)
    if quant.tile_size or not both_forms or any(plan.used[-2:]):
        return None
    targets = {each == "y": quant.weight_format(w.shape[-2:], 0, 1, each) for each in kinds}
    return one_read.in_lines(dispatcher, Operand(w), targets)[kind == "y"]


@dataclasses.dataclass(frozen=True)
class _Begun:
    """A shard, with the scales that it would have by itself.

    Attributes:
        plan: the weight's.
        w: the shard, or its quantised values if a kernel has made those.
        target: the whole weight's format.
        shape: the whole weight's.
        pieces: the shard's blocks. They are smaller than the target's where those span shards.
        own: their scales.
    """

    plan: OperandPlan
    w: Array
    target: Format
    shape: tuple[int, ...]
    pieces: Blocks
    own: Array

    @classmethod
    def of(
        cls, name: str, plan: OperandPlan, w: Array, mesh: MeshSizes, by: Quantizer, kind: Kind
    ) -> "_Begun":
        w, source, split = lax.stop_gradient(w), plan.gather.source, plan.gather.columns_from
        shape = tuple(size * mesh.count(axes) for size, axes in zip(w.shape, source, strict=True))
        lead, split = (0, split) if split else (w.ndim - 2, w.ndim - 1)
        target = by.quant.weight_format(shape, lead, split, kind)
        layout = scale_layout(name, plan, shape, target.blocks, mesh)
        pieces = tuple(
            math.gcd(side, w.shape[d]) if side and source[d] != layout[d] else side
            for d, side in enumerate(target.blocks)
        )
        has_squares = by.quant.tile_size == forms.TILE and _is_matrices(plan)
        if not (has_squares and one_read.can_read_once(by.dispatcher, by.quant, w)):
            own = target.scales(maxima(w, pieces)).astype(jnp.float32)
            return cls(plan, w, target, shape, pieces, own)
        # A gather joins the axis that is first in memory, so any other order would cost a copy.
        gathered = [step.dim for step in plan.gather.steps if step.dim >= w.ndim - 2]
        transposed = gathered[-1] == w.ndim - 1 if gathered else kind == "y"
        targets = {transposed: _in_a_tile(by.quant, kind)}
        found = one_read.in_tiles(by.dispatcher, w, targets)[transposed]
        return cls(plan, found.qvalue, target, shape, pieces, found.scale)

    @property
    def axes(self) -> Axes:
        """Those of the devices that it needs maxima from. MX scales are many, and are gathered."""
        is_mx = self.target.scale_dtype == E8M0
        plan, blocks = self.plan, self.target.blocks
        dims = zip(plan.gather.source, plan.used, blocks, self.pieces, strict=True)
        return flat(
            axes
            for axes, used, side, piece in dims
            if not side or side != piece or (used[: len(axes)] != axes and not is_mx)
        )

    def placed(self, axes: Axes) -> Array:
        """Its term of the maximum over `axes`, which has each block that those devices hold."""
        every, starts, counts = self._places(axes)
        zeros = vary(jnp.zeros(every, jnp.float32), varying_axes((self.own, starts)))
        return maxima(lax.dynamic_update_slice(zeros, self.own, starts), counts)

    def finished(self, scale: Array, axes: Axes) -> Quantized:
        """From that maximum."""
        (every, starts, counts), values = self._places(axes), self.w
        if values.dtype != self.target.dtype:
            each = vary(expand(scale, counts, every), varying_axes(values))
            own = lax.dynamic_slice(each, starts, self.own.shape)
            values = self.target.in_blocks(self.pieces).values(values, own)
        scale = in_e8m0(scale) if self.target.scale_dtype == E8M0 else scale
        layout = tuple(() if set(own) & set(axes) else own for own in self.plan.gather.source)
        to_used = plan_resharding(layout, _used(self.plan, self.target.blocks))
        return Quantized(values, reshard("weight_scales", to_used, scale), self.target.blocks)

    def _places(self, axes: Axes) -> tuple[list[int], list[Array], Blocks]:
        """The shape of those devices' pieces, where its own start, and how many make a block."""
        every, starts = list(self.own.shape), [jnp.int32(0)] * self.w.ndim
        counts, whole = [1] * self.w.ndim, scale_shape(self.shape, self.target.blocks)
        for d, side in enumerate(self.target.blocks):
            source = self.plan.gather.source[d]
            if side and set(source) & set(axes):
                counts[d] = side // self.pieces[d]
                every[d], starts[d] = whole[d] * counts[d], lax.axis_index(source) * every[d]
        return every, starts, tuple(counts)
