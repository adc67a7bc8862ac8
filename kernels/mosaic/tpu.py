"""The TPU main loop: the blocks of a grid over (rows, columns, K steps), and their products.

A weight that stacks gate and up is read and written in blocks of `[rows, 2, columns]`, as it is
stored. Other stacked arrays are `[2, rows, columns]` here, which keeps each half's rows together.
For those XLA chooses the layout, so the transpose need not move any data.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ..backend import needs_true_f32
from ..spec import Problem
from .tpu_tiles import TpuTiles, part_sizes, parts

type Ref = Any

_ALL = slice(None)


@dataclasses.dataclass(frozen=True)
class Block:
    """How one operand is cut up.

    Attributes:
        shape: the rows and columns of one part's block.
        index: from a grid point to the block's row and column.
        axis: where a stacked array has its gate/up axis.
    """

    shape: tuple[int, int]
    index: Callable[[Array, Array, Array], tuple[Any, Any]]
    axis: int

    def arrange(self, x: Array) -> Array:
        """From `[rows, 2, columns]` to the order that the kernel takes, or back."""
        return jnp.swapaxes(x, 0, 1) if x.ndim == 3 and self.axis == 0 else x

    def spec(self, x: Any) -> pl.BlockSpec:
        if x.ndim == 2:
            return pl.BlockSpec(self.shape, self.index)
        return pl.BlockSpec(self._with(self.shape, 2), lambda *at: self._with(self.index(*at), 0))

    def places(self, refs: Sequence[Ref], rows: slice = _ALL) -> list[tuple[Ref, Any]]:
        """For each part, its ref and the index of these rows there."""
        if refs[0].ndim == 2:
            return [(ref, (rows, _ALL)) for ref in refs]
        return [(refs[0], self._with((rows, _ALL), part)) for part in range(2)]

    def load(self, refs: Sequence[Ref], rows: slice = _ALL) -> list[Array]:
        return [ref[index] for ref, index in self.places(refs, rows)]

    def _with(self, sides: Sequence[Any], entry: int) -> tuple[Any, ...]:
        return (*sides[: self.axis], entry, *sides[self.axis :])


@dataclasses.dataclass(frozen=True)
class MainLoop:
    problem: Problem
    tiles: TpuTiles

    @property
    def grid(self) -> tuple[int, int, int]:
        (m, k, n), tiles = part_sizes(self.problem), self.tiles
        return pl.cdiv(m, tiles.m), pl.cdiv(n, tiles.n), pl.cdiv(k, tiles.k)

    @property
    def a(self) -> Block:
        if self.problem.spec.transpose_a:
            return Block((self.tiles.k, self.tiles.m), lambda i, j, s: (s, i), 0)
        return Block((self.tiles.m, self.tiles.k), lambda i, j, s: (i, s), 0)

    @property
    def b(self) -> Block:
        """The weight, except in a weight's gradient, which is what transposes `a`."""
        axis = 0 if self.problem.spec.transpose_a else 1
        if self.problem.spec.transpose_b:
            return Block((self.tiles.n, self.tiles.k), lambda i, j, s: (j, s), axis)
        return Block((self.tiles.k, self.tiles.n), lambda i, j, s: (s, j), axis)

    @property
    def bias(self) -> Block:
        return Block((1, self.tiles.n), lambda i, j, s: (0, j), 0)

    @property
    def out(self) -> Block:
        """Of the epilogue's inputs too."""
        return Block((self.tiles.m, self.tiles.n), lambda i, j, s: (i, j), 1 - self.b.axis)

    def each_operand(self, function: Callable[[Block, Any], Any], problem: Problem) -> Problem:
        blocks = Problem(problem.spec, self.a, self.b, self.bias, self.out)  # type: ignore[arg-type]
        return jax.tree.map(
            lambda block, arrays: jax.tree.map(lambda x: function(block, x), arrays),
            blocks,
            problem,
        )

    def scratch_types(self) -> list[Any]:
        shape = (parts(self.problem)[1], self.tiles.m, self.tiles.n)
        return [pltpu.VMEM(shape, jnp.float32)] if self.grid[2] > 1 else []

    def sub_tiles(self) -> list[slice]:
        m, size = self.tiles.m, self.tiles.sub_m or self.tiles.m
        return [slice(start, min(start + size, m)) for start in range(0, m, size)]

    def multiplier(self, vmem: Problem, last: bool) -> Callable[[slice], list[Array]]:
        """From a sub-tile's rows to this step's term of each accumulator."""
        spec = self.problem.spec
        a_axis, b_axis = int(not spec.transpose_a), int(spec.transpose_b)
        depth = part_sizes(self.problem).k % self.tiles.k if last else 0
        precision = lax.Precision.HIGHEST if needs_true_f32(self.problem) else lax.Precision.DEFAULT

        def inside(block: Array, axis: int) -> Array:
            """Past `depth`, a block holds junk. That may be NaN, so select, and do not multiply."""
            if not depth:
                return block
            keep = lax.broadcasted_iota(jnp.int32, block.shape, axis) < depth
            return jnp.where(keep, block.astype(jnp.float32), 0).astype(block.dtype)

        def dot(a: Array, b: Array) -> Array:
            axes = (((a_axis,), (b_axis,)), ((), ()))
            return lax.dot_general(a, b, axes, precision, preferred_element_type=jnp.float32)

        bs = [inside(b, b_axis) for b in self.b.load(vmem.b)]

        def multiply(rows: slice) -> list[Array]:
            blocks = [vmem.a[:, rows]] if spec.transpose_a else self.a.load([vmem.a], rows)
            first, *second = (inside(a, a_axis) for a in blocks)
            if second:  # Gate and up are two stretches of K.
                return [dot(first, bs[0]) + dot(second[0], bs[1])]
            return [dot(first, b) for b in bs]

        return multiply

    def cost_estimate(self) -> pl.CostEstimate:
        problem, (rows, columns, steps) = self.problem, self.grid

        def size(arrays: Any) -> int:
            return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))

        # With all of K in a block, `a` stays in VMEM while its row of blocks is made.
        operands = (columns if steps > 1 else 1) * size(problem.a) + rows * size(problem.b)
        return pl.CostEstimate(
            flops=problem.flops,
            transcendentals=problem.sizes.m * problem.sizes.n * problem.is_fused,
            bytes_accessed=operands + size((problem.aux_inputs, problem.out_types)),
        )
