"""Finds the rule that Qwix has for a module, while it intercepts a model's call."""

import sys
from collections.abc import Mapping
from typing import Any


def rule_for(self: Any, operation: str = "dot_general") -> Any:
    """The rule for an NNX module, or for the Linen module that is running. None without one.

    Qwix finds an NNX module by looking up the stack for a variable called `self`.
    """
    if "qwix" not in sys.modules:
        return None
    import qwix.pallas

    return qwix.pallas.get_current_rule(operation)


def refuse_rules(own: Any, projections: Mapping[str, Any]) -> None:
    """A layer's function sees only the layer's own rule. One for a projection would be skipped."""
    for name, rule in projections.items():
        if rule is not None and rule != own:
            raise ValueError(
                f"The Qwix rule for {rule.module_path!r} names the projection {name} of a shardmap "
                "Mlp, which runs its products as one. Give the layer lora_rank= or quant=, and "
                "leave it out of the rule. In MaxText, keep its MlpBlock and call "
                "shardmap.maxtext.patch(), which follows such rules."
            )
