"""What `auto`'s checks cost a training step that has no cache.

That is measured on this device. With --offline, the same programs are compiled for an H100, and the
rest is modelled.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from absl import flags

from shardmap.auto import first_use, operands, trial
from shardmap.cli.startup import run_with_flags
from shardmap.kernels import tuning_file
from shardmap.kernels.dispatch import XLA, Dispatcher
from shardmap.kernels.hardware import CHIPS, Device
from shardmap.kernels.problem import Problem, bytes_of
from shardmap.tables import format_bytes, format_table
from shardmap.tuning import expert_workloads, offline

_SHAPE = flags.DEFINE_string("shape", "llama3-8b", "A name, TxDxF or TxDxFxExK.")
_OFFLINE = flags.DEFINE_bool("offline", False, "Models an H100. Needs the cuda extra.")
_H100 = CHIPS["h100"]
_SHARE_OF_PEAK = 0.6
_AUTOTUNING_SECONDS = 1.5  # An allowance for each XLA matmul. Offline, XLA does not autotune.


class Cost(NamedTuple):
    """Of one matmul's trial. `memory` is the most that it holds at once, by the compiler."""

    compiles: int
    compile_seconds: float
    runs: int
    run_seconds: float
    memory: int


def offline_cost(problem: Problem) -> Cost:
    """Compiles each program of a trial for an H100, and works out when the last would be ready.

    A trial lowers them one after another, and each then compiles on a core of its own.
    """
    dispatcher = Dispatcher(name="auto", device=_H100.device)
    choices = [XLA, *dispatcher.kernels(problem, each=1)]
    sharding = jax.NamedSharding(offline.offline_mesh({"one": 1}), jax.P())
    stored = trial.as_stored(dispatcher, problem)

    def placed[T](types: T) -> T:
        return jax.tree.map(lambda x: x.update(sharding=sharding), types)

    inputs = placed((stored, jax.ShapeDtypeStruct((), jnp.float32)))
    outs, pool = placed((problem.result_types, jax.ShapeDtypeStruct((operands.POOL,), "f4")))
    programs: list[tuple[jax.stages.Wrapped, tuple[object, ...], float]]
    programs = [(trial.judge, (outs, outs, inputs[0]), 0.0)]
    for choice in choices:
        candidate = jax.jit(trial.candidate(dispatcher, problem, choice))
        programs.append((candidate, inputs, _AUTOTUNING_SECONDS if choice == XLA else 0.0))
    compiled, lowering, ready = [], 0.0, 0.0
    for function, types, autotuning in programs:
        start = time.perf_counter()
        lowered = function.lower(*types)
        lowering += (middle := time.perf_counter()) - start
        compiled.append(lowered.compile())
        ready = max(ready, lowering + time.perf_counter() - middle + autotuning)
    start = time.perf_counter()
    compiled.append(operands.from_pool.lower(problem, stored, pool, inputs[0].groups).compile())
    compile_seconds = round(ready + time.perf_counter() - start, 1)

    each_run = problem.flops / (_SHARE_OF_PEAK * (_H100.rate(problem.dtype) or _H100.flops))
    checked = 1 + trial.RUNS * (len(choices) - 1)
    timed = len(choices) * round(1.1 * first_use.SECONDS_EACH / each_run)
    temporaries = max(getattr(each.memory_analysis(), "temp_size_in_bytes", 0) for each in compiled)
    held = bytes_of((inputs, outs, outs))
    runs = checked + timed
    return Cost(len(compiled), compile_seconds, runs, round(runs * each_run, 2), held + temporaries)


def _model(shape: expert_workloads.AnyShape) -> None:
    matmuls = [work.problem(jnp.bfloat16) for work in expert_workloads.operations(shape)[1:]]
    costs = [offline_cost(problem) for problem in matmuls]
    rows = [
        [str(problem), *map(str, cost[:4]), format_bytes(cost.memory)]
        for problem, cost in zip(matmuls, costs, strict=True)
    ]
    print(format_table([["matmul", "compiles", "s", "runs", "s", "memory"], *rows], right=5))
    compiles, compiling, runs, running, _ = map(sum, zip(*costs, strict=True))
    print(
        f"Modelled: {compiles} compiles in {compiling:.1f} s and {runs} runs in {running:.1f} s, "
        f"or {compiling + running:.0f} s in all."
    )


def _measure(shape: expert_workloads.AnyShape) -> None:
    step = expert_workloads.training_step(shape, "fused")
    layer = expert_workloads.layer_for(shape)
    inputs = step.abstract_inputs(jnp.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        os.environ[tuning_file.VARIABLE] = str(Path(folder) / "tuning.json")
        for cache in ("cold", "warm"):
            start = time.perf_counter()
            jax.jit(lambda *inputs: step.run(layer, *inputs)).lower(*inputs)
            seconds = time.perf_counter() - start
            print(f"With a {cache} cache: {seconds:.1f} s, measured on {Device.default().kind}")
            jax.clear_caches()


def main() -> bool:
    shape = expert_workloads.parse_shape(_SHAPE.value)
    (_model if _OFFLINE.value else _measure)(shape)
    return True


if __name__ == "__main__":
    run_with_flags(main)
