"""Launches the Triton kernel: through jax-triton, Triton's own launcher, or its interpreter.

Triton is imported only once it is needed.
"""

import contextlib
import dataclasses
import importlib.util
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import buffer_callback

from .. import capabilities
from ..backend import KernelBackend, lacks_type
from ..gpu_launch import GpuLaunch
from ..hardware import CHIPS, Device
from ..problem import Problem, Written
from ..quantized import E2M1, E4M3, E8M0, SHORT_BLOCKS
from ..reductions import launched_types
from .tiles import PTX_VERSIONS, TritonTiles, candidates, fit

FRESH = tuple(f"out_{i}" for i in range(14))  # Arguments for outputs that overwrite nothing.


def has_jax_triton() -> bool:
    return importlib.util.find_spec("jax_triton") is not None


def _triton_version() -> tuple[int, ...]:
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


class Call(NamedTuple):
    """The kernel's arguments.

    Attributes:
        inputs: the first of its pointers.
        fresh: the types of the rest, which are the outputs that overwrite no input.
        written: for each array of each output, its place among all the pointers.
        constants: by name.
        programs: how many are launched.
    """

    inputs: list[jax.Array]
    fresh: list[jax.ShapeDtypeStruct]
    written: tuple[tuple[int, ...], ...]
    constants: dict[str, object]
    programs: int

    def pointers(self, arrays: Sequence[object]) -> dict[str, object]:
        """The kernel's other arguments by name, from something for each of its pointers."""
        inputs, fresh = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
        return {"inputs": tuple(inputs), **dict(itertools.zip_longest(FRESH, fresh))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TritonBackend(KernelBackend[TritonTiles]):
    """For NVIDIA GPUs from Ampere on."""

    tiles_type = TritonTiles
    usual_chip = CHIPS["h100"]
    reads_k_major = True
    quantizes = True
    dequantizes = True

    @property
    def needs(self) -> str:
        known = ", ".join(map(capabilities.dotted, PTX_VERSIONS))
        return f"an NVIDIA GPU whose compute capability is one of {known}"

    def runs_on(self, device: Device) -> bool:
        return device.sm in PTX_VERSIONS

    def rank(self, problem: Problem) -> int | None:
        """After a chip's own kernel. It gains on an A100, in groups, and in dequantising."""
        if self.device is None or self.device.platform == "tpu":
            return None
        return 1 if problem.groups or problem.dequantizes or self.device.sm == 80 else None

    def unavailable(self, problem: Problem) -> str | None:
        if why := super().unavailable(problem):
            return why
        return None if has_jax_triton() else "needs jax-triton, from shardmap's triton extra"

    def unsupported(self, problem: Problem) -> str | None:
        advice = "which is not installed. Install shardmap's triton extra, or use another backend."
        if not importlib.util.find_spec("triton"):
            return f"needs triton, {advice}"
        if problem.dequantizes and not _can_dequantize(problem):
            return (
                "cannot read weights in these blocks, types or widths. Use backend='auto' or 'xla'."
            )
        if problem.scale_k % 32 and not problem.dequantizes:
            return "scales K in multiples of 32. Use such a tile_size, or another backend."
        converted = [x.dtype for x in problem.b if problem.widens and x.dtype != E2M1]
        converted += [E4M3 for x in problem.b if x.format and x.format.scale_dtype == E4M3]
        converted += [output.format.dtype for output in problem.outputs if output.format]
        lacking = [dtype.name for dtype in converted if self.target.lacks(dtype)]
        if lacking and not lacks_type(self.target, problem):
            return f"cannot convert {lacking[0]} on this GPU. Use backend='auto' or 'xla'."
        if why := super().unsupported(problem):
            return why
        if not (self.interpret or has_jax_triton() or importlib.util.find_spec("torch")):
            return f"needs jax_triton, {advice}"
        if self.target.sm == 110 and not self.interpret and _triton_version() < (3, 7):
            return "needs Triton 3.7 on compute capability 11.0. Upgrade it, or use backend='auto'."
        return None

    def drawback(self, problem: Problem) -> str | None:
        if problem.multiplies and (problem.sizes.k % 16 or problem.sizes.n % 16):
            return "loads in vectors only where 16 divides both widths"
        return None

    def candidates(self, problem: Problem) -> list[TritonTiles]:
        return candidates(problem, self.target, self.cores)

    def fit(self, problem: Problem, tiles: TritonTiles) -> TritonTiles:
        return fit(tiles, problem, self.target, self.overlapped)

    def try_epilogue(self, problem: Problem) -> None:
        _epilogue(problem)

    def call(self, problem: Problem, tiles: TritonTiles) -> Call:
        import triton.language as tl

        spec, (m, k, n) = problem.spec, problem.sizes
        inputs, structure = jax.tree.flatten(problem)
        places, arrays = jax.tree.unflatten(structure, range(len(inputs))), list(inputs)
        overwritten = {out: aux for aux, out in problem.input_output_aliases.items()}
        written = []
        for out, types in enumerate(launched_types(problem, tiles)):
            if out in overwritten:
                written.append(places.aux_inputs[overwritten[out]])
            else:
                written.append(tuple(range(len(arrays), len(arrays) + len(types))))
                arrays += types

        def parts(
            group: Sequence[Sequence[int]], lead: int, rank: int = 2
        ) -> tuple[tuple[int, ...], ...]:
            return tuple(
                (place, part * n, math.prod(shape[lead + 1 :]), lead * math.prod(shape[1:]))
                for operand in group
                for place in operand
                for shape in [arrays[place].shape]
                for part in range(2 if len(shape) > lead + rank else 1)
            )

        def side_by_side(group: Sequence[int | None]) -> tuple[tuple[int, ...], ...]:
            """The parts of the scales that `dequantizing` lays out."""
            return tuple(
                (place, start, shape[-1], problem.b_lead * math.prod(shape[1:]))
                for place in group
                if problem.dequantizes and place is not None
                for shape in [arrays[place].shape]
                for start in range(0, shape[-1], n)
            )

        b = parts([places.b_values], problem.b_lead)
        if spec.transpose_b:  # Any gate and up are stretches of rows.
            b = tuple((place, start * k, k, of_group) for place, start, _, of_group in b)
        matrices, groups = len(problem.out_types), problem.groups.number if problem.groups else 0
        count = math.ceil(m / tiles.m) * math.ceil(n / tiles.n) * problem.out_count
        # Masked lanes form offsets too, up to a tile past each edge.
        reach = max((x.shape[0] + 256) * (math.prod(x.shape[1:]) + 256) for x in arrays)
        stored = len(spec.epilogue.stored)
        # Triton's own promotion, `max_num_imprecise_acc`, serialises the wgmma of a short K.
        has_short_sums = self.target.sm in capabilities.SHORT_FP8_SUMS and not problem.widens
        in_steps = problem.promotes_on_hopper if has_short_sums else problem.step_k > 0
        programs = min(count, self.cores) if tiles.persistent else count
        constants = {
            "M": m,
            "K": k,
            "N": n,
            "A": tuple(term.a.values for term in places.terms),
            "B": b,
            "MORE_B": tuple(term.b for term in places.more_terms),
            "BIAS": parts([places.bias], problem.b_lead, rank=1),
            "AUX_INPUTS": parts(places.aux_inputs, problem.out_lead),
            "OUTPUTS": parts(written[:stored], problem.out_lead),
            "FORMS": tuple(_forms(problem, places, written[stored:matrices])),
            "ROW_INPUTS": places.row_inputs,
            "REDUCTIONS": tuple(
                (written[matrices if how.axis else -1][0], place, how.axis, how.kind == "sum")
                for _, how, _, place in problem.reductions
            ),
            "SCALES": tuple(
                x.scales for x in (places.a, *places.b) if x.format and not problem.dequantizes
            ),
            "SCALE_K": problem.scale_k,
            "SCALE_N": problem.scale_n,
            "IN_STEPS": in_steps,
            "IMPRECISE_K": tiles.k if in_steps and self.target.sm == 89 else None,
            "SUM": getattr(tl, problem.sum_dtype.name),
            "WIDENS": problem.widens,
            "PACKED": any(x.dtype == E2M1 for x in problem.b),
            "BLOCK_SCALES": side_by_side([x.scales for x in places.b]),
            "TENSOR_SCALES": side_by_side([x.tensor_scale for x in places.b]),
            "MATRICES": problem.out_count,
            "BY_DEPTH": problem.by_contraction,
            "TABLES": tuple(places.groups or ()),
            "OFFSETS": tuple(term.groups.offsets for term in places.terms if term.groups),
            "GROUPS": groups,
            "BLOCK": problem.block,
            "IN_PLACE": bool(overwritten),
            "TRANSPOSE_A": spec.transpose_a,
            "TRANSPOSE_B": spec.transpose_b,
            "EPILOGUE": _epilogue(problem),
            "PRECISION": "ieee" if problem.needs_true_f32 else "tf32",
            "OFFSET": tl.int64 if reach >= 2**31 else tl.int32,
            "TILE_M": tiles.m,
            "TILE_N": tiles.n,
            "TILE_K": tiles.k,
            "BAND": tiles.group,
            "PROGRAMS": programs,
        }
        return Call(inputs, arrays[len(inputs) :], tuple(written), constants, programs)

    def launch(self, problem: Problem, tiles: TritonTiles) -> Written:
        call, options = self.call(problem, tiles), tiles.options(self.target)
        if not has_jax_triton():
            return _through_own_launcher(call, options)
        import jax_triton

        from ..gemm_triton import shardmap_gemm

        launch = GpuLaunch(problem, tiles)
        returned = jax_triton.triton_call(
            tuple(map(_as_read, jax.tree.leaves(launch.operands))),
            **dict.fromkeys(FRESH[len(call.fresh) :]),
            kernel=shardmap_gemm,
            out_type=launch.out_types,
            grid=(call.programs,),  # Only the first axis is not capped at 65535.
            name=problem.spec.name,
            compute_capability=self.target.sm,
            backend_options=options,
            **call.constants,
        )
        return launch.written(returned)

    def run_interpreter(self, problem: Problem, tiles: TritonTiles) -> Written:
        from ..gemm_triton import shardmap_gemm
        from ..interpret.triton_private import interpret

        call = self.call(problem, tiles)
        arrays = [np.array(_as_read(x), order="C") for x in call.inputs]
        arrays += [
            np.full(x.shape, -128 if x.dtype == np.int8 else np.nan, x.dtype) for x in call.fresh
        ]
        interpret(shardmap_gemm, call.programs, call.pointers(arrays), call.constants)
        return jax.tree.map(arrays.__getitem__, call.written)


def _can_dequantize(problem: Problem) -> bool:
    is_whole_bytes = problem.b[0].dtype != E2M1 or problem.sizes.n % 2 == 0
    return is_whole_bytes and problem.scale_k in SHORT_BLOCKS


def _as_read(x: jax.Array) -> jax.Array:
    """Triton has no e2m1 or e8m0, so it takes their bytes. On a GPU that moves no data."""
    if x.dtype not in (E2M1, E8M0):
        return x
    in_bytes = x.reshape(*x.shape[:-1], -1, 2) if x.dtype == E2M1 else x
    return jax.lax.bitcast_convert_type(in_bytes, np.uint8)


def _forms(
    problem: Problem, places: Problem, written: Sequence[Sequence[int]]
) -> Iterator[tuple[object, ...]]:
    """The kernel's FORMS, from the places of each quantised output's values and scales."""
    types, n = problem.result_types, problem.sizes.n
    pairs = itertools.batched(written, 2)
    for output, (values, scales) in zip(problem.spec.epilogue.quantized, pairs, strict=True):
        assert output.format
        given, count = places.given_for(output), problem.count(types[output.name])
        width = n * count // len(values)
        for part in range(count):
            own, start = divmod(part * n, width)
            where = values[own], scales[own] if given is None else given, start, width
            yield *where, *output.format.blocks, output.transposed, output.format.top


def _epilogue(problem: Problem) -> object:
    from .epilogue import epilogue_function

    aux_parts = tuple(map(problem.count, problem.aux_inputs)) + (1,) * len(problem.row_inputs)
    return epilogue_function(problem.spec.epilogue, problem.accumulators, aux_parts)


def _through_own_launcher(call: Call, options: dict[str, int]) -> Written:
    """Triton's launcher, on XLA's buffers and stream. It needs torch, and the host at each call."""
    import torch

    from ..gemm_triton import shardmap_gemm

    arrays: list[jax.Array | jax.ShapeDtypeStruct] = [*call.inputs, *call.fresh]
    places, structure = jax.tree.flatten(call.written)

    def launch(
        context: buffer_callback.ExecutionContext, results: Sequence[object], *inputs: object
    ) -> None:
        buffers = dict(enumerate(inputs)) | dict(zip(places, results, strict=True))
        ptrs = tuple(torch.from_dlpack(buffers[place]) for place in range(len(arrays)))
        with _on_stream(context, ptrs[0].device):
            shardmap_gemm[(call.programs,)](**call.pointers(ptrs), **call.constants, **options)

    results = buffer_callback.buffer_callback(
        launch,
        [jax.ShapeDtypeStruct(arrays[place].shape, arrays[place].dtype) for place in places],
        input_output_aliases={p: out for out, p in enumerate(places) if p < len(call.inputs)},
    )(*map(_as_read, call.inputs))
    return jax.tree.unflatten(structure, results)


@contextlib.contextmanager
def _on_stream(context: buffer_callback.ExecutionContext, device: object) -> Iterator[None]:
    import torch

    stream = torch.cuda.ExternalStream(context.stream, device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
