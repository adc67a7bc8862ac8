"""The Blackwell kernel, and the backend that launches it: `pallas_gpu` on a B200 and its kin."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..forms import with_forms_after
from ..fused_mlp_pallas import MosaicGpuBackend
from ..hardware import CHIPS, Device
from ..hopper.block import Ref, chunk_scratch
from ..hopper.scheduler import Tile, TileScheduler
from ..hopper.tiles import GpuTiles
from ..problem import Parts, Problem, Results
from . import block_scales, main_loop, quantize
from . import tiles as blackwell_tiles
from .promote import promoted_sums
from .tiles import CHUNK_COLUMNS, ROWS, promotes, writes_its_forms

_LOADING_WARP, _MULTIPLYING_WARP = 0, 1
_CONSUMER = 0  # It is the first warpgroup, and the only consumer.


def blackwell_kernel(
    scheduler: TileScheduler, gmem: Problem, *fresh: Parts, **scratch: Ref
) -> None:
    """One block: a warp that loads, a warp that multiplies, and a consumer for the epilogue.

    Its arguments are those of `hopper_kernel`.
    """
    if not scheduler.problem.multiplies:
        quantize.quantize_kernel(scheduler, gmem, *fresh, **scratch)
        return
    loop = main_loop.MainLoop.of(scheduler, gmem, fresh, **scratch)
    problem = loop.problem

    def feed() -> None:
        is_leader = lax.axis_index(loop.pair) == 0 if loop.pair else True

        @plgpu.warp_map
        def _(warp: Array) -> None:
            pl.when(warp == _LOADING_WARP)(loop.produce)
            pl.when((warp == _MULTIPLYING_WARP) & is_leader)(loop.multiply)

    def consume() -> None:
        steps = loop.each_tile(from_registers if promotes(problem) else from_tmem)
        if loop.pair:
            loop.wait_for_last_runs(steps)
        plgpu.wait_smem_to_gmem(0)

    def from_tmem(turn: Array, _: Array, tile: Tile) -> None:
        def sums(_: int, column: int) -> list[Array]:
            found = [loop.read(turn, part, column) for part in range(problem.accumulators)]
            if column + CHUNK_COLUMNS == loop.columns:
                loop.release(turn)
            if problem.by_contraction:  # A group may be empty.
                has_steps = jnp.broadcast_to(tile.k_steps > 0, found[0].shape)
                return [lax.select(has_steps, x, jnp.zeros_like(x)) for x in found]
            return found

        def finish() -> None:
            loop.prefetch_aux(_CONSUMER, tile)
            loop.take(turn)
            epilogue(tile, sums)

        def skip() -> None:
            loop.take(turn)
            loop.release(turn)

        if problem.skips_empty_groups:
            lax.cond(tile.k_steps > 0, finish, skip)
        else:
            finish()

    def from_registers(turn: Array, first: Array, tile: Tile) -> None:
        @pl.when(tile.k_steps > 0 if problem.skips_empty_groups else True)
        def _() -> None:
            loop.prefetch_aux(_CONSUMER, tile)
            sums = promoted_sums(loop, first, tile)
            epilogue(tile, lambda _, j: [x[j // CHUNK_COLUMNS] for x in sums])

    def epilogue(tile: Tile, sums: Callable[[int, int], Sequence[Array]]) -> None:
        for column, to_quantize in loop.finish(_CONSUMER, tile, sums):
            loop.hold(tile, column, to_quantize)

    lax.cond(lax.axis_index("warpgroup") == _CONSUMER, consume, feed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlackwellBackend(MosaicGpuBackend):
    """Mosaic GPU on a B200 and its kin."""

    usual_chip = CHIPS["b200"]
    warpgroups = 2
    has_block_scales = True
    kernel = blackwell_kernel

    def runs_on(self, device: Device) -> bool:
        return device.has_tmem

    def unsupported(self, problem: Problem) -> str | None:
        if problem.widens or not (problem.multiplies or writes_its_forms(problem)):
            return f"has no kernel for {problem} on Blackwell. Use backend='auto' or 'xla'."
        if problem.dtype == jnp.int8 and self.target.sm != CHIPS["b200"].sm:
            return f"has no int8 instruction on a {self.target.kind}. Use quant='fp8_row'."
        if problem.by_rows and problem.block % ROWS:
            return f"needs groups that are padded to {ROWS} rows on Blackwell. Use backend='auto'."
        return super().unsupported(problem)

    def block_rows(self, rows_each: float) -> int:
        return max(super().block_rows(rows_each), ROWS)

    def candidates(self, problem: Problem) -> list[GpuTiles]:
        return blackwell_tiles.candidates(problem, self.cores)

    def fit(self, problem: Problem, tiles: GpuTiles) -> GpuTiles:
        own = problem if writes_its_forms(problem) else problem.unquantized()
        return blackwell_tiles.fit(tiles, own, self.target.scratch, self.overlapped)

    def scratch_types(self, problem: Problem, tiles: GpuTiles) -> dict[str, Any]:
        if problem.multiplies:
            return main_loop.scratch_types(problem, tiles)
        return {
            **chunk_scratch(problem, self.warpgroups, (ROWS, CHUNK_COLUMNS)),
            **quantize.scratch_types(problem, self.warpgroups),
            "loaded": plgpu.Barrier(num_barriers=self.warpgroups),
        }

    def with_scales_for(self, problem: Problem, tiles: GpuTiles) -> Problem:
        problem = super().with_scales_for(problem, tiles)
        return block_scales.in_atoms(problem, tiles) if problem.is_microscaled else problem

    def __call__(self, problem: Problem, tiles: GpuTiles | None = None) -> Results:
        if problem.spec.epilogue.quantized and not writes_its_forms(problem):
            return with_forms_after(functools.partial(self, tiles=tiles), problem)
        return super().__call__(problem, tiles)
