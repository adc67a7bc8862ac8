"""`mlp` and `gemm` outside `shard_map`, for a call with no specs on a mesh with Auto axes.

XLA partitions these from their arguments' layouts. It could not do so for the passes, which merge
the token dimensions and may call kernels.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from .arguments.checks import Weight
from .arguments.gemm import GemmArrays
from .arguments.mlp import MlpArrays
from .call import AnyCall
from .comm.qwix_private import shielded
from .kernels.quantized import Quantized


@functools.partial(jax.jit, static_argnums=0)
@shielded
@jax.named_scope("shardmap.mlp")
def mlp(call: AnyCall, arrays: MlpArrays) -> Array:
    def layer(arrays: MlpArrays) -> Array:
        x, lora, f32 = arrays.x, arrays.lora, jnp.float32
        biases = arrays.bi or (None,) * len(arrays.wi)
        preacts = [_matmul(call, x, w, bias) for w, bias in zip(arrays.wi, biases, strict=True)]
        for name in arrays.preact_names:
            preacts = checkpoint_name(preacts, name)
        if arrays.stacked:
            preacts = [preacts[0][..., 0, :], preacts[0][..., 1, :]]
        for i, (a, b) in enumerate(zip(lora.wi_a, lora.wi_b, strict=True)):
            if a is not None and b is not None:
                preacts[i] += _matmul(call, _matmul(call, x, a), b)
        mask = None if arrays.mask is None else arrays.mask.astype(f32)
        hidden = call.activation.hidden([part.astype(f32) for part in preacts], mask)
        y = _matmul(call, hidden, arrays.wo, arrays.bo)
        if lora.wo_a is not None and lora.wo_b is not None:
            y += _matmul(call, _matmul(call, hidden, lora.wo_a), lora.wo_b)
        return y

    run = jax.checkpoint(layer) if call.options.save == "nothing" else layer
    return _on_mesh(call, run(call.enter(arrays)))


@functools.partial(jax.jit, static_argnums=0)
@shielded
@jax.named_scope("shardmap.gemm")
def gemm(call: AnyCall, arrays: GemmArrays) -> Array:
    arrays = call.enter(arrays)
    return _on_mesh(call, _matmul(call, arrays.x, arrays.w, arrays.bias, arrays.contract))


def _on_mesh(call: AnyCall, y: Array) -> Array:
    """Puts the program on the devices of `mesh=`, if no argument does. XLA chooses the layout."""
    if not isinstance(call.mesh, Mesh):
        return y
    free = NamedSharding(call.mesh, P(*[P.UNCONSTRAINED] * y.ndim))
    return jax.lax.with_sharding_constraint(y, free)


def _matmul(
    call: AnyCall, x: Array, w: Weight, bias: Array | None = None, contract: int = 1
) -> Array:
    if isinstance(w, Quantized):
        w = jax.lax.stop_gradient(w).dequantize(call.dtype)
    x, w = x.astype(call.dtype), w.astype(call.dtype)
    y = jnp.tensordot(x, w, contract, precision=call.options.precision)
    return y if bias is None else y + jnp.broadcast_to(bias.astype(call.dtype), y.shape)
