"""The call of MaxText's `RoutedMoE`: its own router and losses, around `shardmap.moe`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from maxtext.common.common_types import DecoderBlockType
from maxtext.layers import moe as stock

from ..adoption.record import UnsupportedError
from ..arguments.options import MoeOptions
from ..comm.qwix_private import shielded
from ..expert_mlp import moe
from ..kernels.activations import NAMED, Elementwise
from ..layers.base import options_of
from ..specs import MoeSpecs
from . import qwix_rules, settings

_TRANSPORT = "quantises the tokens that are sent"
_BUFFERS = "is about MaxText's own token buffers"
_REFUSED = {
    "te_moe_block": "runs the experts on TransformerEngine",
    "use_te_grouped_gemm": "runs the experts on TransformerEngine",
    "prefetch_fsdp_weights": "gathers the weights before the block does",
    "moe_flat_fsdp_weights": "stores the experts' weights as matrices",
    "fp8_moe_fake_quant": "quantises the weights as MaxText's serving does",
    "expert_replicas_per_device": "copies experts between devices",
    "defer_small_all_reduces": "needs each device's own counts of tokens",
    "moe_quantize_token_all_gather": _TRANSPORT,
    **{
        f"moe_quantize_{leg}_{direction}_method": _TRANSPORT
        for leg in ("dispatch", "combine")
        for direction in ("fwd", "bwd")
    },
    "moe_dropless_fallback": _BUFFERS,
    "moe_log_max_load_ratio": _BUFFERS,
    "log_required_ragged_buffer_factor": _BUFFERS,
}
_CLIPPING = ("DEEPSEEK", "DEEPSEEK4", "DEEPSEEK41", "HY4", "GLM5")


def describe(block: stock.RoutedMoE) -> str:
    return (
        f"RoutedMoE(E={block.num_experts}, k={block.num_experts_per_tok}, "
        f"D={block.moe_expert_input_dim}, F={block.intermediate_dim})"
    )


def call(
    options: MoeOptions,
    block: stock.RoutedMoE,
    inputs: Array,
    input_ids: Array | None = None,
    gate_inputs: Array | None = None,
    out_sharding: NamedSharding | None = None,
    forced_routed_experts: Array | None = None,
    token_mask: Array | None = None,
    moe_qwag_weight_amax: object = None,
    model_mode: str | None = None,
) -> tuple[tuple[Array, Array | None, Array | None], MoeSpecs]:
    """`RoutedMoE.__call__`, and the specs that it ran under.

    The last two arguments only say how MaxText's own matmuls are arranged.
    """
    config = block.config
    _check(block)
    specs = _specs(block, out_sharding)
    quant = qwix_rules.for_routed(block)
    logits, unbiased = block.gate(inputs if gate_inputs is None else gate_inputs)
    weights, ids = block.get_topk(
        logits,
        unbiased,
        block.rngs,
        input_ids=input_ids,
        forced_routed_experts=forced_routed_experts,
        token_mask=token_mask,
    )
    is_llama4 = config.decoder_block == DecoderBlockType.LLAMA4
    precision = lax.Precision(config.matmul_precision)
    y = shielded(moe)(
        inputs.astype(block.dtype),
        jnp.split(block.wi[...], 2, -1)
        if config.prefuse_moe_weights
        else (block.wi_0[...], block.wi_1[...]),
        block.wo[...],
        ids,
        jax.nn.sigmoid(weights.astype(jnp.float32)) if is_llama4 else weights,
        specs,
        mesh=block.mesh,
        activation=_activation(block),
        bi=(block.wi_0_bias[...], block.wi_1_bias[...]) if config.mlp_bias else None,
        bo=block.wo_bias[...] if config.mlp_bias else None,
        **options_of(
            MoeOptions, options, weight_inputs=is_llama4, precision=precision, quant=quant
        ),
    )
    y = checkpoint_name(checkpoint_name(y, "mlpwo"), "moe_routed_output")
    loss = _load_balance_loss(block, logits, unbiased, ids, token_mask)
    return (y, loss, _bias_updates(block, ids)), specs


def _check(block: stock.RoutedMoE) -> None:
    config = block.config
    settings.refuse(config, _REFUSED)
    settings.refuse_own_quantisation(block, block.wo_scale)
    if config.attention.startswith("vllm"):
        raise UnsupportedError(f"attention={config.attention!r} runs the experts on vLLM's kernel.")
    if block.wi_0_sparsity_module is not None:
        raise UnsupportedError("weight_sparsity_n prunes its weights.")
    name, factor = "capacity_factor", config.capacity_factor
    if config.sparse_matmul:
        name, factor = "ragged_buffer_factor", block.get_ragged_buffer_factor()
    if factor > 0:
        raise UnsupportedError(
            f"{name}={factor} drops tokens in MaxText's own order. Set it to -1. To bound the "
            "buffers, use patch(capacity_factor=...)."
        )


def _specs(block: stock.RoutedMoE, out: NamedSharding | None) -> MoeSpecs:
    names = "activation_batch_moe", "activation_norm_length_moe", "activation_embed_moe"
    x, wi = settings.spec_of(block, names, out), settings.spec_of(block, block.wi_kernel_axes)
    hidden = settings.spec_of(block, ("exp", "activation_mlp_moe"))
    wo = settings.spec_of(block, block.wo_kernel_axes)
    return MoeSpecs(x, wi, wo, settings.hidden_spec(hidden, 2, x, wi))


@dataclasses.dataclass(frozen=True)
class _GptOssGate:
    function: Elementwise

    def __call__(self, x: Array) -> Array:
        return x * self.function(1.702 * x)


def _plus_one(x: Array) -> Array:
    return x + 1


def _activation(block: stock.RoutedMoE) -> tuple[Elementwise, Elementwise]:
    config, limit = block.config, block.config.mlp_activations_limit
    gate = settings.activation(config.mlp_activations[0])
    if config.decoder_block == DecoderBlockType.GPT_OSS:
        return settings.clipped(_GptOssGate(gate), _plus_one, limit)
    if config.decoder_block.name in _CLIPPING and limit > 0:
        return settings.clipped(gate, NAMED["linear"], limit)
    return gate, settings.activation(block.up_activation_name)


def _load_balance_loss(
    block: stock.RoutedMoE,
    logits: Array,
    unbiased: Array | None,
    ids: Array,
    token_mask: Array | None,
) -> Array | None:
    config = block.config
    if config.load_balance_loss_weight <= 0 or block.is_hash_routing:
        return None
    scores = logits if unbiased is None else unbiased
    if stock.uses_megatron_seq_aux_loss(config):
        return block.megatron_seq_aux_loss(scores, token_mask=token_mask)
    # MaxText's two paths differ in whether the router's bias counts.
    scores = scores if config.sparse_matmul else logits
    probabilities = jax.nn.softmax(scores.astype(jnp.float32)).astype(block.dtype)
    return block.load_balance_loss(ids, probabilities, token_mask=token_mask)


def _bias_updates(block: stock.RoutedMoE, ids: Array) -> Array | None:
    """The step of the router's bias, or where a batch comes in parts, this part's counts."""
    config = block.config
    if not block.should_update_load_balance():
        return None
    in_parts = config.gradient_accumulation_steps > 1 or config.using_pipeline_parallelism
    return stock.calculate_load_balance_updates(
        ids, block.num_experts, config.routed_bias_update_rate, return_counts=in_parts
    )
