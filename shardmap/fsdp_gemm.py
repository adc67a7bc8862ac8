"""The GEMM: `gemm`, and its passes joined into one differentiable function."""

import functools

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from .comm import meshes
from .kernels import backends
from .kernels.traced import TracedOnce
from .ops.arguments import (
    Overlap,
    Save,
    Types,
    check_flag,
    check_overlap,
    check_save,
    parse_chunks,
    resolve_precision,
)
from .ops.gemm_arrays import GemmArrays
from .ops.gemm_passes import GemmPasses
from .ops.gemm_schedule import GemmJob
from .ops.overlap import Setting
from .ops.products import Products
from .sharding.planner import plan_gemm
from .specs import GemmSpecs, make_spec


def gemm(
    x: ArrayLike,
    w: ArrayLike,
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
        overlap: as for `mlp`. With True, a weight may travel on a ring too.
        save: as for `mlp`. Either way a GEMM keeps only its arguments.
        chunks: as for `mlp`.

    Returns:
        `[..., N]`, with the layout `specs.out`.

    Raises:
        SpecError: while tracing, if `specs` does not fit the mesh or the shapes.
    """
    arrays = GemmArrays.parse(x, w, bias, contract)
    check_flag("interpret", interpret)
    check_overlap(overlap)
    check_save(save)
    chunks = parse_chunks(chunks)
    types = Types.parse(jax.typeof(arrays.x).dtype, dtype, reduce_dtype)
    mesh = meshes.find_mesh(mesh, arrays)
    specs = meshes.resolve_specs(specs, GemmSpecs, mesh, arrays)
    plan = plan_gemm(specs, meshes.sizes_of(mesh), arrays.x.shape, arrays.w.shape, contract)
    request = backends.Request(
        device=meshes.device_of(mesh),
        dtype=types.compute,
        precision=resolve_precision(precision),
        interpret=interpret,
    )
    products = Products(TracedOnce(backends.select(backend, request)), types)
    setting = Setting.on(request.device, meshes.sizes_of(mesh), overlap, arrays.x.shape)
    schedule, _ = GemmJob(plan, arrays, contract, types, setting).schedule(chunks)
    passes = GemmPasses(plan, schedule, products)
    y: Array = _gemm(passes, mesh, specs.out, meshes.place(arrays, arrays.specs(plan), mesh))
    return y


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _gemm(passes: GemmPasses, mesh: meshes.AnyMesh, out_spec: P, arrays: GemmArrays) -> Array:
    out, dtype = passes.plan.out.stored, passes.products.types.compute
    specs, region = arrays.specs(passes.plan), meshes.Region.here(mesh)
    forward = region.on_each_device(passes.forward, (specs,), make_spec(out))
    backward = region.on_each_device(passes.backward, (specs, make_spec(out)), specs)

    differentiable = jax.custom_vjp(lambda arrays: forward(arrays))
    differentiable.defvjp(
        lambda arrays: (forward(arrays), arrays), lambda arrays, dy: (backward(arrays, dy),)
    )
    if not arrays.x.size:
        shape = passes.schedule.y.result(arrays.x.shape, arrays.w.shape)
        y = meshes.no_tokens(shape, dtype, out, mesh, arrays)
    else:
        with jax.named_scope("shardmap.gemm"):
            y = differentiable(meshes.enter(arrays, specs, mesh, passes.products.types.reduce))
    return meshes.pin(y, out_spec, mesh)
