"""Applies the Qwix rule that is active as `quant=`. What that cannot express is refused."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from ..comm.qwix_private import rules_for
from .recipes import Quant, QuantLike

_READ = {"module_path", "op_names", "weight_qtype", "act_qtype", "bwd_qtype", "tile_size"}
_READ |= {"disable_channelwise_axes"}
_USUAL = (None, False, "absmax")  # What Qwix fills in for a rule that does not say.


def under_qwix(quant: QuantLike, weights: Sequence[str], has_lora: bool) -> QuantLike:
    """`quant` if it is given, or else the recipe of the rule for these weights."""
    for provider, path, rules in rules_for(weights):
        said = f"Qwix's {type(provider).__name__} has a rule for {path!r}, which runs on shardmap"
        if not has_lora and any(hasattr(rule, "rank") for rule in rules):
            raise ValueError(
                f"{said}, where Qwix cannot add adapters. Leave the module out of the rule, and "
                "pass lora= or a layer's lora_rank, with quant= for any rounding."
            )
        if quant is not None or not any(rule and rule.weight_qtype is not None for rule in rules):
            continue
        advice = "Pass quant= to state its recipe, or quant=shardmap.Quant() to round nothing."
        if type(provider) is not sys.modules["qwix"].QtProvider:
            raise ValueError(f"{said} and takes only QtProvider's rules. {advice}")
        try:
            recipes = {recipe_of(rule) for rule in rules}
        except ValueError as error:
            raise ValueError(f"{said} and cannot follow it: {error} {advice}") from error
        if len(recipes) > 1:
            raise ValueError(f"{said} and has one recipe for {', '.join(weights)}. {advice}")
        (quant,) = recipes
    return quant


def recipe_of(rule: Any) -> Quant:
    if rule is None or rule.weight_qtype is None:
        return Quant()
    for field in dataclasses.fields(rule):
        value = getattr(rule, field.name)
        if field.name not in _READ and value not in (field.default, *_USUAL):
            raise ValueError(f"it sets {field.name}={value!r}.")
    return Quant(
        weight_qtype=rule.weight_qtype,
        act_qtype=rule.act_qtype,
        bwd_qtype=rule.bwd_qtype,
        tile_size=rule.tile_size,
        per_tensor=rule.disable_channelwise_axes,
    )
