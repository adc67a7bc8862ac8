"""Kernels stored in fp8, with one f32 scale for each block, as in DeepSeek-V3."""

import math

BLOCK = 128


def blocks(size: int) -> int:
    return math.ceil(size / BLOCK)


def scale_side(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """A scale's shape for a kernel's inputs, or its outputs.

    Blocks run along a side as if it were flat, so over several axes each place has its own entry.
    """
    return (blocks(sizes[0]),) if len(sizes) == 1 else sizes
