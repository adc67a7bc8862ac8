"""Times both faults over all devices: the faulty program, the hand-fixed one and ours."""

import functools
import math

import jax
import jax.numpy as jnp
from absl import flags

import shardmap
from shardmap.auto.accuracy import TOLERANCE
from shardmap.auto.clocks import HOST
from shardmap.auto.timing import benchmark
from shardmap.cli.faults import both_faults
from shardmap.cli.startup import run_with_flags
from shardmap.kernels.dispatch import NAMES
from shardmap.progress import progress
from shardmap.tuning.workloads import parse_shape, precision_for

from . import common, results

_SHAPE = flags.DEFINE_string(
    "shape", None, "Global TxDxF. Default: 65536x8192x28672 on 8 chips, or 4096x512x2048 on a CPU."
)
_BACKENDS = flags.DEFINE_list("backends", [], "Default: xla and auto, or xla on a CPU.")
_DTYPE = flags.DEFINE_enum("dtype", "bfloat16", list(TOLERANCE), "The compute type.")
_SECONDS = flags.DEFINE_float("seconds", 5, "How long to time each row.", lower_bound=0)
_OUT = flags.DEFINE_string("out", "bench-results", "The folder for the JSON and the plot.")


def main() -> bool:
    faults, dtype = both_faults(jax.devices()), jnp.dtype(_DTYPE.value)
    count, on_cpu = faults[0].mesh.size, jax.default_backend() == "cpu"
    if count == 1:
        print("Skipped the sharded benchmark: there is only one device.")
        return True
    shape = _SHAPE.value or ("4096x512x2048" if on_cpu else f"{8192 * count}x8192x28672")
    t, d, f = parse_shape(shape)
    if t % count**2 or f % count:
        raise ValueError(f"--shape is {shape}. T must divide by {count**2}, and F by {count}.")
    usual = ["xla"] if on_cpu else ["xla", "auto"]
    backends = common.only_known("backends", _BACKENDS.value or usual, NAMES)
    xla_flags, limit = common.overlap_flags(jax.devices()[0]), TOLERANCE[dtype.name]
    run = results.Run(_OUT.value, "sharded", dtype.name, HOST.name, count, xla_flags=xla_flags)
    if on_cpu:
        print("These are CPU devices, so only the XLA backend is timed.")

    for number, fault in enumerate(faults, start=1):
        mlps = {name: fault.plain("silu", fixed=name == "fixed") for name in ("fixed", "faulty")}
        ours = functools.partial(shardmap.mlp, specs=fault.specs, mesh=fault.mesh)
        mlps |= {backend: functools.partial(ours, backend=backend) for backend in backends}
        with progress(f"[{number}/2] {fault.name}"):
            types = fault.abstract_inputs(count, t // count, d, f, dtype)
            inputs = list(map(_draw, range(4), types, (1, d**-0.5, f**-0.5, 1)))
            with jax.default_matmul_precision("highest"):
                want = fault.step(mlps["fixed"])(*(x.astype(jnp.float32) for x in inputs))
            programs = {name: fault.step(mlp) for name, mlp in mlps.items()}
            with jax.default_matmul_precision(precision_for(dtype)):
                timed = benchmark(programs, inputs, want, limit, _SECONDS.value, HOST, xla_flags)
        run.add(shape, f"fault_{number}", 18 * math.prod((t, d, f)), timed, "fixed")
    return run.finish(backends)


def _draw(seed: int, like: jax.ShapeDtypeStruct, scale: float) -> jax.Array:
    def draw() -> jax.Array:
        return (scale * jax.random.normal(jax.random.key(seed), like.shape)).astype(like.dtype)

    return jax.jit(draw, out_shardings=like.sharding)()


if __name__ == "__main__":
    run_with_flags(main)
