"""`shardmap tune`: times each matmul's candidates and records the fastest that is right."""

import time
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp

from ..auto import trial
from ..auto.clocks import Clock, device_clock
from ..kernels import dispatch, tuning_file
from ..kernels.dispatch import XLA, Dispatcher
from ..kernels.hardware import Device
from ..progress import progress
from .check import against_float64
from .expert_workloads import AnyShape, operations
from .workloads import Matmul

_SECONDS_EACH = 0.15


def run(
    workloads: Sequence[tuple[AnyShape, str]],
    dtype: jnp.dtype,
    file: Path,
    seconds: float | None = None,
    quant: str | None = None,
) -> bool:
    """Saves after each matmul, and starts none after `seconds`. False if any was wrong."""
    if file.exists():
        tuning_file.read(file)  # A damaged file stops the run now, and is left as it is.
    device, clock, start, right = Device.default(), device_clock(), time.monotonic(), True
    print(f"Tuning for {device.kind}, by the {clock.name}'s clock, into {file}")
    if device.platform == "cpu":
        print("On a CPU only XLA is timed, since an interpreter's time says nothing of a kernel's.")
    matmuls = [
        each for work in workloads for each in operations(*work, device.platform, quant, dtype)
    ]
    # The fused ones have most to gain, so a run that is cut short has those.
    for workload in sorted(matmuls, key=lambda matmul: not matmul.problem(dtype).is_fused):
        if seconds is not None and time.monotonic() - start > seconds:
            print(f"Stopped after {seconds:.0f} s. What was tuned is saved.")
            break
        right &= _tune(workload, device, dtype, file, clock)
    return right


def _tune(workload: Matmul, device: Device, dtype: jnp.dtype, file: Path, clock: Clock) -> bool:
    problem, dispatcher = workload.problem(dtype), Dispatcher(name="auto", device=device)
    kernels = dispatcher.kernels(problem)
    with progress(f"{problem}: {1 + len(kernels)} candidates"):
        results = trial.run(dispatcher, problem, kernels, clock, _SECONDS_EACH, workload.groups)
        test = against_float64(workload, workload.random_inputs(dtype), dtype)
        for best in trial.ranking(results):
            if best != XLA:
                results[best].failure = test(dispatcher.backend(best.backend), best.tiles).failure
            if not results[best].failure:
                break
    for choice, result in results.items():
        if result.failure:
            print(f"  left out {choice.label}: it {result.failure}")
    times = {choice.label: each.median for choice, each in results.items() if not each.failure}
    tuning_file.update(file, dispatch.keys(problem, device)[0], best, times)
    print(f"  {problem}: {best.label}, {times[best.label] * 1e3:.3f} ms")
    return not any(result.is_wrong for result in results.values())
