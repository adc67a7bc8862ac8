"""Replaces the `__call__` of MaxText's blocks, and keeps a record of what became of each."""

import dataclasses
import functools
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from ..ops.options import MoeOptions
from ..specs import AnySpecs, SpecError

# The rest come from MaxText's config.
_OPTIONS = ("backend", "interpret", "overlap", "save", "chunks", "reduce_dtype")
_ROUTED_OPTIONS = ("transport", "capacity_factor")
_TESTED = "0.2.7"


class UnsupportedError(ValueError):
    """A block has a setting that shardmap would not honour. The message names it."""


class NotYetError(Exception):
    """This one call is MaxText's to make, since it creates the block's state."""


class LeftAloneWarning(UserWarning):
    """Part of a patched model runs on MaxText's own code."""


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

    def __str__(self) -> str:
        if self.reason:
            return f"{self.name} is left to MaxText: {self.reason}"
        return f"{self.name} runs on shardmap, under {self.specs}"


class Patch:
    """What `patch` returns. It prints its `blocks`, which are added as they are first traced."""

    _active = False

    def __init__(self, strict: bool, options: dict[str, Any]) -> None:
        from maxtext.layers.linears import MlpBlock
        from maxtext.layers.moe import RoutedMoE

        from . import dense, routed

        if Patch._active:
            raise RuntimeError("MaxText is patched already. Call undo() on that patch first.")
        self.blocks: list[Block] = []
        self._strict = strict
        self._stock = {kind: kind.__call__ for kind in (MlpBlock, RoutedMoE)}
        shared = {name: value for name, value in options.items() if name in _OPTIONS}
        self._replace(MlpBlock, dense.describe, functools.partial(dense.call, shared))
        self._replace(RoutedMoE, routed.describe, functools.partial(routed.call, options))
        Patch._active = True
        jax.clear_caches()  # A function that was traced before would keep the other blocks.

    @property
    def left_alone(self) -> list[Block]:
        return [block for block in self.blocks if block.reason]

    def undo(self) -> None:
        """Gives the blocks their own call back."""
        if self._stock:
            for kind, call in self._stock.items():
                kind.__call__ = call
            self._stock, Patch._active = {}, False
            jax.clear_caches()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.undo()
        if error is None and not self.blocks:
            warnings.warn(str(self), LeftAloneWarning, stacklevel=2)

    def __str__(self) -> str:
        return "\n".join(map(str, self.blocks)) or (
            "No MlpBlock or RoutedMoE was traced, so nothing ran on shardmap. MaxText goes around "
            "them under use_m3_model, use_lineage and use_batch_split_schedule."
        )

    def _replace(self, kind: Any, describe: Callable[[Any], str], ours: Callable[..., Any]) -> None:
        stock, signature, note = kind.__call__, inspect.signature(ours), self._note

        # Qwix finds the running module by looking up the stack for a variable called `self`.
        @functools.wraps(stock)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                if unknown := sorted(kwargs.keys() - signature.parameters.keys()):
                    raise UnsupportedError(f"it is called with {unknown[0]}=, which is not known.")
                result, specs = ours(self, *args, **kwargs)
            except NotYetError:
                pass
            except (UnsupportedError, SpecError) as error:
                note(Block(describe(self), reason=str(error)))
            else:
                note(Block(describe(self), specs))
                return result
            return stock(self, *args, **kwargs)

        kind.__call__ = call

    def _note(self, block: Block) -> None:
        if block.reason and self._strict:
            raise UnsupportedError(
                f"{block.name} cannot run on shardmap: {block.reason} With strict=False, it is "
                "left to MaxText."
            )
        if block not in self.blocks:
            self.blocks.append(block)
            if block.reason:
                warnings.warn(str(block), LeftAloneWarning, stacklevel=3)


def patch(*, strict: bool = False, **options: Any) -> Patch:
    """From now on, MaxText's `MlpBlock` and `RoutedMoE` run on `shardmap.mlp` and `shardmap.moe`.

    Only their call is replaced, so parameters, initial values and checkpoints stay MaxText's. A
    block with a setting that would not be honoured is left alone, with a `LeftAloneWarning`.

    Args:
        strict: raise `ValueError` for such a block instead.
        **options: `backend`, `interpret`, `overlap`, `save`, `chunks` and `reduce_dtype`, as for
            `shardmap.mlp`. For routed blocks, `transport` and `capacity_factor` too.

    Returns:
        The patch. `undo()`, or the end of a `with` block, takes it off.
    """
    known = (*_OPTIONS, *_ROUTED_OPTIONS)
    if unknown := sorted(options.keys() - set(known)):
        raise TypeError(
            f"patch has no option {unknown[0]!r}. Its options are strict, {', '.join(known)}. "
            "Types, precision and quantisation come from MaxText's config."
        )
    MoeOptions(**options).resolved(jnp.float32)
    if not importlib.util.find_spec("maxtext"):
        raise ModuleNotFoundError(f"MaxText is not installed. Install maxtext {_TESTED}.")
    if (version := importlib.import_module("maxtext").__version__) != _TESTED:
        warnings.warn(
            f"This patch is tested on MaxText {_TESTED}, and would ignore any setting that MaxText "
            f"{version} adds to its blocks. Compare a few steps' losses with and without it.",
            stacklevel=2,
        )
    return Patch(strict, options)
