"""The MLP: `mlp`, and its passes joined into one differentiable function."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from .comm import meshes
from .kernels import backends
from .kernels.activations import Activation, ActivationLike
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
from .ops.mlp_arrays import MlpArrays
from .ops.mlp_passes import MlpPasses, Preacts
from .ops.mlp_schedule import MlpJob
from .ops.overlap import Setting
from .ops.products import Products
from .sharding.layouts import flat
from .specs import MlpSpecs, make_spec


def mlp(
    x: ArrayLike,
    wi: ArrayLike | Sequence[ArrayLike],
    wo: ArrayLike,
    specs: MlpSpecs | None = None,
    *,
    mesh: meshes.AnyMesh | None = None,
    activation: ActivationLike = "silu",
    bi: ArrayLike | Sequence[ArrayLike] | None = None,
    bo: ArrayLike | None = None,
    hidden_mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    reduce_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    backend: str = "auto",
    interpret: bool = False,
    overlap: Overlap = "auto",
    save: Save = "preact",
    chunks: int = 1,
) -> Array:
    """Computes `(activation(x @ wi[:, 0]) * (x @ wi[:, 1])) @ wo` on a mesh.

    Shapes are global: D is the model width and F the hidden width.

    Args:
        x: `[..., D]` tokens.
        wi: `[D, 2, F]` with the gate first, a `(gate, up)` pair of `[D, F]`, or one `[D, F]`
            for an ungated MLP.
        wo: `[F, D]`.
        specs: the layouts. An argument placed otherwise is resharded on entry. Left out, nothing
            is split and nothing is sent.
        mesh: by default, the mesh of `jax.set_mesh`.
        activation: a name, an elementwise function, or a `(gate, up)` pair of these.
        bi: `[2, F]`, a pair of `[F]`, or `[F]`, following `wi`.
        bo: `[D]`.
        hidden_mask: a multiplier that broadcasts to the `[..., F]` hidden value.
        dtype: the compute and output type, by default that of `x`. Products accumulate in f32.
        reduce_dtype: the type in which partial sums cross devices, by default `dtype`.
        precision: as for `jax.lax.dot`.
        backend: `"auto"`, `"xla"`, `"pallas_gpu"`, `"pallas_tpu"` or `"triton"`. A named
            backend runs every product or raises.
        interpret: run the named backend's kernels on the CPU.
        overlap: whether tokens travel on rings, between the products. `"auto"` decides from a
            model of the chip, and `shardmap.plan` shows its choice.
        save: `"preact"` keeps the pre-activations for the backward pass, and `"nothing"`
            computes them again there.
        chunks: runs each device's tokens in up to this many pieces, to cap memory.

    Returns:
        `[..., D]`, with the layout `specs.x`.

    Raises:
        SpecError: while tracing, if `specs` does not fit the mesh or the shapes.
    """
    arrays = MlpArrays.parse(x, wi, wo, bi, bo, hidden_mask)
    check_flag("interpret", interpret)
    check_overlap(overlap)
    check_save(save)
    chunks = parse_chunks(chunks)
    types = Types.parse(jax.typeof(arrays.x).dtype, dtype, reduce_dtype)
    parsed = Activation.parse(activation, gated=arrays.gated)
    mesh = meshes.find_mesh(mesh, arrays)
    specs = meshes.resolve_specs(specs, MlpSpecs, mesh, arrays)
    plan = arrays.plan(specs, meshes.sizes_of(mesh))
    request = backends.Request(
        device=meshes.device_of(mesh),
        dtype=types.compute,
        activation=parsed,
        precision=resolve_precision(precision),
        interpret=interpret,
    )
    products = Products(TracedOnce(backends.select(backend, request)), types)
    setting = Setting.on(request.device, meshes.sizes_of(mesh), overlap, arrays.x.shape)
    schedule, _ = MlpJob(plan, arrays, types, setting).schedule(save, chunks)
    passes = MlpPasses(plan, schedule, parsed, products)
    arrays = meshes.place(arrays, arrays.specs(plan), mesh)
    y: Array = checkpoint_name(_mlp(passes, mesh, specs.x, arrays), "mlpwo")
    return y


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _mlp(passes: MlpPasses, mesh: meshes.AnyMesh, out_spec: P, arrays: MlpArrays) -> Array:
    plan, dtype = passes.plan, passes.products.types.compute
    specs, region = arrays.specs(plan), meshes.Region.here(mesh)
    stacked = [()] * (passes.schedule.chunks.count > 1)
    preact_spec = make_spec([*stacked, flat(plan.hidden[:-1]), plan.hidden[-1]])

    def forward(arrays: MlpArrays, keep_preact: bool) -> tuple[Array, Preacts | None]:
        body = functools.partial(passes.forward, keep_preact=keep_preact)
        return region.on_each_device(body, (specs,), (specs.x, preact_spec))(arrays)

    def forward_rule(primals: Any) -> tuple[Array, Any]:
        arrays = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        y, preact = forward(arrays, keep_preact=passes.schedule.save == "preact")
        # Gate and up are one array, so for a pair either name saves both.
        for name in ("mlpwi_0", "mlpwi_1", "mlpwi") if len(arrays.wi) == 2 else ("mlpwi",):
            preact = checkpoint_name(preact, name)
        # Residuals are pytrees of arrays, so this flag is told by structure.
        for_mask = () if primals.mask is not None and primals.mask.perturbed else None
        return y, (arrays, preact, for_mask)

    def backward_rule(residuals: Any, dy: Array) -> tuple[MlpArrays | None]:
        arrays, preact, for_mask = residuals
        if isinstance(dy, jax.custom_derivatives.SymbolicZero):
            return (None,)
        body = functools.partial(passes.backward, for_mask=for_mask is not None)
        backward = region.on_each_device(body, (specs, preact_spec, specs.x), specs)
        return (backward(arrays, preact, dy),)

    differentiable = jax.custom_vjp(lambda arrays: forward(arrays, keep_preact=False)[0])
    differentiable.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    if not arrays.x.size:
        y = meshes.no_tokens(arrays.x.shape, dtype, plan.x.stored, mesh, arrays)
    else:
        with jax.named_scope("shardmap.mlp"):
            y = differentiable(meshes.enter(arrays, specs, mesh, passes.products.types.reduce))
    return meshes.pin(y, out_spec, mesh)
