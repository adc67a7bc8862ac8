"""Brings an MLP's tokens to its products on a ring, and their results home."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..comm.collectives import reshard
from ..kernels.quantized import is_quantized
from ..sharding.resharding import Resharding
from .mlp_schedule import MlpCall, MlpSchedule


def around_token_ring[S](
    call: MlpCall,
    schedule: MlpSchedule,
    tokens: Mapping[str, Array],
    begin: Callable[[int, Sequence[Array], S], tuple[Any, S]],
    state: S,
    result: str,
    finish: Callable[[Any, Any], Array],
    weight: Any,
    d: int,
) -> tuple[Array, S]:
    """`reduce(finish(begin(gather(tokens)), weight))`, a block of tokens at a time.

    Args:
        call: whose plan for x has the gather and the reduction.
        schedule: the blocks and the ring.
        tokens: matrices that are laid out as x is, by name.
        begin: takes the block's number, its tokens and the state. Returns what `finish` needs,
            and the new state.
        state: before the first block.
        result: the name of what `finish` makes.
        finish: the last product, by `weight` or by a part of its D.
        weight: a pytree of arrays.
        d: which dimension of the weight is D.
    """
    plan, ring = call.plan.x, schedule.token_ring
    assert ring is not None
    # The reduction first undoes each gather. The rest sums over axes that split nothing of x.
    gathers = len(plan.gather.steps)

    def gather(resharding: Resharding, arrays: Sequence[Array]) -> list[Array]:
        return [reshard(name, resharding, x) for name, x in zip(tokens, arrays, strict=True)]

    if ring.dim == 0:
        # Any split of D is gathered and scattered whole, for each block.
        gather_d, scatter_d = (
            dataclasses.replace(way, steps=tuple(s for s in way.steps[:gathers] if s.dim))
            for way in (plan.gather, plan.reduce)
        )
        total, state = ring.gather_and_sum(
            tokens,
            state,
            lambda step, block, state: begin(step, gather(gather_d, block), state),
            lambda inner: reshard(result, scatter_d, finish(inner, weight)),
            result,
        )
    else:
        # While one block of rows is summed, a stretch of D at a time, the next is gathered.
        def term(inner: Any, step: int) -> Array:
            pick = functools.partial(ring.on(d).pick, step=step)
            return finish(inner, jax.tree.map(pick, weight, is_leaf=is_quantized))

        blocks = list(zip(*(jnp.split(x, schedule.blocks) for x in tokens.values()), strict=True))
        held, totals = gather(plan.gather, blocks[0]), []
        for number, following in enumerate([*blocks[1:], ()]):
            inner, state = begin(number, held, state)
            operands = dict(zip(tokens, following, strict=False))
            total, held = ring.sum_and_gather(result, term, inner, operands)
            totals.append(total)
        total = jnp.concatenate(totals)
    return reshard(result, plan.reduce.without_first(gathers), total), state
