"""Launches the Triton kernel: through jax-triton, Triton's own launcher, or its interpreter.

Triton is imported only once a kernel is built.
"""

import contextlib
import dataclasses
import importlib.util
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import buffer_callback

from ..backend import KernelBackend, Outputs, launch_in_place, launched_types, needs_true_f32
from ..hardware import CHIPS, Device
from ..spec import Problem
from .tiles import TritonTiles, candidates, fit

FRESH = tuple(f"out_{i}" for i in range(5))  # Arguments for outputs that overwrite nothing.


def has_jax_triton() -> bool:
    return importlib.util.find_spec("jax_triton") is not None


class Call(NamedTuple):
    """The kernel's arguments.

    Attributes:
        inputs: the first of its pointers.
        fresh: the types of the rest, which are the outputs that overwrite no input.
        written: for each array of each output, its place among all the pointers.
        constants: by name.
    """

    inputs: list[Any]
    fresh: list[jax.ShapeDtypeStruct]
    written: tuple[tuple[int, ...], ...]
    constants: dict[str, Any]

    def pointers(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The kernel's other arguments by name, from something for each of its pointers."""
        inputs, fresh = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
        return {"inputs": tuple(inputs)} | dict(itertools.zip_longest(FRESH, fresh))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TritonBackend(KernelBackend):
    """For NVIDIA GPUs from Ampere on."""

    tiles_type = TritonTiles
    usual_chip = CHIPS["h100"]
    reads_k_major = True

    def runs_on(self, device: Device) -> bool:
        return device.is_ampere_or_later

    def unsupported(self, problem: Problem) -> str | None:
        advice = "which is not installed. Install shardmap's triton extra, or use another backend."
        if not importlib.util.find_spec("triton"):
            return f"needs triton, {advice}"
        if problem.spec.tile_size % 32:
            return "scales K in multiples of 32. Use such a tile_size, or another backend."
        if why := super().unsupported(problem):
            return why
        if not (self.interpret or has_jax_triton() or importlib.util.find_spec("torch")):
            return f"needs jax_triton, {advice}"
        return None

    def drawback(self, problem: Problem) -> str | None:
        if problem.sizes.k % 16 or problem.sizes.n % 16:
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

        def parts(group: Sequence[Sequence[int]], lead: int, rank: int = 2) -> tuple[Any, ...]:
            return tuple(
                (place, part * n, math.prod(shape[lead + 1 :]), lead * math.prod(shape[1:]))
                for operand in group
                for place in operand
                for shape in [arrays[place].shape]
                for part in range(1 + (len(shape) > lead + rank))
            )

        matrices, groups = len(problem.out_types), problem.groups.number if problem.groups else 0
        count = math.ceil(m / tiles.m) * math.ceil(n / tiles.n)
        count *= groups if problem.by_contraction else 1
        # Masked lanes form offsets too, up to a tile past each edge.
        reach = max((x.shape[0] + 256) * (math.prod(x.shape[1:]) + 256) for x in arrays)
        # Triton's own promotion, `max_num_imprecise_acc`, serialises the wgmma of a short K.
        in_steps = problem.promotes_on_hopper if self.target.sm == 90 else problem.sums_in_steps
        constants = {
            "M": m,
            "K": k,
            "N": n,
            "B": parts([places.b], problem.by_rows),
            "BIAS": parts([places.bias], problem.by_rows, rank=1),
            "AUX_INPUTS": parts(places.aux_inputs, problem.by_contraction),
            "OUTPUTS": parts(written[:matrices], problem.by_contraction),
            "ROW_INPUTS": places.row_inputs,
            "REDUCTIONS": tuple(
                (written[matrices if how.axis else -1][0], number, how.axis, how.kind == "sum")
                for how, number in problem.reductions
            ),
            "SCALES": tuple(jax.tree.leaves((places.a_scale, places.b_scales))),
            "SCALE_K": spec.tile_size,
            "SCALE_N": spec.columns_a_scale,
            "IN_STEPS": in_steps,
            "SUM": tl.int32 if problem.dtype == np.int8 else tl.float32,
            "BY_DEPTH": problem.by_contraction,
            "TABLES": tuple(places.groups or ()),
            "GROUPS": groups,
            "BLOCK": problem.block,
            "IN_PLACE": bool(overwritten),
            "TRANSPOSE_A": spec.transpose_a,
            "TRANSPOSE_B": spec.transpose_b,
            "EPILOGUE": _epilogue(problem),
            "PRECISION": "ieee" if needs_true_f32(problem) else "tf32",
            "OFFSET": tl.int64 if reach >= 2**31 else tl.int32,
            "TILE_M": tiles.m,
            "TILE_N": tiles.n,
            "TILE_K": tiles.k,
            "BAND": tiles.group,
            "PROGRAMS": min(count, self.cores) if tiles.persistent else count,
        }
        return Call(inputs, arrays[len(inputs) :], tuple(written), constants)

    def launch(self, problem: Problem, tiles: TritonTiles) -> Outputs:
        call, options = self.call(problem, tiles), tiles.options(self.target)
        if not has_jax_triton():
            return _through_own_launcher(call, options)
        import jax_triton

        from ..gemm_triton import shardmap_gemm

        def kernel(operands: Problem, out_types: Any) -> Any:
            return jax_triton.triton_call(
                tuple(jax.tree.leaves(operands)),
                **dict.fromkeys(FRESH[len(call.fresh) :]),
                kernel=shardmap_gemm,
                out_type=out_types,
                grid=(call.constants["PROGRAMS"],),  # Only the first axis is not capped at 65535.
                name=problem.spec.name,
                compute_capability=self.target.sm,  # With None, jax-triton asks the local GPU.
                backend_options=options,
                **call.constants,
            )

        return launch_in_place(kernel, problem, tiles)

    def run_interpreter(self, problem: Problem, tiles: TritonTiles) -> Any:
        from ..gemm_triton import shardmap_gemm
        from ..interpret.triton_private import interpret

        call = self.call(problem, tiles)
        arrays = [np.array(x, order="C") for x in call.inputs]
        arrays += [np.full(x.shape, np.nan, x.dtype) for x in call.fresh]
        interpret(shardmap_gemm, call.constants["PROGRAMS"], call.pointers(arrays), call.constants)
        return jax.tree.map(arrays.__getitem__, call.written)


def _epilogue(problem: Problem) -> Any:
    from .epilogue import epilogue_function

    aux_parts = tuple(map(problem.count, problem.aux_inputs)) + (1,) * len(problem.row_inputs)
    return epilogue_function(problem.spec, problem.accumulators, aux_parts)


def _through_own_launcher(call: Call, options: dict[str, int]) -> Outputs:
    """Triton's launcher, on XLA's buffers and stream. It needs torch, and the host at each call."""
    import torch

    from ..gemm_triton import shardmap_gemm

    arrays: list[Any] = [*call.inputs, *call.fresh]
    places, structure = jax.tree.flatten(call.written)

    def launch(context: Any, results: Sequence[Any], *inputs: Any) -> None:
        buffers = dict(enumerate(inputs)) | dict(zip(places, results, strict=True))
        ptrs = tuple(torch.from_dlpack(buffers[place]) for place in range(len(arrays)))
        with _on_stream(context, ptrs[0].device):
            shardmap_gemm[(call.constants["PROGRAMS"],)](
                **call.pointers(ptrs), **call.constants, **options
            )

    results = buffer_callback.buffer_callback(
        launch,
        [jax.ShapeDtypeStruct(arrays[place].shape, arrays[place].dtype) for place in places],
        input_output_aliases={p: out for out, p in enumerate(places) if p < len(call.inputs)},
    )(*call.inputs)
    return jax.tree.unflatten(structure, results)


@contextlib.contextmanager
def _on_stream(context: Any, device: Any) -> Iterator[None]:
    import torch

    stream = torch.cuda.ExternalStream(context.stream, device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
