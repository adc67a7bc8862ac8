"""How a mixture of experts is carried out at given sizes: its transport, pieces and buffers."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import export

from ..arguments.moe import MoeArrays
from ..call import MoeCall
from ..kernels.quantized import Quantized
from ..sharding.layouts import Axes, flat
from ..specs import make_spec
from .buffers import USUAL_FACTOR, Load
from .cost_model import matmul_seconds
from .layer import LayerMatmuls, LayerSchedule, scales_need_pairs
from .transports import Transport, TransportChoice, choose_transport, links_of
from .trips import Phase, Trips

LATER_ROUNDS = "shardmap.later_rounds"  # The scope of their loop, in a profile or an audit.
MOST_PIECES = 4  # That share one matmul for a weight's gradient, and so are all held until then.
_GAIN = 0.98  # One more piece must be modelled at this much of the time, or less.


class PieceChoice(NamedTuple):
    """In how many pieces a device's tokens run, and why. The rows are of one piece's buffers."""

    pieces: int
    rows: int
    even_rows: int
    reason: str

    def __str__(self) -> str:
        room = f"{self.rows} rows for an even share of {self.even_rows}"
        return f"pieces: {self.pieces}, with {room}, since {self.reason}."


class Chunk(NamedTuple):
    """Some rows of one device's x, and the most that one expert takes from all such."""

    tokens: slice
    capacity: int


@dataclasses.dataclass(frozen=True)
class Buffers:
    """The room for one piece of tokens, on the way to the experts and there.

    Attributes:
        transport: the way.
        rows: of the experts' buffers.
        block: each expert's rows start at a multiple of this.
        has_rows_for_all: whether any routing fits those rows.
    """

    transport: Transport
    rows: int
    block: int
    has_rows_for_all: bool

    @property
    def even_rows(self) -> int:
        """How many rows an even routing fills."""
        return self.transport.load.even_rows

    @property
    def usual_rows(self) -> int:
        """The same with its padding, which is half a block for each expert on average."""
        return min(self.even_rows + self.transport.load.held * self.block // 2, self.rows)

    @property
    def can_overflow(self) -> bool:
        return not (self.has_rows_for_all and self.transport.has_room_for_all)

    def for_any_routing(self, call: MoeCall, tokens: int) -> "Buffers":
        """The same way, with room for any routing of this many tokens from each device."""
        load = self.transport.load._replace(
            tokens=tokens * call.mesh_sizes.count(call.plan.senders)
        )
        way = Transport.named(self.transport.name, call, tokens, load, math.inf)
        return Buffers(way, load.most_rows(self.block, None), self.block, has_rows_for_all=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoeSchedule(LayerSchedule):
    """A device's tokens run in pieces. What finds no room in its piece's buffers takes more rounds.

    Attributes:
        transport: its name, and why it was chosen.
        experts: how many there are.
        pieces: rows of x. The last may be shorter than the rest.
        buffers: for a piece.
        trips: what the pieces send.
        chunks: with a `capacity_factor`, the tokens that compete for an expert.
        in_step: the axes along which devices take the same number of rounds.
        overlap: whether one piece is sent during another's matmuls.
        why_pieces: why there are this many.
    """

    transport: TransportChoice
    experts: int
    pieces: tuple[slice, ...]
    buffers: Buffers
    trips: Trips
    chunks: tuple[Chunk, ...]
    in_step: Axes
    overlap: bool
    why_pieces: str

    @property
    def piece_choice(self) -> PieceChoice:
        buffers = self.buffers
        return PieceChoice(len(self.pieces), buffers.rows, buffers.even_rows, self.why_pieces)


def schedule_moe(call: MoeCall, arrays: MoeArrays) -> MoeSchedule:
    if any(map(export.is_symbolic_dim, arrays.x.shape)):
        raise ValueError(
            "x has a symbolic size, and experts' buffers need real ones. Fix the size."
        )
    plan, options, sizes = call.plan, call.expert_options, _Sizes(call, arrays)
    own, chunk = sizes.own, _longest(sizes.own, options.chunks)
    transport = choose_transport(call, chunk, sizes.load(chunk), sizes.row_bytes)
    pieces, why_pieces = _choose_pieces(sizes, transport.name)
    spans = _cut(own, pieces)
    buffers = sizes.buffers(transport.name, _longest(own, pieces), options.buffer_factor)
    if (total := max(buffers.rows, buffers.transport.load.assignments)) >= 2**31:
        raise ValueError(f"x would send {total} rows to one device's experts. Use more chunks.")
    chunks: Sequence[Chunk] = ()
    if (factor := options.capacity_factor) is not None:
        cuts = _cut(own, options.chunks)
        chunks = [Chunk(s, sizes.load(s.stop - s.start).capacity(factor)) for s in cuts]

    # A later round may gather weights over the replicas. A TPU is not known to let them part ways.
    replicas_in_step = call.quant.has_two_forms or call.platform == "tpu"
    as_pairs = scales_need_pairs(call, arrays, buffers.rows // buffers.transport.load.held)
    gate_up: list[Axes] = [()] if arrays.stacked and not as_pairs else []
    return MoeSchedule(
        matmuls=LayerMatmuls.of(arrays, as_pairs),
        as_pairs=as_pairs,
        preact_spec=make_spec([plan.replicas + plan.expert, *gate_up, plan.tensor]),
        transport=transport,
        experts=arrays.wo.shape[0],
        pieces=spans,
        buffers=buffers,
        trips=Trips.of(call, arrays, buffers.transport, len(spans)),
        chunks=tuple(chunks),
        in_step=plan.axes if replicas_in_step else plan.expert + plan.tensor,
        overlap=options.overlap is not False and bool(plan.senders),
        why_pieces=why_pieces,
        may_recompute=buffers.can_overflow,
    )


def _longest(tokens: int, count: int) -> int:
    return max(-(-tokens // count), 1)


def _cut(tokens: int, count: int) -> tuple[slice, ...]:
    size = _longest(tokens, count)
    return tuple(slice(start, min(start + size, tokens)) for start in range(0, tokens, size))


class _Sizes(NamedTuple):
    """One device's share of a call."""

    call: MoeCall
    arrays: MoeArrays

    @property
    def own(self) -> int:
        """Its tokens."""
        shards = self.call.mesh_sizes.count(flat(self.call.plan.x.stored[:-1]))
        return math.prod(self.arrays.x.shape[:-1]) // shards

    @property
    def row_bytes(self) -> int:
        return self.arrays.x.shape[-1] * self.call.dtype.itemsize

    def load(self, tokens: int) -> Load:
        """When each device sends this many."""
        plan, count, experts = self.call.plan, self.call.mesh_sizes.count, self.arrays.wo.shape[0]
        k, held = self.arrays.ids.shape[-1], experts // count(plan.expert)
        return Load(tokens * count(plan.senders), k, experts, held)

    def block(self, load: Load) -> int:
        block = self.call.dispatcher.block_rows(load.assignments / load.experts)
        if all(isinstance(w, Quantized) for w in (*self.arrays.wi, self.arrays.wo)):
            return block  # They have no gradient, so no matmul contracts the rows.
        if (quant := self.call.quant).operand_types("y") or quant.operand_types("dx"):
            return max(block, 128, quant.tile_size or 0)  # One step of an 8-bit kernel.
        return block

    def buffers(self, transport: str, tokens: int, factor: float | None) -> Buffers:
        options, load, capacity = self.call.expert_options, self.load(tokens), None
        if options.capacity_factor is not None:
            chunk = self.load(_longest(self.own, options.chunks))
            capacity = chunk.capacity(options.capacity_factor)
        way, block = Transport.named(transport, self.call, tokens, load, factor), self.block(load)
        rows = load.rows(block, capacity, factor)
        return Buffers(way, rows, block, rows == load.most_rows(block, capacity))

    def seconds(self, buffers: Buffers, pieces: int) -> float:
        """Both passes' matmuls, and the traffic that they do not hide."""
        call, links, load = self.call, links_of(self.call), buffers.transport.load
        _, f, d = self.arrays.wo.shape
        f, parts = f // call.mesh_sizes.count(call.plan.tensor), self.arrays.parts

        def both_weights(rows: int) -> float:
            others = (load.held - 1) * d * call.dtype.itemsize  # For each column of a weight.
            return sum(
                matmul_seconds(links.chip, (rows, d, n), call.dtype, others * n)
                for n in (parts * f, f)
            )

        forward = pieces * both_weights(buffers.usual_rows)
        backward = forward + both_weights(pieces * buffers.usual_rows)
        trips = Trips.of(call, self.arrays, buffers.transport, pieces)

        def with_traffic(phase: Phase, matmuls: float) -> float:
            alone, beside = trips.seconds(links, phase)
            return alone + max(matmuls, beside)

        return with_traffic("forward", forward) + with_traffic("backward", backward)


def _choose_pieces(sizes: _Sizes, transport: str) -> tuple[int, str]:
    """More pieces hide more traffic, but each pads every expert's rows and reads every weight."""
    call, options, device = sizes.call, sizes.call.expert_options, sizes.call.dispatcher.device
    if options.chunks > 1:
        return options.chunks, f"chunks={options.chunks}"
    if options.overlap is False:
        return 1, "overlap=False"
    if not call.plan.senders:
        return 1, "no tokens are sent"
    if options.overlap == "auto":
        on_gpu = device and device.chip and device.platform != "tpu" and options.backend != "xla"
        if not (on_gpu and call.modelled) or call.scale_block:
            return 1, "only a GPU's 16-bit kernels make a weight's gradient from several at once"
    seconds: dict[int, float] = {}
    best = 2 if options.overlap is True else 1
    for count in range(1, MOST_PIECES + 1):
        buffers = sizes.buffers(transport, _longest(sizes.own, count), options.buffer_factor)
        seconds[count] = sizes.seconds(buffers, count)
        is_lean = options.buffer_factor or buffers.rows <= USUAL_FACTOR * buffers.even_rows
        if count > best and is_lean and seconds[count] <= _GAIN * seconds[best]:
            best = count
    other = 1 if best > 1 else 2
    times = " and ".join(f"{seconds[n] * 1e3:.3g} ms in {n}" for n in (best, other))
    return best, f"{links_of(call).chip.name} is modelled at {times}"
