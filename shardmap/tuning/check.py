"""`shardmap check`: whether each kernel is right on this device, and how it compares with XLA."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..auto import trial
from ..auto.accuracy import TOLERANCE, spoil, tile_tolerance, toward, worst_error
from ..auto.clocks import Clock, device_clock
from ..auto.timing import Result, benchmark, first_line
from ..kernels.backend import Backend
from ..kernels.dispatch import KERNELS, XLA, Choice, Dispatcher, backend_type, describe
from ..kernels.hardware import Device
from ..kernels.problem import Operand
from ..kernels.tiles import Tiles
from ..progress import progress
from ..tables import format_table, printable
from .expert_workloads import AnyShape, layer_for, operations, training_step
from .float64 import Matrix
from .workloads import Matmul, precision_for

_SHORT_LIST = ("gate_up_train", "gate_up_grad", "matmul_y")
_SECONDS_EACH = 0.2
_ALL_ROWS_UP_TO = 1024
_ROW_STRIDE = 13  # Under the rows of any tile. Being odd, it visits every place in a tile.


class Row(NamedTuple):
    work: str
    backend: str
    tiles: str
    result: Result
    baseline: Result | None

    def cells(self) -> list[str]:
        result, baseline = self.result, self.baseline or Result()
        verdict = "WRONG" if result.is_wrong else "FAILED"
        return [
            *self[:3],
            verdict if result.failure else "right",
            "" if result.error is None else f"{result.error:.1e}",
            f"{result.median * 1e3:.3f}" if result.samples else "",
            f"{baseline.median / result.median:.2f}" if result.samples and baseline.samples else "",
        ]


def against_float64(
    workload: Matmul, inputs: Sequence[object], dtype: jnp.dtype
) -> Callable[..., Result]:
    """A test of a backend and its tiles, run as `mlp` would, on rows that cross every tile."""
    stride = _ROW_STRIDE if workload.problem(dtype).sizes.m > _ALL_ROWS_UP_TO else 1
    rows = slice(None, None, stride)
    want = functools.cache(lambda: workload.exact(*jax.device_get(inputs), rows))

    def sample(x: jax.Array | Operand, exact: Matrix) -> jax.Array:
        if isinstance(x, Operand):
            return toward(x, jnp.asarray(exact, jnp.float32), 0.5, rows)
        return x[rows]

    def test(backend: Backend[Any], tiles: Tiles | None = None) -> Result:
        try:
            got = jax.jit(workload.on(backend, tiles, in_place=True))(*inputs)
            sampled = {name: tuple(map(sample, got[name], x)) for name, x in want().items()}
            error = float(worst_error(sampled, want()))
            spoil(got)
        except Exception as failure:  # A compiler may refuse a kernel in any way it likes.
            return Result(failure=first_line(failure))
        limit = TOLERANCE[dtype.name]
        wrong = f"is wrong: a tile is {error:.1e} from float64, over {limit:.1e}"
        return Result(failure=None if error <= limit else wrong, error=error)

    return test


def run(
    workloads: Sequence[tuple[AnyShape, str]],
    dtype: jnp.dtype,
    names: Sequence[str] | None,
    every_matmul: bool,
    quant: str | None = None,
) -> bool:
    """Prints a table, and returns whether every kernel compiled and was right."""
    device, clock = Device.default(), device_clock()
    interpret, backends = device.platform == "cpu", {}
    # Interpreted, every backend gets the taller blocks that a TPU's needs.
    platform = "tpu" if interpret else device.platform
    matmuls = functools.partial(operations, platform=platform, quant=quant, dtype=dtype)
    for name in names or KERNELS:
        backend = backend_type(name, device)(device=device, interpret=interpret)
        if not (why := backend.unsupported(matmuls(*workloads[0])[0].problem(dtype))):
            backends[name] = backend
        elif names:
            raise ValueError(f"--backend {name} {why}")
        else:
            print(f"Skipped {name}: it {printable(why.split('. ')[0])}.")

    passed = True
    for shape, form in workloads:
        rows: list[Row] = []
        for workload in matmuls(shape, form):
            if backends and (every_matmul or workload.name in _SHORT_LIST):
                with progress(workload.name):
                    rows += _kernels(workload, backends, dtype, None if interpret else clock)
        rows.append(_whole_step(shape, form, dtype, quant, clock))
        sizes = "x".join(map(str, shape[:5]))
        print(f"\n{sizes}, {form}, {quant or dtype.name}, on {printable(device.kind)}:")
        header = ["work", "backend", "tiles", "verdict", "worst tile", "ms", "speed over XLA"]
        print(format_table([header, *(row.cells() for row in rows)], right=3))
        for row in rows:
            if row.result.failure:
                passed = False
                print(printable(f"{row.work} on {row.backend}: {row.result.failure}"))
    if interpret:
        print("\nOn a CPU the kernels are interpreted, so they are checked and not timed.")
    else:
        print(f"\nMeasured by the {clock.name}'s clock. A speed over 1 is faster than XLA.")
    print("Everything is right." if passed else "FAILED. Pass backend='xla' until that is mended.")
    return passed


def _kernels(
    workload: Matmul, backends: dict[str, Backend[Any]], dtype: jnp.dtype, clock: Clock | None
) -> Iterator[Row]:
    inputs = workload.random_inputs(dtype)
    test = against_float64(workload, inputs, dtype)
    exact = {name: test(backend) for name, backend in backends.items()}
    problem, dispatcher = workload.problem(dtype), Dispatcher(name="auto", device=Device.default())
    choices = {name: Choice(name, each.configs(problem)[0]) for name, each in backends.items()}
    right = [choice for name, choice in choices.items() if not exact[name].failure]
    del inputs, test
    tried = {}
    if clock and right:
        tried = trial.run(dispatcher, problem, right, clock, _SECONDS_EACH, workload.groups)
    for name, choice in choices.items():
        result = exact[name]
        if choice in tried:
            result.failure, result.samples = tried[choice].failure, tried[choice].samples
        yield Row(workload.name, name, describe(choice.tiles), result, tried.get(XLA))


def _whole_step(
    shape: AnyShape, form: str, dtype: jnp.dtype, quant: str | None, clock: Clock
) -> Row:
    """On `auto`, beside plain JAX."""
    step, layer = training_step(shape, form), layer_for(shape)
    ours = functools.partial(step.run, functools.partial(layer, quant=quant))
    programs = {"plain": jax.jit(step.plain), "auto": jax.jit(ours)}
    with progress(step.name):
        inputs, limit = step.random_inputs(dtype), tile_tolerance(dtype, quant)
        want = step.reference(inputs)
        with jax.default_matmul_precision(precision_for(dtype)):
            timed = benchmark(programs, inputs, want, limit, _SECONDS_EACH, clock)
    return Row(step.name, "auto", "", timed["auto"], timed["plain"])
