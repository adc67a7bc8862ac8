"""One call of `mlp`, `gemm` or `moe`: how its arguments are prepared, and its passes' steps."""

import dataclasses
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .arguments.backends import dispatcher_for
from .arguments.checks import Weight
from .arguments.gemm import GemmArrays
from .arguments.missing_specs import is_left_to_xla
from .arguments.mlp import LayerArrays, MlpArrays
from .arguments.moe import MoeArrays
from .arguments.options import MoeOptions, Options
from .arguments.parameters import fit_plan
from .comm import meshes
from .comm.collectives import reshard
from .comm.qwix_private import shielded
from .comm.recording import record
from .kernels.activations import Activation, ActivationLike
from .kernels.dispatch import Dispatcher
from .kernels.problem import FLOATS, Problem, Results
from .kernels.quantized import INT8, Quantized
from .quant.experts import UsedRows
from .quant.frozen import guard_stored_weights
from .quant.operands import Quantizer
from .quant.qwix_rules import under_qwix
from .quant.readers import Readers
from .quant.recipes import Kind, Quant
from .quant.weights import Shard, quantize_shards
from .sharding.layouts import MeshSizes, replicate_where_indivisible
from .sharding.moe_planner import MoePlan
from .sharding.planner import GemmPlan, MlpPlan, OperandPlan
from .sharding.resharding import Resharding
from .specs import AnySpecs, GemmSpecs, MlpSpecs, MoeSpecs

type Arrays = MlpArrays | GemmArrays | MoeArrays


class Multiplied(NamedTuple):
    """One matmul, under the name of its result."""

    array: str
    problem: Problem


@dataclasses.dataclass(frozen=True)
class Call[Specs, Plan]:
    """All that a call's program depends on, beside its arrays' types. It is static under `jit`."""

    mesh: meshes.AnyMesh
    specs: Specs
    plan: Plan
    options: Options
    dispatcher: Dispatcher
    activation: Activation
    scale_block: int = 0  # A weight with scales can be cut at multiples of this. 0: it has none.
    reads_stored: bool = False  # Whether a weight is stored in 8 bits.
    left_to_xla: bool = False  # Whether it has no specs, and runs as plain JAX on Auto axes.
    modelled: bool = True  # Whether its sizes are real, so that the cost model applies.

    @property
    def dtype(self) -> jnp.dtype:
        """Operands are sent and multiplied in this type."""
        return jnp.dtype(self.options.dtype)

    @property
    def reduce_dtype(self) -> jnp.dtype:
        """Results are sent in this type."""
        return jnp.dtype(self.options.reduce_dtype)

    @property
    def quant(self) -> Quant:
        return Quant.parse(self.options.quant)

    @property
    def expert_options(self) -> MoeOptions:
        assert isinstance(self.options, MoeOptions)
        return self.options

    @property
    def platform(self) -> str | None:
        return self.dispatcher.device.platform if self.dispatcher.device else None

    @property
    def quantizer(self) -> Quantizer:
        return Quantizer(self.quant, self.dtype, self.dispatcher, self.reads_stored)

    @property
    def weight_dtype(self) -> jnp.dtype:
        """A type as wide as that in which weights are sent."""
        return INT8 if self.scale_block else self.dtype

    @property
    def mesh_sizes(self) -> MeshSizes:
        return meshes.sizes_of(self.mesh)

    def place[A: Arrays](self, arrays: A) -> A:
        return meshes.place(arrays, self.specs_of(arrays), self.mesh)

    def specs_of[A: Arrays](self, arrays: A) -> A:
        """With a PartitionSpec in the place of each array."""
        return arrays.partition_specs(self.plan)  # type: ignore[arg-type, return-value]

    def enter[A: Arrays](self, arrays: A) -> A:
        """With each array in its layout."""
        specs = self.specs_of(arrays)
        return meshes.enter(guard_stored_weights(arrays), specs, self.mesh, self.reduce_dtype)

    # The rest runs inside `shard_map`.

    def weights(
        self, shards: Mapping[str, Sequence[Weight]], kind: Kind, both_forms: Container[str] = ()
    ) -> dict[str, tuple[Weight, ...]]:
        """Each part as it is sent for this kind of matmul: cast, or in 8 bits with its scales."""

        def is_plain(w: Weight) -> TypeGuard[Array]:
            return not (self.quant.quantizes or isinstance(w, Quantized))

        scaled = [
            Shard(name, getattr(self.plan, name), w, name in both_forms)
            for name, parts in shards.items()
            for w in parts
            if not is_plain(w)
        ]
        found = iter(quantize_shards(scaled, self.mesh_sizes, self.quantizer, kind))
        return {
            name: tuple(w.astype(self.dtype) if is_plain(w) else next(found) for w in parts)
            for name, parts in shards.items()
        }

    def gather(self, name: str, resharding: Resharding, x: Array) -> Array:
        """An operand in the matmuls' layout. It is cast before it is sent."""
        return reshard(name, resharding, x.astype(self.dtype))

    def gather_weight(self, name: str, resharding: Resharding, w: Weight) -> Weight:
        """The same, for what `weights` gives. Any scales have been gathered already."""
        if isinstance(w, Quantized):
            return w.with_values(reshard(name, resharding, w.qvalue))
        return self.gather(name, resharding, w)

    def bind(
        self,
        name: str,
        problem: Problem,
        used: UsedRows | None = None,
        readers: Readers | None = None,
    ) -> Callable[[], Results]:
        """The call that runs it. In 8 bits, its outputs are those that their `readers` need."""
        problem = self.quantizer.problem(name, problem, used, readers)
        record(Multiplied(name, problem.abstract()))
        return self.dispatcher.bind(problem)

    def reduce(self, name: str, resharding: Resharding, term: Array, dtype: DTypeLike) -> Array:
        """This device's term of a result, summed, brought to its stored layout and cast."""
        term = term.astype(self.result_type(resharding, dtype))
        return reshard(name, resharding, term).astype(dtype)

    def gradient[T](self, name: str, terms: T, like: object, way: Resharding | None = None) -> T:
        """`reduce` for each term of a parameter's gradient, to the type of that part of `like`."""
        leaves, structure = jax.tree.flatten(terms)
        reduced = [
            self.reduce(f"d{name}", way or getattr(self.plan, name).reduce, term, part.dtype)
            for term, part in zip(leaves, jax.tree.leaves(like), strict=False)
        ]
        return jax.tree.unflatten(structure, reduced)

    def result_type(self, resharding: Resharding, final: DTypeLike) -> jnp.dtype:
        """The type in which to write a result that is resharded so, and ends as `final`."""
        if resharding.communicates:
            return self.reduce_dtype
        return jnp.dtype(final if jnp.dtype(final) in FLOATS else jnp.float32)

    def output_form(
        self, out: OperandPlan, bias: Array | None
    ) -> tuple[Array | None, Array | None, jnp.dtype]:
        """The bias that the last matmul adds, the one for `output`, and that matmul's type."""
        bias = None if bias is None else bias.astype(self.dtype)
        if bias is not None and out.reduce.steps:
            return None, bias, self.result_type(out.reduce, jnp.float32)
        return bias, None, self.result_type(out.reduce, self.dtype)

    def output(self, summed: Array, bias: Array | None) -> Array:
        """In the compute type, with `bias` added once, after any sum."""
        if bias is not None:
            bias = jnp.broadcast_to(bias, summed.shape)
            summed = summed.astype(jnp.float32) + bias.astype(jnp.float32)
        return summed.astype(self.dtype)


type MlpCall = Call[MlpSpecs, MlpPlan]
type MoeCall = Call[MoeSpecs, MoePlan]
type GemmCall = Call[GemmSpecs, GemmPlan]
type LayerCall = MlpCall | MoeCall
type AnyCall = LayerCall | GemmCall


def prepare(
    arrays: Arrays,
    specs: AnySpecs | None,
    mesh: meshes.AnyMesh,
    options: Options,
    activation: ActivationLike = "silu",
    adapted: bool = False,
) -> Call[Any, Any]:
    """Checks a call's arguments against each other, and fills in what was left out.

    `adapted` says that a GEMM has an adapter beside it.
    """
    sizes, weights = meshes.sizes_of(mesh), _weights_by_name(arrays)
    with_adapters = _adapted_in(arrays) if isinstance(arrays, LayerArrays) else []
    if adapted:
        with_adapters.append("kernel")
    options = dataclasses.replace(options, quant=under_qwix(options.quant, weights, with_adapters))
    options = shielded(options.resolved)(jax.dtypes.canonicalize_dtype(arrays.x.dtype))
    parsed = Activation.parse(activation, gated=isinstance(arrays, LayerArrays) and arrays.gated)
    left_to_xla = specs is None and is_left_to_xla(arrays, mesh, options)
    # The specs, the arrays and the plan are of one kind, which types cannot say.
    used: Any = meshes.resolve_specs(specs, arrays.specs_type, mesh)
    if options.indivisible == "replicate":
        tokens = arrays.x.shape[: -getattr(arrays, "contract", 1)]
        used = replicate_where_indivisible(used, tokens, sizes)
    plan: Any = arrays.plan(used, sizes)
    quant = Quant.parse(options.quant)
    fitted = {
        n: fit_plan(n, getattr(plan, n), x, sizes, quant) for n, x in arrays.parameters.items()
    }
    plan = dataclasses.replace(plan, **fitted)
    stored = stored_in_8_bits(arrays).values()
    sides = [side for w in stored for side in w.blocks if side]
    block = math.lcm(quant.tile_size or 1, *sides) if quant.quantizes or stored else 0
    dispatcher = dispatcher_for(mesh, options)
    return Call(mesh, used, plan, options, dispatcher, parsed, block, bool(stored), left_to_xla)


def _weights_by_name(arrays: Arrays) -> dict[str, Weight]:
    """By the names that a layer would hold them under."""
    if isinstance(arrays, GemmArrays):
        return {"kernel": arrays.w}
    names = ["wi_0", "wi_1"] if len(arrays.wi) == 2 else ["wi"]
    return dict(zip(names, arrays.wi, strict=True)) | {"wo": arrays.wo}


def _adapted_in(arrays: LayerArrays) -> list[str]:
    """The names of the weights that have adapters. A fused `wi` needs both of its halves'."""
    first = [f"wi_{i}" for i, a in enumerate(arrays.lora.wi_a) if a is not None]
    if first and len(first) == len(arrays.lora.wi_a):
        first.append("wi")
    return first if arrays.lora.wo_a is None else [*first, "wo"]


def stored_in_8_bits(arrays: Arrays) -> dict[str, Quantized]:
    """Each such weight, or its gate, by name."""
    firsts = {n: x[0] if isinstance(x, tuple) and x else x for n, x in arrays.parameters.items()}
    return {name: w for name, w in firsts.items() if isinstance(w, Quantized)}
