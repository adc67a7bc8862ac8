"""The GEMM: `gemm`, then its forward and backward passes as one device runs them."""

import dataclasses
import functools
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .comm import meshes
from .comm.qwix_private import shielded
from .ops.arguments import Weight
from .ops.call import frozen_among, prepare
from .ops.chunks import Chunk
from .ops.gemm_arrays import GemmArrays
from .ops.gemm_schedule import GemmCall, GemmSchedule, schedule_gemm
from .ops.lora import parse_pair
from .ops.options import Indivisible, Options, Overlap, Save
from .ops.recipes import Quant, QuantLike
from .specs import GemmSpecs, make_spec


def gemm(
    x: ArrayLike,
    w: Weight,
    specs: GemmSpecs | None = None,
    *,
    mesh: meshes.AnyMesh | None = None,
    bias: ArrayLike | None = None,
    contract: int = 1,
    dtype: DTypeLike | None = None,
    reduce_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    backend: str = "auto",
    interpret: bool = False,
    overlap: Overlap = "auto",
    save: Save = "preact",
    chunks: int = 1,
    quant: QuantLike = None,
    lora: Sequence[ArrayLike] | None = None,
    lora_scale: ArrayLike = 1.0,
    indivisible: Indivisible = "error",
) -> Array:
    """Computes `jnp.tensordot(x, w, contract) + bias` on a mesh.

    Shapes are global. K stands for the `contract` contracted axes, and N for the rest of `w`.

    Args:
        x: `[..., K]`.
        w: `[K, N]`. Attention's `[D, N, H]`, `[D, 3, N, H]` and `[N, H, D]` work as stored.
        specs: the layouts. An argument placed otherwise is resharded on entry. Left out, nothing
            is split and nothing is sent.
        mesh: by default, the mesh of `jax.set_mesh`.
        bias: `[N]`, added once, after any sum across devices.
        contract: how many trailing axes of `x` meet leading axes of `w`.
        dtype: as for `mlp`.
        reduce_dtype: as for `mlp`.
        precision: as for `mlp`.
        backend: as for `mlp`.
        interpret: as for `mlp`.
        overlap: as for `mlp`.
        save: as for `mlp`. Either way a GEMM keeps only its arguments.
        chunks: as for `mlp`.
        quant: as for `mlp`.
        lora: `(a, b)`, of `[K, rank]` and `[rank, N]`. Adds `lora_scale * (x @ a) @ b`.
        lora_scale: a number.
        indivisible: as for `mlp`.

    Returns:
        `[..., N]`, with the layout `specs.out`.

    Raises:
        SpecError: while tracing, if `specs` does not fit the mesh or the shapes.
    """
    arrays = GemmArrays.parse(x, w, bias, contract)
    options = Options.among(locals())
    call = prepare(arrays, specs, meshes.find_mesh(mesh, arrays), options, adapted=lora is not None)
    y: Array = _gemm(call, call.place(arrays))
    if lora is None:
        return y
    low_rank: Any = arrays.x
    for factor, own, how in adapter_gemms(call, arrays, lora, lora_scale):
        low_rank = shielded(gemm)(low_rank, factor, own, mesh=call.mesh, **how)
    return y + low_rank


def adapter_gemms(
    call: GemmCall, arrays: GemmArrays, lora: Any, scale: Any
) -> list[tuple[Array, GemmSpecs, dict[str, Any]]]:
    """The weight, specs and options of two thin GEMMs, between which only `[..., rank]` travels."""
    k, plan = arrays.contract, call.plan
    a, b = parse_pair("lora", lora, arrays.w.shape[:k], arrays.w.shape[k:], scale)
    x, w, out = plan.x.stored, plan.w.stored, plan.out.stored
    low_rank = (*out[: len(x) - k], ())
    first, second = (x, (*w[:k], ()), low_rank), (low_rank, ((), *w[k:]), out)
    how = {name: getattr(call.options, name) for name in ("dtype", "reduce_dtype", "precision")}
    how |= {"backend": "xla", "overlap": False, "quant": Quant()}
    return [
        (a, GemmSpecs(*map(make_spec, first)), how | {"contract": k}),
        (b, GemmSpecs(*map(make_spec, second)), how),
    ]


def forward(call: GemmCall, schedule: GemmSchedule, local: GemmArrays) -> Array:
    """Gathers w and x, multiplies, and reduces y. A ring may stand in for one of those steps."""
    plan, matmul = call.plan, schedule.y
    w = call.gather("w", matmul.beside_ring(1, plan.w), call.weight("w", local.w, "y"))
    early_bias, late_bias, y_type = call.output_form(plan.out, local.bias)

    def one_chunk(chunk: Chunk, *_: None) -> tuple[Array, None, None]:
        x = call.gather("x", matmul.beside_ring(0, plan.x), chunk.take(local.x))
        y, _blocks = matmul(call, x, w, y_type, bias=early_bias)
        y = call.reduce("y", matmul.beside_ring(2, plan.out), y, y_type)
        return call.output(y, late_bias), None, None

    return schedule.chunks.run(one_chunk)[0]


def backward(
    call: GemmCall,
    schedule: GemmSchedule,
    local: GemmArrays,
    dy: Array,
    frozen: Container[str] = (),
) -> GemmArrays:
    """Gathers w, dy and x, multiplies twice, and reduces dx and, unless `w` is `frozen`, dw."""
    plan, for_x, for_w = call.plan, schedule.dx, schedule.dw
    # Without the barrier XLA reuses the forward pass's gathers, and keeps their results alive.
    # A weight that stays at home is left out, so that XLA need not cast it twice.
    x, w, dy = lax.optimization_barrier((local.x, local.w if plan.w.gather.travels else None, dy))
    w = call.weight("w", local.w if w is None else w, "dx")
    w = call.gather("w", for_x.beside_ring(1, plan.w), w)
    dx_type = call.result_type(plan.x.reduce, x.dtype)
    dw_type = call.result_type(plan.w.reduce, local.w.dtype)

    def one_chunk(chunk: Chunk, total: Array | None, _: None) -> tuple[Array, Any, None]:
        dout = call.gather("dy", for_x.beside_ring(0, plan.out), chunk.take_new(dy))
        dx, blocks = for_x(call, dout, w, dx_type)
        dx = call.reduce("dx", for_x.beside_ring(2, plan.x), dx, x.dtype)
        if "w" in frozen:
            return dx, None, None
        if for_x.ring and for_x.ring_operand == 0:
            dout = for_x.ring.assemble(blocks)
        tokens = call.gather("x", for_w.beside_ring(0, plan.x), chunk.take(x))
        dtype = dw_type if chunk.index is None else jnp.dtype(jnp.float32)
        return dx, for_w(call, tokens, dout, dtype, total=total)[0], None

    dx, dw, _ = schedule.chunks.run(one_chunk)
    dw = call.gradient("w", dw, local.w, for_w.beside_ring(2, plan.w))
    dbias = None if local.bias is None else call.bias_gradient("dbias", plan.bias, dy, local.bias)
    return GemmArrays(dx, dw, dbias, local.contract)


@functools.partial(jax.jit, static_argnums=0)
def _gemm(call: GemmCall, arrays: GemmArrays) -> Array:
    """Each pass in its own `shard_map`, joined by one `custom_vjp`."""
    schedule, specs = schedule_gemm(call, arrays), arrays.partition_specs(call.plan)
    region, out_spec = meshes.Region.here(call.mesh), make_spec(call.plan.out.stored)
    there = region.on_each_device(functools.partial(forward, call, schedule), (specs,), out_spec)

    def forward_rule(primals: Any) -> tuple[Array, Any]:
        arrays = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        return there(arrays), (arrays, frozen_among(primals, "w"))

    def backward_rule(residuals: Any, dy: Array) -> tuple[GemmArrays | None]:
        arrays, frozen = residuals
        if isinstance(dy, jax.custom_derivatives.SymbolicZero):
            return (None,)
        body = functools.partial(backward, call, schedule, frozen=frozen)
        grads = meshes.gradient_specs(dataclasses.replace(specs, **dict.fromkeys(frozen)))
        return (region.on_each_device(body, (specs, out_spec), grads)(arrays, dy),)

    differentiable = jax.custom_vjp(lambda arrays: there(arrays))
    differentiable.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    with jax.named_scope("shardmap.gemm"):
        y = call.enter(differentiable, arrays, arrays.out_shape, call.plan.out)
    return meshes.pin(y, call.specs.out, call.mesh)
