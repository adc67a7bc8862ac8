"""One round of a mixture: its pieces are sent, multiplied and brought home, in a pipeline.

Each stage has some matmuls, and beside them one piece's traffic. A barrier ends it, or XLA would
put all the traffic beside one matmul, and hold every buffer at once. XLA runs one collective at a
time beside a matmul, so of two hops only the slow one, over the network, gets that place.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..call import MoeCall
from ..comm.collectives import all_reduce_max
from ..comm.rings import add
from ..kernels.problem import OperandLike, Parts
from ..passes import Preacts
from ..quant.operands import plain
from ..quant.recipes import Kind
from ..schedule.experts import MOST_PIECES, Buffers, MoeSchedule
from . import in_eight_bits
from .expert_bias import ExpertBias
from .flow import Block, Halfway, Halves, OverBlocks, Sums, WeightGradients, Weights
from .in_eight_bits import Tokens, each
from .route import FIRST_HOP, LATER_HOPS, Route, find_route
from .routing import weighted_sum

_F32 = jnp.dtype(jnp.float32)


class ExpertTokens(NamedTuple):
    """One device's tokens, and their choices of experts. A backward pass has `dy`."""

    x: Array
    ids: Array
    weights: Array
    dy: Array | None = None


class Outcome(NamedTuple):
    """What a round leaves at home.

    Attributes:
        out: y or dx, from the choices that have run.
        dweights: in a backward pass, the gradient of those choices' weights.
        sums: with their terms.
        overflowed: for each piece, 1 if a choice found no room here, or on a device in step.
    """

    out: Array
    dweights: Array | None
    sums: Sums
    overflowed: Array


def run_round(
    call: MoeCall,
    schedule: MoeSchedule,
    halves: Halves,
    buffers: Buffers,
    spans: Sequence[slice],
    tokens: ExpertTokens,
    weights: Weights,
    sums: Sums,
    saved: Preacts | None,
) -> tuple[Outcome, Preacts | None]:
    """Also the pre-activations that `up` kept. `tokens.ids` has E for no expert."""
    # Every piece is routed now, so that XLA can send all their choices together.
    routes = [find_route(call, buffers, tokens.ids[span], tokens.weights[span]) for span in spans]
    overflowed = jnp.zeros(len(spans), jnp.int32)
    if buffers.can_overflow:
        own = jnp.stack([route.overflows for route in routes]).astype(jnp.int32)
        overflowed = all_reduce_max("overflow", own, schedule.in_step)
    pieces = [
        _Piece(span, route, None if weights.bo is None else ExpertBias.of(weights.bo, route))
        for span, route in zip(spans, routes, strict=True)
    ]
    live = _Live(tokens, overflowed, sums, *({} for _ in _Live._fields[3:]))
    pipeline = _Pipeline(call, schedule, halves, pieces, weights, saved, live)
    if halves.gradients is None:
        pipeline.forward()
    else:
        for batch in itertools.batched(range(len(pieces)), MOST_PIECES):
            pipeline.backward(halves.gradients, batch)
    live = pipeline.live
    out = jnp.concatenate([live.out[number] for number in sorted(live.out)])
    of_pieces = [live.dweights[number] for number in sorted(live.dweights)]
    dweights = jnp.concatenate(of_pieces) if of_pieces else None
    return Outcome(out, dweights, live.sums, live.overflowed), tuple(pipeline.kept) or None


class _Live(NamedTuple):
    """The arrays that cross a barrier. The mappings are by the number of the piece.

    Attributes:
        tokens: at home.
        overflowed: as in `Outcome`.
        sums: so far.
        x: after its first hop, and then as it has arrived.
        dy: likewise.
        dy_rows: in the experts' rows.
        halfway: from `up`.
        returning: from `down`, with its last hop still to make.
        out: the same, at home.
        dweights: at home.
    """

    tokens: ExpertTokens
    overflowed: Array
    sums: Sums
    x: dict[int, Tokens]
    dy: dict[int, Array]
    dy_rows: dict[int, OperandLike]
    halfway: dict[int, Halfway]
    returning: dict[int, Array]
    out: dict[int, Array]
    dweights: dict[int, Array]


@dataclasses.dataclass
class _Piece:
    """Some of a device's tokens.

    Attributes:
        span: which rows of x.
        route: its way.
        bias: if the experts have `bo`.
        arrived_x: once it has. Under `weight_inputs`, the weights' gradient needs it.
        dweights_by_bias: the weights' gradient through `bo`.
    """

    span: slice
    route: Route
    bias: ExpertBias | None
    arrived_x: Tokens | None = None
    dweights_by_bias: Array | None = None


@dataclasses.dataclass
class _Pipeline:
    """`kept` collects the pre-activations of a forward pass."""

    call: MoeCall
    schedule: MoeSchedule
    halves: Halves
    pieces: Sequence[_Piece]
    weights: Weights
    saved: Preacts | None
    live: _Live
    kept: list[Parts] = dataclasses.field(default_factory=list)

    def forward(self) -> None:
        """The next piece is sent beside the first matmul, and the one before returns beside y's."""
        last, overlap = len(self.pieces) - 1, self.schedule.overlap
        for number in range(last + 1):
            self.await_x(number)
            if last:
                self.barrier()
            if overlap and number < last:
                self.send_x(number + 1)
            self.up(number, self.block(number, x=self.x_rows(number, "y")))
            del self.live.x[number]
            if overlap and 0 < number < last:
                self.barrier()
            if overlap and number:
                self.bring_home("y", number - 1)
            self.start_home("y", number, self.down(number))
            del self.live.halfway[number]
            if not overlap or number == last:
                if overlap and last:
                    self.barrier()
                self.bring_home("y", number)

    def backward(self, gradients: WeightGradients, batch: Sequence[int]) -> None:
        """Each piece has its own `dpreact` and `dx`, and all share one matmul for each weight.

        dy is sent first, and x only as dy is done with, unless the pre-activations need it.
        """
        overlap, recomputes = self.schedule.overlap, self.saved is None

        def send_one_x() -> None:
            if overlap and (waiting := [n for n in batch if n not in self.live.x]):
                self.send_x(waiting[0])

        for number, following in itertools.zip_longest(batch, batch[1:]):
            self.await_dy(number)
            if recomputes:
                self.await_x(number)
            self.barrier()
            if overlap and following is not None:
                self.send_dy(following)
                if recomputes:
                    self.send_x(following)
            dy = self.live.dy_rows[number] = self.sorted_dy(number)
            x = self.x_rows(number, "y") if recomputes else None
            self.up(number, self.block(number, x, dy))
        send_one_x()
        if len(batch) > 1:
            self.barrier()
            send_one_x()
        blocks = [self.block(number, dy=self.live.dy_rows.pop(number)) for number in batch]
        self.add_to_sums(gradients.wo, batch, blocks)
        for number in batch:
            self.live.halfway[number] = self.live.halfway[number]._replace(hidden=None)

        for number in batch:
            self.barrier()
            send_one_x()
            if overlap and number != batch[0]:
                self.bring_home("dx", number - 1)
            self.start_home("dx", number, self.down(number))
            if not overlap:
                self.bring_home("dx", number)
        if not overlap:
            self.barrier()
        for number in batch:
            self.await_x(number)
        if overlap:
            self.barrier()
            self.bring_home("dx", batch[-1])
        blocks = [self.block(number, x=self.x_rows(number, "dw")) for number in batch]
        self.add_to_sums(gradients.wi, batch, blocks)
        for number in batch:
            del self.live.x[number], self.live.halfway[number]

    def barrier(self) -> None:
        self.live = lax.optimization_barrier(self.live)

    def between_hops[T](self, route: Route, arrays: T) -> T:
        """Gives a second hop a stage of its own."""
        if route.has_two_hops:
            self.live, arrays = lax.optimization_barrier((self.live, arrays))
        return arrays

    # To the experts. Nothing is sent twice. Sorting into rows waits for the stage that reads them,
    # unless it is itself the exchange.

    def send_x(self, number: int) -> None:
        if number in self.live.x:
            return
        piece = self.pieces[number]
        route = piece.route
        home = self.live.tokens.x[piece.span].astype(self.call.dtype)
        in_8_bits = self.schedule.trips.row_in_8_bits and self.halves.gradients is None
        x = in_eight_bits.for_matmul(self.call, "y", home) if in_8_bits else home
        x = each(functools.partial(route.there, hops=FIRST_HOP), "x", each(route.gather, "x", x))
        if route.routing.exchanged:
            piece.arrived_x, x = x, self.dispatch_x(route, x)
        self.live.x[number] = x

    def await_x(self, number: int) -> Tokens:
        """Sends it the rest of the way."""
        self.send_x(number)
        piece = self.pieces[number]
        if piece.arrived_x is None:
            x = self.between_hops(piece.route, self.live.x.pop(number))
            there = functools.partial(piece.route.there, hops=LATER_HOPS)
            piece.arrived_x = self.live.x[number] = each(there, "x", x)
        return piece.arrived_x

    def x_rows(self, number: int, kind: Kind) -> OperandLike:
        route, x = self.pieces[number].route, self.live.x[number]
        if route.routing.exchanged:
            return x
        if self.on_inputs:
            return self.dispatch_x(route, x)
        return in_eight_bits.in_rows(self.call, route.routing, "x", x, [kind])

    def dispatch_x(self, route: Route, x: Tokens) -> Tokens:
        weights = route.weights if self.on_inputs else None
        return each(functools.partial(route.routing.dispatch, weights=weights), "x", x)

    def send_dy(self, number: int) -> None:
        if number in self.live.dy:
            return
        piece, sums = self.pieces[number], self.live.sums
        assert self.live.tokens.dy is not None
        dy, routing = self.live.tokens.dy[piece.span].astype(self.call.dtype), piece.route.routing
        dy = piece.route.gather("dy", dy)
        if piece.bias:
            dbo, piece.dweights_by_bias = piece.bias.gradients(dy)
            self.live = self.live._replace(sums=sums._replace(bo=add(sums.bo, dbo)))
        dy = piece.route.there("dy", dy, FIRST_HOP)
        self.live.dy[number] = routing.dispatch("dy", dy) if routing.exchanged else dy

    def await_dy(self, number: int) -> None:
        self.send_dy(number)
        route = self.pieces[number].route
        dy = self.between_hops(route, self.live.dy.pop(number))
        self.live.dy[number] = route.there("dy", dy, LATER_HOPS)

    def sorted_dy(self, number: int) -> OperandLike:
        routing, dy = self.pieces[number].route.routing, self.live.dy.pop(number)
        if routing.exchanged:
            return dy
        return in_eight_bits.in_rows(self.call, routing, "dy", dy, ["dx", "dw"])

    # The matmuls.

    def block(
        self, number: int, x: OperandLike | None = None, dy: OperandLike | None = None
    ) -> Block:
        used = self.pieces[number].route.routing.used_rows(self.call.platform)
        preact = self.saved[number] if self.saved else None
        return Block(x, dy, preact, is_last=number == len(self.pieces) - 1, used=used)

    def up(self, number: int, block: Block) -> None:
        route = self.pieces[number].route
        if block.dy is not None and not self.on_inputs:
            block = block._replace(row_weights=route.routing.dispatch_weights(route.weights))
        elif block.dy is not None and block.used and self.call.quant.operand_types("dw"):
            # A bias gives the rows that pad a group a hidden value, which must set no scale.
            block = block._replace(row_weights=block.used.holds_a_token().astype(_F32))
        halfway = self.halves.up(self.weights, block)
        if halfway.preact:
            self.kept.append(halfway.preact)
        self.live.halfway[number] = halfway._replace(preact=None)

    def down(self, number: int) -> Array:
        transport = self.pieces[number].route.buffers.transport
        inner = self.live.halfway[number].inner
        dtype = self.call.result_type(transport.plan.x.reduce, self.call.dtype)
        dtype = self.call.reduce_dtype if transport.hops else dtype
        weights, used = self.weights._replace(bo=None), self.block(number).used
        return self.halves.down(weights, inner, dtype, used)

    def add_to_sums(self, gradient: OverBlocks, batch: Sequence[int], blocks: list[Block]) -> None:
        halfways = [self.live.halfway[number] for number in batch]
        sums = gradient(self.weights, list(zip(blocks, halfways, strict=True)), self.live.sums)
        self.live = self.live._replace(sums=sums)

    # Back home. `name` is "y" or "dx".

    def start_home(self, name: str, number: int, rows: Array) -> None:
        """Of two hops, the one inside the node is made now."""
        route = self.pieces[number].route
        if route.has_two_hops:
            rows = self.combined(name, number, self.between_hops(route, rows))
        self.live.returning[number] = rows

    def bring_home(self, name: str, number: int) -> None:
        call, piece, out = self.call, self.pieces[number], self.live.returning.pop(number)
        out = out if piece.route.has_two_hops else self.combined(name, number, out)
        out = piece.route.back(name, out, call.reduce_dtype, FIRST_HOP)
        if name == "y" and piece.bias:
            out += piece.bias.term()
        dtype = call.dtype if name == "y" else self.live.tokens.x.dtype
        self.live.out[number] = call.reduce(name, piece.route.plan.x.reduce, out, dtype)

    def combined(self, name: str, number: int, rows: Array) -> Array:
        """Each token's sum over its choices, with only the first hop left to undo."""
        route = self.pieces[number].route
        terms = route.routing.collect(name, rows)
        if name == "dx":
            self.bring_dweights_home(number, terms)
        is_weighted = name == ("dx" if self.on_inputs else "y")
        total = weighted_sum(terms, route.weights if is_weighted else None)
        return route.back(name, total, self.call.reduce_dtype, LATER_HOPS)

    def bring_dweights_home(self, number: int, dx_terms: list[Array]) -> None:
        piece = self.pieces[number]
        route, name = piece.route, "dexpert_weights"
        if self.on_inputs:
            x = plain(self.await_x(number)).astype(_F32)
            by_choice = [(term * x).sum(1) for term in dx_terms]
        else:
            by_row = self.live.halfway[number].drow_weights
            assert by_row is not None
            by_choice = route.routing.collect(name, by_row)
        dweights = jnp.where(route.routing.kept, jnp.stack(by_choice, 1), 0)
        dweights = add(piece.dweights_by_bias, route.back(name, dweights, _F32))
        way, dtype = route.plan.choices.reduce, self.live.tokens.weights.dtype
        self.live.dweights[number] = self.call.reduce(name, way, dweights, dtype)

    @property
    def on_inputs(self) -> bool:
        """Whether the router's weights multiply the experts' inputs, and not their outputs."""
        return self.call.expert_options.weight_inputs
