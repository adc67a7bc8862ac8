"""`quantize`: weights in 8 bits, for serving."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .kernels.quantized import Quantized, quantized
from .ops.arguments import as_float_array, expect_widths
from .ops.recipes import Quant, QuantLike

__all__ = ["Quant", "Quantized", "quantize"]


def quantize(w: Any, quant: QuantLike, *, axis: int | Sequence[int] | None = None) -> Any:
    """A weight as the forward pass of this recipe would round it.

    Args:
        w: a weight of `mlp`, `gemm` or `moe`, or a `(gate, up)` pair.
        quant: as for `mlp`.
        axis: the contracted dimension, or several consecutive ones. Earlier dimensions count
            matrices, such as experts or layers. By default it is the last but one, or in
            `[..., D, 2, F]` the one before that.

    Returns:
        A `Quantized` with `qvalue` and `scale`, or a pair. It is a pytree, and is sharded as `w`.
    """
    if isinstance(w, tuple | list):
        return tuple(quantize(part, quant, axis=axis) for part in w)
    w, recipe = as_float_array("w", w), Quant.parse(quant)
    if not recipe.rounds:
        raise ValueError(
            f"quant is {quant!r}, which rounds no weight. Pass a recipe such as 'fp8'."
        )
    expect_widths("w", w.shape)
    stacked = w.ndim > 2 and w.shape[-2] == 2
    named = -2 - stacked if axis is None else axis
    given = list(named) if isinstance(named, Sequence) else [named]
    dims = [dim % w.ndim for dim in given if isinstance(dim, int) and -w.ndim <= dim < w.ndim]
    if not dims or dims != list(range(dims[0], dims[0] + len(given))):
        raise ValueError(
            f"axis is {named!r}, and w has shape {w.shape}. Name the contracted dimension of a "
            "matrix, or several consecutive ones."
        )
    lead, split = dims[0], dims[-1] + 1
    if stacked and split == w.ndim - 2:
        blocks = recipe.weight_blocks(w.shape[:-2] + w.shape[-1:], lead, split, "y")
        blocks = (*blocks[:-1], 1, blocks[-1])
    else:
        blocks = recipe.weight_blocks(w.shape, lead, split, "y")
    qvalue, scale = _quantize(w, blocks, recipe.weight_qtype)
    # With no block stated it has the tree of any other, and survives a checkpoint of its arrays.
    bare = Quantized(qvalue, scale)
    return bare if bare.blocks == blocks else Quantized(qvalue, scale, blocks[lead:])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(w: Array, blocks: tuple[int, ...], qtype: jnp.dtype) -> tuple[Array, Array]:
    def arrays(w: Array) -> tuple[Array, Array]:
        found = quantized(jax.lax.stop_gradient(w), blocks, qtype)
        return found.qvalue, found.scale

    sharding = jax.typeof(w).sharding
    if not (axes := sharding.mesh.explicit_axes):
        return arrays(w)
    # On Explicit axes JAX would not say how to split a dimension that is cut into blocks.
    whole = (
        None if side != 1 else entry for side, entry in zip(blocks, sharding.spec, strict=True)
    )
    out = sharding, sharding.update(spec=jax.P(*whole))
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(arrays, axes=axes, out_sharding=out)(w)
