"""The keywords that `mlp`, `gemm`, `moe`, `plan` and the layers share."""

import dataclasses
import functools
import math
import numbers
from typing import Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ..kernels import dispatch
from ..kernels.problem import FLOATS
from ..quant.recipes import Quant, QuantLike
from .checks import expect_choice

type Overlap = bool | Literal["auto"]
type Transport = Literal["auto", "gather", "all_to_all", "two_level", "ragged"]
type Save = Literal["preact", "nothing"]
type Indivisible = Literal["error", "replicate"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """See `mlp` for what each means."""

    dtype: DTypeLike | None = None
    reduce_dtype: DTypeLike | None = None
    precision: lax.PrecisionLike = None
    backend: str = "auto"
    interpret: bool = False
    overlap: Overlap = "auto"
    save: Save = "preact"
    chunks: int = 1
    quant: QuantLike = None
    indivisible: Indivisible = "error"

    def resolved(self, x: DTypeLike) -> Self:
        """Checked, and with defaults filled in for an `x` of this type.

        JAX's default precision is read now: the backward pass is traced after its context ends.
        """
        expect_choice("backend", self.backend, dispatch.NAMES)
        expect_choice("overlap", self.overlap, ("auto", True, False))
        expect_choice("save", self.save, ("preact", "nothing"))
        expect_choice("indivisible", self.indivisible, ("error", "replicate"))
        _check_flag("interpret", self.interpret)
        chunks = self.chunks
        if not _is_count(chunks):
            raise ValueError(f"chunks is {chunks!r}. Pass a whole number from 1 up.")
        if self.dtype is None:
            dtype = _float_type("dtype defaults to the type of x, which", x)
        else:
            dtype = _float_type("dtype", self.dtype)
        reduce_dtype = dtype if self.reduce_dtype is None else self.reduce_dtype
        return dataclasses.replace(
            self,
            dtype=dtype,
            reduce_dtype=_float_type("reduce_dtype", reduce_dtype),
            precision=_precision(self.precision),
            chunks=int(chunks),
            quant=Quant.parse(self.quant),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoeOptions(Options):
    """See `moe` for what each means."""

    transport: Transport = "auto"
    capacity_factor: float | None = None
    buffer_factor: float | None = None
    node_size: int | None = None
    weight_inputs: bool = False
    with_stats: bool = False

    def resolved(self, x: DTypeLike) -> Self:
        expect_choice("transport", self.transport, get_args(Transport.__value__))
        _check_flag("weight_inputs", self.weight_inputs)
        _check_flag("with_stats", self.with_stats)
        factor = self.capacity_factor
        if factor is not None and not (_is_positive(factor) and factor < math.inf):
            raise ValueError(
                f"capacity_factor is {factor!r}. Pass a number over 0, or None to drop no token."
            )
        if self.buffer_factor is not None and not _is_positive(self.buffer_factor):
            raise ValueError(
                f"buffer_factor is {self.buffer_factor!r}. Pass a number over 0, math.inf to hold "
                "any routing in one round, or None for a usual routing."
            )
        if self.node_size is not None and not _is_count(self.node_size):
            raise ValueError(
                f"node_size is {self.node_size!r}. Pass how many devices share fast links, or None "
                "for the chip's usual number."
            )
        return super().resolved(x)


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) > 0


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and _is_positive(value)


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}. Pass True or False.")


def _float_type(name: str, dtype: DTypeLike) -> jnp.dtype:
    try:
        if (parsed := jnp.dtype(dtype)) in FLOATS:
            return parsed
        shown = str(parsed)
    except TypeError:
        shown = repr(dtype)
    raise TypeError(f"{name} is {shown}. Use jnp.bfloat16, jnp.float16 or jnp.float32.")


def _precision(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or lax.Precision.DEFAULT
    try:
        return _taken_by_dot(tuple(precision) if isinstance(precision, list) else precision)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"precision={precision!r} is not one that jax.lax.dot takes. Use None, 'default', "
            "'high', 'highest' or a jax.lax.Precision."
        ) from error


@functools.cache
def _taken_by_dot(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    square = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    jax.eval_shape(lambda a: lax.dot(a, a, precision=precision), square)
    return precision
