"""Layers in 8 bits compiled for one GPU, to count what a step or a decoding call moves."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.stages import Lowered

import shardmap
from shardmap.kernels.problem import bytes_of
from shardmap.tuning.expert_workloads import AnyShape, layer_for, training_step


def step(
    shape: AnyShape,
    quant: str | None,
    form: str = "pair",
    in_block: bool = False,
    chip: str = "h100",
) -> Lowered:
    """A forward and a backward pass. `in_block` puts the layer between a norm and a residual."""
    layer, (*arrays, dy) = _layer(shape, form, quant, chip)

    def block(x: Array, *rest: object) -> Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)
        return x + layer(normed.astype(x.dtype), *rest)

    def both_passes(dy: Array, *arrays: object) -> object:
        y, pull_back = jax.vjp(block if in_block else layer, *arrays)
        return y, [g for g in jax.tree.leaves(pull_back(dy)) if g.dtype != jax.dtypes.float0]

    return jax.jit(both_passes).lower(dy, *arrays)


def decoding(
    shape: AnyShape, stored: str, quant: str | None, form: str = "pair", chip: str = "h100"
) -> tuple[Lowered, int]:
    """A forward pass on weights that are stored by a recipe, and the bytes of those."""
    layer, (x, *weights_and_rest, _) = _layer(shape, form, quant, chip)
    quantize = functools.partial(shardmap.quantize, quant=stored)
    weights = jax.tree.map(
        lambda w: w.update(sharding=x.sharding), jax.eval_shape(quantize, weights_and_rest[:2])
    )
    return jax.jit(layer).lower(x, *weights, *weights_and_rest[2:]), bytes_of(weights)


def _layer(
    shape: AnyShape, form: str, quant: str | None, chip: str
) -> tuple[Callable[..., Array], Sequence[Array]]:
    """And the types of its arguments, then of its cotangent."""
    mesh = shardmap.offline_mesh({"chip": 1}, chip)
    sharding = jax.NamedSharding(mesh, jax.P())
    types = training_step(shape, form).abstract_inputs(jnp.bfloat16, sharding)
    return functools.partial(layer_for(shape), mesh=mesh, quant=quant), types  # type: ignore[return-value]
