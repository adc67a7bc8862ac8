"""A mixture's tokens, in rounds. The first has room for a usual routing, and the rest is rare.

A choice that finds a buffer full stays pending, and runs in a later round. So no token is dropped,
and a skewed routing costs time instead of memory. Later rounds keep nothing for the backward pass,
which finds the same choices pending, and computes their pre-activations again.
"""

import dataclasses
import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..arguments.checks import rows
from ..call import MoeCall
from ..comm.batching import item_by_item
from ..comm.collectives import all_reduce_max
from ..comm.recording import repeated
from ..kernels.varying import vary, varying_axes
from ..passes import Counts, Preacts
from ..schedule.experts import LATER_ROUNDS, Buffers, MoeSchedule
from ..sharding.layouts import without
from .choices import cleaned, counted, within_capacity
from .flow import Down, Halves, Mapped, Sums, Up, WeightGradients, Weights
from .rounds import ExpertTokens, Outcome, run_round
from .route import find_route


@dataclasses.dataclass(frozen=True)
class ExpertFlow:
    """A backward pass has `preacts`, if they were kept."""

    call: MoeCall
    schedule: MoeSchedule
    weights: Weights
    tokens: ExpertTokens
    preacts: Preacts | None = None

    def map(self, up: Up, down: Down, gradients: WeightGradients | None = None) -> Mapped:
        rounds = _Rounds(self.call, self.schedule, Halves(up, down, gradients))
        weights = vary(self.weights, frozenset(self.call.plan.axes))
        mapped = item_by_item(rounds.run)(jax.tree.map(rows, self.tokens), weights, self.preacts)
        of_flow = {name: x.reshape(self.tokens.ids.shape) for name, x in mapped.gradients.items()}
        return mapped._replace(out=mapped.out.reshape(self.tokens.x.shape), gradients=of_flow)


type _State = tuple[Outcome, Array, Array]  # With the ids last tried, and each piece's turns.
type _Finished = tuple[Outcome, Array]


class _Rounds(NamedTuple):
    call: MoeCall
    schedule: MoeSchedule
    halves: Halves

    def run(self, tokens: ExpertTokens, weights: Weights, saved: Preacts | None) -> Mapped:
        call, schedule, _ = self
        asked = cleaned(tokens.ids, schedule.experts)
        tokens = tokens._replace(ids=within_capacity(call, schedule, asked))
        one_round = functools.partial(run_round, *self, schedule.buffers, schedule.pieces)
        outcome, preacts = one_round(tokens, weights, Sums(), saved)
        later = jnp.int32(0)
        if schedule.buffers.can_overflow:
            in_a_loop = jax.custom_jvp(self._in_a_loop)
            # For second derivatives: a loop of unknown length has no reverse mode.
            in_a_loop.defjvp(functools.partial(jax.jvp, self._all_at_once))
            outcome, later = in_a_loop(tokens, weights, outcome)
        if outcome.dweights is not None:
            return Mapped(outcome.out, outcome.sums, gradients={"weights": outcome.dweights})
        if not call.expert_options.with_stats:
            return Mapped(outcome.out, outcome.sums, preacts)
        if schedule.buffers.can_overflow:
            later = all_reduce_max("stats", later, without(call.plan.axes, schedule.in_step))
        counts = Counts(counted(call, schedule.experts, asked, tokens.ids), 1 + later)
        return Mapped(outcome.out, outcome.sums, preacts, counts)

    def _in_a_loop(self, tokens: ExpertTokens, weights: Weights, first: Outcome) -> _Finished:
        """With every later round added, and the most of those that a piece took."""
        size, none = self.schedule.pieces[0].stop, self.schedule.experts

        def one_more(state: _State) -> _State:
            so_far, tried, turns = state
            piece = jnp.argmax(so_far.overflowed).astype(jnp.int32)
            # A short last piece starts early, among another's tokens, which are left out.
            start = jnp.minimum(piece * size, len(tried) - size)
            is_own = jnp.arange(size, dtype=jnp.int32)[:, None] >= piece * size - start
            window = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
            own = jax.tree.map(window, tokens._replace(ids=tried))
            own = own._replace(ids=jnp.where(is_own, own.ids, none))
            own = own._replace(ids=self._pending(own))
            new = self._added(self.schedule.buffers, own, weights, so_far, start)
            return (
                new._replace(overflowed=so_far.overflowed.at[piece].set(new.overflowed[0])),
                lax.dynamic_update_slice_in_dim(tried, own.ids, start, 0),
                turns.at[piece].add(1),
            )

        turns = vary(jnp.zeros_like(first.overflowed), varying_axes(first.overflowed))
        with repeated(0), jax.named_scope(LATER_ROUNDS):
            outcome, _, turns = lax.while_loop(
                lambda state: state[0].overflowed.any(), one_more, (first, tokens.ids, turns)
            )
        return outcome, turns.max()

    def _all_at_once(self, tokens: ExpertTokens, weights: Weights, first: Outcome) -> _Finished:
        """The same, in one round that has room for any routing."""
        each = (jax.tree.map(operator.itemgetter(span), tokens) for span in self.schedule.pieces)
        tokens = tokens._replace(ids=jnp.concatenate([self._pending(own) for own in each]))
        roomy = self.schedule.buffers.for_any_routing(self.call, len(tokens.x))
        whole = self._added(roomy, tokens, weights, first, 0)
        return whole._replace(overflowed=first.overflowed), first.overflowed.max()

    def _pending(self, tried: ExpertTokens) -> Array:
        """The ids that a piece's last round left. It is routed again, so that no round need say."""
        route = find_route(self.call, self.schedule.buffers, tried.ids, tried.weights)
        return jnp.where(route.has_run(), self.schedule.experts, tried.ids)

    def _added(
        self,
        buffers: Buffers,
        tokens: ExpertTokens,
        weights: Weights,
        so_far: Outcome,
        start: Array | int,
    ) -> Outcome:
        """With one more round, for these tokens, which are the device's from `start` on."""

        def plus(total: Array, term: Array) -> Array:
            summed = lax.dynamic_slice_in_dim(total, start, len(term)) + term
            return lax.dynamic_update_slice_in_dim(total, summed, start, 0)

        spans = [slice(0, len(tokens.x))]
        new, _ = run_round(*self, buffers, spans, tokens, weights, so_far.sums, None)
        # Or XLA would move their all-reduces out of the loop, to where they always run.
        terms = lax.optimization_barrier((new.out, new.dweights))
        out, dweights = jax.tree.map(plus, (so_far.out, so_far.dweights), terms)
        return new._replace(out=out, dweights=dweights)
