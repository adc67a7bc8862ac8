"""`shardmap demo --moe`: a real model's experts and router, forward and backward."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ..checkpoints import CheckpointError, HfCheckpoint, fuse
from ..checkpoints.hub import HubUnreachableError
from ..expert_mlp import moe
from ..kernels.hardware import Device
from ..planning.plans import plan
from ..progress import progress
from ..router import route
from ..specs import MoeSpecs
from ..tables import format_table, printable
from ..tuning import float64
from .demo import default_backends

_SPECS = MoeSpecs.from_axes(expert="expert", fused=True)
_BATCH, _TRAINING_SEQUENCE = 8, 8192
_BAR = 40


@dataclasses.dataclass(frozen=True)
class _Layer:
    origin: str
    activation: str
    k: int
    wi: Any
    wo: Any
    router: Any


def run(model: str, layer: int, backends: Sequence[str], sequence: int) -> bool:
    """Prints the demo, and returns whether every error was within its limit."""
    own, device = _load(model, layer), Device.default()
    (e, f, d), on_cpu = own.wo.shape, device.platform == "cpu"
    mesh = Mesh(np.array(jax.devices()[: math.gcd(e, _BATCH, jax.device_count())]), ("expert",))
    print(f"Weights: {printable(own.origin)}")
    print(f"{e} experts, {own.k} a token, D={d}, F={f}, bfloat16, on {mesh.size} x {device.kind}")
    print(_SPECS)
    if on_cpu:
        print("The kernels are interpreted here, so the times say nothing of their speed.")

    x, target = np.random.default_rng(0).normal(size=(2, _BATCH, sequence, d))
    arrays = [np.asarray(a).astype(jnp.bfloat16) for a in (x, own.wi, own.wo, own.router, target)]
    want = float64.moe_and_gradients(own.activation, own.k, *arrays)

    def layer_of(options: dict[str, Any], x: Array, wi: Array, wo: Array, router: Array) -> Any:
        logits = jnp.dot(x.astype(jnp.float32), router.astype(jnp.float32), precision="highest")
        return moe(x, wi, wo, *route(logits, own.k), _SPECS, mesh=mesh, with_stats=True, **options)

    def step(options: dict[str, Any], *arrays: Array) -> Any:
        y, pull_back, stats = jax.vjp(
            functools.partial(layer_of, options), *arrays[:4], has_aux=True
        )
        return (y, *pull_back(y - arrays[4])), stats

    rows, limit, passed = [], float64.TOLERANCE["bfloat16"], True
    # The Mosaic GPU interpreter would take many minutes over this many weights.
    backends = backends or default_backends(device)[-1:]
    for backend in backends:
        for transport in ("ragged", "gather"):
            options = {"backend": backend, "transport": transport, "interpret": on_cpu}
            options["activation"] = own.activation
            with progress(f"Running {backend} with transport={transport!r}, forward and backward"):
                got, stats = jax.device_get(jax.jit(functools.partial(step, options))(*arrays))
            errors = list(map(float64.relative_error, got, want))
            rows.append([backend, transport, *(f"{error:.1e}" for error in errors)])
            passed &= all(error <= limit for error in errors)

    loads = stats.tokens_per_expert
    print(f"\nThe load on each expert, from {_BATCH * sequence} seeded random tokens:")
    load = [
        [str(i * mesh.size // e), str(i), "#" * round(_BAR * int(n) / int(loads.max())), str(n)]
        for i, n in enumerate(loads)
    ]
    print(format_table([["device", "expert", "", "tokens"], *load], right=1))
    print(f"{stats.dropped} were dropped.")
    tokens = _BATCH, _TRAINING_SEQUENCE
    print(f"\nThe plan on H100s, at a training size, x{[*tokens, d]}:")
    shapes = (*tokens, d), own.wi.shape, own.wo.shape, (*tokens, own.k)
    print(plan(_SPECS, mesh, *shapes, chip="h100"))
    print(f"\nRelative error against float64 (limit {limit:.1e}):")
    print(format_table([["backend", "transport", "y", "dx", "dwi", "dwo", "drouter"], *rows], 5))
    print(
        "\nAll errors are within the limit." if passed else "\nFAILED: an error is over the limit."
    )
    return passed


def _load(name: str, layer: int) -> _Layer:
    try:
        with progress(f"Loading {printable(name)}"):
            checkpoint = HfCheckpoint(name)
            options = checkpoint.moe_options(layer)
            if options.get("score", "softmax") != "softmax" or not options.get("renormalize", True):
                raise CheckpointError(
                    f"{name} does not weigh experts by the softmax of their logits, as the demo's "
                    "float64 does. Use a Granite, Mixtral or Qwen3-MoE model."
                )
            tree = jax.device_get(checkpoint.moe(layer))
    except HubUnreachableError as error:
        print(f"No network: {error} Using seeded weights instead.")
        rng, shapes = np.random.default_rng(1), [(16, 256, 2, 256), (16, 256, 256), (256, 16)]
        drawn = (rng.normal(0, 1 / 16, shape) for shape in shapes)
        return _Layer("seeded random numbers, not a real model's", "silu", 2, *drawn)
    arrays = fuse(tree)["wi"], tree["wo"], tree["gate"]["kernel"]
    return _Layer(f"{name}, {checkpoint.moes[layer]}", options["activation"], options["k"], *arrays)
