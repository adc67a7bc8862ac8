"""A mixture of experts: `moe`, then its forward and backward passes as one device runs them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from .comm import meshes
from .comm.collectives import reshard
from .comm.rings import add
from .kernels import epilogues
from .kernels.activations import ActivationLike
from .kernels.groups import Groups
from .kernels.spec import Parts
from .kernels.varying import vary
from .ops.arguments import rows
from .ops.call import prepare
from .ops.moe_arrays import MoeArrays
from .ops.moe_schedule import MoeCall, MoeChunk, MoeSchedule, schedule_moe
from .ops.options import MoeOptions, Overlap, Save, Transport
from .ops.token_routing import Routing, weighted_sum
from .specs import MoeSpecs, make_spec

type Preacts = tuple[Parts, ...]  # For each chunk.

_F32 = jnp.dtype(jnp.float32)


class MoeStats(NamedTuple):
    """Over the whole mesh.

    Attributes:
        tokens_per_expert: `[E]`, how often each expert was chosen, before any was dropped.
        dropped: how many of those choices found no room.
        load_balance_loss: from a layer, which has the router's logits. None from `moe`.
    """

    tokens_per_expert: Array
    dropped: Array
    load_balance_loss: Array | None = None


def moe(
    x: ArrayLike,
    wi: ArrayLike | Sequence[ArrayLike],
    wo: ArrayLike,
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    specs: MoeSpecs | None = None,
    *,
    mesh: meshes.AnyMesh | None = None,
    activation: ActivationLike = "silu",
    bi: ArrayLike | Sequence[ArrayLike] | None = None,
    bo: ArrayLike | None = None,
    transport: Transport = "auto",
    capacity_factor: float | None = None,
    weight_inputs: bool = False,
    with_stats: bool = False,
    dtype: DTypeLike | None = None,
    reduce_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    backend: str = "auto",
    interpret: bool = False,
    overlap: Overlap = "auto",
    save: Save = "preact",
    chunks: int = 1,
) -> Any:
    """Sums, for each token, the MLPs of its k experts, each times its weight.

    Shapes are global: E counts experts, D is the model width and F an expert's hidden width.

    Args:
        x: `[..., D]` tokens.
        wi: a `(gate, up)` pair of `[E, D, F]`, one `[E, D, 2, F]`, or one `[E, D, F]` for ungated
            experts.
        wo: `[E, F, D]`.
        expert_ids: `[..., k]` integers. One outside `0..E-1` means no expert.
        expert_weights: `[..., k]`.
        specs: the layouts. Left out, nothing is split and nothing is sent.
        mesh: by default, the mesh of `jax.set_mesh`.
        activation: as for `mlp`.
        bi: `wi` without D.
        bo: `[E, D]`.
        transport: `"ragged"` sends each token to its experts' devices, and `"gather"` to all of
            them. `"auto"` takes whichever is modelled faster.
        capacity_factor: None drops no token. With a number, each expert keeps the first tokens
            up to that multiple of an even share, and the buffers shrink to match.
        weight_inputs: multiply an expert's input by its weight, and not its output.
        with_stats: return a `MoeStats` too.
        dtype: as for `mlp`.
        reduce_dtype: as for `mlp`.
        precision: as for `mlp`.
        backend: as for `mlp`.
        interpret: as for `mlp`.
        overlap: unless False, one chunk's tokens travel during another's products.
        save: as for `mlp`.
        chunks: runs each device's tokens in up to this many pieces, which are unrolled.

    Returns:
        `[..., D]`, with the layout `specs.x`. With `with_stats`, that and a `MoeStats`.

    Raises:
        SpecError: while tracing, if `specs` does not fit the mesh or the shapes.
    """
    arrays = MoeArrays.parse(x, wi, wo, expert_ids, expert_weights, bi, bo)
    options = MoeOptions.among(locals())
    call = prepare(arrays, specs, meshes.find_mesh(mesh, arrays), options, activation)
    y, stats = _moe(call, call.place(arrays))
    y = checkpoint_name(y, "moe_mlpwo")
    return (y, stats) if with_stats else y


def forward(
    call: MoeCall, schedule: MoeSchedule, local: MoeArrays, keep_preact: bool
) -> tuple[Array, Array | None, Preacts | None]:
    """Gathers the weights, takes x to its experts, multiplies twice, and brings y home."""
    tokens, on_inputs = schedule.tokens, call.options.weight_inputs
    wi, wo, bi, bo = _gather_weights(call, local)
    y_type = call.result_type(tokens.x.reduce, call.dtype)

    def send(chunk: MoeChunk, local: MoeArrays) -> Any:
        routing, ids, weights = _route(call, schedule, chunk, local)
        x = _gather_tokens(call, schedule, chunk, "x", local.x)
        return (routing, ids, weights), routing.dispatch("x", x, weights if on_inputs else None)

    def multiply(_: int, sent: Any, preacts: Preacts) -> tuple[Any, Preacts]:
        routed, x = sent
        groups = routed[0].groups
        problem = epilogues.gate_up(
            x, wi, call.activation, bias=bi, keep_preact=keep_preact, groups=groups
        )
        (hidden,), *preact = call.run("hidden", problem)
        ((y,),) = call.run("y", epilogues.matmul(hidden, wo, out_dtype=y_type, groups=groups))
        return (routed, y), (*preacts, *preact)

    def bring_home(_: MoeChunk, multiplied: Any) -> tuple[Array, Array]:
        (routing, ids, weights), y = multiplied
        y = weighted_sum(routing.collect("y", y), None if on_inputs else weights)
        if bo is not None:
            y += _dot(call, _bias_shares(call, routing, ids, weights, len(bo)), bo)
        return call.reduce("y", tokens.x.reduce, y, call.dtype), jnp.stack(
            [routing.asked, routing.taken]
        )

    home, preacts = schedule.run(_tokens_of(local), (), send, multiply, bring_home)
    ys, counts = zip(*home, strict=True)
    stats = None
    if call.options.with_stats:
        stats = reshard(
            "stats", call.plan.stats.reduce, _once(call, functools.reduce(jnp.add, counts))
        )
    # Without the barrier XLA keeps the hidden value alive, to reuse it in the backward pass.
    preacts = jax.tree.map(lax.optimization_barrier, preacts)
    return jnp.concatenate(ys).reshape(local.x.shape), stats, preacts or None


class _Sums(NamedTuple):
    """One device's terms of the gradients that are summed over tokens."""

    wi: Sequence[Array | None] = (None, None)
    wo: Array | None = None
    bi: Sequence[Array | None] = (None, None)
    bo: Array | None = None


def backward(
    call: MoeCall, schedule: MoeSchedule, local: MoeArrays, preacts: Preacts | None, dy: Array
) -> MoeArrays:
    """Takes dy and x to the experts, multiplies four times, and brings each gradient home."""
    plan, tokens, on_inputs = call.plan, schedule.tokens, call.options.weight_inputs
    # Without a barrier, XLA keeps the forward pass's gathers and sorted rows alive for reuse.
    fenced = {"x": local.x, "ids": local.ids, "weights": local.weights}
    if preacts is None or plan.wi.gather.travels or plan.wo.gather.travels:
        fenced |= {"wi": local.wi, "wo": local.wo}
    fenced, dy = lax.optimization_barrier((fenced, dy))
    local = local._replace(**fenced)
    wi, wo, bi, bo = _gather_weights(call, local, with_bi=preacts is None)
    dx_type = call.result_type(tokens.x.reduce, call.dtype)

    def send(chunk: MoeChunk, inputs: tuple[MoeArrays, Array]) -> Any:
        routing, ids, weights = _route(call, schedule, chunk, inputs[0])
        dy = _gather_tokens(call, schedule, chunk, "dy", inputs[1])
        x = _gather_tokens(call, schedule, chunk, "x", inputs[0].x)
        dbo, dweights = None, jnp.zeros_like(weights)
        if bo is not None:
            shares = functools.partial(_bias_shares, call, routing, ids, experts=len(bo))
            shares, pull_back = jax.vjp(shares, weights)
            dbo, (dweights,) = _dot(call, shares.T, dy), pull_back(_dot(call, dy, bo.T))
        sorted_rows = (
            routing.dispatch("dy", dy),
            routing.dispatch("x", x, weights if on_inputs else None),
            None if on_inputs else routing.dispatch_weights(weights),
        )
        return (routing, weights, dweights, x if on_inputs else None), sorted_rows, dbo

    def multiply(number: int, sent: Any, sums: _Sums) -> tuple[Any, _Sums]:
        routed, (dy, x, weights), dbo = sent
        groups, last = routed[0].groups, number == len(schedule.chunks) - 1

        def matmul(name: str, a: Array, b: Array, **how: Any) -> Array:
            paired = len(wi) == 2 and name != "dwo"
            return call.run(name, epilogues.matmul(a, b, groups=groups, paired=paired, **how))[0][0]

        def weight_grad(name: str, a: Array, b: Array, total: Array | None) -> Array:
            """Sums stay in f32 until their last term is in."""
            way, like = (plan.wo, local.wo) if name == "dwo" else (plan.wi, local.wi[0])
            dtype = call.result_type(way.reduce, like.dtype) if last else _F32
            return matmul(name, a, b, transpose_a=True, accumulator=total, out_dtype=dtype)

        preact = preacts[number] if preacts else tuple(
            matmul("preact", x, w, bias=bi[i] if bi else None) for i, w in enumerate(wi)
        )  # fmt: skip
        problem = epilogues.gate_up_grad(
            dy, wo, preact, call.activation, groups=groups, weights=weights
        )
        dpreact, (hidden,), *dweights = call.run("dpreact", problem)
        dx = None
        for part, w in zip(dpreact, wi, strict=True):
            how = {"transpose_b": True, "contract": part.ndim - 1, "out_dtype": dx_type}
            dx = matmul("dx", part, w, accumulator=dx, **how)
        dwi = [weight_grad("dwi", x, *pair) for pair in zip(dpreact, sums.wi, strict=False)]
        dbi = [
            add(total, _sum_groups(part, groups))
            for part, total in zip(dpreact, sums.bi if local.bi else (), strict=False)
        ]
        dwo = weight_grad("dwo", hidden, dy, sums.wo)
        return (routed, dx, dweights), _Sums(dwi, dwo, dbi, add(sums.bo, dbo))

    def bring_home(_: MoeChunk, multiplied: Any) -> tuple[Array, Array]:
        (routing, weights, dweights, x), dx, of_rows = multiplied
        terms = routing.collect("dx", dx)
        if on_inputs:
            each = [(term * x.astype(_F32)).sum(1) for term in terms]
        else:
            each = routing.collect("dexpert_weights", of_rows[0][0])
        dweights = jnp.where(routing.kept, dweights + jnp.stack(each, 1), 0)
        dx = weighted_sum(terms, weights if on_inputs else None)
        return (
            call.reduce("dx", tokens.x.reduce, dx, local.x.dtype),
            call.reduce("dexpert_weights", tokens.choices.reduce, dweights, local.weights.dtype),
        )

    home, sums = schedule.run((_tokens_of(local), dy), _Sums(), send, multiply, bring_home)
    dx, dweights = map(jnp.concatenate, zip(*home, strict=True))
    return MoeArrays(
        x=dx.reshape(local.x.shape),
        wi=tuple(call.reduce("dwi", plan.wi.reduce, term, local.wi[0].dtype) for term in sums.wi),
        wo=call.reduce("dwo", plan.wo.reduce, sums.wo, local.wo.dtype),
        ids=None,
        weights=dweights.reshape(local.weights.shape),
        bi=tuple(call.reduce("dbi", plan.bi.reduce, term, local.bi[0].dtype) for term in sums.bi),
        bo=None
        if local.bo is None
        else call.reduce("dbo", plan.bo.reduce, sums.bo, local.bo.dtype),
    )


def _gather_weights(call: MoeCall, local: MoeArrays, with_bi: bool = True) -> Any:
    """All-gathers this device's experts over the FSDP axes, and `bo` whole."""
    plan = call.plan
    return vary(
        (
            tuple(call.gather("wi", plan.wi.gather, w) for w in local.wi),
            call.gather("wo", plan.wo.gather, local.wo),
            tuple(call.gather("bi", plan.bi.gather, bias) for bias in local.bi if with_bi),
            None if local.bo is None else call.gather("bo", plan.bo.gather, local.bo),
        ),
        frozenset(plan.axes),
    )


def _tokens_of(local: MoeArrays) -> MoeArrays:
    return local._replace(wi=(), wo=None, bi=(), bo=None)  # type: ignore[arg-type]


def _gather_tokens(
    call: MoeCall, schedule: MoeSchedule, chunk: MoeChunk, name: str, x: Array
) -> Array:
    gathered = call.gather(name, schedule.tokens.x.gather, rows(x)[chunk.tokens])
    return vary(gathered, frozenset(call.plan.axes))


def _route(
    call: MoeCall, schedule: MoeSchedule, chunk: MoeChunk, local: MoeArrays
) -> tuple[Routing, Array, Array]:
    """The routing, the ids with E for none, and the weights with 0 for what is not kept."""
    ids, weights = rows(local.ids)[chunk.tokens], rows(local.weights)[chunk.tokens]
    ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)
    ids = jnp.where((ids >= 0) & (ids < schedule.experts), ids, schedule.experts).astype(jnp.int32)
    gather, axes = schedule.tokens.choices.gather, frozenset(call.plan.axes)
    ids = vary(reshard("expert_ids", gather, ids), axes)
    weights = reshard("expert_weights", gather, weights.astype(_F32))
    routing = Routing.of(call, schedule, chunk, ids)
    return routing, ids, jnp.where(routing.kept, weights, 0)


def _bias_shares(
    call: MoeCall, routing: Routing, ids: Array, weights: Array, experts: int
) -> Array:
    """`[T, E]`: how much of each expert's `bo` this device adds to each token."""
    weights = routing.kept.astype(_F32) if call.options.weight_inputs else weights
    chosen = jax.nn.one_hot(ids, experts, dtype=_F32)
    return _once(call, (chosen * weights[..., None]).sum(1))


def _once(call: MoeCall, x: Array) -> Array:
    """Zeros on all but one device along the tensor axes, so that their sum has `x` once."""
    return jnp.where(lax.axis_index(call.plan.tensor) == 0, x, 0) if call.plan.tensor else x


def _dot(call: MoeCall, a: Array, b: Array) -> Array:
    return jnp.dot(a.astype(_F32), b.astype(_F32), precision=call.options.precision)


def _sum_groups(x: Array, groups: Groups) -> Array:
    blocks = x.reshape(len(groups.of_block), -1, *x.shape[1:])
    used = jnp.arange(len(blocks), dtype=jnp.int32) * blocks.shape[1] < groups.offsets[-1]
    owners = jnp.where(used, groups.of_block, groups.number)
    return jax.ops.segment_sum(blocks.sum(1, dtype=_F32), owners, groups.number)


@functools.partial(jax.jit, static_argnums=0)
def _moe(call: MoeCall, arrays: MoeArrays) -> tuple[Array, MoeStats | None]:
    """Each pass in its own `shard_map`, joined by one `custom_vjp`."""
    plan, region = call.plan, meshes.Region.here(call.mesh)
    schedule, specs = schedule_moe(call, arrays), arrays.partition_specs(plan)
    preact_spec = make_spec([plan.replicas + plan.expert, *[()] * arrays.stacked, plan.tensor])

    def on_devices(arrays: MoeArrays, keep_preact: bool) -> Any:
        body = functools.partial(forward, call, schedule, keep_preact=keep_preact)
        return region.on_each_device(body, (specs,), (specs.x, jax.P(), preact_spec))(arrays)

    def forward_rule(arrays: MoeArrays) -> Any:
        y, counts, preacts = on_devices(arrays, keep_preact=call.options.save == "preact")
        # The backward pass needs gate and up together, so either name saves both.
        for name in ("moe_mlpwi_0", "moe_mlpwi_1"):
            preacts = checkpoint_name(preacts, name)
        return (y, counts), (arrays, preacts)

    def backward_rule(residuals: Any, cotangents: Any) -> tuple[MoeArrays]:
        body = functools.partial(backward, call, schedule)
        mapped = region.on_each_device(
            body, (specs, preact_spec, specs.x), specs._replace(ids=None)
        )
        return (mapped(*residuals, cotangents[0]),)

    differentiable = jax.custom_vjp(lambda arrays: on_devices(arrays, keep_preact=False)[:2])
    differentiable.defvjp(forward_rule, backward_rule)
    with jax.named_scope("shardmap.moe"):
        found = call.enter(differentiable, arrays, arrays.x.shape, plan.x)
    y, counts = found if arrays.x.size else (found, jnp.zeros((2, schedule.experts), jnp.int32))
    stats = None if counts is None else MoeStats(counts[0], (counts[0] - counts[1]).sum())
    return meshes.pin(y, call.specs.x, call.mesh), stats
