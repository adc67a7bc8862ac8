"""`shardmap demo --moe`: a real model's experts and router, forward and backward."""

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from ..arguments.options import Transport
from ..checkpoints import CheckpointError, HfCheckpoint, fuse
from ..checkpoints.errors import HubUnreachableError
from ..expert_mlp import MoeStats, moe
from ..kernels.activations import NAMED
from ..kernels.hardware import Device
from ..planning.plans import plan
from ..progress import progress
from ..router import route
from ..specs import MoeSpecs
from ..tables import printable
from ..tuning import float64
from ..tuning.expert_workloads import expert_step, sorted_moe
from .demo_report import LIMIT, Report, is_interpreted

_SPECS = MoeSpecs.from_axes(expert="expert", fused=True)
_BATCH, _TRAINING_SEQUENCE = 8, 8192
_TIMED_TOKENS = 4096
_TRANSPORTS: tuple[Transport, ...] = ("ragged", "gather")


@dataclasses.dataclass(frozen=True)
class _Layer:
    origin: str
    activation: str
    k: int
    wi: NDArray[np.generic]
    wo: NDArray[np.generic]
    router: NDArray[np.generic]


def run(model: str, layer: int, backends: Sequence[str], sequence: int, verbose: bool) -> bool:
    """Prints the demo, and returns whether every result was right."""
    own, report, interpret = _load(model, layer), Report(), is_interpreted()
    e, f, d = own.wo.shape
    mesh = Mesh(np.array(jax.devices()[: math.gcd(e, _BATCH, jax.device_count())]), ("expert",))
    report.heading += [
        f"Weights: {printable(own.origin)}",
        f"{e} experts, {own.k} a token, D={d}, F={f}, bfloat16, on {mesh.size} x "
        f"{Device.default().kind}",
    ]
    # The Mosaic GPU interpreter would take many minutes over this many weights.
    backends = backends or ["pallas_tpu" if interpret else "auto"]
    stats = _check(report, own, mesh, backends, sequence)
    if not interpret:
        _time(report, own, backends[0])
    by_device = stats.tokens_per_expert.reshape(mesh.size, -1)
    report.table(
        f"The load on each expert, from {_BATCH * sequence} seeded random tokens "
        f"({stats.dropped} dropped):",
        [["device", "tokens"], *([str(i), " ".join(map(str, n))] for i, n in enumerate(by_device))],
        right=0,
    )
    if verbose:
        tokens = _BATCH, _TRAINING_SEQUENCE
        shapes = (*tokens, d), own.wi.shape, own.wo.shape, (*tokens, own.k)
        planned = plan(_SPECS, mesh, *shapes, chip="h100")
        report.sections.append(f"The plan on H100s, for x{[*tokens, d]}, of {_SPECS}\n\n{planned}")
    return report.show()


def _inputs(own: _Layer, *tokens: int) -> list[NDArray[np.generic]]:
    """x, wi, wo, the router, and a target for the output."""
    x, target = np.random.default_rng(0).normal(size=(2, *tokens, own.wo.shape[2]))
    return [np.asarray(a).astype(jnp.bfloat16) for a in (x, own.wi, own.wo, own.router, target)]


def _route(own: _Layer, x: Array, router: Array) -> tuple[Array, Array]:
    logits = jnp.dot(x.astype(jnp.float32), router.astype(jnp.float32), precision="highest")
    return route(logits, own.k)


def _check(
    report: Report, own: _Layer, mesh: Mesh, backends: Sequence[str], sequence: int
) -> MoeStats:
    arrays = _inputs(own, _BATCH, sequence)
    want = float64.moe_and_gradients(own.activation, own.k, *arrays)

    def step(
        backend: str, transport: Transport, *arrays: Array
    ) -> tuple[tuple[Array, ...], MoeStats]:
        def layer(x: Array, wi: Array, wo: Array, router: Array) -> tuple[Array, MoeStats]:
            return moe(
                x,
                wi,
                wo,
                *_route(own, x, router),
                _SPECS,
                mesh=mesh,
                activation=own.activation,
                backend=backend,
                interpret=is_interpreted(),
                transport=transport,
                with_stats=True,
            )

        y, pull_back, stats = jax.vjp(layer, *arrays[:4], has_aux=True)
        return (y, *pull_back(y - arrays[4])), stats

    rows = [["backend", "transport", "y", "dx", "dwi", "dwo", "drouter"]]
    for backend, transport in itertools.product(backends, _TRANSPORTS):
        with progress(f"Running {backend} with transport={transport!r}, forward and backward"):
            jitted = jax.jit(functools.partial(step, backend, transport))
            got, stats = jax.device_get(jitted(*arrays))
        rows.append([backend, transport, *report.error_cells(got, want)])
    report.table(f"Relative error against float64 (limit {LIMIT:.1e}):", rows, right=5)
    return stats


def _time(report: Report, own: _Layer, backend: str) -> None:
    """On one device, beside the usual layer around `jax.lax.ragged_dot`."""
    x, wi, wo, router, target = map(jnp.asarray, _inputs(own, _TIMED_TOKENS))
    inputs = x, wi, wo, *_route(own, x, router), target

    def step_of(layer: Callable[..., Array]) -> jax.stages.Wrapped:
        return jax.jit(functools.partial(expert_step, layer))

    ours = functools.partial(moe, activation=own.activation)
    plain = functools.partial(sorted_moe, jax.lax.ragged_dot, activation=NAMED[own.activation])
    with progress("Timing one device"):
        want = step_of(functools.partial(ours, backend="xla", precision="highest"))(
            *(a.astype(jnp.float32) if a.dtype == jnp.bfloat16 else a for a in inputs)
        )
        specs = MoeSpecs.from_axes(ndim=2, fused=True)
        planned = functools.partial(
            plan, specs, None, *inputs[:5], activation=own.activation, backend=backend
        )
        timed = step_of(plain), step_of(functools.partial(ours, backend=backend))
        cells = report.speed_cells(*timed, inputs, want, planned)
    rows = [["matmuls", "plain JAX, ms", f"{backend}, ms", "speed"], cells]
    report.table(f"A training step of {_TIMED_TOKENS} tokens on one device (measured):", rows, 3)


def _beyond_the_demo(options: Mapping[str, object]) -> str | None:
    """An option that it would ignore. It leaves out any shared expert."""
    followed = {"in_features", "hidden_features", "num_experts", "k", "activation"}
    defaults = {"renormalize": True, "groups": 1, "top_groups": 1, "scale": 1}
    for name, value in options.items():
        if name not in followed and "shared" not in name and value != defaults.get(name):
            return name
    return None if options["activation"] in NAMED else "activation"


def _load(name: str, layer: int) -> _Layer:
    try:
        with progress(f"Loading {printable(name)}"):
            checkpoint = HfCheckpoint(name, dequantize=True)
            options = checkpoint.moe_options(layer)
            if other := _beyond_the_demo(options):
                raise CheckpointError(
                    f"{name} has {other}={options[other]!r}, and the demo's float64 has only plain "
                    "experts, weighed by the softmax of their logits. Use a Granite, Mixtral or "
                    "Qwen3-MoE model."
                )
            tree = jax.device_get(checkpoint.moe(layer))
    except HubUnreachableError as error:
        print(f"No network: {error} Using seeded weights instead.", file=sys.stderr)
        rng, shapes = np.random.default_rng(1), [(16, 256, 2, 256), (16, 256, 256), (256, 16)]
        drawn = (rng.normal(0, 1 / 16, shape) for shape in shapes)
        return _Layer("seeded random numbers, not a real model's", "silu", 2, *drawn)
    arrays = fuse(tree)["wi"], tree["wo"], tree["gate"]["kernel"]
    return _Layer(f"{name}, {checkpoint.moes[layer]}", options["activation"], options["k"], *arrays)
