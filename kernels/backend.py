"""What a backend is, and what the kernel backends share: shapes, `vmap` and the interpreter."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from .hardware import Chip, Device
from .interpret.host import on_host
from .quantized import maxima
from .spec import Parts, Problem, Sizes, round_up
from .varying import call_as_invarying, vary, varying_axes

type Outputs = tuple[Parts, ...]

INTERPRETED_CORES = 2  # Few, so that each block walks several tiles, as on a GPU.


class UnsupportedError(ValueError):
    """A backend, or its tiles, cannot run a problem. `auto` then takes another."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend(abc.ABC):
    """Runs problems on one kind of device.

    Attributes:
        device: None where an abstract mesh names no chip.
        interpret: run kernels on the CPU.
        overlapped: collectives may run beside its kernels, and need some of the chip to do so.
    """

    tiles_type: ClassVar[type | None] = None

    device: Device | None
    interpret: bool = False
    overlapped: bool = False

    def unsupported(self, problem: Problem) -> str | None:
        """Why this backend cannot run `problem`, and what to do about that. None if it can."""
        return None

    def drawback(self, problem: Problem) -> str | None:
        """Why it would run `problem` slowly, if it would."""
        return None

    def configs(self, problem: Problem) -> list[Any]:
        """Tiles that fit, best first. They depend on shapes alone, so every host has the same."""
        return [None]

    def fit(self, problem: Problem, tiles: Any) -> Any:
        """`tiles` as they would be launched. Raises `UnsupportedError` if they do not fit."""
        return tiles

    @abc.abstractmethod
    def __call__(self, problem: Problem, tiles: Any = None) -> Outputs:
        """Runs `problem` with these tiles, or with the first of `configs`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelBackend(Backend):
    """A backend whose `launch` sees only matrices, and gate and up as they are stored."""

    usual_chip: ClassVar[Chip]  # What the interpreter stands in for.
    reads_k_major: ClassVar[bool] = False  # Whether 8-bit operands must have K last.

    @abc.abstractmethod
    def runs_on(self, device: Device) -> bool: ...

    @abc.abstractmethod
    def candidates(self, problem: Problem) -> list[Any]:
        """Tiles that are worth timing, best first, whether or not they fit."""

    @abc.abstractmethod
    def launch(self, problem: Problem, tiles: Any) -> Outputs:
        """Calls the kernel, whose outputs have `launched_types`."""

    @abc.abstractmethod
    def run_interpreter(self, problem: Problem, tiles: Any) -> Any:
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
        own = self.device and self.runs_on(self.device)
        return self.device if self.device and own else self.usual_chip.device

    @property
    def cores(self) -> int:
        chip = self.target.chip or self.usual_chip
        return INTERPRETED_CORES if self.interpret else self.target.cores or chip.cores

    def unsupported(self, problem: Problem) -> str | None:
        if self.device and not self.interpret and not self.runs_on(self.device):
            return (
                f"needs a chip such as the {self.usual_chip.kind}, but the device is "
                f"{self.device.kind!r}. Pass interpret=True to run its kernels on the CPU, or use "
                "backend='auto'."
            )
        if any(map(export.is_symbolic_dim, problem.sizes)):
            return "cannot tile a symbolic size. Fix the size, or use backend='auto' or 'xla'."
        chip = self.device.chip if self.device and self.runs_on(self.device) else None
        if why := lacks_type(chip, problem):
            return why
        activation = problem.spec.epilogue.activation
        if activation and not activation.is_named and (why := _refusal(self, problem.abstract())):
            return (
                f"cannot compile this activation: {why}. Write it with other operations, or use "
                "backend='auto' or 'xla'."
            )
        return None

    def drawback(self, problem: Problem) -> str | None:
        if (padded := self.padded_sizes(problem)) != problem.sizes:
            return f"would copy its operands to pad them to {'x'.join(map(str, padded))}"
        return None

    def configs(self, problem: Problem) -> list[Any]:
        found = []
        for tiles in self.candidates(problem):
            try:
                found.append(self.fit(problem, tiles))
            except UnsupportedError:
                continue
        return list(dict.fromkeys(found))

    def __call__(self, problem: Problem, tiles: Any = None) -> Outputs:
        run = jax.custom_batching.custom_vmap(lambda matrices: self._run(matrices, tiles))
        run.def_vmap(functools.partial(self._batched, tiles))
        guarded = jax.custom_jvp(lambda matrices: run(matrices))
        guarded.defjvp(_refuse_derivative)
        outs = guarded(self.as_matrices(problem))
        return jax.tree.map(
            lambda out, like: out.reshape(like.shape), outs, problem.all_out_types()
        )

    def as_matrices(self, problem: Problem) -> Problem:
        """Joins the axes of a plain matmul's M, K and N. On a GPU that moves no data."""
        if problem.is_scaled:
            return problem.k_major() if self.reads_k_major else problem
        if problem.is_fused or self.reads_stacked(problem):
            return problem
        spec, (m, k, n) = problem.spec, problem.sizes
        of_b = problem.b[0].shape[: problem.by_rows]
        of_out = problem.out_types[0][0].shape[: problem.by_contraction]
        return dataclasses.replace(
            problem.with_spec(contract=1),
            a=problem.a.reshape((k, m) if spec.transpose_a else (m, k)),
            b=(problem.b[0].reshape(of_b + ((n, k) if spec.transpose_b else (k, n))),),
            bias=jax.tree.map(lambda x: x.reshape(*of_b, n), problem.bias),
            aux_inputs=jax.tree.map(lambda x: x.reshape(*of_out, m, n), problem.aux_inputs),
        )

    def _run(self, problem: Problem, tiles: Any) -> Outputs:
        axes, (m, k, n) = varying_axes(problem), problem.sizes
        if m == 0 or n == 0:
            return vary(jax.tree.map(jnp.zeros_like, problem.all_out_types()), axes)
        sizes = self.padded_sizes(problem)
        padded = _pad(vary(problem, axes), sizes.m - m, max(sizes.k, 1) - k, sizes.n - n)
        tiles = self.fit(padded, tiles) if tiles else self.configs(padded)[0]
        pieces = tiles.piece_rows, tiles.n
        # Maxima would count what lies past an edge, and a kernel's piece cannot be cut in two.
        if any(
            how.kind == "max" and (m % tiles.m or n % tiles.n or how.span % pieces[how.axis])
            for how, _ in problem.reductions
        ):
            return with_maxima_after(functools.partial(self._run, tiles=tiles), problem)
        if self.interpret:
            interpret = functools.partial(self.run_interpreter, tiles=tiles)
            outs = on_host(interpret, padded, launched_types(padded, tiles))
        else:
            outs = call_as_invarying(functools.partial(self.launch, tiles=tiles), padded)
        outs, count = vary(outs, axes), len(problem.out_types)
        cut = functools.partial(
            _grow, rows=m - sizes.m, columns=n - sizes.n, lead=problem.by_contraction
        )
        return jax.tree.map(cut, outs[:count]) + _join_pieces(problem, pieces, outs[count:])

    def _batched(
        self, tiles: Any, size: int, in_batched: Sequence[Problem], problem: Problem
    ) -> tuple[Outputs, Any]:
        """The `vmap` rule. It adds no launch grid axis, since CUDA caps those at 65535."""
        (batched,) = in_batched
        pairs = zip(jax.tree.leaves(problem), jax.tree.leaves(batched), strict=True)
        split = (jax.typeof(x).sharding.spec[0] for x, has_batch in pairs if has_batch)
        if axes := next(filter(None, split), None):
            # The batch is split over Explicit mesh axes, and a kernel needs those manual too.
            names = axes if isinstance(axes, tuple) else (axes,)
            local = size // math.prod(jax.sharding.get_abstract_mesh().shape[n] for n in names)
            outs = jax.shard_map(
                lambda problem: self._batched(tiles, local, in_batched, problem)[0],
                in_specs=(jax.tree.map(lambda has: jax.P(axes) if has else jax.P(), batched),),
                out_specs=jax.P(axes),
                axis_names=set(names),
                check_vma=False,
            )(problem)
            outs = vary(outs, varying_axes(problem))
        elif any(
            (*batched.b, *batched.bias, problem.spec.transpose_a, problem.groups, problem.is_scaled)
        ):

            def one(index: Array) -> Outputs:
                item = jax.tree.map(lambda x, has: x[index] if has else x, problem, batched)
                return self(item, tiles)

            outs = lax.map(one, jnp.arange(size))
        else:
            # The batch shares b, so it is more rows of one product, with tiles to suit.
            a, aux_inputs = jax.tree.map(
                lambda x, has: lax.collapse(x if has else lax.broadcast(x, (size,)), 0, 2),
                (problem.a, problem.aux_inputs),
                (batched.a, batched.aux_inputs),
            )
            rows = problem.a.shape[int(batched.a)]
            outs = self(dataclasses.replace(problem, a=a, aux_inputs=aux_inputs))
            outs = jax.tree.map(lambda x: x.reshape(size, rows, *x.shape[1:]), outs)
        return outs, jax.tree.map(lambda _: True, outs)


def lacks_type(chip: Chip | None, problem: Problem) -> str | None:
    """Why the chip cannot multiply these 8-bit operands, if that is so."""
    if not (chip and problem.is_scaled) or chip.rate(problem.dtype):
        return None
    other = "int8" if chip.rate(jnp.int8) else "fp8"
    return (
        f"cannot multiply {problem.dtype.name} on a {chip.kind}, which lacks that type. Use "
        f"quant={other!r}, or backend='xla' to emulate it slowly."
    )


def with_maxima_after(run: Callable[[Problem], Outputs], problem: Problem) -> Outputs:
    """`run` without the maxima, which are then read from its outputs."""
    outputs = problem.spec.epilogue.outputs
    outs = run(problem.with_outputs(output for output in outputs if not output.is_maxima))
    stored = {output.name: parts for output, parts in zip(outputs, outs, strict=False)}
    rows = problem.groups.offsets[-1] if problem.groups else None
    return outs + tuple(
        tuple(maxima(x, output.reduction.blocks, rows) for x in stored[output.name])
        for output in outputs
        if output.reduction and output.is_maxima
    )


def launched_types(problem: Problem, tiles: Any) -> Any:
    """The outputs that are not reduced, then each tile's piece of those that are.

    Reductions over columns are one `[number, pieces, M]`, and then those over rows one
    `[number, pieces, N]`. Both have room for whole tiles.
    """
    (m, _, n), axes = problem.sizes, [how.axis for how, _ in problem.reductions]
    m, n = round_up(m, tiles.cover), round_up(n, tiles.n)
    shapes = (axes.count(1), n // tiles.n, m), (axes.count(0), m // tiles.piece_rows, n)
    pieces = ((jax.ShapeDtypeStruct(shape, jnp.float32),) for shape in shapes if shape[0])
    return (*problem.out_types, *pieces)


def _join_pieces(problem: Problem, pieces: tuple[int, int], arrays: Outputs) -> Outputs:
    m, found, stored = problem.sizes.m, [], jnp.finfo(problem.spec.out_dtype)
    for how, number in problem.reductions:
        x = arrays[0][0][number, :, :m].T if how.axis else arrays[-1][0][number, : m // pieces[0]]
        if how.kind == "sum":
            found.append(x.sum(1))
            continue
        rows = (
            problem.groups.offsets[-1] // (1 if how.axis else pieces[0]) if problem.groups else None
        )
        largest = maxima(x, how._replace(span=how.span // pieces[how.axis]).blocks, rows)
        found.append(lax.reduce_precision(largest, stored.nexp, stored.nmant))
    like = problem.all_out_types()[len(problem.out_types) :]
    return jax.tree.unflatten(jax.tree.structure(like), found)


def launch_in_place(kernel: Callable[[Problem, Any], Any], problem: Problem, tiles: Any) -> Outputs:
    """Runs a GPU's `kernel(operands, out_types)`, whose operands are refs where it overwrites them.

    An output that overwrites an input has no entry in `out_types`, and none in what `kernel`
    returns. `[rows, 2, columns]` becomes `[rows, 2 * columns]`, which on a GPU moves no data.
    """

    def side_by_side(arrays: Any, rank: int = 3) -> Any:
        stacked = rank if problem.is_fused else None
        return jax.tree.map(lambda x: lax.collapse(x, -2) if x.ndim == stacked else x, arrays)

    aliases, types = problem.input_output_aliases, launched_types(problem, tiles)
    operands = dataclasses.replace(problem, b=side_by_side(problem.b, 3 + problem.by_rows))
    aux_inputs = list(side_by_side(problem.aux_inputs))
    count = len(problem.out_types)
    out_types = [*jax.eval_shape(side_by_side, types[:count]), *types[count:]]
    for aux, out in aliases.items():
        aux_inputs[aux], out_types[out] = tuple(map(jax.new_ref, aux_inputs[aux])), ()
    outs = list(kernel(dataclasses.replace(operands, aux_inputs=tuple(aux_inputs)), out_types))
    for aux, out in aliases.items():
        outs[out] = tuple(map(jax.freeze, aux_inputs[aux]))
    return jax.tree.map(lambda x, like: x.reshape(like.shape), tuple(outs), types)


def needs_true_f32(problem: Problem) -> bool:
    """Whether its precision forbids rounding f32 operands, as `jax.lax.dot` does by default."""
    precision = problem.spec.precision
    each = precision if isinstance(precision, tuple | list) else (precision,)
    fastest = (None, lax.Precision.DEFAULT, "default", "bfloat16", "fastest")
    return problem.dtype == jnp.float32 and not all(p in fastest for p in each)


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
    spec = problem.spec
    of_b = (n, k) if spec.transpose_b else (k, n)
    return dataclasses.replace(
        problem,
        a_scale=jax.tree.map(lambda x: _grow(x, 0, m), problem.a_scale),
        b_scales=tuple(_grow(x, 0, n) for x in problem.b_scales),
        a=_grow(problem.a, *((k, m) if spec.transpose_a else (m, k))),
        b=tuple(_grow(b, *of_b, problem.by_rows) for b in problem.b),
        bias=tuple(_grow(bias.astype(jnp.float32), 0, n) for bias in problem.bias),
        aux_inputs=jax.tree.map(
            lambda x: _grow(x, m, n, problem.by_contraction), problem.aux_inputs
        ),
    )


def check_blocks(problem: Problem, tiles: Any, rows: int) -> None:
    """Refuses tiles that would span two groups. `rows` is how many share one `b`."""
    side, size = ("k", tiles.k) if problem.by_contraction else ("m", rows)
    if problem.block % size:
        raise UnsupportedError(
            f"{tiles} would span two groups in {problem}, which start at multiples of "
            f"{problem.block}. Use a smaller {side}."
        )


@functools.lru_cache(maxsize=64)
def _refusal(backend: KernelBackend, problem: Problem) -> str | None:
    # JAX's tracing context is per thread, so a new thread is free of the caller's mesh and trace.
    with ThreadPoolExecutor(max_workers=1) as thread:
        error = thread.submit(backend.try_epilogue, problem).exception()
    return None if error is None else f"{type(error).__name__}: {str(error).split('. ')[0]}"
