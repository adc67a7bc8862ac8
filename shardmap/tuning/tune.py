"""`shardmap tune`: times each matmul's candidates and records the fastest that is right."""

import time
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from ..kernels import dispatch, tuning_file
from ..kernels.dispatch import Choice, Dispatcher
from ..kernels.hardware import Device
from ..kernels.spec import Problem
from ..progress import progress
from .check import against_float64
from .clocks import Clock, device_clock
from .expert_workloads import ExpertShape, operations
from .float64 import TOLERANCE
from .timing import benchmark
from .workloads import Matmul, Shape

_SECONDS_EACH = 0.15
_MARGIN = 0.99  # A kernel must beat XLA by more than timing noise to replace it.


def candidates(problem: Problem, device: Device) -> list[Choice]:
    """XLA, then the tiles of each backend that `auto` could take on this device."""
    auto = Dispatcher(name="auto", device=device)
    usable = (name for name in dispatch.BACKENDS if not auto.refusal(name, problem))
    return [Choice(name, tiles) for name in usable for tiles in auto.backend(name).configs(problem)]


def label(choice: Choice) -> str:
    return f"{choice.backend} {dispatch.describe(choice.tiles)}".strip()


def run(
    workloads: Sequence[tuple[Shape | ExpertShape, str]],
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
    problem, backend = workload.problem(dtype), Dispatcher(name="auto", device=device).backend
    choices = {label(choice): choice for choice in candidates(problem, device)}
    programs = {
        text: jax.jit(workload.on(backend(choice.backend), choice.tiles))
        for text, choice in choices.items()
    }
    with progress(f"{problem}: {len(programs)} candidates"):
        inputs = workload.random_inputs(dtype)
        want = workload.reference(inputs)
        results = benchmark(programs, inputs, want, TOLERANCE[dtype.name], _SECONDS_EACH, clock)
        times = {text: result.median for text, result in results.items() if not result.failure}
        test, best = against_float64(workload, inputs, dtype), None
        for text in sorted(times, key=lambda text: times[text] * (_MARGIN if text == "xla" else 1)):
            if text != "xla":
                results[text] = test(backend(choices[text].backend), choices[text].tiles)
            if not results[text].failure:
                best = text
                break
    for text, result in results.items():
        if result.failure:
            print(f"  left out {text}: {result.failure}")
    if best:
        tuning_file.update(file, dispatch.keys(problem, device)[0], choices[best], times)
        print(f"  {problem}: {best}, {times[best] * 1e3:.3f} ms")
    return bool(best) and not any(str(r.failure).startswith("wrong") for r in results.values())
