"""The functions that take the place of MaxText's own. Importing this imports MaxText."""

import functools
import inspect
from collections.abc import Callable

from flax import nnx
from maxtext.layers.linears import MlpBlock
from maxtext.layers.moe import RoutedMoE
from maxtext.layers.nnx_decoders import NNXDecoder

from ..adoption.record import UnsupportedError
from ..arguments.options import MoeOptions
from ..specs import AnySpecs, SpecError
from . import bypasses, dense, routed
from .record import Block, NotYetError, Record

type Function = Callable[..., object]


def replacements(record: Record, options: MoeOptions) -> dict[tuple[object, str], Function]:
    """By the class or module that holds each, and its name there."""
    found: dict[tuple[object, str], Function] = {(NNXDecoder, "__call__"): _decoder_call(record)}
    for kind, describe, call in (
        (MlpBlock, dense.describe, functools.partial(dense.call, options)),
        (RoutedMoE, routed.describe, functools.partial(routed.call, options)),
    ):
        found[kind, "__call__"] = _block_call(record, kind, describe, call)
    for bypass in bypasses.known():
        found[bypass.owner, bypass.attribute] = _bypass_call(record, bypass)
    return found


def _block_call[B](
    record: Record,
    kind: type[B],
    describe: Callable[[B], str],
    ours: Callable[..., tuple[object, AnySpecs]],
) -> Function:
    """Runs `ours`, or MaxText's own call for a block that `ours` refuses."""
    stock: Function = kind.__call__
    known = inspect.signature(ours).parameters.keys()

    # Qwix finds the running module by looking up the stack for a variable called `self`.
    @functools.wraps(stock)
    def call(self: B, *args: object, **kwargs: object) -> object:
        record.calls[kind] += 1
        try:
            if unknown := sorted(kwargs.keys() - known):
                raise UnsupportedError(f"it is called with {unknown[0]}=, which is not known.")
            result, specs = ours(self, *args, **kwargs)
        except NotYetError:
            pass
        except (UnsupportedError, SpecError) as error:
            record.note(Block(describe(self), reason=str(error)))
        else:
            record.note(Block(describe(self), specs))
            return result
        return stock(self, *args, **kwargs)

    return call


def _bypass_call(record: Record, bypass: bypasses.Bypass) -> Function:
    stock = getattr(bypass.owner, bypass.attribute)

    @functools.wraps(stock)
    def call(*args: object, **kwargs: object) -> object:
        record.note(Block(bypass.name, reason=bypass.reason))
        return stock(*args, **kwargs)

    return call


def _decoder_call(record: Record) -> Function:
    """Notes a decoder that is traced without its blocks, whichever setting causes that."""
    stock = NNXDecoder.__call__

    @functools.wraps(stock)
    def call(decoder: NNXDecoder, *args: object, **kwargs: object) -> object:
        if getattr(decoder.config, "use_batch_split_schedule", False):
            record.note(Block("The model", reason=bypasses.BATCH_SPLIT))
            return stock(decoder, *args, **kwargs)
        calls_before = record.calls.total()
        result = stock(decoder, *args, **kwargs)
        modules = [module for _, module in nnx.iter_modules(decoder)]
        held = [kind for kind in (MlpBlock, RoutedMoE) if any(isinstance(m, kind) for m in modules)]
        if not held and record.calls.total() == calls_before:
            record.note(Block("The model", reason="its decoder has no MlpBlock or RoutedMoE."))
        for kind in held:
            if not record.calls[kind]:
                record.note(Block(kind.__name__, reason="the decoder never calls it."))
        return result

    return call
