"""Checks of the arguments that `mlp`, `gemm` and `plan` share."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ..kernels.base import FLOATS
from ..sharding.layouts import Shape
from ..sharding.resharding import Move

type Overlap = bool | Literal["auto"]
type Save = Literal["preact", "nothing"]


@dataclasses.dataclass(frozen=True)
class Types:
    """Operands travel and are multiplied in `compute`. Results travel in `reduce`."""

    compute: jnp.dtype
    reduce: jnp.dtype

    @classmethod
    def parse(
        cls, x: DTypeLike, dtype: DTypeLike | None, reduce_dtype: DTypeLike | None
    ) -> "Types":
        if dtype is None:
            compute = float_type("dtype defaults to the type of x, which", x)
        else:
            compute = float_type("dtype", dtype)
        return cls(
            compute, compute if reduce_dtype is None else float_type("reduce_dtype", reduce_dtype)
        )

    def of_result(self, move: Move, final: DTypeLike) -> jnp.dtype:
        """The type in which to write a result that takes `move` and ends as `final`."""
        if move.travels:
            return self.reduce
        return jnp.dtype(final if jnp.dtype(final) in FLOATS else jnp.float32)


def float_type(name: str, dtype: Any) -> jnp.dtype:
    try:
        if (parsed := jnp.dtype(dtype)) in FLOATS:
            return parsed
        shown = str(parsed)
    except TypeError:
        shown = repr(dtype)
    raise TypeError(f"{name} is {shown}. Use jnp.bfloat16, jnp.float16 or jnp.float32.")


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


def resolve_precision(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    """Reads JAX's default now, since the backward pass is traced after its context has ended."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    if precision is None:
        return lax.Precision.DEFAULT
    precision = tuple(precision) if isinstance(precision, list) else precision
    try:
        square = jax.ShapeDtypeStruct((1, 1), jnp.float32)
        jax.eval_shape(lambda a: lax.dot(a, a, precision=precision), square)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"precision={precision!r} is not one that jax.lax.dot takes. Use None, 'default', "
            "'high', 'highest' or a jax.lax.Precision."
        ) from error
    return precision


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}. Pass True or False.")


def check_overlap(overlap: object) -> None:
    if not isinstance(overlap, bool) and not (isinstance(overlap, str) and overlap == "auto"):
        raise ValueError(f"overlap={overlap!r} is unknown. Use 'auto', True or False.")


def check_save(save: object) -> None:
    if not isinstance(save, str) or save not in ("preact", "nothing"):
        raise ValueError(f"save={save!r} is unknown. Use 'preact' or 'nothing'.")


def parse_chunks(chunks: object) -> int:
    if isinstance(chunks, bool) or not isinstance(chunks, int | np.integer) or chunks < 1:
        raise ValueError(f"chunks is {chunks!r}. Pass a whole number from 1 up.")
    return int(chunks)
