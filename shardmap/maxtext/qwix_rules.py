"""Turns the Qwix rules on a block, for LoRA or quantisation, into keywords of its function."""

import dataclasses
from collections.abc import Mapping

import qwix
import qwix.pallas
from flax import nnx
from jax import Array
from maxtext.layers.linears import DenseGeneral
from maxtext.layers.moe import RoutedMoE

from ..adoption.qwix_rules import followed_recipe
from ..adoption.record import UnsupportedError
from ..comm.qwix_private import active_providers
from ..layers.base import LORA_A, LORA_B
from ..quant.recipes import Quant
from .record import NotYetError

type Adapters = dict[str, tuple[Array, Array]]


def for_dense(projections: Mapping[str, DenseGeneral]) -> tuple[Quant | None, Adapters | None]:
    """`quant=` and `lora=` for the projections of a block, by their names in `lora=`."""
    rules = {name: _rule_for(module, "dot_general") for name, module in projections.items()}
    adapted = {name: rule for name, rule in rules.items() if isinstance(rule, qwix.LoraRule)}
    if not adapted:
        return _quant(list(rules.values())), None
    if any(rule and rule.weight_qtype is not None for rule in rules.values()):
        raise UnsupportedError("QLoRA holds its weights in Qwix's own boxes.")
    if any(rule.dropout for rule in adapted.values()):
        raise UnsupportedError("its LoRA rule has dropout.")
    if not all(hasattr(projections[name], LORA_A) for name in adapted):
        raise NotYetError  # Qwix makes the adapters as it meets each matmul for the first time.
    lora = {}
    for name, rule in adapted.items():
        a, b = (getattr(projections[name], leaf)[...] for leaf in (LORA_A, LORA_B))
        if projections[name].out_features_shape[:-1] == (2,):  # Qwix keeps gate and up flat.
            b = b.reshape(len(b), 2, -1)
        lora[name] = a, b * (rule.alpha / rule.rank)
    return None, lora


def for_routed(block: RoutedMoE) -> Quant | None:
    """MaxText's experts look up their rule under the name of the matmul that they would use."""
    config = block.config
    grouped = "gmm" if config.megablox or config.use_tokamax_gmm else "ragged_dot"
    return _quant([_rule_for(block, grouped if config.sparse_matmul else "einsum")])


def _rule_for(self: nnx.Module, operation: str) -> qwix.QuantizationRule | None:
    """Qwix finds the module by looking up the stack for a variable called `self`."""
    return qwix.pallas.get_current_rule(operation)


def _quant(rules: list[qwix.QuantizationRule | None]) -> Quant | None:
    if not any(rules):
        return None
    for provider in active_providers():
        if type(provider) is not qwix.QtProvider:
            raise UnsupportedError(f"its matmuls are those of {type(provider).__name__}.")
    recipes = {followed_recipe(_without_unset_extras(rule)) for rule in rules}
    if len(recipes) > 1:
        raise UnsupportedError("its projections have different Qwix rules.")
    return recipes.pop()


def _without_unset_extras(rule: qwix.QtRule | None) -> qwix.QtRule | None:
    """MaxText lists extras such as sparsity even where they are off."""
    if rule is None or any((rule.additional_qt_config or {}).values()):
        return rule
    return dataclasses.replace(rule, additional_qt_config=None)
