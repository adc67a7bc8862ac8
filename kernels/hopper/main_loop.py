"""The Hopper main loop, in Mosaic GPU: how the data of a block's tiles moves.

A producer warpgroup keeps a pipeline of shared-memory stages full with TMA loads. It runs on
across tiles, so the next tile loads during this tile's epilogue. Consumers multiply the stages
with wgmma, and move the epilogue's arrays through shared memory a chunk at a time.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..forms import TILE
from ..problem import Problem
from .block import Block, Ref, chunk_scratch, swizzled, wait_for_last
from .scheduler import Stretch, Tile, div, rem
from .tiles import (
    CHUNK_ROWS,
    CONSUMERS,
    GpuTiles,
    chunk_columns,
    form_slots,
    joins_parts,
    staged_scales,
    transposing_tiles,
    waits_for_up,
)

type Sums = list[list[Array]]  # For each part, its pieces of 64 rows.


def scratch_types(problem: Problem, tiles: GpuTiles) -> dict[str, Any]:
    """The shared memory and barriers of a `MainLoop`."""
    spec, stages = problem.spec, tiles.stages
    parts = problem.accumulators if problem.multiplies else 0
    # Each consumer's rows of `a` are a buffer of their own: TMA fills only contiguous memory,
    # and the rows of a transposed tile are not.
    a_tile = (tiles.k, tiles.rows) if spec.transpose_a else (tiles.rows, tiles.k)
    a_stage = (tiles.sharers, *a_tile) if parts else (1, TILE, TILE)
    b_tile = (tiles.n, tiles.k) if spec.transpose_b else (tiles.k, tiles.n)
    b_stage = (1, parts * tiles.n, tiles.k) if joins_parts(problem, tiles) else (parts, *b_tile)
    chunk, half = (CHUNK_ROWS, chunk_columns(problem)), (CHUNK_ROWS, TILE)
    transposed, formats = transposing_tiles(problem), (x.format for x in spec.epilogue.quantized)
    scale_sizes = staged_scales(problem, tiles)
    loads = a_stage[0] + parts + len(scale_sizes)
    has_squares = any(target and target.blocks == (TILE, TILE) for target in formats)
    # Both blocks of a cluster write to a stage, so it is empty once the consumers of both say so.
    emptied = functools.partial(plgpu.ClusterBarrier, collective_axes=("block",))
    return chunk_scratch(problem, CONSUMERS, chunk) | {
        "a_smem": swizzled((stages, *a_stage), problem.dtype),
        "b_smem": swizzled((stages, *b_stage), problem.b[0].dtype) if parts else None,
        "wide_smem": swizzled((CONSUMERS, *b_stage), problem.dtype) if problem.widens else None,
        "scales_smem": [plgpu.SMEM((stages, size), jnp.float32) for size in scale_sizes],
        "form_smem": [
            swizzled((CONSUMERS, slots, *half), dtype, 32)
            for dtype, slots in form_slots(problem).items()
        ],
        "tile_smem": [swizzled((TILE, TILE), dtype, 32) for dtype in transposed],
        "maxima_smem": plgpu.SMEM((TILE,), jnp.float32) if has_squares else None,
        "met": (plgpu.Barrier(num_arrivals=CONSUMERS) if has_squares or transposed else None),
        # A waiter must see every phase of a barrier, so each team has its own `filled` ones.
        "filled": [
            plgpu.Barrier(num_arrivals=count, num_barriers=tiles.teams * stages)
            for count in ((loads - 1, 1) if waits_for_up(problem, tiles) else (loads,))
        ],
        "emptied": (emptied if tiles.cluster > 1 else plgpu.Barrier)(
            num_arrivals=tiles.sharers, num_barriers=stages
        ),
    }


@dataclasses.dataclass(frozen=True)
class MainLoop(Block):
    """One block's view of the kernel.

    Its tiles are numbered by `turn`, and their K steps run on as one `step` count, which places
    them in the pipeline.
    """

    a_smem: Ref
    b_smem: Ref
    wide_smem: Ref  # Each consumer's copy of a stage of `b`, in the type of `a`.
    scales_smem: Sequence[Ref]  # With blocks of K, each stage's of `a`, then of each part of `b`.
    form_smem: Sequence[Ref]  # These four are for `quantize.py`.
    tile_smem: Sequence[Ref]
    maxima_smem: Ref
    met: Ref
    filled: Sequence[Ref]  # For a stage, and then for its part of the up if that is apart.
    emptied: Ref

    chunk_rows = CHUNK_ROWS
    layout = plgpu.Layout.WGMMA

    @property
    def rows(self) -> int:
        return self.tiles.rows

    @property
    def width(self) -> int:
        return chunk_columns(self.problem)

    def _filled(self, turn: Array, stage: Array, part: int = 0) -> Ref:
        barriers = self.filled[min(part, len(self.filled) - 1)]
        return barriers.at[rem(turn, self.tiles.teams) * self.tiles.stages + stage]

    def produce(self, turns: Array) -> None:
        """Loads every stage of every tile, each as soon as its place is empty."""
        spec, tiles = self.problem.spec, self.tiles
        multicast = "block" if tiles.cluster > 1 else None

        def load(turn: Array, first: Array, tile: Tile, term: Problem, stretch: Stretch) -> None:
            of_b = (tile.group,) if self.problem.by_rows else ()
            of_a = (tile.group,) if self.problem.a.ndim == 3 else ()

            @pl.loop(jnp.int32(0), stretch.steps)
            def _(k_step: Array) -> None:
                step = first + k_step
                stage = self.stage(step)
                pl.when(step >= tiles.stages)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
                filled = self._filled(turn, stage)
                depth = stretch.start + k_step * tiles.k
                ks = pl.ds(depth, tiles.k)
                for share in range(shares := self.a_smem.shape[1]):
                    ms = pl.ds(tile.row + share * tiles.rows, tiles.m // shares)
                    sides = (ks, ms) if spec.transpose_a else (ms, ks)
                    a_gmem: Ref = term.a.values.at[of_a + sides]
                    plgpu.copy_gmem_to_smem(a_gmem, self.a_smem.at[stage, share], filled)
                for part in range(self.problem.accumulators if term.b else 0):
                    b_gmem, start = self.part(term.b_values, part)
                    ns = pl.ds(start + tile.column, tiles.n)
                    plgpu.copy_gmem_to_smem(
                        b_gmem.at[of_b + ((ns, ks) if spec.transpose_b else (ks, ns))],
                        self.b_smem.at[stage, 0, pl.ds(part * tiles.n, tiles.n)]
                        if joins_parts(self.problem, tiles)
                        else self.b_smem.at[stage, part],
                        self._filled(turn, stage, part),
                        collective_axes=multicast,
                    )
                if self.scales_smem:
                    self._stage_scales(tile, div(depth, self.problem.scale_k), stage, filled)

        @pl.loop(jnp.int32(0), turns, init_carry=jnp.int32(0))
        def steps(turn: Array, first: Array) -> Array:
            tile = self.scheduler.tile(turn)
            for term, stretch in zip(self.gmem.terms, tile.stretches, strict=True):
                load(turn, first, tile, term, stretch)
                first += stretch.steps
            return first

        wait_for_last(self.emptied, tiles.stages, steps)

    def _stage_scales(self, tile: Tile, block: Array, stage: Array, filled: Ref) -> None:
        """From global memory, a consumer would wait longer for them than for its wgmma."""
        of_b = (self.b_scales(part, tile, block) for part in range(self.problem.accumulators))
        rows: list[tuple[Ref, Array]] = [(self.gmem.a_scales.at[block], tile.row), *of_b]
        for (ref, start), smem in zip(rows, self.scales_smem, strict=True):
            plgpu.copy_gmem_to_smem(ref.at[pl.ds(start, smem.shape[1])], smem.at[stage], filled)

    def stage(self, step: Array) -> Array:
        return rem(step, self.tiles.stages)

    def take(self, turn: Array, stage: Array, part: int = 0) -> None:
        plgpu.barrier_wait(self._filled(turn, stage, part))

    def release(self, stage: Array) -> None:
        plgpu.barrier_arrive(self.emptied.at[stage])

    def multiply(
        self, turn: Array, first: Array, k_steps: Array, share: Array, *acc_refs: Ref
    ) -> Sums:
        """One consumer's rows of the tile whose steps start at `first`, for each accumulator.

        They come in pieces of 64.
        """
        spec = self.problem.spec

        @pl.loop(jnp.int32(0), k_steps)
        def each_step(k_step: Array) -> None:
            stage = self.stage(first + k_step)
            self.take(turn, stage)
            a_smem = self.a_smem.at[stage, share]
            for part, acc_ref in enumerate(acc_refs):
                b_smem = self.b_smem.at[stage, part]
                plgpu.wgmma(
                    acc_ref,
                    a_smem.transpose((1, 0)) if spec.transpose_a else a_smem,
                    b_smem.transpose((1, 0)) if spec.transpose_b else b_smem,
                )
            # This step's wgmmas stay in flight, so only the step before has let go of its stage.
            plgpu.wgmma_wait(len(acc_refs))
            pl.when(k_step > 0)(lambda: self.release(self.stage(first + k_step - 1)))

        accumulators = [acc_ref[...] for acc_ref in acc_refs]  # Waits for the last wgmmas.
        has_steps = k_steps > 0 if self.problem.by_contraction else True  # A group may be empty.
        pl.when(has_steps)(lambda: self.release(self.stage(first + k_steps - 1)))
        starts = range(0, self.tiles.rows, CHUNK_ROWS)
        return [[acc[i : i + CHUNK_ROWS] for i in starts] for acc in accumulators]
