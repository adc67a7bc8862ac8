"""The whole way of one piece of tokens, in one round: gathers, hops, and the experts' rows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ..call import MoeCall
from ..comm.collectives import reshard
from ..comm.recording import traced_once
from ..kernels.varying import vary
from ..schedule.experts import Buffers
from ..sharding.layouts import without
from ..sharding.moe_planner import TokenPlan
from .exchange import Exchange
from .routing import Routing

ALL_HOPS = slice(None)
FIRST_HOP, LATER_HOPS = slice(1), slice(1, None)  # Of two, the first crosses the network.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Route:
    """Tokens are *at home*, then *gathered*, and have *arrived* once they have made every hop.

    Attributes:
        call: the layer's.
        buffers: the room that they have.
        exchanges: one for each hop.
        routing: from the arrived tokens to the experts' rows.
        gathered_ids: `[T, k]`, with E for no expert.
        gathered_weights: `[T, k]`.
        weights: those of the arrived tokens, with 0 for each choice that is not taken here.
        overflows: whether a choice found no room in one of this device's buffers.
    """

    call: MoeCall = dataclasses.field(metadata={"static": True})
    buffers: Buffers = dataclasses.field(metadata={"static": True})
    exchanges: tuple[Exchange, ...]
    routing: Routing
    gathered_ids: Array
    gathered_weights: Array
    weights: Array
    overflows: Array

    @property
    def plan(self) -> TokenPlan:
        return self.buffers.transport.plan

    @property
    def has_two_hops(self) -> bool:
        return len(self.exchanges) > 1

    def gather(self, name: str, x: Array) -> Array:
        """From at home to gathered, in the type that it has."""
        return vary(reshard(name, self.plan.x.gather, x), frozenset(self.call.plan.axes))

    def there(self, name: str, x: Array, hops: slice = ALL_HOPS) -> Array:
        """From gathered to arrived, or over some of the hops between those."""
        for exchange in self.exchanges[hops]:
            x = exchange.there(name, x)
        return x

    def back(self, name: str, x: Array, dtype: DTypeLike, hops: slice = ALL_HOPS) -> Array:
        """The reverse, as a sum whose terms are sent in `dtype`."""
        for exchange in reversed(self.exchanges[hops]):
            x = exchange.back(name, x.astype(dtype))
        return x

    def taken(self) -> Array:
        """For each gathered choice, 1 if it found room in an expert that this device can reach."""
        return self.back("taken", self.routing.kept.astype(jnp.int32), jnp.int32)

    def has_run(self) -> Array:
        """For each choice at home, whether it found room."""
        return reshard("taken", self.plan.choices.reduce, self.taken()) > 0


@functools.partial(traced_once, static_argnums=(0, 1))
def find_route(call: MoeCall, buffers: Buffers, ids: Array, weights: Array) -> Route:
    """From the choices at home. `ids` has E for no expert.

    Every piece and round of both passes is routed alike, so they share one trace.
    """
    transport, axes = buffers.transport, frozenset(call.plan.axes)
    gather = transport.plan.choices.gather
    ids = vary(reshard("expert_ids", gather, ids), axes)
    weights = vary(reshard("expert_weights", gather, weights.astype(jnp.float32)), axes)

    slots, reach = _slots(call, buffers, ids)
    exchanges, arrived = [], weights
    for hop in transport.hops:
        behind_each = reach // hop.peers.count
        exchanges.append(Exchange.of(hop, slots // behind_each))
        # In one array, where 0 is no expert. f32 holds these whole numbers exactly.
        both = jnp.concatenate([(slots + 1).astype(jnp.float32), arrived], 1)
        numbers, arrived = jnp.split(exchanges[-1].there("choices", both), 2, 1)
        slots = _within(numbers.astype(jnp.int32) - 1, hop.peers.index(), behind_each)
        reach = behind_each
    routing = Routing.of(buffers, slots)
    arrived = jnp.where(routing.kept, arrived, 0)
    overflows = ((slots < reach) & ~routing.kept).any()
    for exchange in exchanges:
        overflows |= exchange.overflows
    return Route(call, buffers, tuple(exchanges), routing, ids, weights, arrived, overflows)


def _slots(call: MoeCall, buffers: Buffers, ids: Array) -> tuple[Array, int]:
    """Each id's place among the experts that this device can reach, and how many those are.

    That number stands for none.
    """
    expert, count = call.plan.expert, call.mesh_sizes.count
    experts, exchanged = buffers.transport.load.experts, buffers.transport.plan.exchanged
    gathered = without(expert, exchanged)
    grid = np.arange(experts).reshape(*(count([axis]) for axis in expert), -1)
    order = grid.transpose(*map(expert.index, gathered + exchanged), len(expert)).ravel()
    reach = experts // count(gathered)
    slots = ids
    if (np.diff(order) != 1).any():
        slots = jnp.asarray(np.append(np.argsort(order), experts), jnp.int32)[ids]
    return _within(slots, lax.axis_index(gathered) if gathered else 0, reach), reach


def _within(slots: Array, part: Array | int, size: int) -> Array:
    """Counted from the start of this part, with `size` for those outside it."""
    own = slots - part * size
    return jnp.where((own >= 0) & (own < size), own, size)
