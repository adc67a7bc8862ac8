"""The ways of holding gate and up: on an axis of their own, apart, or side by side."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .hub import CheckpointError

type Tree = dict[Any, Any]


def fuse(parameters: Mapping[Any, Any]) -> Tree:
    """Replaces every `wi_0` and `wi_1` in a tree by one `wi`, with gate and up on axis -2.

    Stacked layers and optimiser state of the same structure convert too.
    """

    def convert(module: Tree, path: str) -> Tree:
        if not {"wi_0", "wi_1"} & module.keys():
            return module
        for name, wanted in {"wi_0": True, "wi_1": True, "wi": False}.items():
            if (name in module) != wanted:
                raise CheckpointError(
                    f"{path}{name} is {'missing' if wanted else 'there too'}. An MLP to fuse has "
                    "wi_0 and wi_1, and no wi."
                )
        gate, up = module.pop("wi_0"), module.pop("wi_1")
        types = [jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", half) for half in (gate, up)]
        if types[0] != types[1]:
            raise CheckpointError(
                f"{path}wi_0 holds {types[0]}, but {path}wi_1 holds {types[1]}. Make them alike."
            )
        return module | {
            "wi": _rename(jax.tree.map(_stack, gate, up), lambda n: (*n[:-1], None, n[-1]))
        }

    return _walk(parameters, convert)


def split(parameters: Mapping[Any, Any]) -> Tree:
    """Replaces every gated `wi` in a tree by `wi_0` and `wi_1`. The inverse of `fuse`."""

    def convert(module: Tree, path: str) -> Tree:
        if "wi" not in module:
            return module
        wi = _rename(module.pop("wi"), lambda names: (*names[:-2], names[-1]))
        for leaf in jax.tree.leaves(wi):
            if leaf.ndim < 2 or leaf.shape[-2] != 2:
                raise CheckpointError(
                    f"{path}wi holds an array of shape {leaf.shape}, not [..., 2, F]. Only a gated "
                    "MLP can be split."
                )
        return module | {
            "wi_0": jax.tree.map(lambda x: x[..., 0, :], wi),
            "wi_1": jax.tree.map(lambda x: x[..., 1, :], wi),
        }

    return _walk(parameters, convert)


def unpack(packed: Any, interleave: int | None = None) -> Any:
    """`[..., 2F]` to `[..., 2, F]`.

    Args:
        packed: gate and up side by side, the gate first.
        interleave: they alternate in blocks of this many columns. None means one block each.
    """
    *front, width = packed.shape or (1,)
    if width % 2:
        raise CheckpointError(f"packed has shape {packed.shape}. Its last size must be even, 2F.")
    block = block_size(interleave, width // 2)
    return packed.reshape(*front, -1, 2, block).swapaxes(-2, -3).reshape(*front, 2, width // 2)


def pack(wi: Any, interleave: int | None = None) -> Any:
    """`[..., 2, F]` to `[..., 2F]`. The inverse of `unpack`."""
    if wi.shape[-2:-1] != (2,):
        raise CheckpointError(f"wi has shape {wi.shape}. Give it the shape [..., 2, F].")
    *front, _, f = wi.shape
    block = block_size(interleave, f)
    return wi.reshape(*front, 2, -1, block).swapaxes(-2, -3).reshape(*front, 2 * f)


def block_size(interleave: int | None, f: int) -> int:
    if interleave is not None and (type(interleave) is not int or interleave < 1 or f % interleave):
        raise CheckpointError(f"interleave is {interleave!r}. Use a divisor of F={f}, or None.")
    return interleave or f


def _stack(gate: Any, up: Any) -> Any:
    # NumPy arrays stay on the host, and keep 64-bit types.
    return (np if isinstance(gate, np.ndarray) else jnp).stack([gate, up], axis=-2)


def _rename(tree: Any, change: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> Any:
    """Keeps the axis names of Linen's boxed parameters in step with their arrays."""

    def is_boxed(x: Any) -> bool:
        return hasattr(x, "unbox") and hasattr(x, "names")

    return jax.tree.map(
        lambda x: x.replace(names=change(x.names)) if is_boxed(x) else x, tree, is_leaf=is_boxed
    )


def _walk(tree: Any, convert: Callable[[Tree, str], Tree], path: str = "") -> Any:
    if isinstance(tree, Mapping):
        return convert({k: _walk(v, convert, f"{path}{k}/") for k, v in tree.items()}, path)
    if isinstance(tree, tuple | list):
        items = [_walk(item, convert, f"{path}{i}/") for i, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree
