"""Runs one matmul's candidates on a device, to see which compile, match XLA and are fastest.

`auto`'s first use, `shardmap check` and `shardmap tune` all judge kernels with this.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.stages import Compiled

from ..kernels.dispatch import XLA, Choice, Dispatcher
from ..kernels.groups import Groups
from ..kernels.problem import Operand, Problem, Results
from . import operands
from .accuracy import TOLERANCE, spoiled, toward, worst_error
from .clocks import Clock
from .timing import Result, first_line, take_turns

RUNS = 8  # Races come and go.
MARGIN = 0.99  # A kernel must beat XLA by more than timing noise to replace it.

type Inputs = tuple[Problem, Array]


class NoBaselineError(RuntimeError):
    """XLA gave nothing to compare kernels with."""


class DeviceLostError(RuntimeError):
    """Nothing has run since a kernel failed to, as after an illegal address on a GPU."""

    def __init__(self, kernel: Choice, result: Result) -> None:
        super().__init__(f"{kernel.label} {result.failure}, and left the device unusable")
        self.kernel, self.result = kernel, result


def run(
    dispatcher: Dispatcher,
    problem: Problem,
    kernels: Sequence[Choice],
    clock: Clock,
    seconds: float,
    groups: Groups | None = None,
) -> dict[Choice, Result]:
    """The result of XLA and of each kernel, on the default device. Those that are right are timed.

    A device that runs out of memory raises, since that says nothing of a kernel.
    """
    results = {choice: Result() for choice in (XLA, *kernels)}
    stored = as_stored(dispatcher, problem)
    outs = jax.eval_shape(functools.partial(_as_written, problem), problem.result_types)
    with ThreadPoolExecutor() as thread:
        judging = thread.submit(judge.lower(outs, outs, stored).compile) if kernels else None
        programs = compile_all(dispatcher, problem, results)
    if XLA not in programs:
        raise NoBaselineError(f"XLA {results[XLA].failure}")

    inputs = operands.draw(problem, groups, stored), jax.device_put(np.float32(1))
    want = programs[XLA](*inputs)
    for choice in [choice for choice in programs if choice != XLA]:
        assert judging
        try:
            limit = tolerance(problem)
            _compare(programs[choice], judging.result(), inputs, want, limit, results[choice])
        except jax.errors.JaxRuntimeError as failure:
            if "RESOURCE_EXHAUSTED" in str(failure):
                raise
            results[choice].failure = f"does not run: {first_line(failure)}"
            try:
                jax.block_until_ready(programs[XLA](*inputs))
            except jax.errors.JaxRuntimeError as again:
                raise DeviceLostError(choice, results[choice]) from again
    del want

    right = {choice: program for choice, program in programs.items() if not results[choice].failure}
    for choice, samples in take_turns(right, inputs, seconds, clock).items():
        results[choice].samples = samples
    return results


def ranking(results: Mapping[Choice, Result]) -> list[Choice]:
    """Those that are right, fastest first. XLA comes before a kernel that is not 1% faster."""

    def handicapped(choice: Choice) -> float:
        return results[choice].median * (MARGIN if choice == XLA else 1)

    return sorted((choice for choice in results if not results[choice].failure), key=handicapped)


def compile_all(
    dispatcher: Dispatcher, problem: Problem, results: Mapping[Choice, Result]
) -> dict[Choice, Compiled]:
    """Side by side. For a candidate that does not compile, its result says why."""
    types = as_stored(dispatcher, problem), jax.ShapeDtypeStruct((), jnp.float32)
    started, programs = {}, {}
    with ThreadPoolExecutor() as threads:
        for choice, result in results.items():
            with _noting_refusal(result):
                lowered = jax.jit(candidate(dispatcher, problem, choice)).lower(*types)
                started[choice] = threads.submit(lowered.compile)
    for choice, compiling in started.items():
        with _noting_refusal(results[choice]):
            programs[choice] = compiling.result()
    return programs


@contextlib.contextmanager
def _noting_refusal(result: Result) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # A compiler may refuse a kernel in any way it likes.
        result.failure = f"does not compile: {first_line(failure)}"


def candidate(
    dispatcher: Dispatcher, problem: Problem, choice: Choice
) -> Callable[[Problem, Array], Results]:
    """A function of the operands `as_stored`, and of the number 1."""

    def program(stored: Problem, one: Array) -> Results:
        # A kernel overwrites some inputs, and every run needs them. So each candidate first makes
        # a copy, XLA too, which keeps their times comparable.
        aux_inputs = list(stored.aux_inputs)
        for index in problem.input_output_aliases:
            copies = tuple(x * one.astype(x.dtype) for x in aux_inputs[index])
            aux_inputs[index] = lax.optimization_barrier(copies)
        stored = dataclasses.replace(stored, aux_inputs=tuple(aux_inputs))
        given = _as_described(stored, problem) if _is_k_major(dispatcher, problem) else stored
        return _as_written(problem, dispatcher.backend(choice.backend)(given, choice.tiles))

    program.__name__ = f"shardmap_trial_{choice.backend}"
    return program


def _is_k_major(dispatcher: Dispatcher, problem: Problem) -> bool:
    """On a GPU, the passes write 8-bit operands with K last."""
    return problem.is_scaled and not (problem.widens or dispatcher.for_tpu)


def as_stored(dispatcher: Dispatcher, problem: Problem) -> Problem:
    """Its types, with operands as the passes write them. The spec stays, so sizes mean nothing."""
    if not _is_k_major(dispatcher, problem):
        return problem
    flat: Problem = jax.eval_shape(lambda each: each.k_major().as_matrices(), problem).abstract()
    return problem.with_values(flat.a.values, flat.b_values)


def _as_described(stored: Problem, problem: Problem) -> Problem:
    """The reverse, on arrays."""
    a = stored.a.values.T if problem.spec.transpose_a else stored.a.values
    b = (x if problem.spec.transpose_b else x.mT for x in stored.b_values)
    return stored.with_values(
        a.reshape(problem.a.shape), (x.reshape(problem.b[0].shape) for x in b)
    )


def _as_written(problem: Problem, results: Results) -> Results:
    """With each quantised output as matrices, in the order in which the next matmul reads them.

    So XLA is timed with its transposes, and a kernel with none.
    """

    def written(x: Operand, transposed: bool) -> Operand:
        assert x.quantized is not None
        return Operand.of(x.quantized.mT if transposed else x.quantized)

    quantized = problem.spec.epilogue.quantized
    return results | {
        out.name: tuple(written(x, out.transposed) for x in results[out.name]) for out in quantized
    }


def tolerance(problem: Problem) -> float:
    """That of its coarsest type. Tensor cores may cut f32 operands, and sums of 8-bit ones."""
    is_cut = problem.multiplies and problem.dtype == jnp.float32 and not problem.needs_true_f32
    if problem.is_scaled or is_cut:
        return TOLERANCE["bfloat16"]
    return max(TOLERANCE[dtype.name] for dtype in (problem.dtype, *problem.spec.epilogue.dtypes))


def _compare(
    program: Compiled, judged: Compiled, inputs: Inputs, want: Results, limit: float, result: Result
) -> None:
    """Every run must match XLA in every tile. Kernels are deterministic, so runs must be equal."""
    checksums = set()
    for number in range(1, RUNS + 1):
        error, checksum, is_finite = jax.device_get(judged(program(*inputs), want, inputs[0])[:3])
        if not is_finite:
            raise NoBaselineError("XLA's result on random data is not finite")
        result.error = float(error)
        checksums.add(int(checksum))
        if not error <= limit:
            result.failure = (
                f"is wrong: in run {number}, a tile is {error:.1e} from XLA's, over {limit:.1e}"
            )
        elif len(checksums) > 1:
            result.failure = f"is wrong: run {number} differs from run 1, on the same inputs"
        if result.failure:
            return


@jax.jit(donate_argnums=0)
def judge(got: Results, want: Results, problem: Problem) -> tuple[Array, Array, Array, Results]:
    """The worst tile's error, a checksum, whether `want` is finite, and NaN in the place of `got`.

    Or the next run could be given that memory, leave a tile unwritten, and still seem right.
    """
    ours, theirs = _written(problem, got, want), _written(problem, want)
    bits = (
        lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) for x in _written(problem, got)
    )
    # A 16-bit value has 16 low bits of zeros, and a sum of those alone would be too short.
    checksum = jnp.stack([(x ^ x >> 16).sum(dtype=jnp.uint32) for x in bits]).sum(dtype=jnp.uint32)
    is_finite = jnp.stack([jnp.isfinite(x).all() for x in theirs]).all()
    return worst_error(ours, theirs), checksum, is_finite, spoiled(got)


def _written(problem: Problem, outs: Results, want: Results | None = None) -> list[Array]:
    """Each array, with zeros in the rows past the last group, where nothing is written.

    A quantised output gives its scales, and the values that it stands for. Each of those may be a
    step from that of `want`, since the least difference can change which way a value rounds.
    """

    def used(x: Array, axis: int = 0, rows_each: int = 1) -> Array:
        if not (problem.groups and problem.by_rows):
            return x
        rows = lax.broadcasted_iota(jnp.int32, x.shape, axis) * rows_each
        return jnp.where(rows < problem.groups.offsets[-1], x, 0)

    found = []
    for output in problem.outputs:
        for part, x in enumerate(outs[output.name]):
            if not output.format:
                found.append(x if output.is_maxima else used(x))
                continue
            values, axis = x.quantized.dequantize(), 1 if output.transposed else 0
            if want is not None:
                values = toward(x, want[output.name][part].quantized.dequantize(), steps=1)
            matrices = used(values, axis), used(x.scales, axis, output.format.blocks[0])
            # The least difference can double a scale that is rounded up to a power of two.
            compared = matrices[:1] if output.format.powers_of_two else matrices
            found += [lax.collapse(each, 0, -1) for each in compared]
    return found
