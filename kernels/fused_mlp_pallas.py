"""The Pallas kernels, for Hopper and for a TPU, and the backends that launch them.

Each kernel multiplies a tile, adds the bias and runs the problem's epilogue. With the epilogues of
`epilogues.py` it is `shardmap_gate_up`, `shardmap_gate_up_grad` or `shardmap_matmul`. The main
loops that feed the kernels are in `mosaic/`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from .backend import KernelBackend, Outputs, launch_in_place
from .hardware import CHIPS, Device
from .interpret import jax_private
from .mosaic import hopper, hopper_tiles, tpu, tpu_tiles
from .mosaic.hopper_tiles import CHUNK_ROWS, CONSUMERS, GpuTiles
from .mosaic.tpu_tiles import TpuTiles
from .portable import FOR_GPU, FOR_TPU, run_epilogue
from .spec import Problem, Sizes, round_up

type Ref = Any

# 65536 registers serve 3 warpgroups of 128 threads: 24 + 2 * 240 <= 512.
_PRODUCER_REGISTERS = 24
_CONSUMER_REGISTERS = 240


def hopper_kernel(loop: hopper.MainLoop) -> None:
    """One block: a producer warpgroup, and two consumers.

    The consumers either split each tile's rows, or take whole tiles in turn (ping-pong), so that
    one's epilogue hides behind the other's products.
    """
    problem, tiles = loop.problem, loop.tiles
    warpgroup, turns = lax.axis_index("warpgroup"), loop.scheduler.turns()
    teams = jnp.int32(tiles.teams)

    def produce() -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        loop.produce(turns)

    def consume() -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        team, share = lax.rem(warpgroup, teams), lax.div(warpgroup, teams)
        acc_types = [plgpu.ACC((tiles.rows, tiles.n), jnp.float32)] * problem.accumulators

        @pl.loop(jnp.int32(0), lax.div(turns - team + teams - 1, teams))
        def _(own_turn: Array) -> None:
            turn = own_turn * teams + team
            row, column = loop.scheduler.corner(turn)
            row += share * tiles.rows
            loop.prefetch_aux(warpgroup, row, column)
            multiply = functools.partial(loop.multiply, turn, share)
            epilogue(row, column, pl.run_scoped(multiply, *acc_types))

        plgpu.wait_smem_to_gmem(0)

    def epilogue(row: Array, column: Array, accumulators: Sequence[Array]) -> None:
        """A chunk at a time, which bounds its registers and shared memory."""
        chunks, width = loop.chunks(), hopper_tiles.chunk_columns(problem)
        for number, ((i, j), following) in enumerate(itertools.zip_longest(chunks, chunks[1:])):
            values = [acc[i : i + CHUNK_ROWS, j : j + width] for acc in accumulators]
            if problem.bias:
                values = [v + loop.load_bias(part, column + j) for part, v in enumerate(values)]
            aux_inputs = loop.load_aux(warpgroup)
            if following:
                loop.prefetch_aux(warpgroup, row + following[0], column + following[1])
            results = run_epilogue(FOR_GPU, problem.spec, values, aux_inputs)
            loop.store(warpgroup, number, row + i, column + j, results)

    lax.cond(warpgroup == CONSUMERS, produce, consume)


def tpu_kernel(
    loop: tpu.MainLoop, vmem: Problem, out_vmem: Sequence[Sequence[Ref]], acc_vmem: Ref = None
) -> None:
    """One step of the grid, unrolled over sub-tiles of rows.

    The compiler can then put one sub-tile's epilogue beside the next one's product. With all of K
    in the block, there is no accumulator in VMEM and no branch.
    """

    def finish() -> None:
        multiply = loop.multiplier(vmem, last=True)
        for rows in loop.sub_tiles():
            values = multiply(rows)
            if acc_vmem is not None:
                values = [v + acc_vmem[part, rows] for part, v in enumerate(values)]
            if vmem.bias:
                values = [v + b for v, b in zip(values, loop.bias.load(vmem.bias), strict=True)]
            aux_inputs = [loop.out.load(refs, rows) for refs in vmem.aux_inputs]
            results = run_epilogue(FOR_TPU, vmem.spec, values, aux_inputs)
            for refs, tiles in zip(out_vmem, results, strict=True):
                for (ref, index), tile in zip(loop.out.places(refs, rows), tiles, strict=True):
                    ref[index] = tile

    if acc_vmem is None:
        finish()
        return
    step, last = pl.program_id(2), loop.grid[2] - 1

    @pl.when(step == 0)
    def _() -> None:
        acc_vmem[...] = jnp.zeros(acc_vmem.shape, jnp.float32)

    @pl.when(step < last)
    def _() -> None:
        multiply = loop.multiplier(vmem, last=False)
        for rows in loop.sub_tiles():
            for part, term in enumerate(multiply(rows)):
                acc_vmem[part, rows] += term

    pl.when(step == last)(finish)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PallasBackend(KernelBackend):
    """A backend whose `launch` is also its interpreter, when `interpret` is set."""

    def run_interpreter(self, problem: Problem, tiles: Any) -> Any:
        try:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                outs = jax.tree.map(np.asarray, _jitted(self, tiles)(problem))
            if jax_private.gpu_race_found():
                raise RuntimeError("The Mosaic GPU interpreter found a data race.")
            return outs
        except BaseException:
            # A failed run leaves state behind that would fail the next one.
            jax_private.reset_interpreters()
            raise

    def try_epilogue(self, problem: Problem) -> None:
        device = self.target
        compiled = dataclasses.replace(self, device=device, interpret=False)
        mesh = jax.sharding.AbstractMesh((), (), abstract_device=device.abstract)
        with jax.sharding.use_abstract_mesh(mesh):
            traced = jax.jit(compiled.__call__).trace(problem)
            traced.lower(lowering_platforms=("tpu" if device.platform == "tpu" else "cuda",))


@functools.lru_cache(maxsize=256)
def _jitted(backend: PallasBackend, tiles: Any) -> Callable[..., Any]:
    return jax.jit(functools.partial(backend.launch, tiles=tiles))


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperBackend(PallasBackend):
    """Mosaic GPU on an H100 and its kin. `detect_races` is for the interpreter."""

    tiles_type = GpuTiles
    usual_chip = CHIPS["h100"]

    detect_races: bool = False

    def runs_on(self, device: Device) -> bool:
        return device.sm == 90

    def unsupported(self, problem: Problem) -> str | None:
        if problem.dtype == jnp.float32 and (self.interpret or self.device in (None, self.target)):
            return (
                "cannot compute in float32: Hopper's wgmma has no true f32. Pass "
                "dtype=jnp.bfloat16 or jnp.float16, or use backend='auto' or 'xla'."
            )
        return super().unsupported(problem)

    def padded_sizes(self, problem: Problem) -> Sizes:
        """TMA's swizzle moves whole atoms of 8 rows by 64 columns."""
        spec, (m, k, n) = problem.spec, problem.sizes
        k_is_rows = spec.transpose_a and not spec.transpose_b
        return Sizes(
            round_up(m, 64 if spec.transpose_a else 8),
            round_up(max(k, 1), 8 if k_is_rows else 64),
            round_up(n, 64),
        )

    def candidates(self, problem: Problem) -> list[GpuTiles]:
        return hopper_tiles.candidates(problem, self.cores)

    def fit(self, problem: Problem, tiles: GpuTiles) -> GpuTiles:
        return hopper_tiles.fit(tiles, problem, self.target.scratch, self.overlapped)

    def launch(self, problem: Problem, tiles: GpuTiles) -> Outputs:
        types, clustered = problem.abstract(), tiles.cluster > 1
        scheduler = hopper.TileScheduler(types, tiles, self.cores)
        overwritten = {out: aux for aux, out in problem.input_output_aliases.items()}

        def body(gmem: Problem, *fresh: Sequence[Ref], **scratch: Ref) -> None:
            outs = [refs or gmem.aux_inputs[overwritten[i]] for i, refs in enumerate(fresh)]
            hopper_kernel(hopper.MainLoop(types, tiles, scheduler, gmem, outs, **scratch))

        kernel = functools.partial(
            plgpu.kernel,
            body,
            scratch_types=hopper.scratch_types(types, tiles),
            grid=(scheduler.clusters,),
            grid_names=("cluster",),
            cluster=(tiles.cluster,) * clustered,
            cluster_names=("block",) * clustered,
            num_threads=CONSUMERS + 1,
            thread_name="warpgroup",
            kernel_name=problem.spec.name,
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=jax_private.gpu_interpreter(self.detect_races) if self.interpret else None,
        )
        # Bias is the one operand read without TMA, so a ragged tile must stay inside it.
        bias = tuple(jnp.pad(b.ravel(), (0, -problem.sizes.n % tiles.n)) for b in problem.bias)
        return launch_in_place(
            lambda operands, out_type: kernel(out_type=out_type)(operands),
            dataclasses.replace(problem, bias=bias),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuBackend(PallasBackend):
    """Mosaic on a TPU."""

    tiles_type = TpuTiles
    usual_chip = CHIPS["v5p"]

    def runs_on(self, device: Device) -> bool:
        return device.platform == "tpu"

    def reads_stacked(self, problem: Problem) -> bool:
        return tpu_tiles.is_stacked(problem)

    def candidates(self, problem: Problem) -> list[TpuTiles]:
        return tpu_tiles.candidates(_without_f16(problem.abstract()), self.target)

    def fit(self, problem: Problem, tiles: TpuTiles) -> TpuTiles:
        return tpu_tiles.fit(tiles, _without_f16(problem.abstract()), self.target)

    def __call__(self, problem: Problem, tiles: Any = None) -> Outputs:
        outs = super().__call__(_without_f16(problem), tiles)
        return jax.tree.map(lambda x: x.astype(problem.spec.out_dtype), outs)

    def launch(self, problem: Problem, tiles: TpuTiles) -> Outputs:
        loop, (m, _, n) = tpu.MainLoop(problem.abstract(), tiles), tpu_tiles.part_sizes(problem)
        problem = dataclasses.replace(problem, bias=tuple(bias[None] for bias in problem.bias))
        operands = loop.each_operand(tpu.Block.arrange, problem)
        out_types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                jax.eval_shape(loop.out.arrange, x).shape,
                x.dtype,
                manual_axis_type=jax.sharding.ManualAxisType(),
            ),
            problem.out_types,
        )
        aliases: dict[int, int] = {}
        # The interpreter pads an aliased array to whole blocks, and forgets to cut it back.
        if not (self.interpret and (m % tiles.m or n % tiles.n)):
            ins, outs = _numbered(operands).aux_inputs, _numbered(out_types)
            for aux, out in problem.input_output_aliases.items():
                aliases |= zip(ins[aux], outs[out], strict=True)
        results = pl.pallas_call(
            lambda vmem, *refs: tpu_kernel(
                loop, vmem, refs[: len(out_types)], *refs[len(out_types) :]
            ),
            out_shape=out_types,
            grid=loop.grid,
            in_specs=[loop.each_operand(tpu.Block.spec, operands)],
            out_specs=jax.tree.map(loop.out.spec, out_types),
            scratch_shapes=loop.scratch_types(),
            input_output_aliases=aliases,
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary"),
                vmem_limit_bytes=tpu_tiles.vmem_limit(self.target),
            ),
            cost_estimate=loop.cost_estimate(),
            name=problem.spec.name,
            interpret=pltpu.InterpretParams() if self.interpret else False,
        )(operands)
        return jax.tree.map(loop.out.arrange, results)


def _numbered(tree: Any) -> Any:
    """Each leaf's place among the leaves."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, range(len(leaves)))


def _without_f16(problem: Problem) -> Problem:
    """Mosaic cannot load or store f16. f32 holds every f16 value, and so every product."""

    def widen(x: Any) -> Any:
        if x.dtype != jnp.float16:
            return x
        is_type = isinstance(x, jax.ShapeDtypeStruct)
        return x.update(dtype=jnp.float32) if is_type else x.astype(jnp.float32)

    if problem.dtype == jnp.float16:
        problem = problem.with_spec(precision=lax.Precision.HIGHEST)
    if problem.spec.out_dtype == jnp.float16:
        problem = problem.with_spec(out_dtype=jnp.dtype(jnp.float32))
    return jax.tree.map(widen, problem)
