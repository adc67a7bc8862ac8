"""Checks of the arrays that `mlp`, `gemm` and `plan` are given."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ..kernels.problem import FLOATS
from ..kernels.quantized import E2M1, E4M3, E8M0, EIGHT_BITS, Quantized, TwiceScaled, scale_shape
from ..sharding.layouts import Shape

type WeightLike = ArrayLike | Quantized
type Weight = Array | Quantized


@dataclasses.dataclass(frozen=True)
class Shaped:
    """Stands in for an array of any size while a plan is made."""

    shape: tuple[int, ...]
    dtype: jnp.dtype
    reduced: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if any(size < 0 for size in self.shape):
            raise ValueError(f"The shape {self.shape} has a negative size. Use sizes from 0 up.")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> "Shaped":
        return Shaped(shape, self.dtype)

    def astype(self, dtype: DTypeLike) -> "Shaped":
        return Shaped(self.shape, jnp.dtype(dtype))

    def __mul__(self, other: "Shaped") -> "Shaped":
        return Shaped(np.broadcast_shapes(self.shape, other.shape), self.dtype)


def reduced_axes(x: object) -> frozenset[str]:
    """Those in the sharding of an array, or of what stands in for one."""
    if isinstance(x, Shaped):
        return x.reduced
    sharding = jax.typeof(x).sharding if isinstance(x, Array) else getattr(x, "sharding", None)
    return frozenset(getattr(getattr(sharding, "spec", None), "reduced", ()))


def as_array(name: str, value: object) -> Array:
    """`value` unchanged if it is a JAX or NumPy array. It is placed later, shard by shard."""
    if not isinstance(value, jax.Array | np.ndarray) and hasattr(value, "__jax_array__"):
        value = value.__jax_array__()  # An NNX parameter, say.
    if not isinstance(value, jax.Array | np.ndarray | Shaped):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a JAX or NumPy array.")
    return value  # type: ignore[return-value]


def as_float_array(name: str, value: object) -> Array:
    array = as_array(name, value)
    if array.dtype not in (*FLOATS, jnp.dtype(jnp.float64)):
        raise TypeError(
            f"{name} has type {array.dtype}. Integer and 8-bit arrays need scales, and complex "
            "ones are not supported. Cast it to bfloat16, float16 or float32, or for a weight, "
            "pass what shardmap.quantize returns."
        )
    return array


def as_weight(name: str, value: object) -> Weight:
    """A float array, or anything with a `qvalue` and a `scale` as a `Quantized`."""
    if hasattr(value, "how") and hasattr(value, "array"):  # Qwix's box around a stored weight.
        value = value.array
    if not (hasattr(value, "qvalue") and hasattr(value, "scale")):
        return as_float_array(name, value)
    qvalue = as_array(f"{name}.qvalue", value.qvalue)
    scale = as_array(f"{name}.scale", value.scale)
    if scale.dtype not in (E8M0, E4M3):
        scale = as_float_array(f"{name}.scale", scale)
    if (of_tensor := getattr(value, "tensor_scale", None)) is not None:
        of_tensor = as_float_array(f"{name}.tensor_scale", of_tensor)
        if not _is_nvfp4(qvalue, scale, of_tensor):
            scale, of_tensor = scale.astype(jnp.float32) * of_tensor, None
    if qvalue.dtype not in (*EIGHT_BITS, E2M1) or getattr(value, "zero_point", None) is not None:
        raise TypeError(
            f"{name} has values of type {qvalue.dtype}, or a zero point. Quantise it symmetrically "
            "to int8, float8_e4m3fn, float8_e5m2 or float4_e2m1fn, as shardmap.quantize does."
        )
    scale = scale if scale.ndim else scale.reshape((1,) * qvalue.ndim)
    if scale.ndim == qvalue.ndim and 0 not in scale.shape:
        blocks = Quantized(qvalue, scale, getattr(value, "block", ())).blocks
        if hasattr(value, "zero_point"):  # Qwix's blocks are always equal.
            blocks = tuple(
                size // n * (n > 1) for size, n in zip(qvalue.shape, scale.shape, strict=True)
            )
        if scale_shape(qvalue.shape, blocks) == scale.shape:
            if of_tensor is None:
                return Quantized(qvalue, scale, blocks)
            return TwiceScaled(qvalue, scale, blocks, tensor_scale=of_tensor.astype(jnp.float32))
    raise ValueError(
        f"{name}.scale has shape {scale.shape}, and its qvalue has {qvalue.shape}. Along each "
        "dimension give it one scale, one for every 128 values, or a number that divides the size."
    )


def _is_nvfp4(qvalue: Array, scale: Array, of_tensor: Array) -> bool:
    """Whether its two scales can stay apart, so that a matmul reads one byte for each block."""
    if (qvalue.dtype, scale.dtype, of_tensor.shape[-1:]) != (E2M1, E4M3, (1,)):
        return False
    if not qvalue.ndim == scale.ndim == of_tensor.ndim:
        return False
    sizes = zip(qvalue.shape, scale.shape, of_tensor.shape, strict=True)
    return all(own == 1 or own == scales == values for values, scales, own in sizes)


def as_integer_array(name: str, value: object, advice: str) -> Array:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} has type {array.dtype}. Pass integers: {advice}.")
    return array


def expect_shape(name: str, shape: Shape, wanted: Shape, form: str, because: str) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but {because}. Give it the shape {form} = {wanted}."
        )


def expect_choice(name: str, value: object, known: tuple[str | bool, ...]) -> None:
    if not isinstance(value, str | bool) or value not in known:
        raise ValueError(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, known))}.")


def expect_widths(name: str, shape: Shape) -> None:
    if 0 in shape:
        raise ValueError(
            f"{name} has shape {shape}. Only tokens may be empty: use widths from 1 up."
        )


def rows(x: Array) -> Array:
    """`x` as a matrix, with one row for each token."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
