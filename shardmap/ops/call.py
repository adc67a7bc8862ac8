"""One call of `mlp`, `gemm` or `moe`: how its arguments are prepared, and its passes' steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ..comm import meshes
from ..comm.collectives import reshard
from ..comm.recording import record
from ..kernels import tuning_file
from ..kernels.activations import Activation, ActivationLike
from ..kernels.backend import Outputs
from ..kernels.dispatch import Dispatcher
from ..kernels.spec import FLOATS, Problem
from ..sharding.layouts import MeshSizes
from ..sharding.planner import OperandPlan
from ..sharding.resharding import Resharding
from .gemm_arrays import GemmArrays
from .mlp_arrays import MlpArrays
from .moe_arrays import MoeArrays
from .options import Options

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

    def gather(self, name: str, resharding: Resharding, x: Array) -> Array:
        """An operand in the products' layout. It is cast before it travels."""
        return reshard(name, resharding, x.astype(self.dtype))

    def run(self, name: str, problem: Problem) -> Outputs:
        record(Multiplied(name, problem.abstract()))
        return self.dispatcher(problem)

    def reduce(self, name: str, resharding: Resharding, term: Array, dtype: DTypeLike) -> Array:
        """This device's term of a result, summed, brought to its stored layout and cast."""
        term = term.astype(self.result_type(resharding, dtype))
        return reshard(name, resharding, term).astype(dtype)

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
) -> Call[Any, Any]:
    """Checks a call's arguments against each other, and fills in what was left out."""
    options = options.resolved(jax.dtypes.canonicalize_dtype(arrays.x.dtype))
    is_gemm = isinstance(arrays, GemmArrays)
    parsed = None if is_gemm else Activation.parse(activation, gated=arrays.gated)  # type: ignore[union-attr]
    specs = meshes.resolve_specs(specs, arrays.specs_type, mesh, arrays)
    plan = arrays.plan(specs, meshes.sizes_of(mesh))
    return Call(mesh, specs, plan, options, dispatcher_for(mesh, options), parsed)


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
