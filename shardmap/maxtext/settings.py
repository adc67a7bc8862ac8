"""Reads what both kinds of block have: logical axes, activations and settings to refuse."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from maxtext.layers import linears
from maxtext.layers.moe import RoutedMoE
from maxtext.utils import sharding

from ..adoption.record import UnsupportedError
from ..kernels.activations import NAMED, Elementwise
from ..sharding.layouts import entry_axes, flat, without
from ..specs import LogicalNames, make_spec

type AnyBlock = linears.MlpBlock | RoutedMoE

# MaxText's names are those of `jax.nn`. Any other runs as that function.
_ACTIVATIONS = {"swish": "silu", "gelu": "gelu_tanh", "squared_relu": "relu2"} | {
    name: name for name in ("silu", "relu", "sigmoid", "linear")
}


def refuse(config: object, reasons: dict[str, str]) -> None:
    """Raises for the first of these settings that is on. MaxText's off is false, or under 0."""
    for name, reason in reasons.items():
        value = getattr(config, name, None)
        if value and not (isinstance(value, int | float) and value < 0):
            raise UnsupportedError(f"{name}={value!r} {reason}.")


def refuse_own_quantisation(block: AnyBlock, scale: object) -> None:
    if block.quant is not None:
        raise UnsupportedError(
            f"quantization={block.config.quantization!r} runs on {type(block.quant).__name__}. "
            "Only Qwix's rules are followed: set use_qwix_quantization=true."
        )
    if scale is not None:
        raise UnsupportedError("its weights are stored in 8 bits, with MaxText's own scales.")


def spec_of(block: AnyBlock, names: LogicalNames, given: NamedSharding | None = None) -> P:
    """The spec of `given`, else that of these logical names. Axes of size 1 are left out."""
    if given is not None:
        return sharding.remove_size_one_mesh_axis(given.spec, block.mesh)
    rules = sharding.get_logical_axis_rules() or block.config.logical_axis_rules
    return sharding.logical_to_mesh_axes(tuple(names), block.mesh, rules=rules)


def hidden_spec(hidden: P, rank: int, x: P, wi: P) -> P:
    """An axis that shards the weights' F and no token is tensor-parallel, and gathers nothing.

    MaxText's rules leave `autoregressive` off the hidden value, for the compiler to put there.
    """
    layout = [entry_axes(entry) for entry in hidden.partitions]
    layout += [()] * (rank - len(layout))
    taken = flat([*layout, *map(entry_axes, x.partitions)])
    return make_spec([*layout[:-1], layout[-1] + without(entry_axes(wi[-1]), taken)])


def activation(name: str | Elementwise) -> Elementwise:
    if isinstance(name, str) and name in _ACTIVATIONS:
        return NAMED[_ACTIVATIONS[name]]
    return linears._convert_to_activation_function(name)


@dataclasses.dataclass(frozen=True)
class Clipped:
    """An activation of a clipped input. Equal ones share a compiled program."""

    function: Elementwise
    low: float | None
    high: float

    def __call__(self, x: Array) -> Array:
        return self.function(jnp.clip(x, self.low, self.high))


def clipped(gate: Elementwise, up: Elementwise, limit: float) -> tuple[Elementwise, Elementwise]:
    """SwiGLU's clamp: the gate from above, and the up on both sides."""
    return Clipped(gate, None, limit), Clipped(up, -limit, limit)
