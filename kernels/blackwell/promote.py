"""The Blackwell consumer's loop for scales in f32 along K, which no instruction applies."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..hopper.scheduler import Tile, div
from .main_loop import MainLoop
from .tiles import CHUNK_COLUMNS, ROWS

type Sums = list[list[Array]]  # For each part, its chunks.


def promoted_sums(loop: MainLoop, first: Array, tile: Tile) -> Sums:
    """Adds up the tile's steps, each of which is a run of its own."""
    problem, columns = loop.problem, range(0, loop.columns, CHUNK_COLUMNS)
    parts, start = range(problem.accumulators), tile.stretches[0].start
    has_one_scale = problem.scale_n % loop.tiles.n == 0
    zeros = plgpu.layout_cast(jnp.zeros((ROWS, CHUNK_COLUMNS), jnp.float32), loop.layout)

    @pl.loop(jnp.int32(0), tile.k_steps, init_carry=[[zeros] * len(columns) for _ in parts])
    def sums(k_step: Array, sums: Sums) -> Sums:
        if problem.scale_k:  # They are on their way while it waits.
            block = div(start + k_step * loop.tiles.k, problem.scale_k)
            of_rows = loop.load_vector(loop.gmem.a_scales.at[block], tile.row, 0, CHUNK_COLUMNS)
            of_b = [loop.b_scales(part, tile, block) for part in parts]
            factors = [of_rows * ref[at] if has_one_scale else of_rows for ref, at in of_b]

        def term(part: int, column: int) -> Array:
            x = loop.read(first + k_step, part, column).astype(jnp.float32)
            if problem.scale_k and not has_one_scale:
                ref, at = of_b[part]
                x *= loop.load_vector(ref, at + column, 1, CHUNK_COLUMNS)
            return x * factors[part] if problem.scale_k else x

        loop.take(first + k_step)
        sums = [[x + term(p, j) for x, j in zip(sums[p], columns, strict=True)] for p in parts]
        loop.release(first + k_step)
        return sums

    return sums
