"""Tile sizes for the Blackwell main loop, and the limits that they must respect.

They are `GpuTiles`, with 128 rows. A cluster of 2 is a pair of blocks that share each MMA.
"""

import dataclasses

from jax.experimental import pallas as pl

from ..forms import is_whole
from ..hopper.tiles import GpuTiles, in_short_waves, staged_bytes
from ..problem import Problem, UnsupportedError
from ..quantized import MX_BLOCK
from ..tiles import check_blocks, gains_from_pairs, narrowed
from .block_scales import ALONG_K, SIDE

ROWS = 128  # One for each lane of tensor memory.
CHUNK_COLUMNS = MX_BLOCK
STRIP = 64  # How many columns are quantised at a time.
FORM_SLOTS = 2

_RESERVED_BYTES = 2 * 1024  # Of shared memory, for barriers and alignment.
_SWIZZLE_BYTES = 128  # An MMA's operands must have the same swizzle.
_QUANTIZING = GpuTiles(m=ROWS, n=2 * STRIP, k=2 * STRIP, stages=2, wave=1)


def promotes(problem: Problem) -> bool:
    """Whether each step's result is added to sums in registers, to scale it or to widen it."""
    return bool(problem.step_k) and not problem.is_microscaled


def acc_slots(problem: Problem, tiles: GpuTiles) -> int:
    """The MMAs fill one while the epilogue drains the other, unless block scales take its room."""
    return 1 if problem.is_microscaled and problem.accumulators * tiles.n > SIDE else 2


def mma_columns(problem: Problem, tiles: GpuTiles) -> int:
    """The width of one MMA. With block scales, it is that of one atom of them."""
    return SIDE if problem.is_microscaled else tiles.n


def writes_its_forms(problem: Problem) -> bool:
    """Whether it has outputs in a format, and the kernel can write them: MXFP8, in whole tiles."""
    (m, _, n), outputs = problem.sizes, problem.spec.epilogue.quantized
    types = {(output.dtype, output.format and output.format.dtype) for output in outputs}
    return (
        is_whole(m, n, problem.block or ROWS)
        and len(types) == 1
        and (problem.multiplies or not problem.reductions)
        and all(
            output.format is not None
            and output.format.powers_of_two
            and output.format.blocks == ((MX_BLOCK, 1) if output.transposed else (1, MX_BLOCK))
            for output in outputs
        )
    )


def held_values(problem: Problem) -> list[tuple[str, int]]:
    """Each value and part that is quantised, and so has a strip."""
    types, outputs = problem.result_types, problem.spec.epilogue.quantized
    counts = {output.source: problem.count(types[output.name]) for output in outputs}
    return [(source, part) for source, count in counts.items() for part in range(count)]


def _widest(problem: Problem) -> int:
    """The columns of one slot of tensor memory, or those that registers have room for."""
    return (128 if promotes(problem) else 256) // problem.accumulators


def fit(tiles: GpuTiles, problem: Problem, shared_bytes: int, overlapped: bool) -> GpuTiles:
    """With as many stages as there is room for, and in short waves if a collective needs a turn."""
    check_blocks(problem, tiles)
    size, (m, _, n) = problem.dtype.itemsize, problem.sizes
    if not problem.multiplies:
        return _QUANTIZING
    if (forms := problem.spec.epilogue.quantized) and (m % tiles.cover or n % tiles.n):
        raise UnsupportedError(f"{tiles} would cross an edge, and cannot quantise in {problem}.")
    if (tiles.m, tiles.k, tiles.pingpong) != (ROWS, _SWIZZLE_BYTES // size, False):
        raise UnsupportedError(
            f"{tiles} does not suit Blackwell. For {problem}, use m={ROWS}, "
            f"k={_SWIZZLE_BYTES // size} and no pingpong."
        )
    if tiles.n.bit_count() != 1 or tiles.n > _widest(problem):
        raise UnsupportedError(
            f"{tiles} has no room for the sums of {problem}. Use a power of two up to "
            f"{_widest(problem)} for n."
        )
    if tiles.n < mma_columns(problem, tiles):
        raise UnsupportedError(
            f"{tiles} would cut the scales of {problem}. Use n of {SIDE} or more."
        )
    has_k_last = problem.spec.transpose_b or problem.is_scaled
    is_cut = not has_k_last and tiles.n * size < 2 * _SWIZZLE_BYTES
    if tiles.cluster > 1 and (is_cut or m <= ROWS or n < tiles.n):
        raise UnsupportedError(f"{tiles} leaves a block too little of {problem}. Use no cluster.")
    room = shared_bytes - _RESERVED_BYTES - ROWS * CHUNK_COLUMNS * staged_bytes(problem)
    if forms:
        strips = len(held_values(problem)) * ROWS * forms[0].dtype.itemsize
        room -= STRIP * (strips + FORM_SLOTS * STRIP)
    stage = (ROWS + problem.accumulators * tiles.n // tiles.cluster) * _SWIZZLE_BYTES
    stage += (ROWS + problem.accumulators * tiles.n) * ALONG_K * problem.is_microscaled
    if room < 2 * stage:
        raise UnsupportedError(
            f"{tiles} needs {2 * stage} bytes of shared memory for two stages of {problem}, and "
            f"{room} fit. Use a smaller n."
        )
    tiles = dataclasses.replace(tiles, stages=min(tiles.stages, room // stage))
    return in_short_waves(tiles, problem) if overlapped else tiles


def candidates(problem: Problem, cores: int) -> list[GpuTiles]:
    """The default tiles, then others that are worth timing."""
    if not problem.multiplies:
        return [_QUANTIZING]
    (m, _, n), parts, width = problem.sizes, problem.accumulators, _widest(problem)
    least = SIDE if problem.is_microscaled else 64
    if problem.is_scaled and problem.aux_inputs:
        width = min(width, 128)  # In a wider tile's epilogue, the addresses spill.
    width = narrowed(width, least, n, pl.cdiv(m, ROWS) * problem.out_count, cores)
    clusters = (2, 1) if gains_from_pairs(problem, ROWS, cores) else (1,)
    # A band of 2048 columns makes the tiles in flight at one time about square.
    band, depth = 2048 // (width * parts), _SWIZZLE_BYTES // problem.dtype.itemsize
    found = [GpuTiles(n=width, k=depth, stages=8, band=band, cluster=size) for size in clusters]
    narrow = [dataclasses.replace(each, n=max(width // 2, least), band=2 * band) for each in found]
    return [*found, dataclasses.replace(found[0], band=band // 2), *narrow]
