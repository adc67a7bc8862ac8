"""A mixture of experts: `moe`, then its forward and backward passes as one device runs them."""

import functools
import itertools
from collections.abc import Container, Sequence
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
from .ops.arguments import Weight, rows
from .ops.call import frozen_among, prepare
from .ops.eight_bits import plain
from .ops.mlp_arrays import as_pairs, stacked
from .ops.moe_arrays import MoeArrays
from .ops.moe_schedule import Midway, MoeCall, MoeChunk, MoeSchedule, schedule_moe
from .ops.options import Indivisible, MoeOptions, Overlap, Save, Transport
from .ops.recipes import Kind, QuantLike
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
    wi: Weight | Sequence[Weight],
    wo: Weight,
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
    quant: QuantLike = None,
    indivisible: Indivisible = "error",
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
        quant: as for `mlp`.
        indivisible: as for `mlp`.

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
    local = as_pairs(local) if schedule.as_pairs else local
    wi, wo, bi, bo = _gather_weights(call, local, "y")
    y_type = call.result_type(tokens.x.reduce, call.dtype)

    def send(chunk: MoeChunk, local: MoeArrays) -> Any:
        routed = _route(call, schedule, chunk, local)
        return routed, _gather_tokens(call, schedule, chunk, "x", local.x)

    def sort(sent: Any) -> Any:
        (routing, _, weights), x = sent
        return sent[0], routing.dispatch("x", x, weights if on_inputs else None)

    def multiply(number: int, sent: Any, preacts: Preacts, midway: Midway) -> tuple[Any, Preacts]:
        routed, x = sent
        groups = routed[0].groups
        run = functools.partial(call.run, used=schedule.chunks[number].used_rows(call, groups))
        problem = epilogues.gate_up(
            x, wi, call.activation, bias=bi, keep_preact=keep_preact, groups=groups
        )
        (hidden,), *preact = midway(run("hidden", problem))
        ((y,),) = run("y", epilogues.matmul(hidden, wo, out_dtype=y_type, groups=groups))
        return (routed, y), (*preacts, *preact)

    def bring_home(_: MoeChunk, multiplied: Any) -> tuple[Array, Array]:
        (routing, ids, weights), y = multiplied
        y = weighted_sum(routing.collect("y", y), None if on_inputs else weights)
        if bo is not None:
            y += _dot(call, _bias_shares(call, routing, ids, weights, len(bo)), bo)
        return call.reduce("y", tokens.x.reduce, y, call.dtype), jnp.stack(
            [routing.asked, routing.taken]
        )

    preacts: Preacts = ()
    home, preacts = schedule.run(_tokens_of(local), preacts, send, sort, multiply, bring_home)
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
    call: MoeCall,
    schedule: MoeSchedule,
    local: MoeArrays,
    preacts: Preacts | None,
    dy: Array,
    frozen: Container[str] = (),
) -> MoeArrays:
    """Takes dy and x to the experts, multiplies four times, and brings each gradient home.

    Those of `wi` and `wo` that are `frozen` get no gradient, and cost no product.
    """
    plan, tokens, on_inputs = call.plan, schedule.tokens, call.options.weight_inputs
    # Without a barrier, XLA keeps the forward pass's gathers and sorted rows alive for reuse.
    fenced = {"x": local.x, "ids": local.ids, "weights": local.weights}
    if preacts is None or plan.wi.gather.travels or plan.wo.gather.travels:
        fenced |= {"wi": local.wi, "wo": local.wo}
    fenced, dy = lax.optimization_barrier((fenced, dy))
    local = local._replace(**fenced)
    local = as_pairs(local) if schedule.as_pairs else local
    wi, wo, bi, bo = _gather_weights(call, local, "dx", with_bi=preacts is None)
    two_forms = preacts is None and call.options.quant.has_two_forms
    wi_again = _gather_wi(call, local, "y") if two_forms else wi
    dx_type = call.result_type(tokens.x.reduce, call.dtype)

    def send(chunk: MoeChunk, inputs: tuple[MoeArrays, Array]) -> Any:
        routing, ids, weights = _route(call, schedule, chunk, inputs[0])
        dy = _gather_tokens(call, schedule, chunk, "dy", inputs[1])
        x = _gather_tokens(call, schedule, chunk, "x", inputs[0].x)
        dbo, dweights = None, jnp.zeros_like(weights)
        if bo is not None:
            share = functools.partial(_bias_shares, call, routing, ids, experts=len(bo))
            shares, pull_back = jax.vjp(share, weights)
            dbo, (dweights,) = _dot(call, shares.T, dy), pull_back(_dot(call, dy, bo.T))
        return routing, weights, dweights, dy, x, dbo

    def sort(sent: Any) -> Any:
        routing, weights, dweights, dy, x, dbo = sent
        sorted_rows = (
            routing.dispatch("dy", dy),
            routing.dispatch("x", x, weights if on_inputs else None),
            None if on_inputs else routing.dispatch_weights(weights),
        )
        return (routing, weights, dweights, x if on_inputs else None), sorted_rows, dbo

    def multiply(number: int, sent: Any, sums: _Sums, midway: Midway) -> tuple[Any, _Sums]:
        routed, (dy, x, weights), dbo = sent
        groups, last = routed[0].groups, number == len(schedule.chunks) - 1
        used = schedule.chunks[number].used_rows(call, groups)
        run = functools.partial(call.run, used=used)
        # Gate and up share each form of x, and XLA cannot merge two loops that make it.
        x_by_row, x = (call.rounding.ready(kind, 0, x, used) for kind in ("y", "dw"))

        def matmul(name: str, a: Any, b: Any, **how: Any) -> Array:
            paired = len(wi) == 2 and name != "dwo"
            return run(name, epilogues.matmul(a, b, groups=groups, paired=paired, **how))[0][0]

        def weight_grad(name: str, a: Array, b: Array, total: Array | None) -> Array:
            """Sums stay in f32 until their last term is in."""
            way, like = (plan.wo, local.wo) if name == "dwo" else (plan.wi, local.wi[0])
            dtype = call.result_type(way.reduce, like.dtype) if last else _F32
            return matmul(name, a, b, transpose_a=True, accumulator=total, out_dtype=dtype)

        preact = preacts[number] if preacts else tuple(
            matmul("preact", x_by_row, w, bias=bias, out_dtype=call.dtype)
            for w, bias in itertools.zip_longest(wi_again, bi)
        )  # fmt: skip
        problem = epilogues.gate_up_grad(
            dy, wo, preact, call.activation, groups=groups, weights=weights
        )
        dpreact, (hidden,), *dweights = run("dpreact", problem)
        dwo = None if "wo" in frozen else weight_grad("dwo", hidden, dy, sums.wo)
        (dpreact, dwo), dx = midway((dpreact, dwo)), None
        for part, w in zip(dpreact, wi, strict=True):
            how = {"transpose_b": True, "contract": part.ndim - 1, "out_dtype": dx_type}
            dx = matmul("dx", part, w, accumulator=dx, **how)
        dwi = [
            weight_grad("dwi", x, *pair)
            for pair in zip(dpreact, () if "wi" in frozen else sums.wi, strict=False)
        ]
        dbi = [
            add(total, _sum_groups(plain(part), groups))
            for part, total in zip(dpreact, sums.bi if local.bi else (), strict=False)
        ]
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

    home, sums = schedule.run((_tokens_of(local), dy), _Sums(), send, sort, multiply, bring_home)
    dx, dweights = map(jnp.concatenate, zip(*home, strict=True))
    grads = MoeArrays(
        x=dx.reshape(local.x.shape),
        wi=call.gradient("wi", sums.wi, local.wi) or None,
        wo=call.gradient("wo", sums.wo, local.wo),
        ids=None,
        weights=dweights.reshape(local.weights.shape),
        bi=call.gradient("bi", sums.bi, local.bi),
        bo=call.gradient("bo", sums.bo, local.bo),
    )
    return stacked(grads) if schedule.as_pairs else grads


def _gather_weights(call: MoeCall, local: MoeArrays, kind: Kind, with_bi: bool = True) -> Any:
    """All-gathers this device's experts over the FSDP axes, and `bo` whole."""
    plan, wi = call.plan, _gather_wi(call, local, kind)
    rest = (
        call.gather("wo", plan.wo.gather, call.weight("wo", local.wo, kind)),
        tuple(call.gather("bi", plan.bi.gather, bias) for bias in local.bi if with_bi),
        None if local.bo is None else call.gather("bo", plan.bo.gather, local.bo),
    )
    return wi, *vary(rest, frozenset(plan.axes))


def _gather_wi(call: MoeCall, local: MoeArrays, kind: Kind) -> Any:
    wi = (call.gather("wi", call.plan.wi.gather, call.weight("wi", w, kind)) for w in local.wi)
    return vary(tuple(wi), frozenset(call.plan.axes))


def _tokens_of(local: MoeArrays) -> MoeArrays:
    return local._replace(wi=(), wo=None, bi=(), bo=None)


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
    gate_up = [()] * (arrays.stacked and not schedule.as_pairs)
    preact_spec = make_spec([plan.replicas + plan.expert, *gate_up, plan.tensor])

    def on_devices(arrays: MoeArrays, keep_preact: bool) -> Any:
        body = functools.partial(forward, call, schedule, keep_preact=keep_preact)
        return region.on_each_device(body, (specs,), (specs.x, jax.P(), preact_spec))(arrays)

    def forward_rule(primals: Any) -> Any:
        arrays = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        y, counts, preacts = on_devices(arrays, keep_preact=call.options.save == "preact")
        # The backward pass needs gate and up together, so any one name saves both.
        for name in ("moe_mlpwi_0", "moe_mlpwi_1", "mlpwi_0", "mlpwi_1"):
            preacts = checkpoint_name(preacts, name)
        return (y, counts), (arrays, preacts, frozen_among(primals, "wi", "wo"))

    def backward_rule(residuals: Any, cotangents: Any) -> tuple[MoeArrays | None]:
        (arrays, preacts, frozen), dy = residuals, cotangents[0]
        if isinstance(dy, jax.custom_derivatives.SymbolicZero):
            return (None,)
        body = functools.partial(backward, call, schedule, frozen=frozen)
        grads = meshes.gradient_specs(specs._replace(ids=None, **dict.fromkeys(frozen)))
        return (
            region.on_each_device(body, (specs, preact_spec, specs.x), grads)(arrays, preacts, dy),
        )

    differentiable = jax.custom_vjp(lambda arrays: on_devices(arrays, keep_preact=False)[:2])
    differentiable.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    with jax.named_scope("shardmap.moe"):
        found = call.enter(differentiable, arrays, arrays.x.shape, plan.x)
    y, counts = found if arrays.x.size else (found, jnp.zeros((2, schedule.experts), jnp.int32))
    stats = None if counts is None else MoeStats(counts[0], (counts[0] - counts[1]).sum())
    return meshes.pin(y, call.specs.x, call.mesh), stats
