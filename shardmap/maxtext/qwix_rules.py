"""Turns the Qwix rules on a block, for LoRA or quantisation, into keywords of its function."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import qwix
import qwix.pallas

from ..comm.qwix_private import rules_for
from ..layers.config import LORA_A, LORA_B
from ..ops.qwix_rules import recipe_of
from .patching import NotYetError, UnsupportedError


def for_dense(projections: Mapping[str, Any]) -> dict[str, Any]:
    """For the `DenseGeneral`s of a block, by their names in `lora=`."""
    rules = {name: _rule_for(module, "dot_general") for name, module in projections.items()}
    adapted = {name: rule for name, rule in rules.items() if isinstance(rule, qwix.LoraRule)}
    if not adapted:
        return _quant(list(rules.values()))
    if any(rule and rule.weight_qtype is not None for rule in rules.values()):
        raise UnsupportedError("QLoRA holds its weights in Qwix's own boxes.")
    if any(rule.dropout for rule in adapted.values()):
        raise UnsupportedError("its LoRA rule has dropout.")
    if not all(hasattr(projections[name], LORA_A) for name in adapted):
        raise NotYetError  # Qwix makes the adapters as it meets each product for the first time.
    lora = {}
    for name, rule in adapted.items():
        a, b = (getattr(projections[name], leaf)[...] for leaf in (LORA_A, LORA_B))
        if projections[name].out_features_shape[:-1] == (2,):  # Qwix keeps gate and up flat.
            b = b.reshape(len(b), 2, -1)
        lora[name] = a, b * (rule.alpha / rule.rank)
    return {"lora": lora}


def for_routed(block: Any) -> dict[str, Any]:
    """MaxText's experts look up their rule under the name of the product that they would use."""
    config = block.config
    grouped = "gmm" if config.megablox or config.use_tokamax_gmm else "ragged_dot"
    return _quant([_rule_for(block, grouped if config.sparse_matmul else "einsum")])


def _rule_for(self: Any, operation: str) -> Any:
    """Qwix finds the module by looking up the stack for a variable called `self`."""
    return qwix.pallas.get_current_rule(operation)


def _quant(rules: list[Any]) -> dict[str, Any]:
    if not any(rules):
        return {}
    for provider, _, _ in rules_for([]):
        if type(provider) is not qwix.QtProvider:
            raise UnsupportedError(f"its products are those of {type(provider).__name__}.")
    try:
        recipes = {recipe_of(_without_unset_extras(rule)) for rule in rules}
    except ValueError as error:
        raise UnsupportedError(f"quant= cannot follow its Qwix rule: {error}") from error
    if len(recipes) > 1:
        raise UnsupportedError("its projections have different Qwix rules.")
    return {"quant": recipes.pop()}


def _without_unset_extras(rule: Any) -> Any:
    """MaxText lists extras such as sparsity even where they are off."""
    if rule is None or any((rule.additional_qt_config or {}).values()):
        return rule
    return dataclasses.replace(rule, additional_qt_config=None)
