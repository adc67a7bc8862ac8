"""Who runs in a microbenchmark: plain JAX, our backends, and the peers that are installed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.stages import Wrapped

import shardmap
from shardmap.arguments.backends import dispatcher_on
from shardmap.kernels import dispatch
from shardmap.kernels.hardware import Device
from shardmap.kernels.problem import Results, UnsupportedError
from shardmap.kernels.xla import XlaBackend
from shardmap.quant.recipes import RECIPES
from shardmap.tuning.expert_workloads import operations
from shardmap.tuning.workloads import SHAPES, Matmul, Mlp, WholeMlp, plain_mlp, precision_for

from .common import importing

BASELINE = "plain_jax"
NAMES = (BASELINE, *dispatch.NAMES, "tokamax", "transformer_engine", "qwix")

_CONTEXTS = contextlib.ExitStack()

type Halves = tuple[Callable[..., Array], Callable[..., Array]]  # A peer's gate/up, and its matmul.


@dataclasses.dataclass(frozen=True)
class Contender:
    """`matmul` gives its form of a local matmul, or None if it has none."""

    mlp: Mlp
    matmul: Callable[[Matmul], Callable[..., Results] | None]
    forms: tuple[str, ...] | None = None  # Those of wi that it takes, if not all.

    def program(self, workload: Matmul | WholeMlp, form: str) -> Wrapped | None:
        if self.forms and form not in self.forms:
            return None
        if isinstance(workload, WholeMlp):
            return jax.jit(functools.partial(workload.run, self.mlp))
        function = self.matmul(workload)
        return jax.jit(function) if function else None


def load(name: str, device: Device, dtype: jnp.dtype, quant: str | None = None) -> Contender:
    """Raises `UnsupportedError`, with the reason, for one that cannot run here.

    With `quant`, plain JAX's MLP stays in `dtype`, and its 8-bit matmul is XLA's own.
    """
    if name == BASELINE:
        xla = XlaBackend(device=device)
        return Contender(plain_mlp, lambda work: work.on(xla) if quant else work.plain)
    if name in dispatch.NAMES:
        run = dispatcher_on(device, name, precision_for(dtype))
        run.choose(operations(SHAPES["tiny"], quant=quant, dtype=dtype)[0].problem(dtype))
        mlp = functools.partial(shardmap.mlp, backend=name, quant=quant)
        return Contender(mlp, lambda work: work.on(run))
    load_peer, recipes = _PEERS[name]
    if quant not in recipes:
        raise UnsupportedError(f"it has no {quant or dtype.name} here.")
    with importing(name):
        gate_up, matmul = load_peer(quant)
    own: dict[str, Callable[..., Results]] = {
        "gate_up": lambda x, wi: {"hidden": (gate_up(x, *wi),)}
    }
    if matmul is not jnp.matmul:
        own["matmul_y"] = lambda a, b: {"out": (matmul(a, b),)}
    return Contender(
        lambda x, wi, wo: matmul(gate_up(x, wi), wo),
        lambda w: None if quant else own.get(w.name),
        ("fused",),
    )


def _tokamax(_: None) -> Halves:
    import tokamax

    return functools.partial(tokamax.gated_linear_unit, activation=jax.nn.silu), jnp.matmul


def _transformer_engine(quant: str | None) -> Halves:
    from transformer_engine.jax.activation import activation
    from transformer_engine.jax.dense import dense
    from transformer_engine.jax.sharding import MeshResource, global_shard_guard

    # It wants this context while tracing either pass, and the process ends with the benchmark.
    _CONTEXTS.enter_context(global_shard_guard(MeshResource()))
    if not quant:
        return lambda x, wi: activation(dense(x, wi), ("silu", "linear")), dense

    from transformer_engine.common.recipe import Float8CurrentScaling
    from transformer_engine.jax.quantize import QuantizerFactory

    def in_fp8(a: Array, b: Array) -> Array:
        quantizers = QuantizerFactory.create_set(fp8_recipe=Float8CurrentScaling())
        return dense(a, b, quantizer_set=quantizers)

    return lambda x, wi: activation(in_fp8(x, wi), ("silu", "linear")), in_fp8


def _qwix(quant: str) -> Halves:
    import qwix
    from flax import linen

    class Dot(linen.Module):
        def __call__(self, a: Array, b: Array) -> Array:
            return jax.lax.dot_general(a, b, (((1,), (0,)), ((), ())))

    fields = dataclasses.asdict(RECIPES[quant])
    del fields["microscaled"]
    rule = qwix.QtRule(disable_channelwise_axes=fields.pop("per_tensor"), **fields)
    matmul = functools.partial(qwix.quantize_model(Dot(), qwix.QtProvider([rule])).apply, {})
    return lambda x, wi: jax.nn.silu(matmul(x, wi[:, 0])) * matmul(x, wi[:, 1]), matmul


# Each peer's gate/up and matmul, and the recipes that it has.
_PEERS: dict[str, tuple[Callable[..., Halves], tuple[str | None, ...]]] = {
    "tokamax": (_tokamax, (None,)),
    "transformer_engine": (_transformer_engine, (None, "fp8")),
    "qwix": (_qwix, tuple(name for name, recipe in RECIPES.items() if not recipe.microscaled)),
}
