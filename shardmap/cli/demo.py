"""`shardmap demo`: a real model's MLP, forward and backward, under both fault layouts."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..auditing import hlo
from ..auditing.programs import audit
from ..checkpoints.hf_layouts import find_mlps
from ..checkpoints.hub import CheckpointError, HubUnreachableError, Model
from ..fused_mlp import mlp
from ..kernels.hardware import Device
from ..planning.plans import plan
from ..progress import progress
from ..tables import format_bytes, format_table, printable
from ..tuning import float64
from .faults import Fault, both_faults

_BATCH = 8
_TRAINING_SEQUENCE = 8192  # Programs are compiled for this length, but not run at it.

# The interpreters' time grows with the weights, so on a CPU larger MLPs are cut to a corner.
_INTERPRETED_WIDTHS = (576, 1536)


@dataclasses.dataclass(frozen=True)
class _Weights:
    origin: str
    activation: str
    wi: Any
    wo: Any


def run(model: str, layer: int, backends: Sequence[str], sequence: int) -> bool:
    """Prints the demo, and returns whether every error was within its limit."""
    faults = both_faults(jax.devices())
    devices = faults[0].mesh.size
    device = Device.default()
    on_cpu = device.platform == "cpu"
    backends = backends or default_backends(device)

    weights = _load(model, layer, _INTERPRETED_WIDTHS if on_cpu else None, devices)
    f, d = weights.wo.shape
    print(f"Weights: {printable(weights.origin)}")
    print(f"D={d}, F={f}, {weights.activation}, bfloat16, on {devices} x {device.kind}")
    if on_cpu:
        print("The kernels are interpreted here, so the times say nothing of their speed.")

    rng = np.random.default_rng(0)
    shape = (max(_BATCH, devices), sequence + -sequence % faults[0].mesh.devices.shape[1], d)
    x, target = rng.normal(size=(2, *shape))
    arrays = [np.asarray(a).astype(jnp.bfloat16) for a in (x, weights.wi, weights.wo, target)]
    want = float64.mlp_and_gradients(weights.activation, *arrays)

    passed = True
    for number, fault in enumerate(faults, start=1):
        axes = ", ".join(f"{name}={size}" for name, size in fault.mesh.shape.items())
        print(f"\n=== Fault {number}: {fault.name} ({axes})\n{fault.specs}\n")
        ours = functools.partial(
            mlp, specs=fault.specs, mesh=fault.mesh, activation=weights.activation, interpret=on_cpu
        )
        passed &= _check(fault, ours, backends, arrays, want)
        inputs = fault.abstract_inputs(shape[0], _TRAINING_SEQUENCE, d, f, jnp.bfloat16)
        _compare(fault, functools.partial(ours, backend=backends[0]), weights.activation, inputs)
    if on_cpu:
        print(
            "\nXLA's CPU compiler all-reduces in plain JAX where an accelerator may reduce-scatter."
            "\nThat part of a gap is not our gain."
        )
    print(
        "\nAll errors are within the limit." if passed else "\nFAILED: an error is over the limit."
    )
    return passed


def default_backends(device: Device) -> list[str]:
    if device.platform == "cpu":
        return ["pallas_gpu", "pallas_tpu"]
    return [
        "pallas_tpu" if device.platform == "tpu" else "pallas_gpu" if device.sm == 90 else "auto"
    ]


def _load(name: str, layer: int, largest: tuple[int, int] | None, devices: int) -> _Weights:
    try:
        with progress(f"Loading {printable(name)}"):
            model = Model(name)
            activation, stored = model.activation, find_mlps(model)
            if not 0 <= layer < len(stored):
                raise CheckpointError(f"--layer is {layer}. Use 0 to {len(stored) - 1} for {name}.")
            chosen = stored[layer]
            full_d, full_f = chosen.widths(model)
            d, f = map(min, (full_d, full_f), largest or (full_d, full_f))
            if not (f := f - f % devices):
                raise CheckpointError(f"{name} has F={full_f}, too few for {devices} devices.")
            gate, up, down = map(model.tensor, chosen.names())
            first = full_f if chosen.stacked else 0
            wi = np.stack([gate[:f, :d].T, up[first : first + f, :d].T], axis=1)
            wo = down[:d, :f].T
    except HubUnreachableError as error:
        print(f"No network: {error} Using seeded weights instead.")
        rng, (d, f) = np.random.default_rng(1), (512, 1024)
        wi, wo = rng.normal(0, d**-0.5, (d, 2, f)), rng.normal(0, f**-0.5, (f, d))
        return _Weights("seeded random numbers, not a real model's", "gelu_tanh", wi, wo)
    cut = "" if (d, f) == (full_d, full_f) else f", cut down from D={full_d}, F={full_f}"
    return _Weights(f"{name}, {chosen.prefix}{cut}", activation, wi, wo)


def _check(
    fault: Fault, ours: Any, backends: Sequence[str], arrays: Sequence[Any], want: Sequence[Any]
) -> bool:
    limit = float64.TOLERANCE["bfloat16"]
    placed = jax.device_put(tuple(arrays), fault.shardings)
    errors = {}
    for backend in backends:
        with progress(f"Running {backend}, forward and backward"):
            got = jax.device_get(fault.step(functools.partial(ours, backend=backend))(*placed))
        errors[backend] = list(map(float64.relative_error, got, want))
    print(f"\nRelative error against float64, on x{list(arrays[0].shape)} (limit {limit:.1e}):")
    rows = [[backend, *(f"{error:.1e}" for error in row)] for backend, row in errors.items()]
    print(format_table([["backend", "y", "dx", "dwi", "dwo"], *rows], right=4))
    return all(error <= limit for row in errors.values() for error in row)


def _compare(fault: Fault, ours: Any, activation: str, inputs: Sequence[Any]) -> None:
    print(f"\nThe plan at a training size, x{list(inputs[0].shape)}:")
    print(plan(fault.specs, fault.mesh, *inputs[:3]), end="\n\n")
    programs = {
        "plain JAX, faulty": fault.plain(activation, fixed=False),
        "plain JAX, fixed": fault.plain(activation, fixed=True),
        "shardmap": ours,
    }
    with progress("Compiling three programs at that size"):
        reports = [audit(fault.step(program), *inputs) for program in programs.values()]
    counts: list[Counter[str]] = [Counter() for _ in reports]
    sent: list[Counter[str]] = [Counter() for _ in reports]
    for report, count, total in zip(reports, counts, sent, strict=True):
        for collective in report.collectives:
            count[collective.kind] += collective.runs
            total[collective.kind] += collective.bytes
    rows = [
        [
            kind,
            *(
                f"{c[kind]}: {format_bytes(s[kind])}" if c[kind] else "-"
                for c, s in zip(counts, sent, strict=True)
            ),
        ]
        for kind in hlo.KINDS
        if any(count[kind] for count in counts)
    ]
    rows.append(["total", *(format_bytes(total.total()) for total in sent)])
    rows.append(["audit's findings", *(str(len(report.findings)) for report in reports)])
    print("\nCollectives in the compiled HLO, and the bytes that each device sends:")
    print(format_table([["collective", *programs], *rows], right=3))
