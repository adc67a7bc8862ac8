"""Brings an MLP's tokens to its products and their results home, whole or on a ring."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..comm.collectives import run
from ..comm.rings import Ring
from ..sharding.planner import Route
from .mlp_schedule import MlpSchedule


@dataclasses.dataclass(frozen=True)
class BlockWork[S]:
    """What a pass does with each block of tokens.

    Attributes:
        route: that of x.
        schedule: the blocks and the ring.
        begin: as for `Ring.run`.
        finish: multiplies what `begin` made by `weight`, or by a part of its D.
        weight: the last product's.
        d: which of its dimensions is D.
    """

    route: Route
    schedule: MlpSchedule
    begin: Callable[[int, Any, S], tuple[Array, S]]
    finish: Callable[[Array, Array], Array]
    weight: Array
    d: int

    def run(self, arrays: tuple[Array, ...], state: S) -> tuple[Array, S]:
        """Gathers `arrays`, which are laid out as x is, and settles what is made of them."""
        schedule, (fetch, settle) = self.schedule, self.schedule.beside_ring(self.route)

        def begin(step: int, block: Any, state: S) -> tuple[Array, S]:
            return self.begin(step, tuple(run(fetch, array) for array in block), state)

        def finish(inner: Array) -> Array:
            return run(settle, self.finish(inner, self.weight))

        total: Array | None
        if schedule.width:
            total, state = self._in_pieces(schedule.width, arrays, state)
        elif schedule.tokens:
            total, state = schedule.tokens.run(arrays, state, begin, finish)
        else:
            inner, state = begin(0, arrays, state)
            return finish(inner), state
        assert total is not None
        return run(schedule.after_ring(self.route), total), state

    def _in_pieces(self, ring: Ring, arrays: tuple[Array, ...], state: S) -> tuple[Array, S]:
        """On a ring over D. While one piece of rows is summed, the next piece is gathered."""
        pieces = list(zip(*(jnp.split(a, self.schedule.blocks) for a in arrays), strict=True))
        held, results = tuple(run(self.route.fetch, array) for array in pieces[0]), []

        def term(inner: Array, step: int) -> Array:
            return self.finish(inner, ring.on(self.d).pick(self.weight, step))

        for number, following in enumerate([*pieces[1:], ()]):
            inner, state = self.begin(number, held, state)
            total, held = ring.sum_and_gather(inner, term, following)
            results.append(total)
        return jnp.concatenate(results), state
