"""Quantises a token once, before it is copied to its experts, where its scales are its own.

A weight's gradient contracts the tokens, so its scales span an expert's rows. Taking that form from
one that was sent in 8 bits would round twice, so a backward pass sends the plain values.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax

from ..call import MoeCall
from ..kernels.problem import Operand, OperandLike
from ..kernels.quantized import Quantized, maxima
from ..quant.recipes import Kind
from .routing import Routing

type Tokens = Array | Quantized


def each(send: Callable[[str, Array], Array], name: str, x: Tokens) -> Tokens:
    """`send` on the values, and on any scales."""
    if not isinstance(x, Quantized):
        return send(name, x)
    return Quantized(send(name, x.qvalue), send(f"{name}_scale", x.scale), x.blocks)


def in_rows(
    call: MoeCall, routing: Routing, name: str, x: Tokens, kinds: Sequence[Kind]
) -> OperandLike:
    """From the tokens that have arrived to the experts' rows, for these kinds of matmul."""
    if isinstance(x, Quantized):
        return each(routing.dispatch, name, x)
    dispatch, by_rows, by_columns = functools.partial(routing.dispatch, name), None, None
    for kind in kinds:
        target = call.quant.activation_format(kind, is_cotangent=name == "dy")
        if kind != "dw" and isinstance(own := for_matmul(call, kind, x), Quantized):
            by_rows = jax.tree.map(dispatch, own)
        elif kind == "dw" and target and call.quant.tile_size and routing.is_one_gather:
            # From sources that it cannot tell are the same, XLA fuses each gather into its reader,
            # and writes no plain rows.
            first = lax.optimization_barrier(lax.stop_gradient(x))
            largest = maxima(dispatch(first), target.blocks)
            by_columns = target.quantize(dispatch(lax.optimization_barrier(first)), largest)
    if by_rows is None and by_columns is None:
        return dispatch(x)
    return Operand(dispatch(x), by_rows=by_rows, by_columns=by_columns)


def for_matmul(call: MoeCall, kind: Kind, x: Array) -> Tokens:
    """Quantised if this matmul is in 8 bits, with scales that no two tokens share."""
    own = x if call.quant.per_tensor else call.quantizer.ready(kind, 0, x)
    return own if isinstance(own, Quantized) else x
