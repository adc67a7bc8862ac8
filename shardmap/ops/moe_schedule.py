"""How a mixture of experts is carried out at given sizes: its transport, chunks and buffers."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from jax import export, lax

from ..kernels.groups import Groups, padded_rows
from ..kernels.spec import round_up
from ..sharding.layouts import flat
from ..sharding.moe_planner import MoePlan, TokenPlan
from ..specs import MoeSpecs
from .call import Call
from .cost_model import collective_seconds
from .eight_bits import UsedRows
from .moe_arrays import MoeArrays

type MoeCall = Call[MoeSpecs, MoePlan]
type Midway = Callable[[Any], Any]


class TransportChoice(NamedTuple):
    """`name` is `"ragged"` or `"gather"`."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"transport: {self.name}, since {self.reason}."


@dataclasses.dataclass(frozen=True)
class MoeChunk:
    """Some of one device's tokens, and the room for those that its experts are sent meanwhile.

    Attributes:
        tokens: which rows of x.
        capacity: the most that one expert takes, if there is a limit.
        rows: of the experts' buffers, which hold any routing.
        even_rows: how many of those an even routing fills.
        block: each expert's rows start at a multiple of this.
    """

    tokens: slice
    capacity: int | None
    rows: int
    even_rows: int
    block: int

    def used_rows(self, call: MoeCall, groups: Groups) -> UsedRows:
        """One window holds a usual routing, with its padding."""
        usual = round_up(self.even_rows * 5 // 4 + 1, self.block) + groups.number * self.block
        on_gpu = getattr(call.dispatcher.device, "platform", None) != "tpu"
        return UsedRows(groups.offsets[-1], usual if 2 * usual < self.rows else self.rows, on_gpu)


@dataclasses.dataclass(frozen=True)
class MoeSchedule:
    transport: TransportChoice
    tokens: TokenPlan
    experts: int
    chunks: tuple[MoeChunk, ...]
    overlap: bool
    as_pairs: bool  # Gate and up have their own scales.

    def run[S](
        self,
        inputs: Any,
        state: S,
        send: Callable[[MoeChunk, Any], Any],
        sort: Callable[[Any], Any],
        multiply: Callable[[int, Any, S, Midway], tuple[Any, S]],
        bring_home: Callable[[MoeChunk, Any], Any],
    ) -> tuple[list[Any], S]:
        """What comes home from each chunk, and the last state.

        During one chunk's first products the next is sent, and during its last the one before comes
        home. `multiply` passes its arrays through `midway` between those, or a GPU would run every
        product beside one of the two. A barrier ends each stage, so three chunks at most are alive.

        `sort` takes what `send` gathered to the experts' rows. Unless that too is an exchange, it
        waits for the chunk's own stage.
        """
        count, lag = len(self.chunks), int(self.overlap)
        sent: dict[int, Any] = {}
        multiplied: dict[int, Any] = {}
        home: list[Any] = []
        early, late = (sort, _unchanged) if self.tokens.exchanged else (_unchanged, sort)

        def midway(arrays: Any) -> Any:
            nonlocal sent, multiplied
            if sent and multiplied:
                arrays, sent, multiplied = lax.optimization_barrier((arrays, sent, multiplied))
            return arrays

        for stage in range(count + 2 * lag):
            if stage < count:
                sent[stage] = early(send(self.chunks[stage], inputs))
            if (number := stage - lag) in sent:
                found, state = multiply(number, late(sent.pop(number)), state, midway)
                multiplied[number] = found
            if (number := stage - 2 * lag) in multiplied:
                home.append(bring_home(self.chunks[number], multiplied.pop(number)))
            if count > 1 and len(home) < count:
                live = inputs, state, sent, multiplied, home
                inputs, state, sent, multiplied, home = lax.optimization_barrier(live)
        return home, state


def _unchanged(x: Any) -> Any:
    return x


def schedule_moe(call: MoeCall, arrays: MoeArrays) -> MoeSchedule:
    if any(map(export.is_symbolic_dim, arrays.x.shape)):
        raise ValueError(
            "x has a symbolic size, and experts' buffers need real ones. Fix the size."
        )
    plan, count = call.plan, call.mesh_sizes.count
    own = math.prod(arrays.x.shape[:-1]) // count(flat(plan.x.stored[:-1]))
    experts, k, factor = arrays.wo.shape[0], arrays.ids.shape[-1], call.options.capacity_factor
    # How many devices' tokens share one copy of the experts.
    senders, held = (
        count(flat(plan.x.stored[:-1])) // count(plan.replicas),
        experts // count(plan.expert),
    )

    def chunk(start: int, stop: int) -> MoeChunk:
        total = (stop - start) * senders * k
        block = call.dispatcher.block_rows(total / experts)
        if (quant := call.options.quant).operand_types("y") or quant.operand_types("dx"):
            block = max(block, 128, quant.tile_size or 0)  # One step of an 8-bit kernel.
        rows, capacity = padded_rows(total, held, block), None
        if factor is not None:
            # As the decimal that was written: in binary, 1.1 * 10 is over 11.
            capacity = min(math.ceil(Fraction(str(factor)) * total / experts), total)
            rows = min(rows, held * round_up(max(capacity, 1), block))
        if max(rows, total) >= 2**31:
            raise ValueError(f"x would send {total} rows to one device's experts. Use more chunks.")
        return MoeChunk(slice(start, stop), capacity, rows, total * held // experts, block)

    size = max(-(-own // call.options.chunks), 1)
    edges: Sequence[int] = [*range(0, own, size), own]
    transport = _transport(call, own * senders * arrays.x.shape[-1] * call.dtype.itemsize, k)
    return MoeSchedule(
        transport,
        getattr(plan, transport.name),
        experts,
        tuple(itertools.starmap(chunk, itertools.pairwise(edges))),
        call.options.overlap is not False,
        arrays.stacked and bool(call.scale_block),
    )


def _transport(call: MoeCall, shared_bytes: int, k: int) -> TransportChoice:
    """`shared_bytes` is the size of all the tokens that share one copy of the experts."""
    named, device = call.options.transport, call.dispatcher.device
    devices = call.mesh_sizes.count(call.plan.ragged.exchanged)
    if named != "auto":
        return TransportChoice(named, f"transport={named!r}")
    if devices == 1:
        return TransportChoice("gather", "no expert axis splits the tokens")
    if device and device.platform == "cpu":
        return TransportChoice("gather", "a CPU only emulates a ragged all-to-all")
    if not (device and device.chip and call.modelled):
        reason = f"it sends no more for {k} experts a token over {devices} devices"
        return TransportChoice("ragged" if k < devices else "gather", reason)
    chip, own = device.chip, shared_bytes // devices
    # x travels twice, and y, dy and dx once. Counts and weights make four small trips more.
    gather = 5 * collective_seconds(chip, "all-gather", own, devices)
    ragged = 5 * collective_seconds(chip, "ragged-all-to-all", own * k, devices)
    ragged += 4 * collective_seconds(chip, "all-gather", 0, devices)
    times = f"{ragged * 1e3:.3g} ms for ragged and {gather * 1e3:.3g} ms for gather"
    name = "ragged" if ragged < gather else "gather"
    return TransportChoice(name, f"{chip.name}'s traffic is modelled at {times}")
