"""Reduced outputs: the piece that each tile writes, and how the pieces are joined."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .outputs import Reduction
from .problem import PartTypes, Problem, Results, Written, round_up
from .quantized import maxima
from .tiles import Tiles


def piece_rows(problem: Problem, tiles: Tiles) -> int:
    """A kernel that multiplies nothing has each column of its tile in one place."""
    return tiles.piece_rows if problem.multiplies else tiles.m


def can_take_maxima(problem: Problem, tiles: Tiles) -> bool:
    """Maxima would count what lies past an edge, and a kernel's piece cannot be cut in two."""
    (m, _, n), pieces = problem.sizes, (piece_rows(problem, tiles), tiles.n)
    wanted = (each.how for each in problem.reductions if each.output.is_maxima)
    return not any(m % tiles.m or n % tiles.n or how.span % pieces[how.axis] for how in wanted)


def with_maxima_after(run: Callable[[Problem], Results], problem: Problem) -> Results:
    """`run` without the maxima, which are then read from its results."""
    others = [out for out in problem.outputs if not out.is_maxima]
    results = dict(run(problem.with_outputs(others))) if others else {}
    sources = results if problem.multiplies else {"out": (problem.a.values,)}
    rows = problem.groups.offsets[-1] if problem.groups else None
    for output in problem.outputs:
        if (how := output.reduction) and output.is_maxima:
            blocks = (1,) * problem.out_lead + how.blocks
            results[output.name] = tuple(maxima(x, blocks, rows) for x in sources[output.source])
    return results


def launched_types(problem: Problem, tiles: Tiles) -> tuple[PartTypes, ...]:
    """The outputs that are not reduced, then each tile's piece of those that are.

    Reductions over columns are one `[number, pieces, M]`, and then those over rows one
    `[number, pieces, N]`. Both have room for whole tiles.
    """
    (m, _, n), axes = problem.sizes, [each.how.axis for each in problem.reductions]
    m, n = round_up(m, tiles.cover), round_up(n, tiles.n)
    shapes = (axes.count(1), n // tiles.n, m), (axes.count(0), m // piece_rows(problem, tiles), n)
    pieces = ((jax.ShapeDtypeStruct(shape, jnp.float32),) for shape in shapes if shape[0])
    return (*problem.out_types, *pieces)


def join_pieces(problem: Problem, tiles: Tiles, written: Written) -> Results:
    """The reduced outputs, from the pieces that `launched_types` describes."""
    m, dtypes = problem.sizes.m, {output.name: output.dtype for output in problem.outputs}
    results: Results = {}

    @functools.cache
    def joined(how: Reduction) -> Array:
        """Of all the pieces along its axis at once, or XLA would read them all for each."""
        side = tiles.n if how.axis else piece_rows(problem, tiles)
        height = 1 if how.axis else side
        x = written[0][0][:, :, :m].mT if how.axis else written[-1][0][:, : m // height]
        if how.kind == "sum":
            return x.sum(2)
        rows = problem.groups.offsets[-1] // height if problem.groups else None
        blocks = how._replace(span=how.span // side).blocks
        return jax.vmap(lambda each: maxima(each, blocks, rows))(x)

    for output, how, _, place in problem.reductions:
        own = joined(how)[place]
        if output.is_maxima:
            stored = jnp.finfo(dtypes.get(output.source, problem.dtype))
            own = lax.reduce_precision(own, stored.nexp, stored.nmant)
        results[output.name] = (*results.get(output.name, ()), own)
    return results
