"""The files of a PEFT adapter, and which of its settings mean plain LoRA."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .errors import CheckpointError
from .names import vocabulary

type Pair = tuple[np.ndarray, np.ndarray]  # A as `[in, r]`, and B as `[r, out]`, after any E.

CONFIG, STEM, ROOT = "adapter_config.json", "adapter_model", "base_model.model."

_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": (None, "none"),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
# We follow these, or they leave an adapter as `scale * (x @ a) @ b` on the published weights.
_HARMLESS = vocabulary("""
    r lora_alpha use_rslora rank_pattern alpha_pattern target_modules target_parameters
    exclude_modules layers_to_transform layers_pattern modules_to_save trainable_token_indices
    ensure_weight_tying task_type auto_mapping peft_version base_model_name_or_path revision
    inference_mode lora_dropout fan_in_fan_out megatron_config megatron_core runtime_config
    qalora_group_size loftq_config eva_config corda_config astra_config lora_ga_config
    velora_config merge_weights lorap_lr_ratio lorap_emb_lr lora_dtype
""")


class Target(NamedTuple):
    """One adapter to write: that of a linear module, or of a `parameter` in a module."""

    module: str
    pair: Pair
    parameter: str | None = None
    experts: int = 1  # How many are stacked along the pair's rank.
    by_last_name: bool = False  # Whether the config lists it as `up_proj`, and not in full.

    @property
    def rank(self) -> int:
        return len(self.pair[1]) // self.experts


def side_by_side(gate: Pair, up: Pair) -> Pair:
    """One adapter for both. It has twice the rank unless they share their A."""
    (a0, b0), (a1, b1) = gate, up
    if np.array_equal(a0, a1):
        return a0, np.concatenate([b0, b1], -1)
    zeros = np.zeros_like(b0)  # Twice the rank halves PEFT's scale, so B is doubled.
    return np.concatenate([a0, a1], -1), np.block([[b0 + b0, zeros], [zeros, b1 + b1]])


def tensor_name(module: str, factor: str) -> str:
    """PEFT's name for a module's `"A"` or `"B"`."""
    return f"{ROOT}{module}.lora_{factor}.weight"


def expect_plain_lora(config: Mapping[str, object], holder: str) -> None:
    """Any other key must be off, since each new variant of LoRA comes with a new key."""
    for key in dict.fromkeys([*_PLAIN_VALUES, *config]):
        is_off = config.get(key) in _PLAIN_VALUES.get(key, (None, False, "", [], {}))
        if not is_off and key not in _HARMLESS:
            raise CheckpointError(
                f"{holder} has {key}={config.get(key)!r}, which the layers would not apply. Use a "
                "plain LoRA adapter, or merge this one into its model with PEFT. If the key "
                "changes nothing, remove it."
            )
