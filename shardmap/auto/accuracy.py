"""Compares results tile by tile. One norm over a large array would pass a dead tile."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ..kernels.problem import Operand

# The relative error (Frobenius) that each type must stay within.
TOLERANCE = {"float32": 2e-5, "bfloat16": 1.5e-2, "float16": 3e-3}
# The same for a whole layer in 8 bits, on normal data.
RECIPE_TOLERANCE = {"fp8": 0.12, "fp8_row": 0.09, "fp8_block": 0.09, "int8": 0.035, "mxfp8": 0.09}

_TILE = (16, 32)  # No kernel writes less at a time.
_ALL = slice(None)


def tile_tolerance(dtype: DTypeLike, quant: str | None) -> float:
    """For a whole layer. In 8 bits, the worst of a million tiles is well over their mean error."""
    return 2 * RECIPE_TOLERANCE[quant] if quant else TOLERANCE[jnp.dtype(dtype).name]


@jax.jit
def worst_error(got: object, want: object) -> Array:
    """The largest relative error (Frobenius) of any tile of any result. NaN if any holds a NaN.

    A quantised result has only the error that rounding `want` to nearest does not explain.
    """

    def worst(got: Array | Operand, want: Array) -> Array:
        return _worst_tile(toward(got, want, 0.5) if isinstance(got, Operand) else got, want)

    errors = jax.tree.map(worst, got, want, is_leaf=lambda x: isinstance(x, Operand))
    return jnp.stack(jax.tree.leaves(errors)).max()


def toward(got: Operand, want: Array, steps: float, rows: slice = _ALL) -> Array:
    """Those rows of `got` in f32, each value moved toward `want` by up to this many 8-bit steps."""
    quantized = got.quantized
    assert quantized is not None
    size = abs(quantized.qvalue.astype(jnp.float32))
    if quantized.format.is_integer:
        step = jnp.ones_like(size)
    else:
        limits = jnp.finfo(quantized.dtype)
        step = jnp.maximum(size * float(limits.eps), float(limits.smallest_subnormal))
    values, slack = (
        x.dequantize().reshape(got.shape)[rows]
        for x in (quantized, quantized.with_values(step * steps))
    )
    return values + jnp.clip(want - values, -slack, slack)


def _worst_tile(got: Array, want: Array) -> Array:
    def squares(x: Array) -> Array:
        x = x.reshape(len(x), -1)
        x = jnp.pad(x * x, [(0, -size % side) for size, side in zip(x.shape, _TILE, strict=True)])
        return x.reshape(-1, _TILE[0], x.shape[1] // _TILE[1], _TILE[1]).sum((1, 3))

    if got.shape != want.shape:
        raise ValueError(f"The result has shape {got.shape}, and should have {want.shape}.")
    want = want.astype(jnp.float32)
    # A tile at an edge may hold few values, and those small. It is measured against a usual one.
    values = min(len(want), _TILE[0]) * min(want.size // len(want), _TILE[1])
    usual = jnp.maximum(jnp.mean(want * want) * values, jnp.finfo(jnp.float32).tiny)
    errors = squares(got.astype(jnp.float32) - want) / jnp.maximum(squares(want), usual)
    return jnp.sqrt(jnp.where(jnp.isnan(errors).any(), jnp.nan, errors.max()))


def spoil(results: object) -> None:
    """Overwrites results before their memory is freed.

    Or the next program could be given that memory, leave a tile unwritten, and still seem right.
    """
    jax.block_until_ready(_spoiled(results))


def spoiled[T](results: T) -> T:
    """NaN for each float, and for each integer one that is far from it."""
    return jax.tree.map(lambda x: ~x if x.dtype == jnp.int8 else x * jnp.nan, results)


_spoiled = jax.jit(spoiled, donate_argnums=0)
