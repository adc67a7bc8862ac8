"""How the Hopper kernel's consumers write a tile of 128 by 128 in 8 bits, with its scales.

Each consumer has 64 of its rows. For the transposed form it takes 64 columns instead, from shared
memory, since ldmatrix can transpose only wider values. Either way a scale then covers a row of
registers, which one warp holds.

The consumers exchange values through the barrier `met`. Both arrive and wait once when they have
written, and again when they have read.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..forms import TILE
from ..outputs import Output
from ..quantized import magnitude
from .block import Ref, load_transposed
from .main_loop import MainLoop
from .scheduler import Tile, div
from .tiles import CHUNK_ROWS, form_slots

_LAYOUT = plgpu.Layout.WGMMA
_HALF = (CHUNK_ROWS, TILE)


class Quantizing(NamedTuple):
    """One consumer's share of a tile. `tile.row` is the first of its own rows."""

    loop: MainLoop
    consumer: Array
    tile: Tile

    def hold(self, column: int, chunk: Mapping[str, Sequence[Array]]) -> list[Array | None]:
        """Keeps the chunk of each value that starts at this column, until its block is whole.

        The first wait in shared memory if there is a place, and the rest in registers. Without a
        barrier on those, LLVM would keep the wider values that they are made from.
        """
        values = [chunk[source][part] for source, part in self._values(chunk)]
        tiles = self.loop.tile_smem
        for tile_smem, x in zip(tiles, values, strict=False):
            tile_smem[self._own, pl.ds(column, x.shape[1])] = x
        return [
            None if i < len(tiles) else lax.optimization_barrier(x) for i, x in enumerate(values)
        ]

    def results(
        self, held: Sequence[Sequence[Array | None]], like: Mapping[str, Sequence[Array]]
    ) -> None:
        """Writes what `hold` kept of each chunk. `like` is any of those chunks."""
        loop, outputs, stores = self.loop, self.loop.problem.spec.epilogue.quantized, 0
        for number, (source, part) in enumerate(self._values(like)):
            chunks = [x for each in held if (x := each[number]) is not None]
            own, columns = [output for output in outputs if output.source == source], None
            is_transposed = any(output.transposed for output in own)
            if chunks:
                rows = jnp.concatenate(chunks, 1)
                if is_transposed:
                    loop.tile_smem[0][self._own] = rows
            else:
                rows = plgpu.load(loop.tile_smem[number].at[self._own], layout=_LAYOUT)
            if is_transposed:
                self._meet()
                columns = load_transposed(loop.tile_smem[0 if chunks else number].at[:, self._own])
                self._meet()
            self._write(own, part, rows, columns, stores)
            stores += len(own)

    def _values(self, chunk: Mapping[str, Sequence[Array]]) -> list[tuple[str, int]]:
        """One that is only written transposed comes first, and so never waits in registers."""
        outputs = self.loop.problem.spec.epilogue.quantized
        by_rows = {output.source for output in outputs if not output.transposed}
        sources = sorted(chunk, key=by_rows.__contains__)
        return [(source, part) for source in sources for part in range(len(chunk[source]))]

    def operand(self, turn: Array, stage: Array) -> None:
        """Where nothing is multiplied, and the tile is a stage of the pipeline."""
        loop, problem = self.loop, self.loop.problem
        loop.take(turn, stage)
        a_smem, outputs = loop.a_smem.at[stage, 0], problem.spec.epilogue.quantized
        rows, columns = plgpu.load(a_smem.at[self._own], layout=_LAYOUT), None
        axes = [each.how.axis for each in problem.reductions]
        if 0 in axes or any(output.transposed for output in outputs):
            columns = load_transposed(a_smem.at[:, self._own])
        plgpu.commit_smem()  # Every warp has read the stage before TMA overwrites it.
        loop.release(stage)
        self._write(outputs, 0, rows, columns, 0)
        for _, how, _, place in problem.reductions:
            if how.axis:
                loop.store_piece(self.tile, 1, place, _row_maxima(rows))
                continue
            assert columns is not None
            column, _ = self._corner(transposed=True)
            loop.store_piece(self.tile._replace(column=column), 0, place, _row_maxima(columns))

    @property
    def _own(self) -> pl.Slice:
        return pl.Slice(pl.multiple_of(self.consumer * CHUNK_ROWS, CHUNK_ROWS), CHUNK_ROWS)

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.loop.met)
        plgpu.barrier_wait(self.loop.met)

    def _corner(self, transposed: bool, start: int = 0) -> tuple[Array, Array]:
        """Of its share, in the array as it is written. That part's columns begin at `start`."""
        row, column, own = self.tile.row, start + self.tile.column, self.consumer * CHUNK_ROWS
        return (column + own, pl.multiple_of(row - own, TILE)) if transposed else (row, column)

    def _write(
        self, outputs: Sequence[Output], part: int, rows: Array, columns: Array | None, stores: int
    ) -> None:
        """Each form of one part. The tile has had `stores` stores in 8 bits."""
        loop, problem, of_square = self.loop, self.loop.problem, None
        slots, lead = form_slots(problem), (self.tile.group,) * problem.out_lead
        for number, output in enumerate(outputs, start=stores):
            x, target = columns if output.transposed else rows, output.format
            assert x is not None
            assert target
            of_values, of_scales = loop.form_gmem(output)
            values_gmem, start = loop.part(of_values, part)
            row, column = self._corner(output.transposed, start)
            own = pl.ds(row, CHUNK_ROWS)
            if (given := loop.gmem.given_for(output)) is not None:
                at: Ref = given.at[(*lead, own)]
                scales = plgpu.load(at, layout=_LAYOUT.reduce(1), optimized=False)
            else:
                if target.blocks != (TILE, TILE):
                    largest = _row_maxima(x)
                else:  # Both forms have the same.
                    largest = of_square = self._tile_maximum(x) if of_square is None else of_square
                scales_gmem, _ = loop.part(of_scales, part)
                scales = scales_gmem[(*lead, div(column, TILE), own)] = target.scales(largest)
            x = x.astype(jnp.float32)
            values = target.nearest(x * lax.broadcast_in_dim(1 / scales, _HALF, (0,)))

            count = slots[target.dtype]
            slot = loop.form_smem[list(slots).index(target.dtype)].at[self.consumer, number % count]
            plgpu.wait_smem_to_gmem(count - 1 if number else 0, wait_read_only=True)
            slot[...] = values
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(slot, values_gmem.at[(*lead, own, pl.ds(column, TILE))])

    def _tile_maximum(self, x: Array) -> Array:
        """Over both consumers' shares, once for each of its rows."""
        maxima_smem = self.loop.maxima_smem
        maxima_smem[self._own] = _row_maxima(x)
        self._meet()
        every = plgpu.load(maxima_smem, layout=_LAYOUT.reduce(0), optimized=False)
        self._meet()
        return jnp.max(lax.broadcast_in_dim(every, _HALF, (1,)), 1)


def _row_maxima(x: Array) -> Array:
    return jnp.max(magnitude(x.astype(jnp.float32)), 1)
