"""The Blackwell main loop, in Mosaic GPU: how the data of a block's tiles moves.

One warp keeps a pipeline of shared-memory stages full with TMA loads. A second multiplies them into
one of two slots of tensor memory (TMEM), while a warpgroup, the consumer, drains the other. A *run*
is the MMAs that go into a slot at one time: a tile's, or one step's where steps are promoted.

In a pair of blocks, each loads its own rows of `a` and half of the columns of `b`. Only the first,
the leader, hears of the loads and issues MMAs. Those write to the TMEM of both, and tell both.

In MXFP8 a stage also has scales, which go on to that stage's own columns of TMEM.

The barriers are those of JAX's own Blackwell matmul. tests/kernels/blackwell.pml models them, and
must change when they do.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..hopper.block import Ref, chunk_scratch, swizzled, wait_for_last
from ..hopper.scheduler import Stretch, Tile, div, rem
from ..hopper.tiles import GpuTiles
from ..problem import Problem
from ..quantized import E8M0
from . import quantize
from .block_scales import ALONG_K, ATOM, SIDE
from .tiles import CHUNK_COLUMNS, ROWS, acc_slots, mma_columns, promotes


def scratch_types(problem: Problem, tiles: GpuTiles) -> dict[str, Any]:
    """The shared memory, TMEM and barriers of a `MainLoop`."""
    spec, stages, parts = problem.spec, tiles.stages, problem.accumulators
    in_pairs, own_columns = tiles.cluster > 1, mma_columns(problem, tiles) // tiles.cluster
    mmas, slots = parts * tiles.n // mma_columns(problem, tiles), acc_slots(problem, tiles)
    atoms = (1 + mmas) * problem.is_microscaled
    a_tile = (tiles.k, ROWS) if spec.transpose_a else (ROWS, tiles.k)
    b_tile = (own_columns, tiles.k) if spec.transpose_b else (tiles.k, own_columns)
    of_mmas = functools.partial(plgpu.Barrier, orders_tensor_core=True)
    of_pair = functools.partial(
        plgpu.ClusterBarrier, collective_axes=("block",), orders_tensor_core=True
    )
    acc_shape = ROWS, slots * parts * tiles.n
    scales_type = functools.partial(
        plgpu.TMEM, dtype=E8M0, layout=plgpu.TMEMLayout.SCALES_LAYOUT, collective=in_pairs
    )
    return chunk_scratch(problem, 1, (ROWS, CHUNK_COLUMNS)) | {
        **quantize.scratch_types(problem, 1),
        "a_smem": swizzled((stages, *a_tile), problem.dtype),
        "b_smem": swizzled((stages, mmas, *b_tile), problem.b[0].dtype),
        "acc_tmem": plgpu.TMEM(acc_shape, problem.sum_dtype, collective=in_pairs),
        "scales_smem": plgpu.SMEM((stages, atoms, 1, 1, *ATOM), E8M0) if atoms else None,
        "scales_tmem": scales_type((SIDE, stages * atoms * ALONG_K)) if atoms else None,
        "filled": plgpu.Barrier(num_arrivals=1 + mmas + atoms, num_barriers=stages),
        "emptied": of_mmas(num_barriers=stages),
        "multiplied": of_mmas(num_barriers=slots),
        "drained": (of_pair if in_pairs else of_mmas)(num_barriers=slots),
    }


@dataclasses.dataclass(frozen=True)
class MainLoop(quantize.Quantizing):
    """One block's view of the kernel. Steps and runs are counted on across its tiles."""

    a_smem: Ref
    b_smem: Ref
    acc_tmem: Ref
    scales_smem: Ref  # The atom of `a`, then one for each MMA.
    scales_tmem: Ref
    filled: Ref  # These two are for each stage,
    emptied: Ref
    multiplied: Ref  # and these for each slot of TMEM.
    drained: Ref

    @property
    def pair(self) -> str | None:
        """The axis of a pair of blocks, if it is in one."""
        return "block" if self.tiles.cluster > 1 else None

    @property
    def slots(self) -> int:
        return acc_slots(self.problem, self.tiles)

    @property
    def mmas(self) -> list[tuple[int, int]]:
        """For each MMA of a step, its part of `b` and its first column in the tile."""
        columns = range(0, self.tiles.n, mma_columns(self.problem, self.tiles))
        return list(itertools.product(range(self.problem.accumulators), columns))

    def each_tile(self, body: Callable[[Array, Array, Tile], None]) -> Array:
        """Calls `body` with each turn, its first step and its tile. Returns the count of steps."""

        @pl.loop(jnp.int32(0), self.scheduler.turns(), init_carry=jnp.int32(0))
        def steps(turn: Array, first: Array) -> Array:
            tile = self.scheduler.tile(turn)
            body(turn, first, tile)
            return first + tile.k_steps

        return steps

    # The loading warp.

    def produce(self) -> None:
        """Loads every stage of every tile, each as soon as its place is empty."""
        tiles = self.tiles

        def load(first: Array, tile: Tile, term: Problem, stretch: Stretch) -> None:
            @pl.loop(jnp.int32(0), stretch.steps)
            def _(k_step: Array) -> None:
                step = first + k_step
                stage = rem(step, tiles.stages)
                pl.when(step >= tiles.stages)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
                self._load_stage(stage, tile, term, stretch.start + k_step * tiles.k)

        def load_terms(_: Array, first: Array, tile: Tile) -> None:
            if self.pair:  # A copy names the rows of both blocks.
                tile = tile._replace(row=tile.row - lax.axis_index(self.pair) * ROWS)
            for term, stretch in zip(self.gmem.terms, tile.stretches, strict=True):
                load(first, tile, term, stretch)
                first += stretch.steps

        wait_for_last(self.emptied, tiles.stages, self.each_tile(load_terms))

    def _load_stage(self, stage: Array, tile: Tile, term: Problem, depth: Array) -> None:
        spec, tiles = self.problem.spec, self.tiles
        ks, of_b = pl.ds(depth, tiles.k), (tile.group,) if self.problem.by_rows else ()

        def copy(gmem: Ref, lead: tuple[Any, ...], own: Any, k_last: bool, smem: Ref) -> None:
            sides = (own, ks) if k_last else (ks, own)
            self._copy(gmem.at[lead + sides], smem, stage, 0 if k_last else 1)

        ms = pl.ds(tile.row, tiles.cover)
        copy(term.a.values, (), ms, not spec.transpose_a, self.a_smem.at[stage])
        for number, (part, column) in enumerate(self.mmas):
            b_gmem, start = self.part(term.b_values, part)
            ns = pl.ds(start + column + tile.column, mma_columns(self.problem, tiles))
            copy(b_gmem, of_b, ns, spec.transpose_b, self.b_smem.at[stage, number])
        if self.problem.is_microscaled:
            self._load_scales(stage, tile, div(depth, SIDE))

    def _load_scales(self, stage: Array, tile: Tile, step: Array) -> None:
        """`block_scales.in_atoms` has their order."""
        problem, blocks = self.problem, self.tiles.cluster
        steps, of_a = problem.sizes.k // SIDE, self.gmem.a_scales
        places = [(of_a, step * (of_a.shape[0] // steps) + div(tile.row, SIDE))]
        if problem.by_rows and problem.groups and tile.group is not None:
            step, steps = tile.group * steps + step, problem.groups.number * steps
        for part, column in self.mmas:
            of_b, start = self.part(self.gmem.b_scales, part)
            own = div(start + column + tile.column, SIDE) * blocks
            places.append((of_b, step * (of_b.shape[0] // steps) + own))
        for number, (gmem, first) in enumerate(places):
            self._copy(gmem.at[pl.ds(first, blocks)], self.scales_smem.at[stage, number, 0], stage)

    def _copy(self, gmem: Ref, smem: Ref, stage: Array, axis: int = 0) -> None:
        """In a pair, each block takes its half along `axis`."""
        halves = plgpu.CopyPartition.PARTITIONED(axis) if self.pair else None
        plgpu.copy_gmem_to_smem(
            gmem, smem, self.filled.at[stage], collective_axes=self.pair, leader_tracked=halves
        )

    # The multiplying warp.

    def multiply(self) -> None:
        def whole_tile(turn: Array, first: Array, tile: Tile) -> None:
            self._run(turn, first, tile.k_steps)

        def step_by_step(_: Array, first: Array, tile: Tile) -> None:
            pl.loop(first, first + tile.k_steps)(lambda step: self._run(step, step, jnp.int32(1)))

        steps = self.each_tile(step_by_step if promotes(self.problem) else whole_tile)
        self.wait_for_last_runs(steps)

    def wait_for_last_runs(self, steps: Array) -> None:
        runs = steps if promotes(self.problem) else self.scheduler.turns()
        wait_for_last(self.drained, self.slots, runs)

    def _run(self, run: Array, first: Array, steps: Array) -> None:
        """An empty group's has no steps. It is committed all the same, and its slot holds junk."""
        spec, slot = self.problem.spec, rem(run, self.slots)
        pl.when(run >= self.slots)(lambda: plgpu.barrier_wait(self.drained.at[slot]))

        @pl.loop(jnp.int32(0), steps)
        def _(k_step: Array) -> None:
            stage = rem(first + k_step, self.tiles.stages)
            plgpu.barrier_wait(self.filled.at[stage])
            a_smem = self.a_smem.at[stage]
            scales = self._scales_in_tmem(stage)
            for number, (part, column) in enumerate(self.mmas):
                b_smem = self.b_smem.at[stage, number]
                plgpu.tcgen05_mma(
                    self._sums(slot, part, column, mma_columns(self.problem, self.tiles)),
                    a_smem.transpose((1, 0)) if spec.transpose_a else a_smem,
                    b_smem.transpose((1, 0)) if spec.transpose_b else b_smem,
                    a_scale=scales[0],
                    b_scale=scales[1 + number],
                    accumulate=k_step > 0,
                    collective_axis=self.pair,
                )
            plgpu.tcgen05_commit_arrive(self.emptied.at[stage], collective_axis=self.pair)

        plgpu.tcgen05_commit_arrive(self.multiplied.at[slot], collective_axis=self.pair)

    def _scales_in_tmem(self, stage: Array) -> list[Ref]:
        """Those of `a`, then each MMA's of `b`. The MMAs that follow wait for these copies."""
        atoms = 1 + len(self.mmas)
        if not self.problem.is_microscaled:
            return [None] * atoms
        starts = ((stage * atoms + number) * ALONG_K for number in range(atoms))
        found = [self.scales_tmem.at[:, pl.ds(start, ALONG_K)] for start in starts]
        for number, tmem in enumerate(found):
            plgpu.async_copy_scales_to_tmem(self.scales_smem.at[stage, number], tmem, self.pair)
        return found

    def _sums(self, slot: Array, part: int, column: int, width: int) -> Ref:
        n = self.tiles.n
        start = slot * (self.problem.accumulators * n) + (part * n + column)
        return self.acc_tmem.at[:, pl.ds(start, width)]

    # The consumer.

    def take(self, run: Array) -> None:
        slot = rem(run, self.slots)
        if self.pair:  # Both blocks have this barrier, and each phase of each must be waited for.
            pl.when(run >= self.slots)(lambda: plgpu.barrier_wait(self.drained.at[slot]))
        plgpu.barrier_wait(self.multiplied.at[slot])

    def read(self, run: Array, part: int, column: int) -> Array:
        """One chunk of a run's sums."""
        sums = self._sums(rem(run, self.slots), part, column, CHUNK_COLUMNS)
        return plgpu.async_load_tmem(sums, layout=self.layout)

    def release(self, run: Array) -> None:
        plgpu.wait_load_tmem()
        plgpu.barrier_arrive(self.drained.at[rem(run, self.slots)])
