"""Reads one part of a file's tensor, as it is stored or widened."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..kernels.quantized import E2M1, E8M0, MX_BLOCK
from ..layers.scales import BLOCK

type Index = tuple[slice, ...]
type Read = Callable[
    [Index], np.ndarray
]  # It needs a slice, with a start and a stop, for each axis.

FLOATS: dict[str, DTypeLike] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
}
# By safetensors' names.
TYPES: dict[str, DTypeLike] = {
    **FLOATS,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "BOOL": np.bool_,
    "C64": np.complex64,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@dataclasses.dataclass(frozen=True)
class Mapped:
    """A tensor in its file, which is mapped only during a read, so that no page stays resident."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, index: slice | Index) -> np.ndarray:
        dtype, size = np.dtype(TYPES[self.dtype]), math.prod(self.shape)
        if not size:
            return np.empty(self.shape, dtype)[index]
        mapped = np.memmap(self.path, dtype, "r", self.offset, (size,))
        return np.array(mapped.reshape(self.shape)[index])


def dequantized(values: Mapped, scales: Mapped, index: Index) -> np.ndarray:
    """fp8 values times their scales, in f32. Along an axis a scale covers 1, 128 or all."""
    places = []
    for part, size, count in zip(index, values.shape, scales.shape, strict=True):
        side = {1: size, size: 1}.get(count, BLOCK)
        places.append(np.arange(size)[part] // side)
    needed = scales[tuple(slice(at[0], at[-1] + 1) for at in places)].astype(np.float32)
    return values[index].astype(np.float32) * needed[np.ix_(*(at - at[0] for at in places))]


def unpacked(blocks: Mapped, index: Index) -> np.ndarray:
    """MXFP4's values, as `[..., K]`. `blocks` is `[..., K / 32, 16]` bytes, the low half first."""
    *lead, wanted = index
    first, skipped = divmod(wanted.start, MX_BLOCK)
    pairs = blocks[*lead, slice(first, -(-wanted.stop // MX_BLOCK))]
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-2], -1)
    return codes[..., skipped : skipped + wanted.stop - wanted.start].view(E2M1)


def powers(scales: Mapped, index: Index) -> np.ndarray:
    """MXFP4's scales, in bf16. They are stored as bytes, where `s` means `2 ** (s - 127)`."""
    return scales[index].view(E8M0).astype(np.float32).astype(jnp.bfloat16)


def widened(blocks: Mapped, scales: Mapped, index: Index) -> np.ndarray:
    """MXFP4 in bf16, which holds it exactly."""
    *lead, wanted = index
    places = np.arange(wanted.start, wanted.stop) // MX_BLOCK
    needed = powers(scales, (*lead, slice(places[0], places[-1] + 1)))
    return unpacked(blocks, index).astype(jnp.bfloat16) * needed[..., places - places[0]]
