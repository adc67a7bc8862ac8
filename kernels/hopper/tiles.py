"""Tile sizes for the Hopper main loop, and the limits that they must respect."""

import dataclasses

import jax.numpy as jnp
from jax.experimental import pallas as pl

from .. import forms
from ..problem import Problem, UnsupportedError, round_up
from ..tiles import Tiles, check_blocks, check_forms, gains_from_pairs, narrowed

CONSUMERS = 2
OUT_SLOTS = 2  # Per consumer: one is written while TMA drains the other.
CHUNK_ROWS = 64  # The rows of one wgmma.

_RESERVED_BYTES = 3 * 1024  # Of shared memory, for the compiler's barriers and alignment.
_ACCUMULATOR_REGISTERS = 128
_PROMOTING_REGISTERS = 192  # For the sums in f32, and the steps that are still to be added.
# One block's multiply-adds in a short wave: about 150 microseconds on an H100.
_WAVE_WORK = 2**29


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuTiles(Tiles):
    """Block sizes of a local `[M, K] @ [K, N]`.

    Attributes:
        m: rows of a tile.
        n: columns of a tile, in each of gate and up where there are both.
        k: the depth of one stage.
        stages: the most stages in the pipeline. Fewer are used where shared memory runs out.
        band: how many tiles wide the snake through the output is.
        pingpong: the consumers take tiles in turn, instead of half of each tile's rows.
        cluster: with 2, two blocks take a tile and the one below it, and share their loads of `b`.
        wave: how many tiles a block takes before it gives up its multiprocessor. 0 is no limit.
    """

    m: int = 128
    n: int = 256
    k: int = 64
    stages: int = 6
    band: int = 8
    pingpong: bool = False
    cluster: int = 1
    wave: int = 0

    def __post_init__(self) -> None:
        units = {"m": 64 * self.sharers, "n": 64, "k": 64}
        for name, unit in units.items():
            if (size := getattr(self, name)) not in range(unit, 257, unit):
                raise ValueError(f"GpuTiles.{name} is {size}. Use a multiple of {unit}, up to 256.")
        limits = {"stages": (2, 16), "band": (1, 2**20), "cluster": (1, 2), "wave": (0, 2**20)}
        for name, (low, high) in limits.items():
            if not low <= (size := getattr(self, name)) <= high:
                raise ValueError(f"GpuTiles.{name} is {size}. Use {low} to {high}.")

    @property
    def teams(self) -> int:
        """How many tiles a block works on at once."""
        return CONSUMERS if self.pingpong else 1

    @property
    def sharers(self) -> int:
        """How many consumers share a tile."""
        return CONSUMERS // self.teams

    @property
    def rows(self) -> int:
        """One consumer's rows."""
        return self.m // self.sharers

    @property
    def piece_rows(self) -> int:
        return CHUNK_ROWS

    @property
    def cover(self) -> int:
        return self.m * self.cluster


def chunk_columns(problem: Problem) -> int:
    """The width of one epilogue chunk: 128 bytes of output, or less where registers are short."""
    activation = problem.spec.epilogue.activation
    if activation and (problem.aux_inputs or problem.is_scaled or not activation.is_named):
        return 32
    return 128 // max((dtype.itemsize for dtype in problem.spec.epilogue.dtypes), default=4)


def joins_parts(problem: Problem, tiles: GpuTiles) -> bool:
    """Whether one wgmma takes both gate and up. One that is 64 wide waits on shared memory."""
    is_narrow = problem.accumulators == 2 and tiles.n == 64
    return is_narrow and problem.promotes_on_hopper and not problem.widens


def waits_for_up(problem: Problem, tiles: GpuTiles) -> bool:
    """Whether the up's part of a stage has a barrier of its own.

    With no wait between them, ptxas starts the up's wgmma while the gate's result still fills its
    registers, and spills.
    """
    is_wide = problem.accumulators == 2 and not joins_parts(problem, tiles)
    return is_wide and problem.promotes_on_hopper


def steps_a_turn(problem: Problem, tiles: GpuTiles) -> int:
    """How many steps a turn of the promoting loop takes. No wgmma is in flight between turns.

    With more than one, a step is promoted beside the next one's wgmma. That takes registers, and
    so do the addresses of an epilogue's arrays. These counts are the most that did not spill.
    """
    sums = tiles.rows * tiles.n * problem.accumulators // 128
    each = tiles.n if joins_parts(problem, tiles) else tiles.n // 2
    has_column_scales = problem.scale_k and problem.scale_n % tiles.n
    is_crowded = len(problem.aux_inputs) > (0 if has_column_scales else 1) and problem.scale_k
    if sums + 2 * each > _PROMOTING_REGISTERS or problem.widens or is_crowded:
        return 1
    if problem.is_fused or problem.aux_inputs:
        return 2
    return 3 if tiles.wave and problem.scale_k and not problem.groups else 4


def staged_scales(problem: Problem, tiles: GpuTiles) -> list[int]:
    """How many scales of `a` a stage holds, and of each part of `b`. TMA aligns them to 32."""
    if not problem.scale_k:
        return []
    return [tiles.m, *[32 if problem.scale_n % tiles.n == 0 else tiles.n] * problem.accumulators]


def form_slots(problem: Problem) -> dict[jnp.dtype, int]:
    """For each 8-bit type that is written, how many tiles of it a consumer can have under way."""
    quantized = problem.spec.epilogue.quantized
    return {out.format.dtype: min(len(quantized), OUT_SLOTS) for out in quantized if out.format}


def transposing_tiles(problem: Problem) -> list[jnp.dtype]:
    """The type of each tile through which an epilogue transposes its results.

    The other results wait in registers. Groups leave few of those, so they take a second tile if no
    plain output needs the room.
    """
    quantized = problem.spec.epilogue.quantized if problem.multiplies else ()
    dtypes = [output.dtype for output in quantized if output.transposed]
    return dtypes[: 2 if problem.groups and not problem.spec.epilogue.stored else 1]


def staged_bytes(problem: Problem) -> int:
    """The shared memory for one element of an epilogue's chunk: its slots, and its inputs."""
    slots = OUT_SLOTS * sum(dtype.itemsize for dtype in problem.spec.epilogue.dtypes)
    return slots + problem.bytes_per_element(problem.aux_inputs)


def _bytes_beside_stages(problem: Problem, tiles: GpuTiles) -> int:
    whole = sum(form_slots(problem).values())
    whole += sum(dtype.itemsize for dtype in transposing_tiles(problem))
    each = CHUNK_ROWS * (chunk_columns(problem) * staged_bytes(problem) + forms.TILE * whole)
    if problem.widens:
        each += problem.accumulators * tiles.k * tiles.n * problem.dtype.itemsize
    return CONSUMERS * each


def fit(tiles: GpuTiles, problem: Problem, shared_bytes: int, overlapped: bool) -> GpuTiles:
    """With as many stages as there is room for, and in short waves if a collective needs a turn."""
    check_blocks(problem, tiles)
    check_forms(problem, tiles)
    quantizes = problem.spec.epilogue.quantized or not problem.multiplies
    if (quantizes and tiles.rows > CHUNK_ROWS) or (tiles.cluster > 1 and not problem.multiplies):
        raise UnsupportedError(f"{tiles} cannot quantise in {problem}. Use the default tiles.")
    if problem.widens and problem.sizes.n % tiles.n:
        raise UnsupportedError(f"{tiles} would cross the edge of b in {problem}. Use n of 64.")
    if tiles.pingpong and problem.by_contraction:
        raise UnsupportedError(f"{tiles} needs tiles of one depth, and {problem} has groups.")
    registers = tiles.rows * tiles.n * problem.accumulators // 128
    if registers > _ACCUMULATOR_REGISTERS:
        raise UnsupportedError(
            f"{tiles} needs {registers} accumulator registers a thread in {problem}, and "
            f"{_ACCUMULATOR_REGISTERS} fit. Use a smaller m or n."
        )
    if problem.is_scaled and (tiles.k % 128 or problem.scale_k % tiles.k):
        raise UnsupportedError(
            f"{tiles} does not suit {problem}, whose k must be a multiple of 128 within one scale."
        )
    if problem.promotes_on_hopper and tiles.n > 128:
        raise UnsupportedError(
            f"{tiles} leaves no registers for a step's result in {problem}. Use n of 128 or less."
        )
    epilogue = _bytes_beside_stages(problem, tiles)
    stage = tiles.m * tiles.k * problem.dtype.itemsize + 4 * sum(staged_scales(problem, tiles))
    if problem.multiplies:
        stage += problem.accumulators * tiles.n * tiles.k * problem.b[0].dtype.itemsize
    room = shared_bytes - _RESERVED_BYTES
    if epilogue + 2 * stage > room:
        raise UnsupportedError(
            f"{tiles} needs {epilogue + 2 * stage} bytes of shared memory for two stages of "
            f"{problem}, and {room} fit. Use a smaller k."
        )
    tiles = dataclasses.replace(tiles, stages=min(tiles.stages, (room - epilogue) // stage))
    return in_short_waves(tiles, problem) if overlapped and problem.multiplies else tiles


def in_short_waves(tiles: GpuTiles, problem: Problem) -> GpuTiles:
    depth = 4 * problem.block if problem.by_contraction else problem.sizes.k
    work = tiles.m * tiles.n * problem.accumulators * max(depth * len(problem.terms), tiles.k)
    wave = tiles.wave or round_up(pl.cdiv(_WAVE_WORK, work), tiles.teams)
    return dataclasses.replace(tiles, wave=wave)


def candidates(problem: Problem, cores: int) -> list[GpuTiles]:
    """The default tiles, then others that are worth timing."""
    (m, k, n), parts = problem.sizes, problem.accumulators
    if not problem.multiplies:
        return [GpuTiles(m=forms.TILE, n=forms.TILE, k=forms.TILE, stages=4)]
    # Half of a 128-row tile would be padding at decode sizes.
    height = 64 if problem.rows_sharing_b <= 64 and not problem.by_contraction else 128
    # An epilogue that reads arrays waits on memory, and ping-pong hides that wait.
    pingpong = height == 64 or (bool(problem.aux_inputs) and parts == 1)
    pingpong &= not problem.by_contraction
    width = (128 if pingpong and height == 128 else 256) // parts
    if problem.widens:
        # Reading the weights takes the time, so tiles are narrow enough for every multiprocessor.
        height, width, pingpong = 64, 128 // parts if n % 128 == 0 else 64, True
    elif problem.promotes_on_hopper:
        # One consumer's promotion runs beside the other's wgmmas, so they share a tile.
        # Two sums and an accumulator, each 128 wide, leave few registers for anything else.
        crowded = problem.bias or problem.aux_inputs
        width, pingpong = 64 if crowded and parts == 2 else 128, height == 64
    elif problem.is_scaled and problem.row_inputs:
        # Beside scales and maxima, rows' weights leave registers for only half of a 128-row tile.
        width, pingpong = 128, height == 64
    width = narrowed(width, 64, n, pl.cdiv(m, height) * problem.out_count, cores)
    cluster = 2 if gains_from_pairs(problem, height, cores) else 1
    if problem.spec.epilogue.quantized:
        height, width, pingpong = forms.TILE, forms.TILE, False
        # Its producer then has too few registers to walk groups in a cluster.
        is_tight = problem.groups and len(transposing_tiles(problem)) == 1
        cluster = 1 if is_tight or m % (cluster * height) else cluster
    # A band of 2048 columns makes the tiles in flight at one time about square.
    default = GpuTiles(
        m=height, n=width, band=2048 // (width * parts), pingpong=pingpong, cluster=cluster
    )
    if problem.promotes_on_hopper and problem.aux_inputs and pl.cdiv(k, 128) == 8:
        # With just eight steps, ptxas spills unless the stages divide them.
        default = dataclasses.replace(default, stages=4)
    wide, narrow = 256 // parts, 128 // parts
    found = [
        default,
        dataclasses.replace(default, cluster=1),
        GpuTiles(n=narrow, band=16, pingpong=True, cluster=cluster),
        GpuTiles(n=wide, band=4, cluster=cluster),
        GpuTiles(m=64, n=wide, pingpong=True, cluster=cluster),
        GpuTiles(m=256, n=narrow, band=16),
    ]
    if problem.is_scaled:
        found.append(GpuTiles(n=narrow, band=16, cluster=cluster))
    depth = 128 if problem.is_scaled else 128 // problem.dtype.itemsize
    return [dataclasses.replace(tiles, k=depth) for tiles in found]
