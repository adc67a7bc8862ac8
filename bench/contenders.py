"""Who runs in a microbenchmark: plain JAX, our backends, and the peers that are installed."""

import contextlib
import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import shardmap
from shardmap.kernels import backends
from shardmap.kernels.activations import Activation
from shardmap.kernels.base import Device
from shardmap.tuning.workloads import Shape, Workload, precision_for, swiglu

BASELINE = "plain_jax"
NAMES = (BASELINE, *backends.BACKENDS, "tokamax", "transformer_engine")

type Mlp = Callable[[Array, Array, Array], Array]

_CONTEXTS = contextlib.ExitStack()


@dataclasses.dataclass(frozen=True)
class Contender:
    """`operation` gives its form of a local operation, or None if it has none."""

    mlp: Mlp
    operation: Callable[[Workload], Callable[..., Any] | None]

    def program(self, workload: Workload) -> Any:
        whole = not workload.operation
        function = functools.partial(workload.run, self.mlp) if whole else self.operation(workload)
        return function and jax.jit(function)


def _plain_mlp(x: Array, wi: Array, wo: Array) -> Array:
    return swiglu(x @ wi.reshape(len(wi), -1)) @ wo


def _step(mlp: Mlp, x: Array, wi: Array, wo: Array, dy: Array) -> Any:
    y, pull_back = jax.vjp(mlp, x, wi, wo)
    return y, pull_back(dy)


def whole_mlps(shape: Shape) -> list[Workload]:
    """Forward, and forward with backward. Their `run` takes an MLP function."""
    t, d, f = shape
    inputs = [((t, d), 1.0), ((d, 2, f), d**-0.5), ((f, d), f**-0.5)]
    flops = 6 * math.prod(shape)
    plain_step = functools.partial(_step, _plain_mlp)
    return [
        Workload("mlp", "", shape, inputs, lambda mlp, *a: mlp(*a), _plain_mlp, flops),
        Workload("mlp_train", "", shape, [*inputs, inputs[0]], _step, plain_step, 3 * flops),
    ]


def load(name: str, device: Device, dtype: jnp.dtype) -> Contender:
    """Raises `UnsupportedError`, with the reason, for one that cannot run here."""
    if name == BASELINE:
        return Contender(_plain_mlp, lambda workload: workload.plain)
    if name in backends.BACKENDS:
        request = backends.Request(
            device=device,
            dtype=dtype,
            precision=precision_for(dtype),
            activation=Activation.parse("silu"),
        )
        backend = backends.select(name, request)
        mlp = functools.partial(shardmap.mlp, backend=name)
        return Contender(mlp, lambda workload: workload.on(backend))
    if not importlib.util.find_spec(name):
        raise backends.UnsupportedError("it is not installed.")
    try:
        gate_up, matmul = _tokamax() if name == "tokamax" else _transformer_engine()
    except Exception as error:  # A peer built for another JAX fails in any way it likes.
        raise backends.UnsupportedError(f"it does not import: {error!r}") from error
    own = {"gate_up": lambda x, wi: gate_up(x, wi.reshape(len(wi), 2, -1))}
    own |= {} if matmul is jnp.matmul else {"matmul_y": matmul}
    return Contender(lambda x, wi, wo: matmul(gate_up(x, wi), wo), lambda w: own.get(w.name))


def _tokamax() -> tuple[Any, Any]:
    import tokamax

    return functools.partial(tokamax.gated_linear_unit, activation=jax.nn.silu), jnp.matmul


def _transformer_engine() -> tuple[Any, Any]:
    from transformer_engine.jax.activation import activation
    from transformer_engine.jax.dense import dense
    from transformer_engine.jax.sharding import MeshResource, global_shard_guard

    # It wants this context while tracing either pass, and the process ends with the benchmark.
    _CONTEXTS.enter_context(global_shard_guard(MeshResource()))
    return lambda x, wi: activation(dense(x, wi), ("silu", "linear")), dense
