"""How Blackwell writes MXFP8: in a matmul's epilogue, and in a kernel that does nothing else.

Either way a warpgroup has a strip of 128 rows by 64 columns in shared memory. It reads that back in
each orientation, 64 by 32 at a time, so that a scale covers a row of registers, which one warp has.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..hopper.block import Block, Ref, load_transposed, swizzled
from ..hopper.scheduler import Tile, TileScheduler, div
from ..problem import Parts, Problem
from ..quantized import MX_BLOCK, magnitude
from .tiles import FORM_SLOTS, ROWS, STRIP, held_values


def scratch_types(problem: Problem, warpgroups: int) -> dict[str, Any]:
    """The strips, and the slots through which their squares are stored."""
    if not (outputs := problem.spec.epilogue.quantized):
        return {"strip_smem": None, "form_smem": None}
    dtype, target = outputs[0].dtype, outputs[0].format
    assert target
    strips = warpgroups, len(held_values(problem)), ROWS, STRIP
    return {
        "strip_smem": swizzled(strips, dtype, MX_BLOCK * dtype.itemsize),
        "form_smem": swizzled((warpgroups, FORM_SLOTS, STRIP, STRIP), target.dtype, MX_BLOCK),
    }


@dataclasses.dataclass(frozen=True)
class Quantizing(Block):
    """A block that can write MXFP8."""

    strip_smem: Ref
    form_smem: Ref

    chunk_rows = ROWS
    layout = plgpu.Layout.TCGEN05

    @property
    def rows(self) -> int:
        return ROWS

    @property
    def width(self) -> int:
        return MX_BLOCK

    def hold(self, tile: Tile, column: int, chunk: Mapping[str, Sequence[Array]]) -> None:
        """Keeps the chunk of each value at this column of the tile. A full strip is written."""
        inside = column % STRIP
        for number, (source, part) in enumerate(held_values(self.problem)):
            self.strip_smem[0, number, :, pl.ds(inside, self.width)] = chunk[source][part]
        if inside + self.width == STRIP:
            self.write_strips(0, tile._replace(column=tile.column + (column - inside)))

    def write_strips(self, warpgroup: Array | int, corner: Tile) -> None:
        epilogue, stores = self.problem.spec.epilogue, itertools.count()
        lead = (corner.group,) * self.problem.out_lead
        values = enumerate(held_values(self.problem))
        for (number, (source, part)), output in itertools.product(values, epilogue.quantized):
            if output.source != source or not output.format:
                continue
            of_values, of_scales = self.form_gmem(output)
            values_gmem, start = self.part(of_values, part)
            scales_gmem, _ = self.part(of_scales, part)
            for top in range(0, ROWS, STRIP):
                square = self.strip_smem.at[warpgroup, number, pl.ds(top, STRIP)]
                row, column = corner.row + top, start + corner.column
                row, column = (column, row) if output.transposed else (row, column)
                pieces = []
                for left in range(0, STRIP, MX_BLOCK):
                    x = _blocks(square, left, output.transposed).astype(jnp.float32)
                    scales = output.format.scales(jnp.max(magnitude(x), 1))
                    scales_gmem[*lead, div(column + left, MX_BLOCK), pl.ds(row, STRIP)] = scales
                    x *= lax.broadcast_in_dim(1 / scales, x.shape, (0,))
                    pieces.append(output.format.nearest(x))
                # Every output has two squares, so the slots alternate from strip to strip too.
                slot = self.form_smem.at[warpgroup, next(stores) % FORM_SLOTS]
                plgpu.wait_smem_to_gmem(FORM_SLOTS - 1, wait_read_only=True)
                slot[...] = jnp.concatenate(pieces, 1)
                plgpu.commit_smem()
                sides = pl.ds(row, STRIP), pl.ds(column, STRIP)
                plgpu.copy_smem_to_gmem(slot, values_gmem.at[*lead, *sides])


def _blocks(square: Ref, first: int, transposed: bool) -> Array:
    """64 blocks, one in each row."""
    if transposed:
        return load_transposed(square.at[pl.ds(first, MX_BLOCK)])
    return plgpu.load(square.at[:, pl.ds(first, MX_BLOCK)], layout=plgpu.Layout.WGMMA)


def quantize_kernel(
    scheduler: TileScheduler, gmem: Problem, *fresh: Parts, loaded: Ref, **scratch: Ref
) -> None:
    """A block takes one tile, a strip for each warpgroup. Several share a multiprocessor."""
    block = Quantizing.of(scheduler, gmem, fresh, **scratch)
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(block.scheduler.turns() > 0)
    def _() -> None:
        tile = block.scheduler.tile(jnp.int32(0))
        corner = tile._replace(column=tile.column + warpgroup * STRIP)
        sides = pl.ds(corner.row, ROWS), pl.ds(corner.column, STRIP)
        source: Ref = gmem.a.values.at[(tile.group,) * block.problem.out_lead + sides]
        plgpu.copy_gmem_to_smem(source, block.strip_smem.at[warpgroup, 0], loaded.at[warpgroup])
        plgpu.barrier_wait(loaded.at[warpgroup])
        block.write_strips(warpgroup, corner)
        plgpu.wait_smem_to_gmem(0)
