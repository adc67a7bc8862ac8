"""The record of which of MaxText's blocks run on shardmap, and why the others do not."""

import dataclasses
from collections import Counter

from ..adoption import record


class NotYetError(Exception):
    """This one call is MaxText's to make, since it creates the block's state."""


class Block(record.Block):
    """One kind of block that was traced, with its `name`, and its `specs` or else a `reason`."""

    LEFT = "left to MaxText"


@dataclasses.dataclass(eq=False)
class Record(record.Record):
    """The blocks that were traced, and how often each class of block was called."""

    calls: Counter[type] = dataclasses.field(default_factory=Counter)
    is_open: bool = True

    def note(self, block: record.Block) -> None:
        if self.is_open:  # A class that m3 derives keeps its wrapper after the patch is undone.
            super().note(block)

    def __str__(self) -> str:
        lines = list(map(str, self.blocks))
        if not self.calls or not lines:
            lines.append("No MlpBlock or RoutedMoE was traced, so nothing ran on shardmap.")
        return "\n".join(lines)
