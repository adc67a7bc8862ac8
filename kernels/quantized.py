"""8-bit arrays with their scales, and how a float array becomes one."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

E4M3, E5M2, INT8 = map(jnp.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8))
EIGHT_BITS = (E4M3, E5M2, INT8)
USUAL_TILE = 128
INT32_DEPTH = 2**17 - 128  # An int32 holds this many products of any two int8 values.

# For each dimension, how many consecutive elements share a scale. 0 is all of them.
type Blocks = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """The array `qvalue * scale`, where a scale stands for a block of values.

    Attributes:
        qvalue: in int8, e4m3 or e5m2.
        scale: of the same rank, with one entry for each block.
        block: the size of a block along the last dimensions. Along any other it follows from the
            shapes: 128, with a shorter last block, if that gives as many scales, or else an equal
            share.
    """

    qvalue: Any
    scale: Any
    block: Blocks = dataclasses.field(default=(), metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.qvalue.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.qvalue.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def blocks(self) -> Blocks:
        def inferred(size: int, scales: int) -> int:
            if scales <= 1:
                return 0
            return USUAL_TILE if scales == -(-size // USUAL_TILE) else max(size // scales, 1)

        found = tuple(map(inferred, self.shape, self.scale.shape))
        return found[: self.ndim - len(self.block)] + self.block

    def dequantize(self, dtype: Any = jnp.float32) -> Array:
        scale = expand(jnp.asarray(self.scale, jnp.float32), self.blocks, self.shape)
        return (jnp.asarray(self.qvalue).astype(jnp.float32) * scale).astype(dtype)

    def with_values(self, qvalue: Array) -> "Quantized":
        return dataclasses.replace(self, qvalue=qvalue)

    @property
    def mT(self) -> "Quantized":
        *lead, rows, columns = self.blocks
        return Quantized(self.qvalue.mT, self.scale.mT, (*lead, columns, rows))

    def part(self, index: int) -> "Quantized":
        """The gate or the up of `[..., 2, F]`."""
        scale = self.scale[..., min(index, self.scale.shape[-2] - 1), :]
        return Quantized(self.qvalue[..., index, :], scale, self.blocks[:-2] + self.blocks[-1:])

    def as_matrix(self, split: int) -> "Quantized":
        """With the dimensions before `split` joined, and those from there on."""
        if (self.ndim, split) == (2, 1):
            return self
        scale, sides, joined, blocks = self.scale, [], [], self.blocks
        for dims in (range(split), range(split, self.ndim)):
            last = max((dim for dim in dims if scale.shape[dim] > 1), default=None)
            if last is None:
                sides.append(1)
                joined.append(0)
                continue
            # Blocks are runs of the joined dimension once every dimension before `last` is in full.
            whole = last == dims.start or self.shape[last] % blocks[last] == 0
            for dim in range(dims.start, last + (not whole)):
                repeats = blocks[dim] or self.shape[dim]
                scale = lax.slice_in_dim(scale.repeat(repeats, dim), 0, self.shape[dim], axis=dim)
            sides.append(math.prod(scale.shape[dims.start : dims.stop]))
            joined.append(
                (blocks[last] if whole else 1) * math.prod(self.shape[last + 1 : dims.stop])
            )
        shape = math.prod(self.shape[:split]), math.prod(self.shape[split:])
        return Quantized(self.qvalue.reshape(shape), scale.reshape(sides), tuple(joined))


def is_quantized(x: object) -> bool:
    return isinstance(x, Quantized)


def scale_shape(shape: Sequence[int], blocks: Blocks) -> tuple[int, ...]:
    return tuple(-(-size // side) if side else 1 for size, side in zip(shape, blocks, strict=True))


def expand(scale: Array, blocks: Blocks, shape: Sequence[int]) -> Array:
    """So that it broadcasts to `shape`."""
    for dim, (side, size) in enumerate(zip(blocks, shape, strict=True)):
        if side > 1 and scale.shape[dim] > 1:
            scale = lax.slice_in_dim(scale.repeat(side, dim), 0, size, axis=dim)
    return scale


def magnitude(x: Array) -> Array:
    """`abs(x)`, and infinity for a NaN, which some kernels' and collectives' maxima would drop."""
    return lax.select(abs(x) < jnp.inf, abs(x), jnp.full_like(x, jnp.inf))


def maxima(x: Array, blocks: Blocks, rows: Array | None = None) -> Array:
    """The largest magnitude in each block, in f32. Only the first `rows` rows count, if given."""
    x, counts = magnitude(x), scale_shape(x.shape, blocks)
    if rows is not None:
        x = jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 0) < rows, x, 0)
    sides = [min(side or size, size) for side, size in zip(blocks, x.shape, strict=True)]
    x = jnp.pad(x, [(0, n * s - size) for n, s, size in zip(counts, sides, x.shape, strict=True)])
    tiled = x.reshape([size for pair in zip(counts, sides, strict=True) for size in pair])
    return tiled.max(range(1, tiled.ndim, 2), initial=0).astype(jnp.float32)


def scale_of(largest: Array, qtype: jnp.dtype) -> Array:
    """Never 0, and infinite for a block that is not finite, which makes its products NaN."""
    return jnp.maximum(largest * (1 / _top(qtype)), float(jnp.finfo(jnp.float32).tiny))


def rounded(x: Array, scale: Array, blocks: Blocks, qtype: jnp.dtype) -> Array:
    """To nearest. Past its largest value e4m3 has only NaN, so it is clipped first."""
    scaled, top = x.astype(jnp.float32) * expand(1 / scale, blocks, x.shape), _top(qtype)
    return jnp.clip(jnp.rint(scaled) if qtype == INT8 else scaled, -top, top).astype(qtype)


def quantized(x: Array, blocks: Blocks, qtype: jnp.dtype) -> Quantized:
    scale = scale_of(maxima(x, blocks), qtype)
    return Quantized(rounded(x, scale, blocks, qtype), scale, blocks)


def _top(qtype: jnp.dtype) -> float:
    return 127.0 if qtype == INT8 else float(jnp.finfo(qtype).max)
