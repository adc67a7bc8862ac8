"""The call of MaxText's `MlpBlock`, on `shardmap.mlp`."""

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from maxtext.common.common_types import MODEL_MODE_PREFILL
from maxtext.layers.linears import DenseGeneral, MlpBlock

from ..adoption.record import UnsupportedError
from ..arguments.options import Options
from ..comm.qwix_private import shielded
from ..fused_mlp import mlp
from ..kernels.activations import ActivationLike
from ..layers.base import options_of
from ..specs import MlpSpecs
from . import qwix_rules, settings

_REFUSED = {"prefetch_fsdp_weights": "gathers the weights before the block does"}


def describe(block: MlpBlock) -> str:
    return f"MlpBlock(D={block.in_features}, F={block.intermediate_dim})"


def call(
    options: Options,
    block: MlpBlock,
    inputs: Array,
    decode: bool = False,
    deterministic: bool = False,
    intermediate_sharding: NamedSharding | None = None,
    out_sharding: NamedSharding | None = None,
) -> tuple[Array, MlpSpecs]:
    """`MlpBlock.__call__`, and the specs that it ran under."""
    settings.refuse(block.config, _REFUSED)
    settings.refuse_own_quantisation(block, block.wo.kernel_scale)
    count = len(block.activations)
    if count > 2:
        raise UnsupportedError(f"it multiplies {count} activations, and a gate has two.")
    names = ["wi"] if block.config.fused_mlp or count == 1 else ["wi_0", "wi_1"]
    first = [getattr(block, name) for name in names]
    # An ungated block that is fused has a gate/up axis of size 1.
    unit_axis = block.config.fused_mlp and count == 1
    specs = _specs(block, first[0], unit_axis, intermediate_sharding, out_sharding)
    quant, lora = qwix_rules.for_dense({n: getattr(block, n) for n in (*names, "wo")})

    def of_first(name: str) -> Array | list[Array]:
        found = [getattr(module, name)[...] for module in first]
        if len(found) == 2:
            return found
        return found[0].squeeze(-2) if unit_axis else found[0]

    x = inputs if block.mlp_layer_norm is None else block.mlp_layer_norm(inputs)
    precision = lax.Precision(block.wo.matmul_precision)
    y = shielded(mlp)(
        x.astype(block.dtype),
        of_first("kernel"),
        block.wo.kernel[...],
        specs,
        mesh=block.mesh,
        activation=_activation(block),
        bi=of_first("bias") if block.use_bias else None,
        bo=block.wo.bias[...] if block.use_bias else None,
        hidden_mask=_dropout_mask(block, x, deterministic),
        lora=lora,
        **options_of(Options, options, precision=precision, quant=quant),
    )
    return y, specs


def _activation(block: MlpBlock) -> ActivationLike:
    functions = tuple(map(settings.activation, block.activations))
    if block.activations_limit is not None:
        return settings.clipped(functions[0], functions[1], block.activations_limit)
    return functions if len(functions) == 2 else functions[0]


def _specs(
    block: MlpBlock,
    wi: DenseGeneral,
    unit_axis: bool,
    hidden: NamedSharding | None,
    out: NamedSharding | None,
) -> MlpSpecs:
    is_prefill = block.model_mode == MODEL_MODE_PREFILL
    length = "prefill_activation_norm_length" if is_prefill else "activation_norm_length"
    x = settings.spec_of(block, ("activation_batch", length, "activation_embed"), out)
    first = settings.spec_of(block, wi.kernel_axes[::2] if unit_axis else wi.kernel_axes)
    inside = settings.spec_of(block, block.intermediate_logical, hidden)
    wo = settings.spec_of(block, block.wo.kernel_axes)
    return MlpSpecs(x, first, wo, settings.hidden_spec(inside, 3, x, first))


def _dropout_mask(block: MlpBlock, x: Array, deterministic: bool) -> Array | None:
    """The block's own draw, which is shared along the sequence."""
    if deterministic or not block.dropout.rate:
        return None
    ones = jnp.ones((*x.shape[:-2], 1, block.intermediate_dim), jnp.float32)
    return block.dropout(ones, deterministic=False)
