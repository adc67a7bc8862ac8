"""`shardmap demo`: a real model's MLP, forward and backward, under both fault layouts."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ..auditing.programs import audit
from ..checkpoints import HfCheckpoint
from ..checkpoints.errors import CheckpointError, HubUnreachableError
from ..checkpoints.hf_layouts import find_mlps
from ..checkpoints.hub import Model
from ..fused_mlp import mlp
from ..kernels.hardware import Device
from ..planning.plans import plan
from ..progress import progress
from ..tables import format_bytes, printable
from ..tuning import float64
from .demo_report import LIMIT, Report, is_interpreted
from .faults import Fault, Mlp, both_faults

_BATCH = 8
_TRAINING_TOKENS = 8192  # For each device. A CPU compiles programs of this size, and runs none.

# The interpreters' time grows with the weights, so on a CPU larger MLPs are cut to a corner.
_INTERPRETED_WIDTHS = (576, 1536)


@dataclasses.dataclass(frozen=True)
class _Weights:
    origin: str
    activation: str
    wi: NDArray[np.generic]
    wo: NDArray[np.generic]


def run(model: str, layer: int, backends: Sequence[str], sequence: int, verbose: bool) -> bool:
    """Prints the demo, and returns whether every result was right."""
    faults, report, interpret = both_faults(jax.devices()), Report(), is_interpreted()
    devices = faults[0].mesh.size
    backends = backends or (["pallas_gpu", "pallas_tpu"] if interpret else ["auto"])
    weights = _load(model, layer, _INTERPRETED_WIDTHS if interpret else None, devices)
    f, d = weights.wo.shape
    report.heading += [
        f"Weights: {printable(weights.origin)}",
        f"D={d}, F={f}, {weights.activation}, bfloat16, on {devices} x {Device.default().kind}",
    ]
    for number, fault in enumerate(faults, start=1):
        axes = ", ".join(f"{name}={size}" for name, size in fault.mesh.shape.items())
        report.heading.append(f"Layout {number}: {axes}. Its usual fault: {fault.name}.")

    batch = max(_BATCH, devices)
    sequence += -sequence % faults[0].mesh.devices.shape[1]
    training = batch, _TRAINING_TOKENS * devices // batch
    _check(report, faults, weights, backends, (batch, sequence))
    if not interpret:
        _time(report, faults, weights, backends[0], training)
    if devices > 1 or verbose:
        _compare_traffic(report, faults, weights, backends[0], training, verbose)
    return report.show()


def _load(name: str, layer: int, largest: tuple[int, int] | None, devices: int) -> _Weights:
    try:
        with progress(f"Loading {printable(name)}"):
            model = Model(name)
            stored = find_mlps(model)
            if not 0 <= layer < len(stored):
                raise CheckpointError(f"--layer is {layer}. Use 0 to {len(stored) - 1} for {name}.")
            chosen, activation = stored[layer], HfCheckpoint(name).mlp_options(layer)["activation"]
            if not isinstance(activation, str):
                raise CheckpointError(
                    f"{name} clamps its MLPs, which the demo's reference does not. Use another "
                    "--model."
                )
            full_d, full_f = chosen.widths(model)
            d, f = map(min, (full_d, full_f), largest or (full_d, full_f))
            f -= f % devices
            if not f:
                raise CheckpointError(f"{name} has F={full_f}, too few for {devices} devices.")
            gate, up, down = map(model.tensor, chosen.names())
            first = full_f if chosen.joined else 0
            wi = np.stack([gate[:f, :d].T, up[first : first + f, :d].T], axis=1)
            wo = down[:d, :f].T
    except HubUnreachableError as error:
        print(f"No network: {error} Using seeded weights instead.", file=sys.stderr)
        rng, (d, f) = np.random.default_rng(1), (512, 1024)
        wi, wo = rng.normal(0, d**-0.5, (d, 2, f)), rng.normal(0, f**-0.5, (f, d))
        return _Weights("seeded random numbers, not a real model's", "gelu_tanh", wi, wo)
    cut = "" if (d, f) == (full_d, full_f) else f", cut down from D={full_d}, F={full_f}"
    return _Weights(f"{name}, {chosen.prefix}{cut}", activation, wi, wo)


def _ours(fault: Fault, weights: _Weights, backend: str) -> Mlp:
    return functools.partial(
        mlp,
        specs=fault.specs,
        mesh=fault.mesh,
        activation=weights.activation,
        backend=backend,
        interpret=is_interpreted(),
    )


def _inputs(weights: _Weights, tokens: tuple[int, int]) -> tuple[NDArray[np.generic], ...]:
    """x, wi, wo, and a target for the output."""
    shape = (2, *tokens, weights.wo.shape[1])
    x, target = np.random.default_rng(0).standard_normal(shape, np.float32)
    return tuple(np.asarray(a).astype(jnp.bfloat16) for a in (x, weights.wi, weights.wo, target))


def _check(
    report: Report,
    faults: Sequence[Fault],
    weights: _Weights,
    backends: Sequence[str],
    tokens: tuple[int, int],
) -> None:
    arrays = _inputs(weights, tokens)
    rows = [["layout", "backend", "y", "dx", "dwi", "dwo"]]
    want = float64.mlp_and_gradients(weights.activation, *arrays)
    for (number, fault), backend in itertools.product(enumerate(faults, start=1), backends):
        with progress(f"Running {backend} under layout {number}, forward and backward"):
            step = fault.step(_ours(fault, weights, backend))
            got = jax.device_get(step(*jax.device_put(arrays, fault.shardings)))
        rows.append([str(number), backend, *report.error_cells(got, want)])
    title = f"Relative error against float64, on x{list(arrays[0].shape)} (limit {LIMIT:.1e}):"
    report.table(title, rows, right=4)


def _time(
    report: Report,
    faults: Sequence[Fault],
    weights: _Weights,
    backend: str,
    tokens: tuple[int, int],
) -> None:
    arrays = _inputs(weights, tokens)
    rows = [["layout", "matmuls", "plain JAX, ms", f"{backend}, ms", "speed"]]
    for number, fault in enumerate(faults, start=1):
        with progress(f"Timing layout {number}"):
            inputs = jax.device_put(arrays, fault.shardings)
            plain = fault.step(fault.plain(weights.activation, fixed=True))
            with jax.default_matmul_precision("highest"):
                want = plain(*(x.astype(jnp.float32) for x in inputs))
            ours = fault.step(_ours(fault, weights, backend))
            planned = functools.partial(
                plan,
                fault.specs,
                fault.mesh,
                *inputs[:3],
                activation=weights.activation,
                backend=backend,
            )
            rows.append([str(number), *report.speed_cells(plain, ours, inputs, want, planned)])
    title = (
        f"A training step on x{list(arrays[0].shape)}, beside plain JAX with no fault (measured):"
    )
    report.table(title, rows, right=3)


def _compare_traffic(
    report: Report,
    faults: Sequence[Fault],
    weights: _Weights,
    backend: str,
    tokens: tuple[int, int],
    verbose: bool,
) -> None:
    f, d = weights.wo.shape
    rows = [["layout", "program", "audit's findings", "all-to-alls", "sent by a device"]]
    for number, fault in enumerate(faults, start=1):
        inputs = fault.abstract_inputs(*tokens, d, f, jnp.bfloat16)
        programs = {
            "plain JAX, faulty": fault.plain(weights.activation, fixed=False),
            "plain JAX, fixed": fault.plain(weights.activation, fixed=True),
            "shardmap": _ours(fault, weights, backend),
        }
        for name, program in programs.items():
            with progress(f"Compiling layout {number}: {name}"):
                found = audit(fault.step(program), *inputs)
            exchanges = sum(c.runs for c in found.collectives if c.kind == "all-to-all")
            sent = format_bytes(found.bytes)
            rows.append([str(number), name, str(len(found.findings)), str(exchanges), sent])
        if verbose:
            planned = plan(fault.specs, fault.mesh, *inputs[:3], activation=weights.activation)
            report.sections.append(f"Layout {number} is {fault.specs}\n\n{planned}")
    report.table(f"Collectives, compiled for x{[*tokens, d]}:", rows, right=3)
    if is_interpreted():
        report.sections.append(
            "XLA's CPU compiler all-reduces in plain JAX where an accelerator may reduce-scatter.\n"
            "That part of a gap is not our gain."
        )
