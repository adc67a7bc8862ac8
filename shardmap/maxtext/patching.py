"""Puts the patch on MaxText's blocks, and takes it off."""

import importlib.util
import warnings
from typing import Self, Unpack

import jax
import jax.numpy as jnp

from ..adoption.record import Block, LeftAloneWarning, MlpOptions
from ..arguments.options import MoeOptions, Transport
from .record import Record

_TESTED = "0.2.7"


class PatchOptions(MlpOptions, total=False):
    """The keywords of `mlp` and `moe` that MaxText's config does not set."""

    transport: Transport
    capacity_factor: float | None


class Patch:
    """What `patch` returns. It prints its `blocks`, which are added as they are first traced."""

    _active = False

    def __init__(self, strict: bool, options: MoeOptions) -> None:
        from .wrappers import replacements  # It imports MaxText.

        if Patch._active:
            raise RuntimeError("MaxText is patched already. Call undo() on that patch first.")
        self._record = Record(strict)
        self.blocks = self._record.blocks
        self._stock = []
        for (owner, attribute), function in replacements(self._record, options).items():
            self._stock.append((owner, attribute, getattr(owner, attribute)))
            setattr(owner, attribute, function)
        Patch._active = True
        jax.clear_caches()  # A function that was traced before would keep the other blocks.

    @property
    def left_alone(self) -> list[Block]:
        return [block for block in self.blocks if block.reason]

    def undo(self) -> None:
        """Gives the blocks their own call back."""
        if self._record.is_open:
            for owner, attribute, stock in self._stock:
                setattr(owner, attribute, stock)
            self._record.is_open = Patch._active = False
            jax.clear_caches()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.undo()
        if error is None and not self.blocks:
            warnings.warn(str(self), LeftAloneWarning, stacklevel=2)

    def __str__(self) -> str:
        return str(self._record)


def patch(*, strict: bool = False, **options: Unpack[PatchOptions]) -> Patch:
    """From now on, MaxText's `MlpBlock` and `RoutedMoE` run on `shardmap.mlp` and `shardmap.moe`.

    Only their call is replaced, so parameters, initial values and checkpoints stay MaxText's. A
    block with a setting that would not be honoured is left alone, with a `LeftAloneWarning`. So is
    a model that goes around these blocks, as under `use_m3_model`.

    Args:
        strict: raise `ValueError` for such a block or model instead, before the first step.
        **options: `backend`, `interpret`, `overlap`, `save`, `chunks` and `reduce_dtype`, as for
            `shardmap.mlp`. For routed blocks, `transport` and `capacity_factor` too.

    Returns:
        The patch. `undo()`, or the end of a `with` block, takes it off.
    """
    known = PatchOptions.__annotations__
    if unknown := sorted(options.keys() - set(known)):
        raise TypeError(
            f"patch has no option {unknown[0]!r}. Its options are strict, {', '.join(known)}. "
            "Types, precision and quantisation come from MaxText's config."
        )
    given = MoeOptions(**options, indivisible="replicate")
    given.resolved(jnp.float32)
    if not importlib.util.find_spec("maxtext"):
        raise ModuleNotFoundError(f"MaxText is not installed. Install maxtext {_TESTED}.")
    if (version := importlib.import_module("maxtext").__version__) != _TESTED:
        warnings.warn(
            f"This patch is tested on MaxText {_TESTED}, and would ignore any setting that MaxText "
            f"{version} adds to its blocks. Compare a few steps' losses with and without it.",
            stacklevel=2,
        )
    return Patch(strict, given)
