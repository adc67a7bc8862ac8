"""The traffic that takes a device's tokens to their experts and back, under an even routing.

Both the choice of pieces and `explain` time it with this, each at its own rates.
"""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from ..arguments.moe import MoeArrays
from ..call import MoeCall
from ..kernels.quantized import scale_shape
from ..sharding.traffic import bytes_sent
from .links import Links
from .transports import Transfer, Transport

type Phase = Literal["forward", "backward"]

# The trips to the experts: x, and then dy and x again. Each pass has one back, for y or dx.
THERE: dict[Phase, int] = {"forward": 1, "backward": 2}


@dataclasses.dataclass(frozen=True)
class Trips:
    """Of all pieces, in the first round. The routing that is sent with them is left out.

    Attributes:
        transport: of one piece.
        pieces: how many there are.
        row_there: the bytes of a token in the compute type.
        row_back: those of its result.
        row_in_8_bits: those of a token and its scales, if a forward pass sends it so.
    """

    transport: Transport
    pieces: int
    row_there: int
    row_back: int
    row_in_8_bits: int | None

    @classmethod
    def of(cls, call: MoeCall, arrays: MoeArrays, transport: Transport, pieces: int) -> "Trips":
        """A token is quantised at home if it has scales of its own, and all of its row is there."""
        d, target = arrays.x.shape[-1], call.quant.activation_format("y", is_cotangent=False)
        has_rows = not any(step.dim for step in transport.plan.x.gather.steps)
        reads_plain = call.expert_options.weight_inputs or arrays.lora.wi_a
        in_8_bits = None
        if target and not call.quant.per_tensor and has_rows and not reads_plain:
            in_8_bits = d + scale_shape((1, d), target.blocks)[1] * target.scale_dtype.itemsize
        there, back = d * call.dtype.itemsize, d * call.reduce_dtype.itemsize
        return cls(transport, pieces, there, back, in_8_bits)

    def sent(self, links: Links, phase: Phase) -> int:
        """In bytes."""
        peers = {hop.peers.level: hop.peers.count for hop in self.transport.hops}
        return self.pieces * sum(
            bytes_sent(t.kind, size, peers[t.level] if t.level else links.count(t.axes))
            for t, size in self._collectives(links, phase)
        )

    def seconds(self, links: Links, phase: Phase) -> tuple[float, float]:
        """The time of the traffic that no matmul can run beside, and that of the rest."""
        second_hop = rest = 0.0
        for t, size in self._collectives(links, phase):
            if t.level == "inside a node":
                second_hop += links.seconds(t.kind, size, t.axes, t.level)
            else:
                rest += links.seconds(t.kind, size, t.axes, t.level)
        # Nothing runs beside a second hop, the first piece's x or dy, or the last one's y.
        alone = rest if phase == "forward" else rest / 3
        return alone + self.pieces * second_hop, self.pieces * rest - alone

    def _collectives(self, links: Links, phase: Phase) -> Iterator[tuple[Transfer, int]]:
        """One piece's, each with its operand's bytes. The way back mirrors the way there."""
        there = self.row_in_8_bits if phase == "forward" and self.row_in_8_bits else self.row_there
        for transfer in self.transport.transfers(links):
            for row in [there] * THERE[phase] + [self.row_back]:
                yield transfer, transfer.rows * row
        home = self.transport.gathered
        size = home * self.row_back
        for step in self.transport.plan.x.reduce.steps:
            if step.kind == "reduce-scatter":
                size //= links.count(step.axes)
            elif step.kind == "all-reduce":
                yield Transfer(step.kind, home, step.axes), size
