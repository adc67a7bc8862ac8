"""The epilogue of a Mosaic GPU kernel, on Hopper and Blackwell: how its arrays move, in chunks.

TMA reads zeros past an array's edge and drops writes there, so sizes need not fill a tile. But
where an array is just one swizzle wide, Mosaic drops the column from a copy of that width, which
then lands on column 0. So no chunk may start past the edge of an array narrower than a tile. Only
a transposed `a` is still read there, for rows of the result that are never stored.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..outputs import Output
from ..portable import FOR_GPU, reduce_tile, run_epilogue
from ..problem import Parts, Problem
from ..quantized import magnitude
from ..reductions import piece_rows
from .scheduler import Tile, TileScheduler, div, rem
from .tiles import OUT_SLOTS, GpuTiles

type Ref = Any  # Mosaic GPU's operations are annotated with private types, and refuse `jax.Ref`.

# Of 32 columns, each warp holds all rows of 8. So a reduction over rows stays inside the warp.
_COLUMNS_BY_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 32), (8,), (2,))), warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1
)


def chunk_scratch(problem: Problem, consumers: int, chunk: tuple[int, int]) -> dict[str, Any]:
    """The shared memory and barriers of a `Block`."""
    aux_tiles, dtypes = sum(map(problem.count, problem.aux_inputs)), problem.spec.epilogue.dtypes
    return {
        "out_smem": [swizzled((consumers, OUT_SLOTS, *chunk), dtype) for dtype in dtypes],
        "aux_smem": [
            swizzled((consumers, problem.count(aux), *chunk), aux[0].dtype)
            for aux in problem.aux_inputs
        ],
        "aux_filled": (
            plgpu.Barrier(num_arrivals=aux_tiles, num_barriers=consumers) if aux_tiles else None
        ),
    }


def swizzled(shape: tuple[int, ...], dtype: jnp.dtype, most: int = 128) -> pl.MemoryRef:
    """A wider swizzle takes more addresses, which the compiler keeps in registers throughout."""
    swizzle = min(plgpu.find_swizzle(shape[-1] * dtype.itemsize * 8), most)
    transforms = (
        plgpu.TilingTransform((8, swizzle // dtype.itemsize)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(swizzle),  # type: ignore[abstract]
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def load_transposed(smem: Ref) -> Array:
    """In wgmma's layout. ldmatrix transposes only 16-bit values."""
    has_ldmatrix = smem.dtype.itemsize == 2
    return plgpu.load(smem.transpose((1, 0)), layout=plgpu.Layout.WGMMA, optimized=has_ldmatrix)


def wait_for_last(barriers: Ref, count: int, uses: Array) -> None:
    """For the last phase of each of `count` barriers, which have had `uses` in rotation.

    So no phase is left unseen, and a block stays while another, or an MMA, can still arrive here.
    """

    @pl.loop(jnp.maximum(uses - count, 0), uses)
    def _(use: Array) -> None:
        plgpu.barrier_wait(barriers.at[rem(use, count)])


@dataclasses.dataclass(frozen=True)
class Block(abc.ABC):
    """One block's view of the arrays. A chip's main loop adds its pipeline.

    In `gmem`, an array that stacks gate and up is `[rows, 2 * columns]`.
    """

    chunk_rows: ClassVar[int]
    layout: ClassVar[plgpu.Layout]  # Of a chunk, in registers.

    problem: Problem
    tiles: GpuTiles
    scheduler: TileScheduler
    gmem: Problem
    out_gmem: Sequence[Parts]
    out_smem: Sequence[Ref]  # One for each type of output.
    aux_smem: Sequence[Ref]
    aux_filled: Ref

    @property
    @abc.abstractmethod
    def rows(self) -> int:
        """One consumer's, of a tile."""

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """Of a chunk."""

    @classmethod
    def of(
        cls, scheduler: TileScheduler, gmem: Problem, fresh: Sequence[Parts], **scratch: Ref
    ) -> Self:
        """From a kernel's arguments."""
        problem, out_gmem = scheduler.problem, list(fresh)
        for aux, out in problem.input_output_aliases.items():
            out_gmem[out] = gmem.aux_inputs[aux]
        groups = [term.groups for term in gmem.terms if term.groups]
        on_device = dataclasses.replace(scheduler, groups_gmem=groups)
        return cls(problem, scheduler.tiles, on_device, gmem, out_gmem, **scratch)

    def part(self, refs: Sequence[Ref], part: int) -> tuple[Ref, int]:
        """The array that holds the gate or the up, and the column at which it starts."""
        return (refs[part], 0) if len(refs) > 1 else (refs[0], part * self.problem.sizes.n)

    def form_gmem(self, output: Output) -> Sequence[Parts]:
        """The values and the scales of a quantised output."""
        epilogue = self.problem.spec.epilogue
        place = len(epilogue.stored) + 2 * epilogue.quantized.index(output)
        return self.out_gmem[place : place + 2]

    def finish(
        self, consumer: Array | int, tile: Tile, sums: Callable[[int, int], Sequence[Array]]
    ) -> Iterator[tuple[int, Mapping[str, Sequence[Array]]]]:
        """The epilogue, a chunk at a time, which bounds its registers and shared memory.

        `sums` gives each part's chunk at a corner. The first chunk's inputs must be prefetched.
        It yields each chunk's column in the tile, and what is left for the caller to quantise.
        """
        problem, corners = self.problem, self.chunks()
        chunks = [tile._replace(row=tile.row + i, column=tile.column + j) for i, j in corners]
        for number, ((i, j), chunk) in enumerate(zip(corners, chunks, strict=True)):
            if j == 0:
                row_inputs, pieces = self.load_rows(chunk), dict[int, Array]()
            values = sums(i, j)
            if problem.is_scaled and not problem.scale_k:
                scales = (self.load_scale(part, chunk) for part in range(len(values)))
                values = [v.astype(jnp.float32) * s for v, s in zip(values, scales, strict=True)]
            if problem.bias:
                values = [v + self.load_bias(part, chunk) for part, v in enumerate(values)]
            aux_inputs = self.load_aux(consumer)
            if number + 1 < len(chunks):
                self.prefetch_aux(consumer, chunks[number + 1])
            finished = run_epilogue(FOR_GPU, problem.spec.epilogue, values, aux_inputs + row_inputs)
            self.store(consumer, number, chunk, finished.stored)
            if finished.to_quantize:
                yield j, finished.to_quantize
            for (_, how, _, place), terms in zip(problem.reductions, finished.terms, strict=True):
                if how.axis == 0:
                    continue  # `store` has taken these from shared memory.
                pieces[place] = reduce_tile(how, terms, pieces.get(place))
                if j + self.width == self.columns:
                    self.store_piece(chunk, how.axis, place, pieces[place])

    @property
    def columns(self) -> int:
        """How many of a tile's columns the epilogue takes. See the note on narrow arrays above."""
        return min(self.tiles.n, self.problem.sizes.n)

    def chunks(self) -> list[tuple[int, int]]:
        """The corners of the epilogue's chunks, within one consumer's rows of a tile."""
        rows = range(0, self.rows, self.chunk_rows)
        return list(itertools.product(rows, range(0, self.columns, self.width)))

    def _chunk(self, refs: Parts, part: int, chunk: Tile) -> Ref:
        (ref, start), n, column = self.part(refs, part), self.problem.sizes.n, chunk.column
        at = start + column
        if n % self.columns and ref.shape[-1] > n:
            # Past its part's edge, a chunk would land in the next part. Send it off the array.
            at = lax.select(column < n, at, ref.shape[-1] + part * self.tiles.n + column - n)
        sides = pl.ds(chunk.row, self.chunk_rows), pl.ds(at, self.width)
        return ref.at[(chunk.group, *sides) if self.problem.by_contraction else sides]

    def prefetch_aux(self, consumer: Array | int, chunk: Tile) -> None:
        for refs, smem in zip(self.gmem.aux_inputs, self.aux_smem, strict=True):
            for part in range(smem.shape[1]):
                plgpu.copy_gmem_to_smem(
                    self._chunk(refs, part, chunk),
                    smem.at[consumer, part],
                    self.aux_filled.at[consumer],
                )

    def load_aux(self, consumer: Array | int) -> list[list[Array]]:
        """The chunk that was last prefetched."""
        if not self.aux_smem:
            return []
        plgpu.barrier_wait(self.aux_filled.at[consumer])
        load = functools.partial(plgpu.load, layout=self.layout)
        tiles = [[load(x.at[consumer, part]) for part in range(x.shape[1])] for x in self.aux_smem]
        plgpu.commit_smem()  # Every warp has read this chunk before TMA overwrites it.
        return tiles

    def load_bias(self, part: int, chunk: Tile) -> Array:
        ref, start = self.part(self.gmem.bias, part)
        first: Array | int = start
        if self.problem.by_rows and chunk.group is not None:
            first = start + chunk.group * math.prod(self.problem.bias[0].shape[1:])
        return self.load_vector(ref, first + chunk.column, 1, self.width)

    def load_rows(self, chunk: Tile) -> list[list[Array]]:
        return [[self.load_vector(ref, chunk.row, 0, self.width)] for ref in self.gmem.row_inputs]

    def load_scale(self, part: int, chunk: Tile) -> Array:
        """Both operands' scales, multiplied, where each covers all of K."""
        row, width = chunk.group if self.problem.scales_by_group else 0, self.width
        rows = self.load_vector(self.gmem.a_scales.at[row], chunk.row, 0, width)
        of_b, column = self.b_scales(part, chunk, row)
        if self.problem.scale_n % width == 0:
            return rows * of_b[column]
        return rows * self.load_vector(of_b, column, 1, width)

    def b_scales(self, part: int, tile: Tile, row: Array | int | None) -> tuple[Ref, Array]:
        """One row of the scales of `b`, and where this tile's start in it."""
        scales, start = self.part(self.gmem.b_scales, part)
        return scales.at[(tile.group, row) if self.problem.by_rows else (row,)], start + tile.column

    def load_vector(self, ref: Ref, start: Array | int, axis: int, width: int) -> Array:
        """As a chunk's rows of `width` that vary only along `axis`."""
        shape, layout = (self.chunk_rows, width), self.layout
        part = ref.at[pl.ds(start, shape[axis])]
        vector = plgpu.load(part, layout=layout.reduce(1 - axis), optimized=False)
        return lax.broadcast_in_dim(vector, shape, (axis,))

    def store_piece(self, chunk: Tile, axis: int, number: int, piece: Array) -> None:
        """Of a reduction over this tile's columns, or over this chunk's rows."""
        if axis:
            (ref,) = self.out_gmem[len(self.problem.out_types)]
            ref[number, div(chunk.column, self.tiles.n), pl.ds(chunk.row, self.chunk_rows)] = piece
        else:
            (ref,) = self.out_gmem[-1]
            row = div(chunk.row, piece_rows(self.problem, self.tiles))
            ref[number, row, pl.ds(chunk.column, len(piece))] = piece

    def store(
        self, consumer: Array | int, index: int, chunk: Tile, stored: Sequence[Sequence[Array]]
    ) -> None:
        """Writes the results of a tile's `index`-th chunk, and their columns' maxima if wanted."""
        epilogue = self.problem.spec.epilogue
        stores = [
            (output, refs, part, tile)
            for output, refs, tiles in zip(epilogue.stored, self.out_gmem, stored, strict=False)
            for part, tile in enumerate(tiles)
        ]
        over_rows = [each for each in self.problem.reductions if each.how.axis == 0]
        for number, (output, refs, part, tile) in enumerate(stores, start=index * len(stores)):
            smem = self.out_smem[epilogue.dtypes.index(output.dtype)]
            slot = smem.at[consumer, number % OUT_SLOTS]
            # Slots restart with each tile, so its first store waits for all earlier ones.
            plgpu.wait_smem_to_gmem(OUT_SLOTS - 1 if number else 0, wait_read_only=True)
            slot[...] = tile
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(slot, self._chunk(refs, part, chunk))
            tops = range(0, self.chunk_rows, self.tiles.piece_rows)
            for each, top in itertools.product(over_rows, tops):
                if (each.output.source, each.part) == (output.name, part):
                    largest = _column_maxima(slot.at[pl.ds(top, self.tiles.piece_rows)])
                    self.store_piece(chunk._replace(row=chunk.row + top), 0, each.place, largest)


def _column_maxima(slot: Ref) -> Array:
    """Read back from the consumer's own slot, in a layout where no warp needs another's values.

    In wgmma's layout a column is spread over four warps. Mosaic would join them in one scratch
    buffer that both consumers write, with no barrier between them.
    """
    stored = plgpu.load(slot, layout=_COLUMNS_BY_WARP)
    return jnp.max(magnitude(stored.astype(jnp.float32)), axis=0)
