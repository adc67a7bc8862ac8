"""Times each operation and the whole MLP on one device, beside plain JAX and the peers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from absl import flags

from shardmap.auto.accuracy import TOLERANCE, tile_tolerance
from shardmap.auto.clocks import HOST, device_clock
from shardmap.auto.timing import benchmark
from shardmap.cli.startup import run_with_flags
from shardmap.kernels import dispatch
from shardmap.kernels.hardware import Device
from shardmap.kernels.problem import UnsupportedError
from shardmap.progress import progress
from shardmap.quant.recipes import RECIPES
from shardmap.tuning import workloads
from shardmap.tuning.expert_workloads import operations
from shardmap.tuning.workloads import FORMS, SHAPES, Matmul, WholeMlp, precision_for, whole_mlps

from . import common, contenders, results

_SHAPES = flags.DEFINE_list(
    "shapes", [], "Names or TxDxF. Default: all real ones, or tiny on a CPU."
)
_WORK = flags.DEFINE_list("work", [], "Such as mlp_train or gate_up. Default: all.")
_WI = flags.DEFINE_list("wi", ["fused"], f"Its forms, of {', '.join(FORMS)}.")
_CLOCK = flags.DEFINE_enum("clock", "device", ["device", "host"], "host counts dispatch too.")
_CONTENDERS = flags.DEFINE_list("contenders", [], "Default: all that can run here.")
_DTYPE = flags.DEFINE_enum("dtype", "bfloat16", list(TOLERANCE), "The compute type.")
_QUANT = flags.DEFINE_list("quant", [], f"Times these in place of --dtype: {', '.join(RECIPES)}.")
_SECONDS = flags.DEFINE_float("seconds", 0.3, "How long to time each row.", lower_bound=0)
_DEADLINE = flags.DEFINE_float("deadline", None, "Starts no row after this many seconds.")
_OUT = flags.DEFINE_string("out", "bench-results", "The folder for the JSON and the plot.")


# The shapes and the work that have speed targets. They come first, so a run cut short has them.
_TARGETS = [
    ("llama3-8b", "mlp_train"),
    ("llama3-8b", "gate_up"),
    ("llama3-8b", "matmul_y"),
    ("small", "gate_up"),
    ("small", "mlp_train"),
    *((name, "mlp") for name in SHAPES if name.startswith("decode")),
]
_INFERENCE = ("mlp", "gate_up", "matmul_y")


class Row(NamedTuple):
    """One comparison. `shape` is a name, and `form` that of wi."""

    shape: str
    form: str
    quant: str | None
    workload: Matmul | WholeMlp


def _rows(shapes: Sequence[str], recipes: Sequence[str | None], platform: str) -> list[Row]:
    rows: list[Row] = []
    forms = common.only_known("wi", _WI.value, FORMS)
    for whole, name, form, quant in itertools.product((True, False), shapes, forms, recipes):
        shape = workloads.parse_shape(name)
        if whole:
            rows += [Row(name, form, quant, each) for each in whole_mlps(shape, form)]
        else:
            matmuls = operations(shape, form, platform, quant, _DTYPE.value)
            rows += [Row(name, form, quant, each) for each in matmuls]
    known = list(dict.fromkeys(row.workload.name for row in rows))
    wanted = common.only_known("work", _WORK.value, known)
    rows.sort(key=lambda row: [*_TARGETS, key := (row.shape, row.workload.name)].index(key))
    return [
        row
        for row in rows
        if row.workload.name in wanted
        and (_WORK.value or row.workload.name in _INFERENCE or not row.shape.startswith("decode"))
    ]


def main() -> bool:
    device, dtype = Device.default(), jnp.dtype(_DTYPE.value)
    on_cpu = device.platform == "cpu"
    recipes: Sequence[str | None] = (
        common.only_known("quant", _QUANT.value, list(RECIPES)) if _QUANT.value else [None]
    )
    shapes = _SHAPES.value or (["tiny"] if on_cpu else [s for s in SHAPES if s != "tiny"])
    rows = _rows(shapes, recipes, device.platform)
    names = common.only_known("contenders", _CONTENDERS.value, contenders.NAMES)
    clock = device_clock() if _CLOCK.value == "device" else HOST
    run = results.Run(_OUT.value, "micro", dtype.name, clock.name)
    if on_cpu:
        print("This is a CPU, so only the XLA backend is timed. It says nothing of the kernels.")
    entered: dict[str | None, dict[str, contenders.Contender]] = {quant: {} for quant in recipes}
    for quant, name in itertools.product(recipes, dict.fromkeys([contenders.BASELINE, *names])):
        try:
            entered[quant][name] = contenders.load(name, device, dtype, quant)
        except UnsupportedError as error:
            run.skip(f"{name} in {quant}" if quant else name, error)

    for number, (shape, form, quant, workload) in enumerate(rows, start=1):
        if run.is_too_late(f"the last {len(rows) - number + 1} rows", _DEADLINE.value):
            break
        programs = {n: p for n, c in entered[quant].items() if (p := c.program(workload, form))}
        work = "_".join(filter(None, (workload.name, form.removeprefix("fused"), quant)))
        # An 8-bit matmul is given quantised operands, so only a whole MLP has the recipe's error.
        limit = tile_tolerance(dtype, quant if isinstance(workload, WholeMlp) else None)
        with progress(f"[{number}/{len(rows)}] {shape} {work}"):
            inputs = workload.random_inputs(dtype)
            want = workload.reference(inputs)
            with jax.default_matmul_precision(precision_for(dtype)):
                timed = benchmark(programs, inputs, want, limit, _SECONDS.value, clock)
        run.add(shape, work, workload.flops, timed, contenders.BASELINE)
    return run.finish(dispatch.NAMES)


if __name__ == "__main__":
    run_with_flags(main)
