"""The ways that tokens can reach their experts, what each sends, and which one `"auto"` takes."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..call import MoeCall
from ..comm.peers import Peers
from ..comm.recording import Level
from ..kernels.hardware import CHIPS
from ..sharding.layouts import Axes
from ..sharding.moe_planner import TokenPlan
from .buffers import NODE_FACTOR, USUAL_FACTOR, Load
from .links import Links

_TRIPS = 5  # x is sent twice, and y, dy and dx once.
_WORTH_SELECTING = 0.9  # With room for more of the tokens than this, a node is sent them all.
_SMALL_GATHER = 2**27  # Bytes. Up to here, gathered tokens are no reason for another transport.
_NVLINK = 100e9  # Bytes a second. A slower link between GPUs is PCIe.
_RAGGED_GPUS = 8


class TransportChoice(NamedTuple):
    """`name` is `"gather"`, `"all_to_all"`, `"two_level"` or `"ragged"`."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"transport: {self.name}, since {self.reason}."


class Hop(NamedTuple):
    """One exchange, which sends a token at most once to each peer.

    `room` is how many tokens one device can send each peer. With None, all go to every peer.
    """

    peers: Peers
    room: int | None

    def arriving(self, sent: int) -> int:
        return self.peers.count * (self.room or sent)


class Transfer(NamedTuple):
    """One collective of a trip to the experts. `rows` is of one device's operand."""

    kind: str
    rows: int
    axes: Axes
    level: Level | None = None


@dataclasses.dataclass(frozen=True)
class Transport:
    """How one piece of a device's tokens reaches the experts. Their results come back in reverse.

    Attributes:
        name: as for `moe`.
        plan: the gathers that come first.
        hops: the exchanges on fixed buffers that follow.
        own: how many tokens the piece has.
        gathered: how many there are after the gathers.
        load: of the device's experts.
    """

    name: str
    plan: TokenPlan
    hops: tuple[Hop, ...]
    own: int
    gathered: int
    load: Load

    @classmethod
    def named(
        cls, name: str, call: MoeCall, own: int, load: Load, factor: float | None
    ) -> "Transport":
        """With buffers for this `buffer_factor`."""
        plan = call.plan.gather if name == "gather" else call.plan.exchange
        gathered = load.tokens // call.mesh_sizes.count(plan.exchanged)
        hops, sent, senders = [], gathered, 1
        for peers in _levels(name, call):
            # Each peer stands for the devices that it passes tokens on to.
            reached = peers.stride * load.held
            usual = NODE_FACTOR if peers.stride > 1 else USUAL_FACTOR
            room = min(load.tokens_for(gathered * senders, reached, factor, usual), sent)
            gathers = peers.stride > 1 and room >= _WORTH_SELECTING * sent
            hops.append(Hop(peers, None if gathers else room))
            sent, senders = hops[-1].arriving(sent), senders * peers.count
        return cls(name, plan, tuple(hops), own, gathered, load)

    @property
    def ragged_axes(self) -> Axes:
        """Those over which each assignment is sent straight to its expert's rows."""
        return self.plan.exchanged if self.name == "ragged" else ()

    @property
    def tokens(self) -> list[int]:
        """How many a device holds before each hop, and after the last."""
        counts = [self.gathered]
        for hop in self.hops:
            counts.append(hop.arriving(counts[-1]))
        return counts

    @property
    def has_room_for_all(self) -> bool:
        """Whether every routing fits its hops."""
        return all(
            hop.room in (None, sent) for hop, sent in zip(self.hops, self.tokens, strict=False)
        )

    def transfers(self, links: Links) -> Iterator[Transfer]:
        """As XLA sends them, for an even routing."""
        rows = self.own
        for step in self.plan.x.gather.steps:
            if step.kind == "all-gather":
                # A gather of D brings as many bytes as one of rows would.
                shard = math.prod(links.count(s.axes) for s in self.plan.x.gather.steps if s.dim)
                yield Transfer(step.kind, max(rows // shard, 1), step.axes)
                rows *= links.count(step.axes)
        for hop, sent in zip(self.hops, self.tokens, strict=False):
            kind, rows = ("all-to-all", hop.arriving(sent)) if hop.room else ("all-gather", sent)
            yield Transfer(kind, rows, hop.peers.axes, hop.peers.level)
        if axes := self.ragged_axes:
            kind = "all-gather" if _gathers_ragged(links, axes) else "ragged-all-to-all"
            yield Transfer(kind, self.gathered * self.load.k, axes)

    def seconds(self, links: Links, row_bytes: int) -> float:
        """One trip's collectives."""
        each = self.transfers(links)
        return sum(links.seconds(t.kind, t.rows * row_bytes, t.axes, t.level) for t in each)

    def cost(self, links: Links, row_bytes: int) -> float:
        """One trip's seconds, with the routing that goes along, and the copies into each buffer."""
        tokens = self.tokens
        packed = sum(n for hop, n in zip(self.hops, tokens[1:], strict=True) if hop.room)
        copied = 2 * packed + tokens[-1] + self.load.even_rows
        if self.ragged_axes:  # It sorts at home, and XLA fills the buffer that the rows arrive in.
            copied += self.gathered * self.load.k
        routing = self.seconds(links, 0)
        return self.seconds(links, row_bytes) + routing + copied * row_bytes / links.chip.bandwidth


def links_of(call: MoeCall) -> Links:
    """A chip that is not known is taken for an H100."""
    device = call.dispatcher.device
    links = Links.of((device and device.chip) or CHIPS["h100"], dict(call.mesh_sizes.sizes))
    return dataclasses.replace(links, node=call.expert_options.node_size or links.node)


def ragged_is_gathered(call: MoeCall) -> bool:
    """Whether a ragged all-to-all is known to run as an all-gather."""
    device, axes = call.dispatcher.device, call.plan.exchange.exchanged
    return bool(device and device.chip) and _gathers_ragged(links_of(call), axes)


def _gathers_ragged(links: Links, axes: Axes) -> bool:
    """Across GPU nodes, XLA gathers each device's whole sorted buffer."""
    return links.chip.platform == "gpu" and links.inside(axes) < links.count(axes)


def choose_transport(call: MoeCall, own: int, load: Load, row_bytes: int) -> TransportChoice:
    options, axes, links = call.expert_options, call.plan.exchange.exchanged, links_of(call)
    if options.transport != "auto":
        reason = f"transport={options.transport!r}"
        if options.transport == "two_level" and len(_levels("two_level", call)) == 1:
            reason += f", which needs one exchange here, with {links.node} devices in a node"
        if options.transport == "ragged" and ragged_is_gathered(call):
            reason += f", which XLA runs as an all-gather across nodes of {links.node}"
        return TransportChoice(options.transport, reason)
    if not axes:
        return TransportChoice("gather", "no expert axis shards the tokens")
    if call.platform == "cpu":
        return TransportChoice("gather", "a CPU's devices share their memory")

    names = ["all_to_all"]
    if len(_levels("two_level", call)) > 1:
        names.append("two_level")
    if _ragged_works(call, links):
        names.append("ragged")
    # Gathered tokens grow with the mesh, and memory must not.
    if load.tokens <= max(2 * USUAL_FACTOR * load.even_rows, _SMALL_GATHER / row_bytes):
        names.insert(0, "gather")
    each = (Transport.named(name, call, own, load, options.buffer_factor) for name in names)
    seconds = {one.name: _TRIPS * one.cost(links, row_bytes) for one in each}
    fastest = sorted(seconds, key=seconds.__getitem__)
    if not call.modelled:
        return TransportChoice(fastest[0], "no sizes were given, and it suits few tokens")
    times = ", ".join(f"{seconds[name] * 1e3:.3g} ms for {name}" for name in fastest)
    return TransportChoice(fastest[0], f"{links.chip.name}'s traffic is modelled at {times}")


def _ragged_works(call: MoeCall, links: Links) -> bool:
    """On a GPU, XLA has kernels for it only where peers write each other's memory.

    They are reported to be several times slower than a ring on Blackwell.
    """
    device, axes = call.dispatcher.device, call.plan.exchange.exchanged
    if not (device and device.chip) or links.inside(axes) < links.count(axes):
        return False
    on_nvlink = links.chip.link >= _NVLINK and links.count(axes) <= _RAGGED_GPUS
    return links.chip.platform == "tpu" or (on_nvlink and (links.chip.sm or 0) < 100)


def _levels(name: str, call: MoeCall) -> list[Peers]:
    """Who exchanges in each hop."""
    axes = call.plan.exchange.exchanged
    if not axes or name in ("gather", "ragged"):
        return []
    devices = call.mesh_sizes.count(axes)
    inside = math.gcd(links_of(call).inside(axes), devices)
    if name == "all_to_all" or inside in (1, devices):
        return [Peers(axes, devices)]
    between = Peers(axes, devices // inside, inside, "between nodes")
    return [between, Peers(axes, inside, 1, "inside a node")]
