"""One call of `mlp`, `gemm` or `moe`: how its arguments are prepared, and its passes' steps."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ..comm import meshes
from ..comm.collectives import reshard
from ..comm.qwix_private import shielded
from ..comm.recording import record
from ..kernels import tuning_file
from ..kernels.activations import Activation, ActivationLike
from ..kernels.dispatch import Dispatcher
from ..kernels.quantized import INT8, Quantized, is_quantized
from ..kernels.spec import FLOATS, Problem
from ..sharding.layouts import MeshSizes, whole_where_indivisible
from ..sharding.planner import OperandPlan
from ..sharding.resharding import Resharding
from .eight_bits import Rounding, UsedRows, with_maxima
from .gemm_arrays import GemmArrays
from .mlp_arrays import MlpArrays
from .moe_arrays import MoeArrays
from .options import Options
from .qwix_rules import under_qwix
from .recipes import Kind, Quant
from .weights import fit_plan, for_travel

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
    options: Any  # `Options`, or for experts `MoeOptions`.
    dispatcher: Dispatcher
    activation: Any  # An `Activation`, for an MLP.
    scale_block: int = 0  # A weight with scales can be cut at multiples of this. 0: it has none.
    modelled: bool = True  # Whether its sizes are real, so that the cost model applies.

    @property
    def dtype(self) -> jnp.dtype:
        """Operands travel and are multiplied in this type."""
        return jnp.dtype(self.options.dtype)

    @property
    def reduce_dtype(self) -> jnp.dtype:
        """Results travel in this type."""
        return jnp.dtype(self.options.reduce_dtype)

    @property
    def rounding(self) -> Rounding:
        return Rounding(self.options.quant, self.dtype)

    @property
    def weight_dtype(self) -> jnp.dtype:
        """A type as wide as that in which weights travel."""
        return INT8 if self.scale_block else self.dtype

    @property
    def mesh_sizes(self) -> MeshSizes:
        return meshes.sizes_of(self.mesh)

    def place[A: Arrays](self, arrays: A) -> A:
        return meshes.place(arrays, arrays.partition_specs(self.plan), self.mesh)  # type: ignore[arg-type]

    def enter(
        self,
        passes: Callable[[Any], Any],
        arrays: Arrays,
        shape: tuple[int, ...],
        out: OperandPlan,
    ) -> Any:
        """`passes(arrays)`, with each array in its layout. With no tokens, an empty `shape`."""
        if not arrays.x.size:
            return meshes.no_tokens(shape, self.dtype, out.stored, self.mesh, arrays)
        specs = arrays.partition_specs(self.plan)  # type: ignore[arg-type]
        return passes(meshes.enter(arrays, specs, self.mesh, self.reduce_dtype))

    # The rest runs inside `shard_map`.

    def weight(self, name: str, w: Any, kind: Kind) -> Any:
        """A shard as it travels for this kind of product: cast, or in 8 bits with its scales."""
        if not (self.options.quant.rounds or isinstance(w, Quantized)):
            return w.astype(self.dtype)
        plan = getattr(self.plan, name)
        return for_travel(name, plan, w, self.mesh_sizes, self.options.quant, kind)

    def gather(self, name: str, resharding: Resharding, x: Any) -> Any:
        """An operand in the products' layout. It is cast before it travels."""
        if isinstance(x, Quantized):
            return x.with_values(reshard(name, resharding, x.qvalue))
        return reshard(name, resharding, x.astype(self.dtype))

    def run(self, name: str, problem: Problem, used: UsedRows | None = None) -> Any:
        """Its outputs. In 8 bits, those that another product reads come with their maxima."""
        problem = self.rounding.problem(name, problem, used)
        record(Multiplied(name, problem.abstract()))
        return with_maxima(problem, self.dispatcher(problem))

    def reduce(self, name: str, resharding: Resharding, term: Array, dtype: DTypeLike) -> Array:
        """This device's term of a result, summed, brought to its stored layout and cast."""
        term = term.astype(self.result_type(resharding, dtype))
        return reshard(name, resharding, term).astype(dtype)

    def gradient(self, name: str, terms: Any, like: Any, way: Resharding | None = None) -> Any:
        """`reduce` for a parameter, or for each of its parts. With no term there is none."""
        if terms is None:
            return None
        if isinstance(like, tuple):
            return tuple(self.gradient(name, *pair, way) for pair in zip(terms, like, strict=False))
        return self.reduce(f"d{name}", way or getattr(self.plan, name).reduce, terms, like.dtype)

    def result_type(self, resharding: Resharding, final: DTypeLike) -> jnp.dtype:
        """The type in which to write a result that is resharded so, and ends as `final`."""
        if resharding.travels:
            return self.reduce_dtype
        return jnp.dtype(final if jnp.dtype(final) in FLOATS else jnp.float32)

    def output_form(
        self, out: OperandPlan, bias: Array | None
    ) -> tuple[Array | None, Array | None, jnp.dtype]:
        """The bias that the last product adds, the one for `output`, and that product's type."""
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

    def bias_gradient(self, name: str, plan: OperandPlan, dout: Array, bias: Array) -> Array:
        """Sums `dout` over its tokens, on this device and across devices."""
        term = dout.sum(tuple(range(dout.ndim - len(plan.stored))), dtype=jnp.float32)
        return self.reduce(name, plan.reduce, term, bias.dtype)


def prepare(
    arrays: Arrays,
    specs: Any,
    mesh: meshes.AnyMesh,
    options: Options,
    activation: ActivationLike = "silu",
    adapted: bool = False,
) -> Call[Any, Any]:
    """Checks a call's arguments against each other, and fills in what was left out.

    `adapted` says that a GEMM has an adapter beside it.
    """
    is_gemm, sizes = isinstance(arrays, GemmArrays), meshes.sizes_of(mesh)
    names, has_lora = ["kernel"], False
    if isinstance(arrays, MlpArrays):
        names = ["wi_0", "wi_1", "wo"] if len(arrays.wi) == 2 else ["wi", "wo"]
        has_lora = bool(jax.tree.leaves(arrays.lora))
    options = dataclasses.replace(
        options, quant=under_qwix(options.quant, names, has_lora or adapted)
    )
    options = shielded(options.resolved)(jax.dtypes.canonicalize_dtype(arrays.x.dtype))
    parsed = None if is_gemm else Activation.parse(activation, gated=arrays.gated)  # type: ignore[union-attr]
    specs = meshes.resolve_specs(specs, arrays.specs_type, mesh, arrays)
    if options.indivisible == "replicate":
        tokens = arrays.x.shape[: -getattr(arrays, "contract", 1)]
        specs = whole_where_indivisible(specs, tokens, sizes)
    plan, quant = arrays.plan(specs, sizes), Quant.parse(options.quant)
    fitted = {
        n: fit_plan(n, getattr(plan, n), x, sizes, quant) for n, x in arrays.parameters.items()
    }
    plan = dataclasses.replace(plan, **fitted)
    sides = [side for w in stored_in_8_bits(arrays).values() for side in w.blocks if side] or [1]
    is_scaled = quant.rounds or bool(stored_in_8_bits(arrays))
    block = math.lcm(quant.tile_size or 1, *sides) * is_scaled
    return Call(mesh, specs, plan, options, dispatcher_for(mesh, options), parsed, block)


def stored_in_8_bits(arrays: Arrays) -> dict[str, Quantized]:
    """Each such weight, or its gate, by name."""
    firsts = {n: x[0] if isinstance(x, tuple) and x else x for n, x in arrays.parameters.items()}
    return {name: w for name, w in firsts.items() if isinstance(w, Quantized)}


def frozen_among(primals: Any, *names: str) -> dict[str, tuple[()]]:
    """Which of these fields of a `custom_vjp`'s argument get no gradient.

    Residuals are pytrees of arrays, so the answer is the keys of a dict with no arrays.
    """

    def is_frozen(value: Any) -> bool:
        parts = jax.tree.leaves(value, is_leaf=is_quantized)
        return not any(not isinstance(x, Quantized) and x.perturbed for x in parts)

    return {name: () for name in names if is_frozen(getattr(primals, name))}


def dispatcher_for(mesh: meshes.AnyMesh, options: Options) -> Dispatcher:
    device = meshes.device_of(mesh)
    tuned = options.backend == "auto" and device and device.platform != "cpu"
    return Dispatcher(
        name=options.backend,
        device=device,
        precision=options.precision,
        interpret=options.interpret,
        overlapped=mesh.size > 1,
        tuned=tuning_file.current() if tuned else frozenset(),
    )
