"""`shardmap tune`: times each operation's candidates and records the fastest."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ..comm.meshes import default_device
from ..kernels import backends, tuning_file
from ..kernels.base import Backend, Device
from ..kernels.tiles_gpu import GpuTiles
from ..kernels.tiles_tpu import TpuTiles
from ..kernels.tiles_triton import TritonTiles
from ..kernels.tuning_file import Choice, Key
from ..progress import progress
from .float64 import TOLERANCE
from .timing import race
from .workloads import Shape, Workload, operations, precision_for

_SECONDS_EACH = 0.15
_MARGIN = 0.99  # A kernel must beat XLA by more than timing noise to replace it.


def candidates(workload: Workload) -> list[Choice]:
    """XLA, then each backend's heuristic and its alternatives."""
    parts = 2 if workload.name in ("gate_up", "gate_up_train") else 1
    wide, narrow = 256 // parts, 128 // parts
    tiles: dict[str, list[Any]] = {
        "pallas_gpu": [
            GpuTiles(n=wide, band=4),
            GpuTiles(m=256, n=narrow, band=16),
            GpuTiles(m=64, n=wide, pingpong=True),
            GpuTiles(n=narrow, band=16, pingpong=True),
        ],
        "triton": [
            TritonTiles(n=wide, stages=3),
            TritonTiles(n=narrow, stages=4, warps=4),
            TritonTiles(n=narrow, stages=4, persistent=True),
        ],
        "pallas_tpu": [
            TpuTiles(m=512, n=1024 // parts, k=1024),
            TpuTiles(m=512, n=512, k=2048),
            TpuTiles(m=1024, n=512, k=512),
        ],
    }
    return [Choice("xla"), *(Choice(name, t) for name in tiles for t in [None, *tiles[name]])]


def available(workload: Workload, device: Device, dtype: jnp.dtype) -> dict[Choice, Backend]:
    """The candidates that this device can run compiled."""
    found, request = (
        {},
        backends.Request(device=device, dtype=dtype, precision=precision_for(dtype)),
    )
    for choice in candidates(workload):
        with contextlib.suppress(backends.UnsupportedError):
            found[choice] = backends.select(choice.backend, request, choice.tiles)
    return found


def label(choice: Choice) -> str:
    sizes = dataclasses.asdict(choice.tiles).items() if choice.tiles else ()
    return " ".join([choice.backend, *(f"{name}={int(size)}" for name, size in sizes)])


def run(
    shapes: Sequence[Shape], dtype: jnp.dtype, file: Path, seconds: float | None = None
) -> bool:
    """Saves after each operation, and starts none after `seconds`. False if any was wrong."""
    if file.exists():
        tuning_file.read(file)  # A damaged file stops the run now, and is left as it is.
    device, start, right = default_device(), time.monotonic(), True
    print(f"Tuning for {device.kind}, into {file}")
    if device.platform == "cpu":
        print("On a CPU only XLA is timed, since an interpreter's time says nothing of a kernel's.")
    for shape in shapes:
        for workload in operations(shape):
            if seconds is not None and time.monotonic() - start > seconds:
                print(f"Stopped after {seconds:.0f} s. What was tuned is saved.")
                return right
            right &= _tune(workload, device, dtype, file)
    return right


def _tune(workload: Workload, device: Device, dtype: jnp.dtype, file: Path) -> bool:
    found = available(workload, device, dtype)
    choices = {label(choice): choice for choice in found}
    programs = {label(choice): jax.jit(workload.on(backend)) for choice, backend in found.items()}
    name = f"{workload.operation} {'x'.join(map(str, workload.sizes))}"
    with progress(f"{name}: {len(programs)} candidates"):
        inputs = workload.random_inputs(dtype)
        want = workload.reference(inputs)
        results = race(programs, inputs, want, TOLERANCE[dtype.name], _SECONDS_EACH)
    times = {text: result.median for text, result in results.items() if not result.failure}
    for text, result in results.items():
        if result.failure:
            print(f"  left out {text}: {result.failure}")
    if times:
        best = min(times, key=lambda text: times[text] * (_MARGIN if text == "xla" else 1))
        key = Key(device.kind, workload.operation, tuple(workload.sizes), dtype.name)
        tuning_file.update(file, key, choices[best], times)
        print(f"  {name}: {best}, {times[best] * 1e3:.3f} ms")
    return bool(times) and not any(str(r.failure).startswith("wrong") for r in results.values())
