"""For `adopt` and MaxText's patch: their options, and the record of which blocks they run."""

import dataclasses
import warnings
from typing import ClassVar, TypedDict

from jax.typing import DTypeLike

from ..arguments.options import Overlap, Save
from ..specs import AnySpecs


class MlpOptions(TypedDict, total=False):
    """The keywords of `mlp` that a model's own code does not settle."""

    backend: str
    interpret: bool
    overlap: Overlap
    save: Save
    chunks: int
    reduce_dtype: DTypeLike | None


class UnsupportedError(ValueError):
    """A block does something that shardmap would not honour. The message names it."""


class LeftAloneWarning(UserWarning):
    """Part of a patched or adopted model runs on its own code."""


@dataclasses.dataclass(frozen=True)
class Block:
    """One kind of block that was traced. Layers of the same sizes and layout count as one.

    Attributes:
        name: its class and sizes.
        specs: the layouts that it runs under, or None if it was left alone.
        reason: why it was left alone, or None.
    """

    name: str
    specs: AnySpecs | None = None
    reason: str | None = None

    LEFT: ClassVar[str] = "left alone"

    def __str__(self) -> str:
        if self.reason:
            return f"{self.name} is {self.LEFT}: {self.reason}"
        return f"{self.name} runs on shardmap, under {self.specs}"


@dataclasses.dataclass(eq=False)
class Record:
    """The blocks that were traced. With `strict`, one that is left alone is an error."""

    strict: bool
    blocks: list[Block] = dataclasses.field(default_factory=list)

    def note(self, block: Block) -> None:
        if block.reason and self.strict:
            raise UnsupportedError(
                f"{block.name} cannot run on shardmap: {block.reason} With strict=False, it is "
                f"{block.LEFT}."
            )
        if block not in self.blocks:
            self.blocks.append(block)
            if block.reason:
                warnings.warn(str(block), LeftAloneWarning, stacklevel=3)
