"""Kernels that are stored with scales.

In fp8 there is an f32 scale for each block, as in DeepSeek-V3, or each output. In MXFP4 there is
one for 32 inputs. A layer holds those in bf16, since an optimiser needs a zero and e8m0 has none.
"""

import math
from typing import Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from ..kernels.quantized import E2M1, E4M3, MX_BLOCK, USUAL_TILE

type ScalePer = Literal["block", "channel"]

BLOCK = USUAL_TILE
# That of a kernel that is drawn, not loaded. In fp8 it holds values from 6e-5 to 14.
FIRST_SCALE = 2.0**-5


def blocks(size: int) -> int:
    return math.ceil(size / BLOCK)


def scale_side(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """A scale's shape for a kernel's inputs, or its outputs.

    Blocks run along a side as if it were flat, so over several axes each place has its own entry.
    """
    return (blocks(sizes[0]),) if len(sizes) == 1 else sizes


def mxfp4_side(ins: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of an MXFP4 kernel's scale along its inputs."""
    if ins[-1] % MX_BLOCK:
        raise ValueError(
            f"param_dtype is float4_e2m1fn, whose scales cover {MX_BLOCK} inputs each, and a "
            f"kernel has {ins[-1]}. Use a multiple of {MX_BLOCK}, or a wider param_dtype."
        )
    return *ins[:-1], ins[-1] // MX_BLOCK


def has_scales(dtype: DTypeLike) -> bool:
    """Whether a layer with this `param_dtype` stores its kernels so."""
    if jnp.dtype(dtype).itemsize == 1 and jnp.dtype(dtype) not in (E4M3, E2M1):
        raise TypeError(
            f"param_dtype is {jnp.dtype(dtype).name}. Of narrow types, a layer stores only "
            "float8_e4m3fn and float4_e2m1fn. To multiply in another, keep wider parameters and "
            "pass quant=."
        )
    return jnp.dtype(dtype) in (E4M3, E2M1)
