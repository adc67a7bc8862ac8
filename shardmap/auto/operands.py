"""Random operands for a problem that has only types, and the same problem with fewer rows."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..kernels.groups import Groups
from ..kernels.problem import Operand, Problem, Term, bytes_of
from ..kernels.quantized import in_e8m0

# Arrays repeat one pool of numbers, which needs no generator compiled. Its length is prime, so no
# two tiles are alike.
POOL = 1_000_003
_SPREAD = 32.0  # The standard deviation of quantised values, before their scales.
_NARROW_SPREAD = 1.5  # The same within e2m1's range.
_BLOCKS_A_GROUP = 6  # A usual group has two to eight.
_ROW_UNIT = 512  # Every backend's tiles and clusters divide this many rows.
_FEWEST_ROWS = 1024  # With fewer, a chip is not full, and its times say little of the whole.


def draw(problem: Problem, groups: Groups | None = None, stored: Problem | None = None) -> Problem:
    """Seeded operands whose matmul has values near 1, on the default device.

    A grouped problem gets random groups, unless it is given `groups`. `a` and `b` have the shapes
    of those in `stored`, if that is given.
    """
    rng = np.random.default_rng(0)
    pool = rng.standard_normal(POOL, np.float32)
    return from_pool(problem, stored or problem, pool, groups or _random_groups(problem, rng))


def _random_groups(problem: Problem, rng: np.random.Generator) -> Groups | None:
    """Of unequal sizes. Where there is room, one group is empty and the last rows are unused."""
    if problem.groups is None:
        return None
    number, blocks = problem.groups.number, problem.groups.of_block.shape[0]
    shares = rng.uniform(0.25, 1, number)
    if number > 2:
        shares[1] = 0
    used = max(min(blocks - 1, _BLOCKS_A_GROUP * number), 1)
    ends = np.cumsum(rng.multinomial(used, shares / shares.sum()))
    of_block = np.searchsorted(ends[:-1], np.arange(blocks), side="right")
    offsets = np.pad(ends, (1, 0)) * problem.block
    return Groups(*jax.device_put((offsets.astype(np.int32), of_block.astype(np.int32))))


@functools.partial(jax.jit, static_argnums=(0, 1))
def from_pool(problem: Problem, stored: Problem, pool: Array, groups: Groups | None) -> Problem:
    starts = iter(np.random.default_rng(1).integers(POOL, size=len(jax.tree.leaves(problem))))

    def fill(numbers: Array, like: jax.ShapeDtypeStruct) -> Array:
        return jnp.resize(jnp.roll(numbers, int(next(starts))).astype(like.dtype), like.shape)

    def normal[T](types: T, deviation: float = 1.0) -> T:
        return jax.tree.map(functools.partial(fill, pool.clip(-3.9, 3.9) * deviation), types)

    def scales(like: Array, size: float, equal_columns: int = 1) -> Array:
        *rows, columns = like.shape
        distinct = jax.ShapeDtypeStruct((*rows, -(-columns // equal_columns)), like.dtype)
        drawn = fill((1 + jnp.tanh(pool) / 2) * (size / _SPREAD), distinct)
        drawn = in_e8m0(drawn).astype(drawn.dtype) if problem.is_microscaled else drawn
        return drawn.repeat(equal_columns, -1)[..., :columns]

    depth = _BLOCKS_A_GROUP * problem.block if problem.by_contraction else problem.sizes.k
    of_b = max(depth * len(problem.terms), 1) ** -0.5

    def with_own_scales(x: Operand) -> Operand:
        """A scale in e4m3 cannot be small, so a tensor scale takes that part."""
        size = of_b * _SPREAD / _NARROW_SPREAD
        if x.tensor_scale is None:
            return x.map_scales(lambda like: scales(like, size))
        x = dataclasses.replace(x, tensor_scale=scales(x.tensor_scale, size))
        return x.map_scales(lambda like: scales(like, _SPREAD))

    spread = _NARROW_SPREAD if problem.dequantizes else _SPREAD
    a = normal(stored.a.values, 1.0 if problem.a.scales is None else spread)
    b = normal(stored.b_values, spread if problem.is_scaled else of_b)
    drawn = dataclasses.replace(
        problem.with_values(a, b),
        bias=normal(problem.bias),
        aux_inputs=normal(problem.aux_inputs),
        row_inputs=normal(problem.row_inputs),
        groups=groups,
        given_scales=tuple(scales(x, 1.0) for x in problem.given_scales),
        more_terms=tuple(
            Term(normal(term.a), normal(term.b, of_b), term.groups and groups)
            for term in problem.more_terms
        ),
    )
    if problem.dequantizes:
        return dataclasses.replace(drawn, b=tuple(map(with_own_scales, drawn.b)))
    return drawn.map_scales(lambda x: scales(x, 1.0), lambda x: scales(x, of_b, problem.scale_n))


def bytes_needed(problem: Problem) -> int:
    """More than a trial holds at once.

    That is its operands and a copy, XLA's outputs and two runs' own, and two results in f32.
    """
    in_f32 = 8 * problem.out_count * problem.sizes.m * problem.sizes.n * problem.accumulators
    in_f32 *= max(problem.count(parts) for parts in problem.out_types or [(problem.a.values,)])
    if problem.dequantizes:  # XLA widens a copy of the weights.
        in_f32 += 4 * problem.sizes.k * problem.sizes.n * problem.accumulators
    return 2 * bytes_of(problem) + 3 * bytes_of(problem.result_types) + in_f32 + 16 * POOL


def cut_to_fit(problem: Problem, room: int) -> Problem | None:
    """With as many of its tokens as a trial has `room` bytes for, or None if that is too few.

    Whole tiles are cut away, so a ragged last tile stays as it is.
    """
    unit = math.lcm(_ROW_UNIT, problem.block or 1, problem.scale_k or 1)
    while bytes_needed(problem) > room:
        rows = problem.a.shape[0]
        fewer = rows - rows // 2 // unit * unit
        if fewer == rows or fewer < _FEWEST_ROWS:
            return None
        problem = problem.map_terms(functools.partial(_with_tokens, rows=fewer))
    return problem


def _with_tokens(problem: Problem, rows: int) -> Problem:
    def resized[T](types: T, size: int = rows, axis: int = 0) -> T:
        def one(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return x.update(shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]))

        return jax.tree.map(one, types)

    cut = problem.with_values(resized(problem.a.values), problem.b_values)
    if groups := problem.groups:
        of_block = resized(groups.of_block, rows // problem.block)
        cut = dataclasses.replace(cut, groups=groups._replace(of_block=of_block))
    if not problem.spec.transpose_a:
        takers = (output for output in problem.outputs if output.takes_scales)
        given = zip(takers, problem.given_scales, strict=True)
        return dataclasses.replace(
            cut.map_scales(lambda x: resized(x, axis=1), lambda x: x),
            aux_inputs=resized(problem.aux_inputs),
            row_inputs=resized(problem.row_inputs),
            given_scales=tuple(
                x if output.transposed and x.ndim == 1 else resized(x) for output, x in given
            ),
        )
    # In a weight's gradient, the tokens are the contraction.
    cut = cut.with_values(cut.a.values, resized(problem.b_values))
    if problem.scale_k:
        fewer_blocks = functools.partial(resized, size=-(-rows // problem.scale_k))
        return cut.map_scales(fewer_blocks, fewer_blocks)
    return cut
