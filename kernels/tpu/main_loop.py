"""The TPU main loop: the blocks of a grid over (rows, columns, K steps), and their matmuls.

A weight that stacks gate and up is read and written in blocks of `[rows, 2, columns]`, as it is
stored. Other stacked arrays are `[2, rows, columns]` here, which keeps each half's rows together.
For those XLA chooses the layout, so the transpose need not move any data.

With groups, the grid is as long as they need, and tables of scalars give each step's group.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ..groups import Groups
from ..problem import Problem, Written, bytes_of
from .tiles import TpuTiles, part_sizes, parts

_ALL = slice(None)

type Index = tuple[slice | int, ...]


class Place(NamedTuple):
    """A point of the grid: its block of M, of N and of K, its group, and where in K that is."""

    i: Array
    j: Array
    s: Array
    group: Array | None
    is_first: Array
    is_last: Array
    is_empty: Array | bool = False


@dataclasses.dataclass(frozen=True)
class Block:
    """How one operand is cut up.

    Attributes:
        shape: the rows and columns of one part's block.
        index: the fields of `Place` that give the block's row and column. Any other name is 0.
        axis: where a stacked array has its gate/up axis.
        leading: likewise for each leading axis, which the kernel does not see.
    """

    shape: tuple[int, int]
    index: str
    axis: int
    leading: tuple[str, ...] = ()

    def arrange(self, x: Array) -> Array:
        """From `[rows, 2, columns]` to the order that the kernel takes, or back."""
        stacked = x.ndim - len(self.leading) == 3
        return jnp.swapaxes(x, -3, -2) if stacked and self.axis == 0 else x

    def spec(self, x: Array, place: Callable[..., Place]) -> pl.BlockSpec:
        def whole[T](leading: Sequence[T], sides: Sequence[T], stack: T) -> tuple[T, ...]:
            return *leading, *(self._with(sides, stack) if x.ndim - len(leading) == 3 else sides)

        def index(*at: Array | Ref) -> tuple[Array | int, ...]:
            fields = place(*at)._asdict()
            sides = [fields.get(name, 0) for name in self.index]
            return whole([fields.get(name, 0) for name in self.leading], sides, 0)

        return pl.BlockSpec(whole([None] * len(self.leading), self.shape, 2), index)

    def places[R: (Array, Ref)](
        self, refs: Sequence[R], rows: slice = _ALL
    ) -> list[tuple[R, Index]]:
        """For each part, its ref and the index of these rows there."""
        if refs[0].ndim == 2:
            return [(ref, (rows, _ALL)) for ref in refs]
        return [(refs[0], self._with((rows, _ALL), part)) for part in range(2)]

    def load(self, refs: Sequence[Array], rows: slice = _ALL) -> list[Array]:
        return [ref[index] for ref, index in self.places(refs, rows)]

    def _with[T](self, sides: Sequence[T], entry: T) -> tuple[T, ...]:
        return (*sides[: self.axis], entry, *sides[self.axis :])


@dataclasses.dataclass(frozen=True)
class MainLoop:
    """Inside the kernel, `tables` has the refs of those from `grid_and_tables`."""

    problem: Problem
    tiles: TpuTiles
    tables: Sequence[Ref] = ()

    @property
    def grid(self) -> tuple[int, int, int]:
        (m, k, n), tiles = part_sizes(self.problem), self.tiles
        return pl.cdiv(m, tiles.m), pl.cdiv(n, tiles.n), pl.cdiv(k, tiles.k)

    def grid_and_tables(
        self, groups: Groups | None
    ) -> tuple[tuple[Array | int, ...], tuple[Array, ...]]:
        rows, columns, depth = self.grid
        if groups is None:
            return self.grid, ()
        if self.problem.by_rows:
            # Rows run inside columns, so that a group's weights stay in VMEM.
            used = jnp.maximum(groups.offsets[-1] // self.tiles.m, 1)
            return (columns, used, depth), (groups.of_block,)
        steps = groups.steps(self.problem.sizes.k, self.tiles.k, least=1)
        return (rows, columns, steps.number), (groups.offsets, steps.group, steps.row)

    def place(self, i: Array, j: Array, s: Array, *tables: Ref) -> Place:
        last, k = self.grid[2] - 1, jnp.int32(self.tiles.k)
        if self.problem.by_contraction:
            offsets, group, row = tables[0], tables[1][s], tables[2][s]
            start, end = offsets[group], offsets[group + 1]
            block = jnp.minimum(lax.div(row, k), last)
            return Place(i, j, block, group, row == start, row + k >= end, start == end)
        if self.problem.by_rows:
            group = tables[0][lax.div(j, jnp.int32(self.problem.block // self.tiles.m))]
            return Place(j, i, s, group, s == 0, s == last)
        return Place(i, j, s, None, s == 0, s == last)

    def spec(self, block: Block, x: Array) -> pl.BlockSpec:
        return block.spec(x, self.place)

    @property
    def a(self) -> Block:
        if self.problem.spec.transpose_a:
            return Block((self.tiles.k, self.tiles.m), "si", 0)
        return Block((self.tiles.m, self.tiles.k), "is", 0)

    @property
    def b(self) -> Block:
        """The weight, except in a weight's gradient, which is what transposes `a`."""
        axis = 0 if self.problem.spec.transpose_a else 1
        leading = ("group",) if self.problem.by_rows else ()
        if self.problem.spec.transpose_b:
            return Block((self.tiles.n, self.tiles.k), "js", axis, leading)
        return Block((self.tiles.k, self.tiles.n), "sj", axis, leading)

    @property
    def bias(self) -> Block:
        return Block((1, self.tiles.n), "0j", 0, self.b.leading)

    @property
    def out(self) -> Block:
        """Of the epilogue's inputs too."""
        leading = ("group",) if self.problem.by_contraction else ()
        return Block((self.tiles.m, self.tiles.n), "ij", 1 - self.b.axis, leading)

    @property
    def scales_a_step(self) -> int:
        size = self.problem.scale_k
        return self.tiles.k // size if size else 1

    def by_step(self, scale: Array) -> Array:
        """From `[..., blocks of K, size]` to `[..., steps, blocks in a step, size]`."""
        *lead, blocks, size = scale.shape
        edges = [*[(0, 0)] * len(lead), (0, -blocks % self.scales_a_step), (0, 0)]
        return jnp.pad(scale, edges).reshape(*lead, -1, self.scales_a_step, size)

    def scale(self, vmem: Problem, part: int, rows: slice, block: int) -> Array:
        """Both operands' scales in one block of this step, multiplied."""
        at = slice(block, block + 1)
        return vmem.a_scales[rows, at] * vmem.b_scales[part][at]

    def each_operand(self, function: Callable[[Block, Array], object], problem: Problem) -> Problem:
        """With `function` of each array and its block in the place of that array."""
        # The field of `Place` that picks a row of the scales.
        step = "group" if self.problem.scales_by_group else "s" if problem.scale_k else "0"
        a_scales = Block((self.tiles.m, self.scales_a_step), "i0", 0, (step,))
        b_scales = Block((self.scales_a_step, self.tiles.n), "0j", 0, (*self.b.leading, step))

        def each[T](block: Block, arrays: T) -> T:
            return jax.tree.map(functools.partial(function, block), arrays)

        problem = problem.map_terms(
            lambda term: term.with_values(each(self.a, term.a.values), each(self.b, term.b_values))
        )
        return dataclasses.replace(
            problem.map_scales(lambda x: each(a_scales, x), lambda x: each(b_scales, x)),
            bias=each(self.bias, problem.bias),
            aux_inputs=each(self.out, problem.aux_inputs),
            row_inputs=each(Block((self.tiles.m, 1), "i0", 0), problem.row_inputs),
        )

    def out_specs(self, outputs: Written) -> tuple[tuple[pl.BlockSpec, ...], ...]:
        pieces = [
            Block((self.tiles.m, count), "i0", 0, ("j",))
            if axis
            else Block((count, self.tiles.n), "0j", 0, ("i",))
            for axis, count in self._reduced.items()
        ]
        blocks = zip([self.out] * len(self.problem.out_types) + pieces, outputs, strict=True)
        return tuple(tuple(self.spec(block, x) for x in parts) for block, parts in blocks)

    def arranged(self, outputs: Written, back: bool = False) -> Written:
        """In the order that the kernel writes, or back. Pieces lead, and rows stay rows."""
        count, orders = len(self.problem.out_types), ((1, 0, 2), (2, 0, 1) if back else (1, 2, 0))
        pieces = zip(self._reduced, outputs[count:], strict=True)
        matrices = jax.tree.map(self.out.arrange, outputs[:count])
        return *matrices, *((x.transpose(orders[axis]),) for axis, (x,) in pieces)

    @property
    def _reduced(self) -> dict[int, int]:
        """How many reductions there are along each axis, as `launched_types` orders them."""
        axes = [each.how.axis for each in self.problem.reductions]
        return {axis: axes.count(axis) for axis in (1, 0) if axis in axes}

    def scratch_types(self) -> list[pl.MemoryRef]:
        shape = (parts(self.problem)[1], self.tiles.m, self.tiles.n)
        in_steps = self.grid[2] > 1 or self.problem.by_contraction
        return [pltpu.VMEM(shape, jnp.float32)] if in_steps else []

    def inside_columns(self, terms: Array, place: Place) -> Array:
        """Without the junk past the last column."""
        if (n := self.problem.sizes.n) % self.tiles.n:
            columns = place.j * self.tiles.n + lax.broadcasted_iota(jnp.int32, terms.shape, 1)
            terms = jnp.where(columns < n, terms, 0)
        return terms

    def sub_tiles(self) -> list[slice]:
        m, size = self.tiles.m, self.tiles.sub_m or self.tiles.m
        return [slice(start, min(start + size, m)) for start in range(0, m, size)]

    def multiplier(self, vmem: Problem, last: bool) -> Callable[[slice], list[Array]]:
        """From a sub-tile's rows to what this step adds to each accumulator."""
        each = [self._multiplier(term, last) for term in vmem.terms]
        return lambda rows: [
            functools.reduce(jnp.add, terms)
            for terms in zip(*(multiply(rows) for multiply in each), strict=True)
        ]

    def _multiplier(self, vmem: Problem, last: bool) -> Callable[[slice], list[Array]]:
        spec, scale_k = self.problem.spec, self.problem.scale_k
        a_axis, b_axis = spec.k_axes
        depth = part_sizes(self.problem).k % self.tiles.k if last else 0
        precision = lax.Precision.HIGHEST if self.problem.needs_true_f32 else lax.Precision.DEFAULT

        def inside(block: Array, axis: int) -> Array:
            """Past `depth`, a block holds junk. That may be NaN, so select, and do not multiply."""
            if not depth:
                return block
            keep = lax.broadcasted_iota(jnp.int32, block.shape, axis) < depth
            return jnp.where(keep, block.astype(jnp.float32), 0).astype(block.dtype)

        def dot(a: Array, b: Array) -> Array:
            axes = (((a_axis,), (b_axis,)), ((), ()))
            return lax.dot_general(a, b, axes, precision, vmem.sum_dtype).astype(jnp.float32)

        def in_blocks(a: Array, part: int, rows: slice) -> Iterator[Array]:
            for block in range(self.scales_a_step):
                edges = block * scale_k, (block + 1) * scale_k
                pair = zip((a, bs[part]), (a_axis, b_axis), strict=True)
                term = dot(*(lax.slice_in_dim(x, *edges, axis=axis) for x, axis in pair))
                yield term * self.scale(vmem, part, rows, block)

        bs = [inside(b, b_axis) for b in self.b.load(vmem.b_values)]

        def multiply(rows: slice) -> list[Array]:
            a_vmem = vmem.a.values
            blocks = [a_vmem[:, rows]] if spec.transpose_a else self.a.load([a_vmem], rows)
            first, *second = (inside(a, a_axis) for a in blocks)
            if second:  # Gate and up are two stretches of K.
                return [dot(first, bs[0]) + dot(second[0], bs[1])]
            if scale_k:
                return [
                    functools.reduce(jnp.add, in_blocks(first, i, rows)) for i in range(len(bs))
                ]
            return [dot(first, b) for b in bs]

        return multiply

    def cost_estimate(self) -> pl.CostEstimate:
        problem, (rows, columns, steps) = self.problem, self.grid
        a, b = bytes_of(problem.a.values), bytes_of(problem.b_values)
        # With all of K in a block, `a` stays in VMEM while its row of blocks is made.
        operands = (columns if steps > 1 else 1) * a + rows * b
        if problem.by_rows:
            operands = columns * a + b
        return pl.CostEstimate(
            flops=problem.flops,
            transcendentals=problem.sizes.m * problem.sizes.n if problem.is_fused else 0,
            bytes_accessed=operands * len(problem.terms)
            + bytes_of((problem.aux_inputs, problem.out_types)),
        )
