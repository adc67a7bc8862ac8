"""Who runs in a microbenchmark: plain JAX, our backends, and the peers that are installed."""

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import shardmap
from shardmap.kernels import dispatch, tuning_file
from shardmap.kernels.backend import UnsupportedError
from shardmap.kernels.hardware import Device
from shardmap.tuning.workloads import (
    SHAPES,
    Matmul,
    Mlp,
    WholeMlp,
    operations,
    plain_mlp,
    precision_for,
)

BASELINE = "plain_jax"
NAMES = (BASELINE, *dispatch.NAMES, "tokamax", "transformer_engine")

_CONTEXTS = contextlib.ExitStack()


@dataclasses.dataclass(frozen=True)
class Contender:
    """`matmul` gives its form of a local matmul, or None if it has none."""

    mlp: Mlp
    matmul: Callable[[Matmul], Callable[..., Any] | None]
    forms: tuple[str, ...] | None = None  # Those of wi that it takes, if not all.

    def program(self, workload: Matmul | WholeMlp, form: str) -> Any:
        if self.forms and form not in self.forms:
            return None
        if isinstance(workload, WholeMlp):
            return jax.jit(functools.partial(workload.run, self.mlp))
        function = self.matmul(workload)
        return function and jax.jit(function)


def load(name: str, device: Device, dtype: jnp.dtype) -> Contender:
    """Raises `UnsupportedError`, with the reason, for one that cannot run here."""
    if name == BASELINE:
        return Contender(plain_mlp, lambda workload: workload.plain)
    if name in dispatch.NAMES:
        run = dispatch.Dispatcher(
            name=name, device=device, precision=precision_for(dtype), tuned=tuning_file.current()
        )
        run.choose(operations(SHAPES["tiny"])[0].problem(dtype))
        return Contender(functools.partial(shardmap.mlp, backend=name), lambda w: w.on(run))
    if not importlib.util.find_spec(name):
        raise UnsupportedError("it is not installed.")
    try:
        gate_up, matmul = _tokamax() if name == "tokamax" else _transformer_engine()
    except Exception as error:  # A peer built for another JAX fails in any way it likes.
        raise UnsupportedError(f"it does not import: {error!r}") from error
    own: dict[str, Any] = {"gate_up": lambda x, wi: ((gate_up(x, *wi),),)}
    own |= {} if matmul is jnp.matmul else {"matmul_y": lambda a, b: ((matmul(a, b),),)}
    return Contender(
        lambda x, wi, wo: matmul(gate_up(x, wi), wo), lambda w: own.get(w.name), ("fused",)
    )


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
