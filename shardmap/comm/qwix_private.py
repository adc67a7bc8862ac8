"""Every use of Qwix's internals. It is never imported here: unless it is loaded, it is idle.

Under `qwix.quantize_model`, Qwix replaces JAX's matmuls. A trace made then would be cached, and
carry the rule into any other model of the same shapes.
"""

import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_OPERATIONS = {"dot_general", "einsum", "dot", "ragged_dot", "gmm"}


def shielded[**Args, R](function: Callable[Args, R]) -> Callable[Args, R]:
    """`function`, out of Qwix's reach."""

    @functools.wraps(function)
    def call(*args: Args.args, **keywords: Args.kwargs) -> R:
        qwix = sys.modules.get("qwix._src.interception")
        return (qwix.disable_interceptions(function) if qwix else function)(*args, **keywords)

    return call


def rules_for(weights: Sequence[str]) -> Iterator[tuple[Any, str, list[Any]]]:
    """Each active provider, the calling module's path, and the rule or None for each weight.

    A rule may name the module, or the submodule that would hold the weight.
    """
    if not (qwix := sys.modules.get("qwix._src.interception")):
        return
    manager, base = qwix.interception_manager, sys.modules["qwix"].QuantizationProvider
    for interceptor in list(manager._interceptors):
        if not manager._intercepted_threads.get((threading.get_ident(), interceptor.id)):
            continue
        owners = (getattr(handler, "__self__", None) for handler in interceptor.values())
        if provider := next((owner for owner in owners if isinstance(owner, base)), None):
            path = [*map(str, sys.modules["qwix._src.utils.flax_util"].get_current_module_path())]
            found = [_first_match(provider, [path, [*path, name]]) for name in weights]
            yield provider, "/".join(path), found


def _first_match(provider: Any, paths: Sequence[Sequence[str]]) -> Any:
    for number, rule in enumerate(provider._rules):
        named = any(re.fullmatch(rule.module_path, "/".join(path)) for path in paths)
        if named and (not rule.op_names or _OPERATIONS.intersection(rule.op_names)):
            provider._rule_matches[number] += 1  # For `get_unused_rules`.
            return rule
    return None
