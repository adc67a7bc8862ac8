"""An MLP in fp8 as plain JAX writes it, with a scale for each tensor. XLA gives it to cuBLASLt."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from shardmap import Quantized
from shardmap.tuning.workloads import Wi

type Scaled = tuple[Array, Array]  # Values, and their one scale.


def _quantized(x: Array, dtype: DTypeLike = jnp.float8_e4m3fn) -> Scaled:
    top = float(jnp.finfo(dtype).max)
    scale = jnp.maximum(abs(x).max().astype(jnp.float32), 1e-30) / top
    return jnp.clip(x / scale, -top, top).astype(dtype), scale


def _dot(a: Scaled, b: Scaled, axes: tuple[int, int] = (1, 0)) -> Array:
    numbers = ((axes[0],), (axes[1],)), ((), ())
    product = jax.lax.dot_general(a[0], b[0], numbers, preferred_element_type=jnp.float32)
    return (product * (a[1] * b[1])).astype(jnp.bfloat16)


def _forward(x: Array, w: Array) -> tuple[Array, tuple[Scaled, Scaled]]:
    operands = _quantized(x), _quantized(w)
    return _dot(*operands), operands


def _backward(operands: tuple[Scaled, Scaled], dy: Array) -> tuple[Array, Array]:
    (x, w), cotangent = operands, _quantized(dy, jnp.float8_e5m2)
    return _dot(cotangent, w, (1, 1)), _dot(x, cotangent, (0, 0))


_trained = jax.custom_vjp(lambda x, w: _forward(x, w)[0])
_trained.defvjp(_forward, _backward)


def _matmul(x: Array, w: Array | Quantized) -> Array:
    if isinstance(w, Quantized):
        return _dot(_quantized(x), (w.qvalue, w.scale.reshape(())))
    return _trained(x, w)


def mlp(x: Array, wi: Wi, wo: Array) -> Array:
    """For a (gate, up) pair. Weights may be stored as `quantize(w, "fp8")` makes them."""
    gate, up = (_matmul(x, w) for w in wi)
    return _matmul(jax.nn.silu(gate) * up, wo)
