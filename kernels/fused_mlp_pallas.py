"""The Pallas kernels, for Hopper and for a TPU, and the backends that launch them.

Each kernel multiplies a tile, adds the bias and runs the problem's epilogue. With the epilogues of
`epilogues.py` it is `shardmap_gate_up`, `shardmap_gate_up_grad` or `shardmap_matmul`, and with no
matmul `shardmap_quantize`. The main loops that feed the kernels are in `hopper/` and `tpu/`.
Blackwell's kernel is with its main loop, in `blackwell/`.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from . import groups
from .backend import KernelBackend, term_by_term
from .forms import with_forms_after
from .gpu_launch import GpuLaunch
from .hardware import CHIPS, Device
from .hopper import main_loop as hopper
from .hopper import tiles as hopper_tiles
from .hopper.block import Ref
from .hopper.promote import Promoting
from .hopper.quantize import Quantizing
from .hopper.scheduler import Tile, TileScheduler
from .hopper.tiles import CHUNK_ROWS, CONSUMERS, GpuTiles
from .interpret import jax_private
from .portable import FOR_TPU, reduce_tile, run_epilogue
from .problem import Parts, Problem, Results, Sizes, Written, round_up
from .reductions import launched_types
from .tiles import Tiles
from .tpu import main_loop as tpu
from .tpu import tiles as tpu_tiles
from .tpu.tiles import TpuTiles

# A producer's and a consumer's. 65536 registers serve 3 warpgroups of 128 threads.
_REGISTERS = 40, 232
_REGISTERS_TO_TRANSPOSE = 24, 240  # With one tile for that, two results wait in registers.


def hopper_kernel(scheduler: TileScheduler, gmem: Problem, *fresh: Parts, **scratch: Ref) -> None:
    """One block: a producer warpgroup, and two consumers.

    The consumers either split each tile's rows, or take whole tiles in turn (ping-pong), so that
    one's epilogue hides behind the other's wgmmas.

    `gmem` has the operands, `fresh` the outputs that overwrite none of them, and `scratch` the
    shared memory and barriers.
    """
    loop = hopper.MainLoop.of(scheduler, gmem, fresh, **scratch)
    problem, tiles = loop.problem, loop.tiles
    warpgroup, turns = lax.axis_index("warpgroup"), loop.scheduler.turns()
    teams = jnp.int32(tiles.teams)
    of_producer, of_consumer = _REGISTERS_TO_TRANSPOSE if len(loop.tile_smem) == 1 else _REGISTERS

    def produce() -> None:
        plgpu.set_max_registers(of_producer, action="decrease")
        loop.produce(turns)

    def consume() -> None:
        plgpu.set_max_registers(of_consumer, action="increase")
        team, share = lax.rem(warpgroup, teams), lax.div(warpgroup, teams)
        acc_type = plgpu.ACC((tiles.rows, tiles.n), problem.sum_dtype)

        # Teams take turns only where every tile has as many steps.
        skipped = team * (pl.cdiv(problem.sizes.k, tiles.k) * len(problem.terms))

        @pl.loop(jnp.int32(0), lax.div(turns - team + teams - 1, teams), init_carry=skipped)
        def each_tile(own_turn: Array, first: Array) -> Array:
            turn = own_turn * teams + team
            tile = loop.scheduler.tile(turn)
            tile = tile._replace(row=tile.row + share * tiles.rows)

            @pl.when(tile.k_steps > 0 if problem.skips_empty_groups else True)
            def _() -> None:
                loop.prefetch_aux(warpgroup, tile)
                if not problem.multiplies:
                    Quantizing(loop, warpgroup, tile).operand(turn, loop.stage(first))
                elif problem.promotes_on_hopper:
                    epilogue(tile, Promoting(loop, warpgroup, turn).multiply(first, tile))
                else:
                    multiply = functools.partial(loop.multiply, turn, first, tile.k_steps, share)
                    epilogue(tile, pl.run_scoped(multiply, *[acc_type] * problem.accumulators))

            return first + teams * tile.k_steps

        plgpu.wait_smem_to_gmem(0)

    def epilogue(tile: Tile, accumulators: Sequence[Sequence[Array]]) -> None:
        def sums(i: int, j: int) -> list[Array]:
            return [acc[i // CHUNK_ROWS][:, j : j + loop.width] for acc in accumulators]

        quantizing = Quantizing(loop, warpgroup, tile)
        held = [(quantizing.hold(j, x), x) for j, x in loop.finish(warpgroup, tile, sums)]
        if held:
            quantizing.results([kept for kept, _ in held], held[0][1])

    lax.cond(warpgroup == CONSUMERS, produce, consume)


def tpu_kernel(
    loop: tpu.MainLoop,
    vmem: Problem,
    out_vmem: Sequence[Sequence[jax.Ref]],
    acc_vmem: jax.Ref | None = None,
) -> None:
    """One step of the grid, unrolled over sub-tiles of rows.

    The compiler can then put one sub-tile's epilogue beside the next one's matmul. With all of K
    in the block, there is no accumulator in VMEM and no branch.
    """
    place = loop.place(pl.program_id(0), pl.program_id(1), pl.program_id(2), *loop.tables)
    count, reductions = len(loop.problem.out_types), loop.problem.reductions
    stored_vmem, pieces_vmem = out_vmem[:count], [ref for (ref,) in out_vmem[count:]]

    def finish() -> None:
        multiply, pieces = loop.multiplier(vmem, last=True), dict[int, Array]()
        for rows in loop.sub_tiles():
            values = multiply(rows)
            if acc_vmem is not None:
                values = [v + acc_vmem[part, rows] for part, v in enumerate(values)]
            if vmem.is_scaled and not vmem.scale_k:
                values = [v * loop.scale(vmem, part, rows, 0) for part, v in enumerate(values)]
            if vmem.by_contraction:  # An empty group's one step multiplies another's rows.
                values = [jnp.where(place.is_empty, 0, v) for v in values]
            if vmem.bias:
                values = [v + b for v, b in zip(values, loop.bias.load(vmem.bias), strict=True)]
            aux_inputs = [loop.out.load(refs, rows) for refs in vmem.aux_inputs]
            aux_inputs += [[jnp.broadcast_to(r[rows], values[0].shape)] for r in vmem.row_inputs]
            finished = run_epilogue(FOR_TPU, vmem.spec.epilogue, values, aux_inputs)
            for (_, how, _, number), terms in zip(reductions, finished.terms, strict=True):
                terms, at = loop.inside_columns(terms, place), slice(number, number + 1)
                if how.axis:
                    pieces_vmem[0][rows, at] = reduce_tile(how, terms, None, keepdims=True)
                    continue
                pieces[number] = reduce_tile(how, terms, pieces.get(number), keepdims=True)
                if rows.stop == loop.tiles.m:
                    pieces_vmem[-1][at] = pieces[number]
            for refs, tiles in zip(stored_vmem, finished.stored, strict=True):
                for (ref, index), tile in zip(loop.out.places(refs, rows), tiles, strict=True):
                    ref[index] = tile

    if acc_vmem is None:
        finish()
        return

    @pl.when(place.is_first)
    def _() -> None:
        acc_vmem[...] = jnp.zeros(acc_vmem.shape, jnp.float32)

    @pl.when(~place.is_last)
    def _() -> None:
        multiply = loop.multiplier(vmem, last=False)
        for rows in loop.sub_tiles():
            for part, term in enumerate(multiply(rows)):
                acc_vmem[part, rows] += term

    pl.when(place.is_last)(finish)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PallasBackend[T: Tiles](KernelBackend[T]):
    """A backend whose `launch` is also its interpreter, when `interpret` is set."""

    def run_interpreter(self, problem: Problem, tiles: T) -> Written:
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
def _jitted(backend: PallasBackend[Any], tiles: Tiles) -> Callable[[Problem], Written]:
    return jax.jit(functools.partial(backend.launch, tiles=tiles))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicGpuBackend(PallasBackend[GpuTiles]):
    """What `pallas_gpu` is on every chip. `detect_races` is for the interpreter."""

    kernel: ClassVar[Callable[..., None]]
    warpgroups: ClassVar[int]
    tiles_type = GpuTiles
    reads_k_major = True

    detect_races: bool = False

    @property
    def needs(self) -> str:
        return "a Hopper GPU such as the H100, or a B200 or its kin"

    @abc.abstractmethod
    def scratch_types(self, problem: Problem, tiles: GpuTiles) -> dict[str, Any]: ...

    def rank(self, problem: Problem) -> int | None:
        """For groups it is asked first on any GPU, so that a plan says why it was not taken."""
        if self.device is None or self.device.platform == "tpu":
            return None
        return 0 if problem.groups or self.runs_on(self.device) else None

    def unsupported(self, problem: Problem) -> str | None:
        in_f32 = problem.multiplies and problem.dtype == jnp.float32
        if in_f32 and (self.interpret or self.device in (None, self.target)):
            return (
                "cannot compute in float32: its tensor cores have no true f32. Pass "
                "dtype=jnp.bfloat16 or jnp.float16, or use backend='auto' or 'xla'."
            )
        if problem.scale_k % 128 and not problem.is_microscaled:
            return "scales K in multiples of 128. Use such a tile_size, or another backend."
        return super().unsupported(problem)

    def padded_sizes(self, problem: Problem) -> Sizes:
        """TMA's swizzle moves whole atoms of 8 rows by 128 bytes."""
        spec, (m, k, n) = problem.spec, problem.sizes
        if not problem.multiplies:
            return problem.sizes
        if problem.is_scaled:
            return Sizes(round_up(m, 8), round_up(max(k, 1), 128), round_up(n, 64))
        k_is_rows = spec.transpose_a and not spec.transpose_b
        return Sizes(
            round_up(m, 64 if spec.transpose_a else 8),
            round_up(max(k, 1), 8 if k_is_rows else 64),
            round_up(n, 64),
        )

    def with_scales_for(self, problem: Problem, tiles: GpuTiles) -> Problem:
        """Not all reads of the scales, or of the bias, are checked. So a tile must stay inside."""
        m, _, n = problem.sizes
        to_rows = functools.partial(_lengthened, more=-m % tiles.cover)
        return problem.map_scales(to_rows, functools.partial(_lengthened, more=-n % tiles.n))

    def launch(self, problem: Problem, tiles: GpuTiles) -> Written:
        types, n = problem.abstract(), problem.sizes.n
        scheduler = TileScheduler(types, tiles, self.cores)
        problem = dataclasses.replace(
            problem, bias=tuple(_lengthened(b.ravel(), -n % tiles.n) for b in problem.bias)
        )
        launch = GpuLaunch(self.with_scales_for(problem, tiles), tiles)
        kernel = plgpu.kernel(
            functools.partial(type(self).kernel, scheduler),
            out_type=launch.out_types,
            scratch_types=self.scratch_types(types, tiles),
            grid=(scheduler.clusters,),
            grid_names=("cluster",),
            cluster=(tiles.cluster,) if tiles.cluster > 1 else (),
            cluster_names=("block",) if tiles.cluster > 1 else (),
            num_threads=self.warpgroups,
            thread_name="warpgroup",
            kernel_name=problem.spec.name,
            # The consumers would race for that scratch. With none, a use of it does not compile.
            compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
            interpret=jax_private.gpu_interpreter(self.detect_races) if self.interpret else None,
        )
        return launch.written(kernel(launch.operands))


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperBackend(MosaicGpuBackend):
    """Mosaic GPU on an H100 and its kin."""

    kernel = hopper_kernel
    warpgroups = CONSUMERS + 1
    usual_chip = CHIPS["h100"]
    quantizes = True

    def runs_on(self, device: Device) -> bool:
        return device.sm == 90

    def candidates(self, problem: Problem) -> list[GpuTiles]:
        return hopper_tiles.candidates(problem, self.cores)

    def fit(self, problem: Problem, tiles: GpuTiles) -> GpuTiles:
        return hopper_tiles.fit(tiles, problem, self.target.scratch, self.overlapped)

    def scratch_types(self, problem: Problem, tiles: GpuTiles) -> dict[str, Any]:
        return hopper.scratch_types(problem, tiles)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuBackend(PallasBackend[TpuTiles]):
    """Mosaic on a TPU."""

    tiles_type = TpuTiles
    usual_chip = CHIPS["v5p"]

    def runs_on(self, device: Device) -> bool:
        return device.platform == "tpu"

    def unsupported(self, problem: Problem) -> str | None:
        if problem.widens or not problem.multiplies:
            return f"has no kernel for {problem}, which XLA fuses on a TPU. Use backend='xla'."
        if problem.scale_k not in (0, 128):
            return "scales K in blocks of 128. Use that tile_size, or another backend."
        return super().unsupported(problem)

    def block_rows(self, rows_each: float) -> int:
        """A TPU's, also where the kernel is interpreted on another device."""
        return groups.block_rows("tpu", rows_each)

    def reads_stacked(self, problem: Problem) -> bool:
        return tpu_tiles.is_stacked(problem)

    def candidates(self, problem: Problem) -> list[TpuTiles]:
        return tpu_tiles.candidates(_without_f16(problem.abstract().unquantized()), self.target)

    def fit(self, problem: Problem, tiles: TpuTiles) -> TpuTiles:
        return tpu_tiles.fit(tiles, _without_f16(problem.abstract().unquantized()), self.target)

    def __call__(self, problem: Problem, tiles: TpuTiles | None = None) -> Results:
        if problem.spec.epilogue.quantized:
            return with_forms_after(functools.partial(self, tiles=tiles), problem)
        if problem.by_contraction and problem.more_terms:  # The grid walks one table of steps.
            return term_by_term(functools.partial(self, tiles=tiles), problem)
        outs = super().__call__(_without_f16(problem), tiles)
        return jax.tree.map(lambda x, like: x.astype(like.dtype), outs, problem.result_types)

    def launch(self, problem: Problem, tiles: TpuTiles) -> Written:
        loop, (m, _, n) = tpu.MainLoop(problem.abstract(), tiles), tpu_tiles.part_sizes(problem)
        grid, tables = loop.grid_and_tables(problem.groups)
        problem = dataclasses.replace(
            problem.map_scales(lambda x: loop.by_step(x).swapaxes(1, 2), loop.by_step),
            bias=tuple(jnp.expand_dims(bias, problem.b_lead) for bias in problem.bias),
            row_inputs=tuple(x[:, None] for x in problem.row_inputs),
            groups=None,
        )
        operands = loop.each_operand(tpu.Block.arrange, problem)
        types = launched_types(loop.problem, tiles)
        out_types = jax.tree.map(
            lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()),
            jax.eval_shape(loop.arranged, types),
        )
        aliases: dict[int, int] = {}
        # The interpreter pads an aliased array to whole blocks, and forgets to cut it back.
        if not (self.interpret and (m % tiles.m or n % tiles.n)):
            ins, outs = _numbered(operands, len(tables)).aux_inputs, _numbered(out_types)
            for aux, out in problem.input_output_aliases.items():
                aliases |= zip(ins[aux], outs[out], strict=True)

        # Cores cannot share out an axis whose length is a run-time value.
        middle: Literal["arbitrary", "parallel"] = "arbitrary" if problem.by_rows else "parallel"

        def body(*refs: Any) -> None:
            with_tables = dataclasses.replace(loop, tables=refs[: len(tables)])
            vmem, *rest = refs[len(tables) :]
            tpu_kernel(with_tables, vmem, rest[: len(types)], *rest[len(types) :])

        results = pl.pallas_call(
            body,
            out_shape=out_types,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=len(tables),
                grid=grid,
                in_specs=[loop.each_operand(loop.spec, operands)],
                out_specs=loop.out_specs(out_types),
                scratch_shapes=loop.scratch_types(),
            ),
            input_output_aliases=aliases,
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", middle, "arbitrary"),
                vmem_limit_bytes=tpu_tiles.vmem_limit(self.target),
            ),
            cost_estimate=loop.cost_estimate(),
            name=problem.spec.name,
            interpret=pltpu.InterpretParams() if self.interpret else False,
        )(*tables, operands)
        return loop.arranged(results, back=True)


def _lengthened(x: Array, more: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, more)])


def _numbered(tree: object, first: int = 0) -> Any:
    """The same tree, with each leaf's number in its place."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, range(first, first + len(leaves)))


def _without_f16(problem: Problem) -> Problem:
    """Mosaic cannot load or store f16. f32 holds every f16 value, and the product of any two."""

    def widened(dtype: jnp.dtype) -> jnp.dtype:
        return jnp.dtype(jnp.float32) if dtype == jnp.float16 else dtype

    def widen(x: Array | jax.ShapeDtypeStruct) -> Array | jax.ShapeDtypeStruct:
        if x.dtype != jnp.float16:
            return x
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(dtype=jnp.float32)
        return x.astype(jnp.float32)

    if problem.dtype == jnp.float16:
        problem = problem.with_spec(precision=lax.Precision.HIGHEST)
    outputs = (dataclasses.replace(out, dtype=widened(out.dtype)) for out in problem.outputs)
    return jax.tree.map(widen, problem.with_outputs(outputs))
