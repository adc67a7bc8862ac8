"""The variants of the Hopper kernel, and a few that cover every way in which they differ."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shardmap.kernels import epilogues
from shardmap.kernels.activations import Activation
from shardmap.kernels.dispatch import Dispatcher
from shardmap.kernels.fused_mlp_pallas import HopperBackend
from shardmap.kernels.groups import Groups
from shardmap.kernels.hardware import CHIPS
from shardmap.kernels.hopper.scheduler import TileScheduler
from shardmap.kernels.hopper.tiles import GpuTiles
from shardmap.kernels.outputs import Output
from shardmap.kernels.problem import Operand, Problem, Term
from shardmap.kernels.quantized import E4M3, Format
from shardmap.kernels.reductions import can_take_maxima
from shardmap.quant.operands import KINDS, Quantizer
from shardmap.quant.readers import for_readers
from shardmap.quant.recipes import RECIPES, Quant
from shardmap.tuning.eight_bit_workloads import READERS

H100 = HopperBackend(device=CHIPS["h100"].device)
OPERATIONS = {
    "gate_up": ("gate_up", "gate_up_train"),
    "gate_up_grad": ("gate_up_grad", "gate_up_grad_without_hidden"),
    "matmul": ("matmul_nn", "matmul_nt", "matmul_tn", "matmul_tt"),
    "quantize": ("rows_and_columns", "squares", "lines", "maxima"),
}


class Edge(NamedTuple):
    """The sizes of a matmul. With groups, the axis that they divide is `groups * block` long."""

    m: int
    k: int
    n: int
    groups: int
    block: int


EDGES = {
    "least": Edge(64, 64, 64, groups=1, block=64),  # Every dimension that can be 1 in a TMA is.
    "narrow": Edge(256, 64, 64, groups=2, block=256),  # Most tiles are wider than the array.
    "ragged": Edge(320, 192, 192, groups=3, block=128),  # The last tile crosses each edge.
    "whole": Edge(256, 256, 128, groups=2, block=256),  # Only whole tiles take maxima.
}


class Case(NamedTuple):
    """`extras` gives it every optional input that it takes, and a grouped matmul a second term.

    With `stored`, its weights are widened as they lie.
    """

    operation: str
    grouped: bool = False
    recipe: str | None = None
    form: str = "pair"
    extras: bool = False
    edge: str = "narrow"
    stored: bool = False


class Variant(NamedTuple):
    case: Case
    problem: Problem
    tiles: GpuTiles

    @property
    def epilogue_size(self):
        """It is unrolled, so this is most of what a compile costs."""
        problem, tiles = self.problem, self.tiles
        arrays = len(jax.tree.leaves((problem.aux_inputs, problem.result_types)))
        return tiles.rows * min(tiles.n, problem.sizes.n) * arrays

    @property
    def has_one_turn(self):
        """Whether the consumers take tiles in turn, and the second gets none."""
        return self.tiles.pingpong and TileScheduler(self.problem, self.tiles, 1).total == 1

    @property
    def traits(self):
        """The combinations that it stands for. CI compiles at least one variant with each."""
        case, problem, tiles = self
        shape, overhang = (tiles.m, tiles.n, tiles.pingpong), bool(problem.sizes.n % tiles.n)
        at_edges = {("tiles past an edge", shape, case.edge)} if overhang else set()
        if self.has_one_turn:
            return at_edges
        has_forms = bool(problem.spec.epilogue.quantized)
        has_maxima = can_take_maxima(problem, tiles)
        reductions = frozenset(
            (how.kind, how.axis)
            for _, how, *_ in problem.reductions
            if has_maxima or how.kind == "sum"
        )
        return at_edges | {
            ("recipe", case.operation, case.recipe),
            ("tiles", shape, tiles.cluster),
            ("turns", tiles.pingpong, tiles.cluster, problem.is_scaled),
            ("edge", case.edge, problem.spec.transpose_a, problem.is_scaled),
            ("extras", case.operation, case.extras, problem.is_scaled),
            ("form", case.form, case.extras),
            ("form in 8 bits", case.form, problem.is_scaled),
            ("form past an edge", case.form, overhang),
            ("maxima", case.recipe, has_maxima),
            ("reductions", reductions, tiles.pingpong),
            ("terms", len(problem.terms), problem.by_rows),
            ("widens", problem.widens and (bool(problem.scale_k),)),
            ("forms", has_forms and (case.form,)),
            ("forms and extras", has_forms and (case.extras,)),
        }


def variants(kernel, grouped, backend=H100):
    """Each case of this kernel, with all the tiles that `tune` would time for it."""
    if kernel == "quantize":  # Experts' rows have only the first.
        for case in (Case(name, grouped) for name in OPERATIONS[kernel][: 1 if grouped else None]):
            problem = _quantization(case)
            yield from (Variant(case, problem, tiles) for tiles in H100.configs(problem))
        return
    forms = ("pair",) if kernel == "matmul" else ("fused", "pair", "ungated")
    options = OPERATIONS[kernel], [grouped], (None, *RECIPES), forms, (False, True), EDGES
    for case in itertools.starmap(Case, itertools.product(*options, (False, True))):
        if case.stored and not (
            case.operation in ("gate_up", "matmul_nn") and case.recipe in ("fp8_block", "int8")
        ):
            continue
        is_whole = case.edge == "whole" and (case.stored or case.recipe == "fp8_block")
        if case.recipe and case.form == "fused" and not is_whole:
            continue  # Gate and up are then a pair.
        if case.operation == "matmul_tt" and (grouped or case.recipe):
            continue  # No layer asks for these.
        if case.operation == "gate_up_grad_without_hidden" and not (
            grouped and case.extras and case.recipe in (None, "fp8_block")
        ):
            continue  # It differs from `gate_up_grad` only where the sums follow `dpreact`.
        problem = problem_of(case)
        yield from (Variant(case, problem, tiles) for tiles in backend.configs(problem))


def covering(variants):
    """Few variants that have all the traits between them, chosen greedily and cheapest first."""
    variants = sorted(variants, key=lambda variant: variant.epilogue_size)
    traits = [variant.traits for variant in variants]
    missing, chosen = set().union(*traits), []
    while missing:
        best = max(range(len(variants)), key=lambda i: len(traits[i] & missing))
        chosen.append(variants[best])
        missing -= traits[best]
    return chosen


def problem_of(case):
    """As the kernel gets it: types alone, and in 8 bits with K last."""

    def build():
        name, problem = _in_16_bits(case)
        if case.recipe:
            quant = Quant.parse(case.recipe)
            if KINDS[name] != "dw":
                weights = tuple(_weight(quant, w, KINDS[name], problem) for w in problem.b)
                problem = dataclasses.replace(problem, b=weights)
            on_xla = Dispatcher(name="xla", device=None)
            quantizer = Quantizer(quant, jnp.dtype(jnp.bfloat16), on_xla, case.stored)
            more = ["plain"] * case.extras
            readers = {source: [*kinds, *more] for source, kinds in READERS.get(name, {}).items()}
            problem = for_readers(quantizer.problem(name, problem), readers, quant, on_gpu=True)
        return problem.map_terms(H100.as_matrices)

    return jax.eval_shape(build).abstract()


def table_of(problem):
    """Serves as both arrays of its `Groups`, with one block to a group.

    A kernel that groups rows reads only the last offset, and one that groups K only the offsets.
    """
    if not problem.groups:
        return ()
    count = problem.groups.number
    if problem.by_rows:
        return (*range(count), count * problem.block)
    return tuple(range(0, (count + 1) * problem.block, problem.block))


def _weight(quant, w, kind, problem):
    if len(problem.b_shape) == 3:
        target = quant.weight_format(w.shape[:-2] + w.shape[-1:], w.ndim - 3, w.ndim - 2, kind)
        target = target.in_blocks((*target.blocks[:-1], 1, target.blocks[-1]))
    else:
        target = quant.weight_format(w.shape, w.ndim - 2, w.ndim - 1, kind)
    return Operand.of(target.quantize(w.values))


def _quantization(case):
    def build():
        blocks = {"squares": [(128, 128)] * 2, "lines": [(1, 0), (0, 1)]}
        x = jax.lax.empty((2, 128, 256) if case.operation == "squares" else (256, 256), "bfloat16")
        outputs = [
            Output("out", x.dtype).quantized(Format(E4M3, each), transposed=number == 1)
            for number, each in enumerate(blocks.get(case.operation, [(1, 128), (128, 1)]))
        ]
        if case.operation == "maxima":
            outputs = [Output.maxima("out", axis) for axis in (1, 0)]
        given = [jnp.ones(256)] * 2 if case.operation == "lines" else []
        groups = Groups(jnp.zeros(3, jnp.int32), jnp.zeros(2, jnp.int32)) if case.grouped else None
        return epilogues.quantization(x, outputs, given, groups)

    return jax.eval_shape(build).abstract()


def _in_16_bits(case):
    """The problem, and what the passes call its result."""
    m, k, n, count, block = EDGES[case.edge]
    if case.recipe:
        k, block = k + -k % 128, max(block, 128)
    flip_a, flip_b = (case.operation.startswith("matmul") and c == "t" for c in case.operation[-2:])
    groups, of_b, of_out = None, (), ()
    if case.grouped:
        groups = Groups(jnp.zeros(count + 1, jnp.int32), jnp.zeros(count, jnp.int32))
        m, k = (m, count * block) if flip_a else (count * block, k)
        of_b, of_out = ((), (count,)) if flip_a else ((count,), ())

    def array(*shape, dtype=jnp.bfloat16):
        return jax.lax.empty(shape, dtype)

    def parts(*rows):
        if case.form == "fused":
            return (array(*rows, 2, n),)
        return (array(*rows, n),) * (2 if case.form == "pair" else 1)

    silu = Activation.parse("silu", gated=case.form != "ungated")
    if case.operation.startswith("gate_up_grad"):
        weights = array(m, dtype=jnp.float32) if groups else None
        extras = {"mask": array(m, n), "addend": array(m, n), "weights": weights}
        operands = array(m, k), array(*of_b, n, k), parts(m), silu
        how = {"groups": groups, "with_hidden": case.operation == "gate_up_grad"}
        return "dpreact", epilogues.gate_up_grad(*operands, **how, **_if(case, extras))
    if case.operation.startswith("gate_up"):
        extras = {"bias": parts(*of_b), "mask": array(m, n), "addend": parts(m)}
        how = {"groups": groups, "keep_preact": case.operation == "gate_up_train"}
        operands = array(m, k), parts(*of_b, k), silu
        return "hidden", epilogues.gate_up(*operands, **how, **_if(case, extras))
    extras = {"accumulator": array(*of_out, m, n, dtype=jnp.float32), "out_dtype": jnp.float32}
    extras |= {} if of_out else {"bias": array(*of_b, n)}
    a, b = array(*(k, m) if flip_a else (m, k)), array(*of_b, *(n, k) if flip_b else (k, n))
    how = {"groups": groups, "transpose_a": flip_a, "transpose_b": flip_b}
    if groups and not case.recipe:
        extras["more_terms"] = [Term(a, b, groups if flip_a else None)]
    name = "dw" if flip_a else "dx" if flip_b else "y"
    return name, epilogues.matmul(a, b, **how, **_if(case, extras))


def _if(case, extras):
    return extras if case.extras else {}
