"""What a backend is, and what the kernel backends share: shapes, `vmap` and the interpreter."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from . import epilogues, forms, groups
from .batching import one_by_one, run_batch
from .hardware import Chip, Device
from .interpret.host import on_host
from .problem import Problem, Results, Sizes, UnsupportedError, Written
from .reductions import can_take_maxima, join_pieces, launched_types, with_maxima_after
from .tiles import Tiles
from .varying import call_as_invarying, vary, varying_axes

INTERPRETED_CORES = 2  # Few, so that each block walks several tiles, as on a GPU.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend[T: Tiles | None](abc.ABC):
    """Runs problems on one kind of device, with tiles of type `T`.

    Attributes:
        device: None where an abstract mesh names no chip.
        interpret: run kernels on the CPU.
        overlapped: collectives may run beside its kernels, and need some of the chip to do so.
    """

    tiles_type: ClassVar[type[Tiles] | None] = None
    quantizes: ClassVar[bool] = False  # Whether it writes a format with no pass over memory.

    device: Device | None
    interpret: bool = False
    overlapped: bool = False

    @property
    def platform(self) -> str | None:
        return self.device.platform if self.device else None

    def unsupported(self, problem: Problem) -> str | None:
        """Why this backend cannot run `problem`, and what to do about that. None if it can."""
        return None

    def unavailable(self, problem: Problem) -> str | None:
        """Why `auto` may not take it, though a caller who names it could."""
        return None

    def drawback(self, problem: Problem) -> str | None:
        """Why it would run `problem` slowly, if it would."""
        return None

    def rank(self, problem: Problem) -> int | None:
        """Its place, from 0, among the kernels that should beat XLA on this chip.

        None if it must be timed to tell.
        """
        return None

    def block_rows(self, rows_each: float) -> int:
        """To what multiple groups of about this many rows are padded."""
        return groups.block_rows(self.platform or "gpu", rows_each)

    @abc.abstractmethod
    def configs(self, problem: Problem) -> list[T]:
        """Tiles that fit, best first. They depend on shapes alone, so every host has the same."""

    def fit(self, problem: Problem, tiles: T) -> T:
        """`tiles` as they would be launched. Raises `UnsupportedError` if they do not fit."""
        return tiles

    @abc.abstractmethod
    def __call__(self, problem: Problem, tiles: T | None = None) -> Results:
        """Runs `problem` with these tiles, or with the first of `configs`."""

    def bind(self, problem: Problem, tiles: T | None = None) -> Callable[[], Results]:
        """The same call under `jit`, which traces one kernel once for all the steps of a ring."""
        jitted = jax.jit(type(self).__call__, static_argnums=(0, 2))
        return functools.partial(jitted, self, problem, tiles)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelBackend[T: Tiles](Backend[T]):
    """A backend whose `launch` sees only matrices, and gate and up as they are stored."""

    usual_chip: ClassVar[Chip]  # What the interpreter stands in for.
    reads_k_major: ClassVar[bool] = False  # Whether scaled operands must have K last.
    has_block_scales: ClassVar[bool] = False  # Whether its instructions apply MXFP8's scales.
    dequantizes: ClassVar[bool] = False  # Whether it scales stored weights as it widens them.

    @property
    def needs(self) -> str:
        """The devices that it runs on, in words."""
        return f"a chip such as the {self.usual_chip.kind}"

    @abc.abstractmethod
    def runs_on(self, device: Device) -> bool: ...

    @abc.abstractmethod
    def candidates(self, problem: Problem) -> list[T]:
        """Tiles that are worth timing, best first, whether or not they fit."""

    @abc.abstractmethod
    def launch(self, problem: Problem, tiles: T) -> Written:
        """Calls the kernel, whose outputs have `launched_types`."""

    @abc.abstractmethod
    def run_interpreter(self, problem: Problem, tiles: T) -> Written:
        """Runs the same kernel on the host, on NumPy arrays."""

    @abc.abstractmethod
    def try_epilogue(self, problem: Problem) -> None:
        """Raises what the compiler would, since interpreters take code that compilers refuse."""

    def padded_sizes(self, problem: Problem) -> Sizes:
        return problem.sizes

    def reads_stacked(self, problem: Problem) -> bool:
        """Whether a plain matmul's `[rows, 2, columns]` arrays go to `launch` as they are."""
        return False

    @property
    def target(self) -> Device:
        """The chip to build kernels for: the device if it can run them, or else the usual one."""
        return self.device if self.device and self.runs_on(self.device) else self.usual_chip.device

    @property
    def cores(self) -> int:
        chip = self.target.chip or self.usual_chip
        return INTERPRETED_CORES if self.interpret else self.target.cores or chip.cores

    def unsupported(self, problem: Problem) -> str | None:
        if self.device and not self.interpret and not self.runs_on(self.device):
            return (
                f"needs {self.needs}, but the device is {self.device.label}. Pass interpret=True "
                "to run its kernels on the CPU, or use backend='auto'."
            )
        if problem.is_microscaled and not self.has_block_scales:
            return "has no MXFP8 instruction on this device. Use backend='auto' or 'xla'."
        if problem.dequantizes and not self.dequantizes:
            return "cannot read weights in this format. Use backend='auto', 'triton' or 'xla'."
        if any(map(export.is_symbolic_dim, problem.sizes)):
            return "cannot tile a symbolic size. Fix the size, or use backend='auto' or 'xla'."
        if self.device and self.runs_on(self.device) and (why := lacks_type(self.device, problem)):
            return why
        if self.quantizes and (why := forms.why_not_in_tiles(problem)):
            return why
        is_stacked = problem.is_scaled and len(problem.b) < problem.accumulators
        is_whole = self.reads_k_major and forms.is_whole(problem.sizes.n)
        if is_stacked and not (is_whole or problem.dequantizes):
            return "cannot scale this gate and up in one array. Pass them as a pair."
        if not self.configs(problem):
            return f"has no tiles that fit {problem}. Use backend='auto' or 'xla'."
        activation = problem.spec.epilogue.activation
        if activation and not activation.is_named and (why := _refusal(self, problem.abstract())):
            return (
                f"cannot compile this activation: {why}. Write it with other operations, or use "
                "backend='auto' or 'xla'."
            )
        return None

    def unavailable(self, problem: Problem) -> str | None:
        return "needs groups that are padded to blocks" if problem.block == 1 else None

    def drawback(self, problem: Problem) -> str | None:
        if (padded := self.padded_sizes(problem)) != problem.sizes:
            return f"would copy its operands to pad them to {'x'.join(map(str, padded))}"
        return None

    def configs(self, problem: Problem) -> list[T]:
        found = []
        for tiles in self.candidates(problem):
            with contextlib.suppress(UnsupportedError):
                found.append(self.fit(problem, tiles))
        return list(dict.fromkeys(found))

    def __call__(self, problem: Problem, tiles: T | None = None) -> Results:
        run = jax.custom_batching.custom_vmap(functools.partial(self._run, tiles))
        run.def_vmap(functools.partial(self._batched, tiles))
        guarded = jax.custom_jvp(run.__call__)
        guarded.defjvp(_refuse_derivative)
        outs = guarded(problem.map_terms(self.as_matrices))
        return jax.tree.map(lambda out, like: out.reshape(like.shape), outs, problem.result_types)

    def as_matrices(self, problem: Problem) -> Problem:
        """Joins the axes of a plain matmul's M, K and N. On a GPU that moves no data."""
        if not problem.multiplies:
            return problem
        if not (problem.is_fused or (self.reads_stacked(problem) and not problem.is_scaled)):
            (m, _, n), of_b = problem.sizes, problem.b_groups
            of_out = (problem.out_count,) * problem.out_lead
            problem = dataclasses.replace(
                problem.as_matrices(),
                bias=jax.tree.map(lambda x: x.reshape(*of_b, n), problem.bias),
                aux_inputs=jax.tree.map(lambda x: x.reshape(*of_out, m, n), problem.aux_inputs),
            )
        in_8_bits = problem.is_scaled and not problem.widens
        return problem.k_major() if in_8_bits and self.reads_k_major else problem

    def _run(self, tiles: T | None, problem: Problem) -> Results:
        """Pads the matrices, launches the kernel or interprets it, and cuts the padding off."""
        axes, (m, k, n) = varying_axes(problem), problem.sizes
        if m == 0 or n == 0:
            return vary(jax.tree.map(jnp.zeros_like, problem.result_types), axes)
        sizes = self.padded_sizes(problem)
        pad = functools.partial(_pad, m=sizes.m - m, k=max(sizes.k, 1) - k, n=sizes.n - n)
        padded = vary(problem, axes).map_terms(pad)
        tiles = self.fit(padded, tiles) if tiles else self.configs(padded)[0]
        if not can_take_maxima(problem, tiles):
            return with_maxima_after(functools.partial(self._run, tiles), problem)
        if self.interpret:
            interpret = functools.partial(self.run_interpreter, tiles=tiles)
            outs = on_host(interpret, padded, launched_types(padded, tiles))
        else:
            trace = jax.make_jaxpr(functools.partial(self.launch, tiles=tiles), return_shape=True)
            outs = call_as_invarying(*trace(padded.abstract()), padded)
        outs, stored = vary(outs, axes), problem.spec.epilogue.stored
        cut = functools.partial(_grow, rows=m - sizes.m, columns=n - sizes.n, lead=problem.out_lead)
        results = {
            out.name: tuple(map(cut, parts)) for out, parts in zip(stored, outs, strict=False)
        }
        pieces = outs[len(problem.out_types) :]
        return results | forms.from_written(problem, outs) | join_pieces(problem, tiles, pieces)

    def _batched(
        self, tiles: T | None, size: int, in_batched: Sequence[Problem], problem: Problem
    ) -> tuple[Results, object]:
        """The `vmap` rule."""
        (batched,) = in_batched
        apart = functools.partial(one_by_one, functools.partial(self, tiles=tiles))
        outs = run_batch(problem, batched, size, self, apart)
        return outs, jax.tree.map(lambda _: True, outs)


def lacks_type(device: Device | None, problem: Problem) -> str | None:
    """Why the chip cannot multiply these quantised operands, if that is so."""
    if not (device and problem.is_scaled and not problem.widens and device.lacks(problem.dtype)):
        return None
    other = "fp8_block" if device.lacks(jnp.int8) else "int8"
    return (
        f"cannot multiply {problem.dtype.name} on a {device.kind}, which lacks that type. Use "
        f"quant={other!r}, or backend='xla' to emulate it slowly."
    )


def term_by_term(run: Callable[[Problem], Results], problem: Problem) -> Results:
    """`run` on each term of a weight's gradient in turn, with the sum kept in f32 between them."""
    *earlier, last = problem.terms
    (output,), total = problem.outputs, problem.aux_inputs[0][0] if problem.aux_inputs else None

    def adding(term: Problem, dtype: jnp.dtype) -> Results:
        spec = term.spec
        one = epilogues.matmul(
            term.a,
            term.b[0],
            transpose_a=spec.transpose_a,
            accumulator=total,
            out_dtype=dtype,
            groups=term.groups,
        )
        return run(one.with_spec(precision=spec.precision))

    for term in earlier:
        (total,) = adding(term, jnp.dtype(jnp.float32))["out"]
    return adding(last, output.dtype)


def _refuse_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "A kernel cannot be differentiated again, so this backend has no second derivatives and "
        "no forward mode. Pass backend='xla' for second derivatives."
    )


def _grow(x: Array, rows: int, columns: int, lead: int = 0) -> Array:
    """Adds zeros to axis `lead` and to the last, or cuts them where the number is negative."""
    if not rows and not columns:
        return x
    edges = [(0, rows * (axis == lead), 0) for axis in range(x.ndim - 1)]
    return lax.pad(x, jnp.zeros((), x.dtype), [*edges, (0, columns, 0)])


def _pad(problem: Problem, m: int, k: int, n: int) -> Problem:
    if not problem.multiplies:
        return problem
    spec = problem.spec
    of_b = (n, k) if spec.transpose_b else (k, n)
    problem = problem.map_scales(lambda x: _grow(x, 0, m), lambda x: _grow(x, 0, n))
    a = _grow(problem.a.values, *((k, m) if spec.transpose_a else (m, k)))
    return dataclasses.replace(
        problem.with_values(a, (_grow(b, *of_b, problem.b_lead) for b in problem.b_values)),
        bias=tuple(_grow(bias.astype(jnp.float32), 0, n) for bias in problem.bias),
        aux_inputs=jax.tree.map(lambda x: _grow(x, m, n, problem.out_lead), problem.aux_inputs),
    )


@functools.lru_cache(maxsize=64)
def _refusal(backend: KernelBackend[Any], problem: Problem) -> str | None:
    # JAX's tracing context is per thread, so a new thread is free of the caller's mesh and trace.
    with ThreadPoolExecutor(max_workers=1) as thread:
        error = thread.submit(backend.try_epilogue, problem).exception()
    return None if error is None else f"{type(error).__name__}: {str(error).split('. ')[0]}"
