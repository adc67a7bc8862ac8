"""The Pallas kernels, for Hopper and for a TPU, and the backends that launch them.

Each kernel multiplies a tile, adds the bias and runs the problem's epilogue. With the epilogues of
`epilogues.py` it is `shardmap_gate_up`, `shardmap_gate_up_grad` or `shardmap_matmul`. The main
loops that feed the kernels are in `mosaic/`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from .backend import KernelBackend, Outputs, launch_in_place, launched_types
from .hardware import CHIPS, Device
from .interpret import jax_private
from .mosaic import hopper, hopper_tiles, tpu, tpu_tiles
from .mosaic.hopper_tiles import CHUNK_ROWS, CONSUMERS, GpuTiles
from .mosaic.tpu_tiles import TpuTiles
from .portable import FOR_GPU, FOR_TPU, reduce_tile, run_epilogue
from .spec import Problem, Sizes, round_up

type Ref = Any

# 65536 registers serve 3 warpgroups of 128 threads: 40 + 2 * 232 <= 512.
_PRODUCER_REGISTERS = 40
_CONSUMER_REGISTERS = 232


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
        acc_type = plgpu.ACC((tiles.rows, tiles.n), hopper.accumulator_type(problem))

        # Teams take turns only where every tile has as many steps.
        skipped = team * pl.cdiv(problem.sizes.k, tiles.k)

        @pl.loop(jnp.int32(0), lax.div(turns - team + teams - 1, teams), init_carry=skipped)
        def _(own_turn: Array, first: Array) -> Array:
            turn = own_turn * teams + team
            tile = loop.scheduler.tile(turn)
            tile = tile._replace(row=tile.row + share * tiles.rows)
            loop.prefetch_aux(warpgroup, tile)
            if problem.promotes_on_hopper:
                epilogue(tile, loop.multiply_and_promote(turn, first, tile, share))
            else:
                multiply = functools.partial(loop.multiply, turn, first, tile.k_steps, share)
                epilogue(tile, pl.run_scoped(multiply, *[acc_type] * problem.accumulators))
            return first + teams * tile.k_steps

        plgpu.wait_smem_to_gmem(0)

    def epilogue(tile: hopper.Tile, accumulators: Sequence[Sequence[Array]]) -> None:
        """A chunk at a time, which bounds its registers and shared memory."""
        corners, width = loop.chunks(), hopper_tiles.chunk_columns(problem)
        chunks = [tile._replace(row=tile.row + i, column=tile.column + j) for i, j in corners]
        outputs = len(problem.out_types)
        for number, ((i, j), chunk) in enumerate(zip(corners, chunks, strict=True)):
            if j == 0:
                row_inputs, pieces = loop.load_rows(chunk), dict[int, Array]()
            values = [acc[i // CHUNK_ROWS][:, j : j + width] for acc in accumulators]
            if problem.is_scaled and not problem.spec.tile_size:
                scales = (loop.load_scale(part, chunk, 0, width) for part in range(len(values)))
                values = [v.astype(jnp.float32) * s for v, s in zip(values, scales, strict=True)]
            if problem.bias:
                values = [v + loop.load_bias(part, chunk) for part, v in enumerate(values)]
            aux_inputs = loop.load_aux(warpgroup)
            if number + 1 < len(chunks):
                loop.prefetch_aux(warpgroup, chunks[number + 1])
            results = run_epilogue(FOR_GPU, problem.spec, values, aux_inputs + row_inputs)
            loop.store(warpgroup, number, chunk, results[:outputs])
            reduced = zip(problem.reductions, jax.tree.leaves(results[outputs:]), strict=True)
            for (how, place), terms in reduced:
                piece = reduce_tile(how, terms, pieces.get(place) if how.axis else None)
                if how.axis:
                    pieces[place] = piece
                if not how.axis or j + width == tiles.n:
                    loop.store_piece(chunk, how.axis, place, piece)

    lax.cond(warpgroup == CONSUMERS, produce, consume)


def tpu_kernel(
    loop: tpu.MainLoop, vmem: Problem, out_vmem: Sequence[Sequence[Ref]], acc_vmem: Ref = None
) -> None:
    """One step of the grid, unrolled over sub-tiles of rows.

    The compiler can then put one sub-tile's epilogue beside the next one's product. With all of K
    in the block, there is no accumulator in VMEM and no branch.
    """
    place = loop.place(*map(pl.program_id, range(3)), *loop.tables)
    outputs = len(loop.problem.out_types)

    def finish() -> None:
        multiply, pieces = loop.multiplier(vmem, last=True), dict[int, Array]()
        for rows in loop.sub_tiles():
            values = multiply(rows)
            if acc_vmem is not None:
                values = [v + acc_vmem[part, rows] for part, v in enumerate(values)]
            if vmem.is_scaled and not vmem.spec.tile_size:
                values = [v * loop.scale(vmem, part, rows, 0) for part, v in enumerate(values)]
            if vmem.by_contraction:  # An empty group's one step multiplies another's rows.
                values = [jnp.where(place.is_empty, 0, v) for v in values]
            if vmem.bias:
                values = [v + b for v, b in zip(values, loop.bias.load(vmem.bias), strict=True)]
            aux_inputs = [loop.out.load(refs, rows) for refs in vmem.aux_inputs]
            aux_inputs += [[jnp.broadcast_to(r[rows], values[0].shape)] for r in vmem.row_inputs]
            results = run_epilogue(FOR_TPU, vmem.spec, values, aux_inputs)
            reduced = zip(loop.problem.reductions, jax.tree.leaves(results[outputs:]), strict=True)
            for (how, number), terms in reduced:
                terms, at = loop.inside_columns(terms, place), slice(number, number + 1)
                if how.axis:
                    out_vmem[outputs][0][rows, at] = reduce_tile(how, terms, None, keepdims=True)
                    continue
                pieces[number] = reduce_tile(how, terms, pieces.get(number), keepdims=True)
                if rows.stop == loop.tiles.m:
                    out_vmem[-1][0][at] = pieces[number]
            for refs, tiles in zip(out_vmem[:outputs], results, strict=False):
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
    reads_k_major = True

    detect_races: bool = False

    def runs_on(self, device: Device) -> bool:
        return device.sm == 90

    def unsupported(self, problem: Problem) -> str | None:
        if problem.dtype == jnp.float32 and (self.interpret or self.device in (None, self.target)):
            return (
                "cannot compute in float32: Hopper's wgmma has no true f32. Pass "
                "dtype=jnp.bfloat16 or jnp.float16, or use backend='auto' or 'xla'."
            )
        if problem.spec.tile_size % 128:
            return "scales K in multiples of 128. Use such a tile_size, or another backend."
        return super().unsupported(problem)

    def padded_sizes(self, problem: Problem) -> Sizes:
        """TMA's swizzle moves whole atoms of 8 rows by 128 bytes."""
        spec, (m, k, n) = problem.spec, problem.sizes
        if problem.is_scaled:
            return Sizes(round_up(m, 8), round_up(max(k, 1), 128), round_up(n, 64))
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
            on_device = dataclasses.replace(scheduler, groups_gmem=gmem.groups)
            hopper_kernel(hopper.MainLoop(types, tiles, on_device, gmem, outs, **scratch))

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
        # These are read without TMA, so a ragged tile must stay inside them.
        (m, _, n), bias = problem.sizes, tuple(b.ravel() for b in problem.bias)
        bias, b_scales = _lengthened((bias, problem.b_scales), -n % tiles.n)
        a_scale = _lengthened(problem.a_scale, -m % tiles.cover)
        return launch_in_place(
            lambda operands, out_type: kernel(out_type=out_type)(operands),
            dataclasses.replace(problem, bias=bias, a_scale=a_scale, b_scales=b_scales),
            tiles,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuBackend(PallasBackend):
    """Mosaic on a TPU."""

    tiles_type = TpuTiles
    usual_chip = CHIPS["v5p"]

    def runs_on(self, device: Device) -> bool:
        return device.platform == "tpu"

    def unsupported(self, problem: Problem) -> str | None:
        if problem.spec.tile_size not in (0, 128):
            return "scales K in blocks of 128. Use that tile_size, or another backend."
        return super().unsupported(problem)

    def reads_stacked(self, problem: Problem) -> bool:
        return tpu_tiles.is_stacked(problem)

    def candidates(self, problem: Problem) -> list[TpuTiles]:
        return tpu_tiles.candidates(_without_f16(problem.abstract()), self.target)

    def fit(self, problem: Problem, tiles: TpuTiles) -> TpuTiles:
        return tpu_tiles.fit(tiles, _without_f16(problem.abstract()), self.target)

    def __call__(self, problem: Problem, tiles: Any = None) -> Outputs:
        outs = super().__call__(_without_f16(problem), tiles)
        return jax.tree.map(lambda x, like: x.astype(like.dtype), outs, problem.all_out_types())

    def launch(self, problem: Problem, tiles: TpuTiles) -> Outputs:
        loop, (m, _, n) = tpu.MainLoop(problem.abstract(), tiles), tpu_tiles.part_sizes(problem)
        grid, tables = loop.grid_and_tables(problem.groups)
        problem = dataclasses.replace(
            problem,
            bias=tuple(jnp.expand_dims(bias, int(problem.by_rows)) for bias in problem.bias),
            row_inputs=tuple(x[:, None] for x in problem.row_inputs),
            groups=None,
            a_scale=jax.tree.map(lambda x: loop.by_step(x).swapaxes(1, 2), problem.a_scale),
            b_scales=tuple(map(loop.by_step, problem.b_scales)),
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
            ins, outs = _numbered((tables, operands))[1].aux_inputs, _numbered(out_types)
            for aux, out in problem.input_output_aliases.items():
                aliases |= zip(ins[aux], outs[out], strict=True)

        # Cores cannot share out an axis whose length is a run-time value.
        middle: Any = "arbitrary" if problem.by_rows else "parallel"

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
                out_specs=loop.each_output(loop.spec, out_types),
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


def _lengthened[T](arrays: T, more: int) -> T:
    return jax.tree.map(lambda x: jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, more)]), arrays)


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
