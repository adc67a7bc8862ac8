"""Turns the Qwix rules on a block, for LoRA or quantisation, into keywords of its function."""

from collections.abc import Sequence
from typing import Any

from maxtext.layers.quantizations import without_qwix_interception as unseen

from ..layers.intercepted import rule_for
from .patching import UnsupportedError

__all__ = ["for_dense", "for_routed", "unseen"]


def for_dense(projections: Sequence[Any]) -> dict[str, Any]:
    """For the `DenseGeneral`s of a block, `wo` last."""
    if any(rule_for(module) for module in projections):
        raise UnsupportedError("a Qwix rule applies to it.")
    return {}


def for_routed(block: Any) -> dict[str, Any]:
    """MaxText's experts look up their rule under the name of the product that they would use."""
    config = block.config
    grouped = "gmm" if config.megablox or config.use_tokamax_gmm else "ragged_dot"
    if rule_for(block, grouped if config.sparse_matmul else "einsum"):
        raise UnsupportedError("a Qwix rule applies to it.")
    return {}
