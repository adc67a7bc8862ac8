"""Times each operation and the whole MLP on one device, beside plain JAX and the peers."""

import time
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from absl import flags

from shardmap.cli.startup import run_with_flags
from shardmap.comm.meshes import default_device
from shardmap.kernels.backends import BACKENDS, UnsupportedError
from shardmap.progress import progress
from shardmap.tuning.float64 import TOLERANCE
from shardmap.tuning.timing import race
from shardmap.tuning.workloads import SHAPES, Workload, operations, parse_shape, precision_for

from . import common, contenders, results

_SHAPES = flags.DEFINE_list(
    "shapes", [], "Names or TxDxF. Default: all real ones, or tiny on a CPU."
)
_WORK = flags.DEFINE_list("work", [], "Such as mlp_train or gate_up. Default: all.")
_CONTENDERS = flags.DEFINE_list("contenders", [], "Default: all that can run here.")
_DTYPE = flags.DEFINE_enum("dtype", "bfloat16", list(TOLERANCE), "The compute type.")
_SECONDS = flags.DEFINE_float("seconds", 0.3, "How long to time each row.", lower_bound=0)
_DEADLINE = flags.DEFINE_float("deadline", None, "Starts no race after this many seconds.")
_OUT = flags.DEFINE_string("out", "bench-results", "The folder for the JSON and the plot.")


def _races(shapes: Sequence[str]) -> list[tuple[str, Workload]]:
    """The work that has speed targets comes first, so that a run that is cut short has it."""
    sizes = {name: parse_shape(name) for name in shapes}
    races = [
        (name, workload)
        for make in (contenders.whole_mlps, operations)
        for name, shape in sizes.items()
        for workload in make(shape)
    ]
    wanted = common.only_known("work", _WORK.value, list(dict.fromkeys(w.name for _, w in races)))
    first = ("mlp_train", "gate_up", "matmul_y", "mlp")
    races.sort(key=lambda race: (*first, race[1].name).index(race[1].name))
    inference = ("mlp", "gate_up", "matmul_y")
    return [
        (name, workload)
        for name, workload in races
        if workload.name in wanted
        and (_WORK.value or workload.name in inference or not name.startswith("decode"))
    ]


def main() -> bool:
    device, dtype = default_device(), jnp.dtype(_DTYPE.value)
    on_cpu, began = device.platform == "cpu", time.monotonic()
    races = _races(_SHAPES.value or (["tiny"] if on_cpu else [s for s in SHAPES if s != "tiny"]))
    names = common.only_known("contenders", _CONTENDERS.value, contenders.NAMES)
    path, document = results.start(Path(_OUT.value), "micro", dtype.name, devices=1)
    if on_cpu:
        print("This is a CPU, so only the XLA backend is timed. It says nothing of the kernels.")
    entered = {}
    for name in dict.fromkeys([contenders.BASELINE, *names]):
        try:
            entered[name] = contenders.load(name, device, dtype)
        except UnsupportedError as error:
            document["skipped"][name] = str(error).split(". ")[0]

    for number, (shape, workload) in enumerate(races, start=1):
        if _DEADLINE.value is not None and time.monotonic() - began > _DEADLINE.value:
            document["skipped"][f"the last {len(races) - number + 1} races"] = "--deadline passed"
            results.save(path, document)
            break
        programs = {n: p for n, c in entered.items() if (p := c.program(workload))}
        with progress(f"[{number}/{len(races)}] {shape} {workload.name}"):
            inputs = workload.random_inputs(dtype)
            want = workload.reference(inputs)
            with jax.default_matmul_precision(precision_for(dtype)):
                timed = race(programs, inputs, want, TOLERANCE[dtype.name], _SECONDS.value)
        results.add(document, shape, workload.name, workload.flops, timed, contenders.BASELINE)
        results.save(path, document)
    results.report(path, document)
    ours = (row for row in document["rows"] if row["contender"] in BACKENDS)
    return not any(row["failure"] for row in ours)


if __name__ == "__main__":
    run_with_flags(main)
