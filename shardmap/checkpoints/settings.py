"""Refuses a config whose settings may make an MLP more than `down(act(gate(x)) * up(x))`.

New models bring new keys, so no list of bad keys could keep up. A key is judged by its words:

- One that speaks of the MLP, or of a clamp or a scale, must be known to be harmless, or be off.
- One that speaks of another part of the model is harmless.
- Any other is harmless if we know the `model_type`, since its code does not read it. In a model
  that we do not know, it is refused.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

from .errors import CheckpointError
from .model_types import ACTIVATION_RULES, IMPLIED_SETTINGS, READ_ELSEWHERE
from .names import split_at_layer, vocabulary, words_in
from .towers import Config, Tower, is_tower

type Part = Literal["dense", "shared expert", "experts"]

ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "dense_act_fn", "feed_forward_proj")

_EXPERTS = vocabulary("moe expert experts")
_ROUTER = vocabulary("router routed routing route topk score scoring renormalize group groups")
_MLP = _EXPERTS | vocabulary("mlp mlps ffn ff feedforward feed glu swiglu geglu reglu")
_ACTIVATION = vocabulary("act actv activation activations nonlinearity")
_OFF_AT_0 = vocabulary(
    "limit limits clamp clamps clip clipping cap softcap softcapping capping threshold sparsity "
    "offset shift"
)
_OFF_AT_1 = vocabulary(
    "scale scales scaling scalar multiplier multipliers mult alpha beta gain temperature"
)
_ARITHMETIC = _OFF_AT_0 | _OFF_AT_1
# These may speak of the MLP, unless another word puts them elsewhere.
_MAYBE_MLP = _ARITHMETIC | _ACTIVATION | vocabulary("gate gated gating up down silu gelu relu")
_ELSEWHERE = vocabulary("""
    attention attentions attn causal head heads q k v qk kv qkv query window sliding swa rope
    mrope rotary yarn position positional positions pos alibi mla sink sinks index indexer logit
    logits lm vocab embed embedding embeddings emb token tokens tokenizer id ids label residual
    depth norm layernorm ln rms mamba ssm conv linear kda lru time vision audio video patch
    spatial projector classifier pooling subsampler codebook codebooks encoder decoder mtp nextn
    loss aux init initializer dropout pdrop drop layerdrop jitter cache length seq sequence
    context generation penalty beams sample checkpointing lora lr learning grad gradient decay
    adam optimizer seed epoch epochs eps
""")
# What the tensors show anyway: sizes, counts, and which layers have what.
_SHAPE = vocabulary("""
    size sizes dim dims width channels features ratio num n d layer layers step freq interval period
    multiple intermediate
""")
_TRAINING = vocabulary("dropout pdrop loss aux init initializer jitter checkpointing lr")
_HOW_IT_RUNS = vocabulary("freeze tune fuse fused impl implementation")
_BOOKKEEPING = vocabulary(
    "version name path architectures dtype auto task transformers unsloth compression"
)
_HARMLESS = vocabulary("""
    model_type pretraining_tp return_dict output_hidden_states output_router_logits torchscript
    use_bfloat16 temperature top_p top_k typical_p prefix first_k_dense_replace is_gated_act
    use_gated_mlp use_swiglu_ffn use_double_wide_mlp enable_moe_block use_moe ffn_dim_multiplier
    expert_layer_offset is_llama_config is_moe moe_k top_k_experts output_past experts_per_token
    shared_moe_mode use_mixed_mlp_moe moe_shared_expert_overlap use_grouped_topk block_use_swiglu
    block_auto_adjust_ff_dim block_ffn_dim_multiplier o_groups
""")
# These have one entry for each layer.
_BY_LAYER = vocabulary("""
    activation_sparsity_pattern swiglu_limits swiglu_limits_shared expert_swiglu_limit_list
    share_expert_swiglu_limit_list
""")
_ROUTED_EXPERTS_ONLY = vocabulary("swiglu_limits expert_swiglu_limit_list")
# With these, a layer whose tensors are plain floats computes as if it had no quantization_config.
_STORAGE_ONLY = vocabulary(
    "fp8 fbgemm_fp8 mxfp4 awq gptq bitsandbytes compressed-tensors modelopt auto-round hqq aqlm"
)


def setting_of(tower: Tower, key: str, layer: int | None) -> object:
    """Its value in one layer, or else what the tower's type implies, or None."""
    value = tower.config.get(key, IMPLIED_SETTINGS.get(tower.model_type, {}).get(key))
    if isinstance(value, list) and layer is not None and layer < len(value):
        return value[layer]
    return value


def activation_names(tower: Tower) -> dict[str, object]:
    """Each of its settings that may name its MLPs' activation, inside groups too."""
    own = {key: tower.config[key] for key in ACTIVATION_KEYS if tower.config.get(key)}
    return own | {
        key: value
        for holder, key, value in _settings(tower, ())
        if holder is tower and _names_an_activation(key, value)
    }


def _names_an_activation(key: str, value: object) -> bool:
    words = set(words_in(key))
    is_ours = words & _MLP or not words & _ELSEWHERE
    return isinstance(value, str) and bool(value and words & _ACTIVATION and is_ours)


def expect_plain_mlp(tower: Tower, module: str, part: Part, ignored: Collection[str]) -> None:
    """Refuses each setting that may change what `module` computes, apart from its routing."""
    is_known = tower.model_type in ACTIVATION_RULES
    is_unknown = bool(tower.model_type) and not is_known  # With no type, there is no code to know.
    ignored = {*ignored, *READ_ELSEWHERE} if is_known else ignored
    layer = split_at_layer(module)[1]
    for holder, key, value in _settings(tower, ignored):
        own = value
        if key in _BY_LAYER and isinstance(value, list) and layer is not None:
            own = value[layer] if layer < len(value) else value
        if _may_change(key, own, part, strict=is_unknown and holder is tower):
            raise _refusal(holder, key, value, module)
    _expect_no_online_quantisation(tower, module, ignored)
    if is_unknown and "model_type" not in ignored:
        warnings.warn(
            f"model_type={tower.model_type!r} is not known. Nothing in its config changes its "
            "MLPs, but its code might. Compare one layer with the model's own, then pass "
            "ignore_keys=['model_type'].",
            stacklevel=4,
        )


def expect_plain_router(
    tower: Tower, module: str, applied: Mapping[str, object], ignored: Collection[str]
) -> None:
    """Refuses each setting of the router that does not have the value in `applied`."""
    for holder, key, value in _settings(tower, ignored):
        words = set(words_in(key))
        if key in applied:
            is_followed = value is None or value == applied[key]
        else:
            is_followed = not words & _ROUTER or _is_harmless(key, value)
            is_followed |= bool(words & _ELSEWHERE and not words & {"router", "routed", *_EXPERTS})
        if not is_followed:
            raise _refusal(holder, key, value, module)


def _settings(tower: Tower, ignored: Collection[str]) -> Iterator[tuple[Tower, str, object]]:
    """Its own, its type's, and those of the configs around it that hold for all their towers."""
    implied = IMPLIED_SETTINGS.get(tower.model_type, {})
    given = {key: value for key, value in tower.config.items() if value is not None}
    sources: list[tuple[Tower, Config]] = [(tower, {**implied, **given})]
    outer = tower.parent
    while outer:
        if any(child.is_text for child in outer.children):  # Or its keys are the text tower's.
            sources.append((outer, outer.config))
        outer = outer.parent
    for holder, config in sources:
        for key, value in config.items():
            if key not in ignored and key != "quantization_config" and not is_tower(key, value):
                leaves = _flattened(key, value)
                yield from ((holder, name, leaf) for name, leaf in leaves if name not in ignored)


def _flattened(key: str, value: object) -> Iterator[tuple[str, object]]:
    """A group of settings, such as `ffn_config`, gives `ffn_config.limit` and so on."""
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for inner, each in value.items():
            yield from _flattened(f"{key}.{inner}", each)
    else:
        yield key, value


def _may_change(key: str, value: object, part: Part, strict: bool) -> bool:
    words = set(words_in(key))
    if _is_harmless(key, value) or key in ACTIVATION_KEYS or _names_an_activation(key, value):
        return False
    if key in _ROUTED_EXPERTS_ONLY and part != "experts":
        return False
    if words & _EXPERTS and part == "dense":
        return False
    if words & (_MLP - _EXPERTS) or (words & _ACTIVATION and words & _ARITHMETIC):
        return True
    if words & _ROUTER:
        return bool(words & _OFF_AT_0) and part != "dense"
    if words & _EXPERTS:
        return True
    if words & _ELSEWHERE:
        return False
    return bool(words & _MAYBE_MLP) or strict


def _is_harmless(key: str, value: object) -> bool:
    """Whether it is off, or says nothing of what a layer computes from its tensors."""
    words = set(words_in(key))
    if key in _HARMLESS or key.startswith(("_", "id2label.", "label2id.")) or _is_off(words, value):
        return True
    if words & _TRAINING:
        return True
    group = set(words_in(key.partition(".")[0]))
    if group & _BOOKKEEPING and not group & (_MLP | _ARITHMETIC):
        return True
    if words & (_ARITHMETIC | _ACTIVATION):
        return False
    if isinstance(value, bool):
        return bool(words & {"bias", *_HOW_IT_RUNS})
    return bool(words & (_HOW_IT_RUNS if isinstance(value, str) else _SHAPE))


def _is_off(words: set[str], value: object) -> bool:
    if isinstance(value, list):
        return all(_is_off(words, each) for each in value)
    if value is None or value is False or value == "":
        return True
    is_number = type(value) in (int, float)
    if words & _OFF_AT_0:
        return is_number and value == 0
    return is_number and value == 1 and bool(words & _OFF_AT_1)


def _expect_no_online_quantisation(tower: Tower, module: str, ignored: Collection[str]) -> None:
    """Some methods, such as BitNet's, store plain floats and quantise them in every call."""
    settings = tower.config.get("quantization_config")
    if isinstance(settings, dict) and "quantization_config" not in ignored:
        if (method := settings.get("quant_method")) and str(method) not in _STORAGE_ONLY:
            raise _refusal(tower, "quantization_config", {"quant_method": method}, module)
        # compressed-tensors may rotate a layer's input before it meets the weights.
        if transforms := settings.get("transform_config"):
            raise _refusal(tower, "quantization_config", {"transform_config": transforms}, module)
    if tower.parent:
        _expect_no_online_quantisation(tower.parent, module, ignored)


def _refusal(holder: Tower, key: str, value: object, module: str) -> CheckpointError:
    is_given = "." in key or holder.config.get(key) is not None
    source = f"{holder.where} has" if is_given else f"model_type={holder.model_type!r} implies"
    return CheckpointError(
        f"{source} {key}={value!r}, which may change what {module} computes, and the layers "
        "would ignore it. Read the tensors with linear(), and apply it in your own layer. If it "
        f"changes nothing there, pass ignore_keys=[{key!r}]."
    )
