"""Checks of the arrays that `mlp`, `gemm` and `plan` are given."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..kernels.spec import FLOATS
from ..sharding.layouts import Shape


@dataclasses.dataclass(frozen=True)
class Shaped:
    """Stands in for an array of any size while a plan is made."""

    shape: tuple[int, ...]
    dtype: jnp.dtype

    def __post_init__(self) -> None:
        if any(size < 0 for size in self.shape):
            raise ValueError(f"The shape {self.shape} has a negative size. Use sizes from 0 up.")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> "Shaped":
        return Shaped(shape, self.dtype)


def as_array(name: str, value: Any) -> Array:
    """`value` unchanged if it is a JAX or NumPy array. It is placed later, shard by shard."""
    if not isinstance(value, jax.Array | np.ndarray) and hasattr(value, "__jax_array__"):
        value = value.__jax_array__()  # An NNX parameter, say.
    if not isinstance(value, jax.Array | np.ndarray | Shaped):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a JAX or NumPy array.")
    return value  # type: ignore[return-value]


def as_float_array(name: str, value: Any) -> Array:
    array = as_array(name, value)
    if array.dtype not in (*FLOATS, jnp.dtype(jnp.float64)):
        raise TypeError(
            f"{name} has type {array.dtype}. Integer and 8-bit arrays need scales, which are not "
            "supported, and nor are complex ones. Cast it to bfloat16, float16 or float32."
        )
    return array


def as_integer_array(name: str, value: Any, advice: str) -> Array:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} has type {array.dtype}. Pass integers: {advice}.")
    return array


def expect_shape(name: str, shape: Shape, wanted: Shape, form: str, because: str) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but {because}. Give it the shape {form} = {wanted}."
        )


def expect_widths(name: str, shape: Shape) -> None:
    if 0 in shape:
        raise ValueError(
            f"{name} has shape {shape}. Only tokens may be empty: use widths from 1 up."
        )


def rows(x: Array) -> Array:
    """`x` as a matrix, with one row for each token."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
