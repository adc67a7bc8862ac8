"""The MLP: `mlp`, then its forward and backward passes as one device runs them."""

import dataclasses
import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from .comm import meshes
from .comm.rings import add
from .kernels import epilogues
from .kernels.activations import ActivationLike
from .kernels.spec import Parts
from .ops.arguments import Weight, rows
from .ops.call import frozen_among, prepare
from .ops.chunks import Chunk
from .ops.eight_bits import plain
from .ops.hidden_mask import HiddenMask
from .ops.lora import Adapters, LoraTerms
from .ops.mlp_arrays import MlpArrays, as_pairs, stacked
from .ops.mlp_schedule import MlpCall, MlpSchedule, schedule_mlp
from .ops.options import Indivisible, Options, Overlap, Save
from .ops.recipes import Kind, QuantLike
from .ops.token_ring import around_token_ring
from .specs import MlpSpecs

type Preacts = tuple[Parts, ...]  # For each block of tokens, with a leading axis for chunks.


def mlp(
    x: ArrayLike,
    wi: Weight | Sequence[Weight],
    wo: Weight,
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
    quant: QuantLike = None,
    lora: Mapping[str, Sequence[ArrayLike]] | None = None,
    lora_scale: ArrayLike = 1.0,
    indivisible: Indivisible = "error",
) -> Array:
    """Computes `(activation(x @ wi[:, 0]) * (x @ wi[:, 1])) @ wo` on a mesh.

    Shapes are global: D is the model width and F the hidden width.

    Args:
        x: `[..., D]` tokens.
        wi: `[D, 2, F]` with the gate first, a `(gate, up)` pair of `[D, F]`, or one `[D, F]`
            for an ungated MLP.
        wo: `[F, D]`. A weight may be in 8 bits already, as `quantize` makes it.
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
        overlap: whether tokens or weights travel on rings, between the products. `"auto"` decides
            from a model of the chip, and `shardmap.plan` shows its choice.
        save: `"preact"` keeps the pre-activations for the backward pass, and `"nothing"`
            computes them again there.
        chunks: runs each device's tokens in up to this many pieces, to cap memory.
        quant: multiplies in 8 bits, by `"fp8"`, `"fp8_row"`, `"fp8_block"`, `"int8"` or a `Quant`.
        lora: an adapter `(a, b)` for any of `"wi_0"` (the gate), `"wi_1"` and `"wo"`, which then
            acts as if the weight had `lora_scale * a @ b` added.
        lora_scale: a number.
        indivisible: with `"replicate"`, a token dimension that its axes do not divide stays whole.

    Returns:
        `[..., D]`, with the layout `specs.x`.

    Raises:
        SpecError: while tracing, if `specs` does not fit the mesh or the shapes.
    """
    arrays = MlpArrays.parse(x, wi, wo, bi, bo, hidden_mask, lora, lora_scale)
    options = Options.among(locals())
    call = prepare(arrays, specs, meshes.find_mesh(mesh, arrays), options, activation)
    y: Array = checkpoint_name(_mlp(call, call.place(arrays)), "mlpwo")
    return y


def forward(
    call: MlpCall, schedule: MlpSchedule, local: MlpArrays, keep_preact: bool
) -> tuple[Array, Preacts | None]:
    """Gathers the weights and x, multiplies twice, and reduce-scatters y."""
    plan, activation = call.plan, call.activation
    local = as_pairs(local) if schedule.as_pairs else local
    wi, wo = _gather_weights(call, schedule, local, backward=False)
    bi = tuple(call.gather("bi", plan.bi.gather, bias) for bias in local.bi)
    masks, lora = HiddenMask.gather(call, schedule, local), _gather_adapters(call, local)
    early_bias, late_bias, y_type = call.output_form(plan.x, local.bo)

    def one_chunk(chunk: Chunk, *_: None) -> tuple[Array, None, Preacts | None]:
        preacts: list[Parts] = []

        def gate_up(step: int, tokens: Sequence[Array], _: None) -> tuple[Any, None]:
            (x,), mask = tokens, masks.of(chunk, step)
            addend = lora.preact(x, stacked=wi[0].ndim == 3)
            problem = epilogues.gate_up(
                x, wi, activation, bias=bi, mask=mask, addend=addend, keep_preact=keep_preact
            )
            (hidden,), *preact = call.run("hidden", problem)
            preacts.extend(preact)
            return (hidden, lora.down(hidden)), None

        def down(inputs: Any, weights: Any) -> Array:
            (hidden, low_rank), (wo, wo_b) = inputs, weights
            addend = lora.dot(low_rank, wo_b)
            return schedule.y(call, hidden, wo, y_type, bias=early_bias, total=addend)[0]

        x, weights = chunk.take(rows(local.x)).astype(call.dtype), (wo, lora.of.wo_b)
        if schedule.token_ring:
            y, _state = around_token_ring(
                call, schedule, {"x": x}, gate_up, None, "y", down, weights, 1
            )
        else:
            x = call.gather("x", plan.x.gather, x)
            hidden, _state = gate_up(0, [x], None)
            y = call.reduce("y", plan.x.reduce, down(hidden, weights), y_type)
        return call.output(y, late_bias), None, tuple(preacts) or None

    y, _, preacts = schedule.chunks.run(one_chunk)
    # Without the barrier XLA keeps the hidden value alive, to reuse it in the backward pass.
    return y.reshape(local.x.shape), jax.tree.map(lax.optimization_barrier, preacts)


class _Sums(NamedTuple):
    """One device's terms of the gradients that are summed over tokens."""

    wi: Sequence[Array | None] = (None, None)
    wo: Array | None = None
    bi: Sequence[Array | None] = (None, None)
    mask: Array | None = None
    lora: Adapters | None = None


def backward(
    call: MlpCall,
    schedule: MlpSchedule,
    local: MlpArrays,
    preacts: Preacts | None,
    dy: Array,
    frozen: Container[str] = ("mask",),
) -> MlpArrays:
    """Gathers the weights, dy and x, multiplies four times, and reduces each gradient.

    Those of `wi`, `wo` and `mask` that are `frozen` get no gradient, and cost no product.
    """
    plan, activation = call.plan, call.activation
    local, preacts, dy = _apart_from_forward(call, schedule, local, preacts, dy)
    local = as_pairs(local) if schedule.as_pairs else local
    if "wo" in frozen:
        schedule = dataclasses.replace(schedule, dwo=schedule.dwo.off_ring())
    wi, wo = _gather_weights(call, schedule, local, backward=True)
    wi_again = wi
    if preacts is None and call.options.quant.has_two_forms:
        wi_again = tuple(
            call.gather("wi", plan.wi.gather, call.weight("wi", w, "y")) for w in local.wi
        )
    bi = [call.gather("bi", plan.bi.gather, bias) for bias in local.bi if preacts is None]
    masks, lora = HiddenMask.gather(call, schedule, local), _gather_adapters(call, local)
    dx_type = call.result_type(plan.x.reduce, local.x.dtype)
    dwi_type = call.result_type(plan.wi.reduce, local.wi[0].dtype)
    dwo_type = call.result_type(plan.wo.reduce, local.wo.dtype)

    def recompute(x: Array) -> Parts:
        addends = lora.preact(x, stacked=wi[0].ndim == 3)
        return tuple(
            schedule.preact(call, x, w, call.dtype, bias=bias, total=addend)[0]
            for w, bias, addend in itertools.zip_longest(wi_again, bi, addends)
        )

    def one_chunk(chunk: Chunk, sums: Any, saved: Preacts | None) -> tuple[Array, _Sums, None]:
        def gate_up_grad(step: int, tokens: Sequence[Array], sums: _Sums) -> tuple[Any, _Sums]:
            (dy, x), mask = tokens, masks.of(chunk, step)
            preact, addend = saved[step] if saved else recompute(x), lora.dhidden(dy)
            # Sums stay in f32 until their last term is in.
            last = chunk.index is None and step == schedule.blocks - 1
            types = (dwi_type, dwo_type) if last else (jnp.dtype(jnp.float32),) * 2
            grad = functools.partial(
                epilogues.gate_up_grad, activation=activation, mask=mask, addend=addend
            )
            if schedule.dwo.ring:
                # Nothing comes before `dy @ wo.T` for wo to travel beside, so dwo goes first.
                hidden: Any = epilogues.hidden(preact, activation, mask).astype(call.dtype)
                dwo, (whole_wo,) = schedule.dwo(call, hidden, dy, types[1], gathering={"wo": wo})
                (dpreact,) = call.run("dpreact", grad(dy, whole_wo, preact, with_hidden=False))
            else:
                whole_wo, dwo = wo, None
                is_read = "wo" not in frozen or lora.of.wo_a is not None
                dpreact, *rest = call.run("dpreact", grad(dy, wo, preact, with_hidden=is_read))
                hidden = rest[0][0] if is_read else None
                if "wo" not in frozen:
                    dwo, _ = schedule.dwo(call, hidden, dy, types[1], total=sums.wo)
            dwi = [
                schedule.dwi(call, x, part, types[0], total=total)[0]
                for part, total in zip(dpreact, () if "wi" in frozen else sums.wi, strict=False)
            ]
            dbi = [
                add(total, plain(part).sum(0, dtype=jnp.float32))
                for part, total in zip(dpreact, sums.bi if local.bi else (), strict=False)
            ]
            dmask = sums.mask
            if "mask" not in frozen:
                dmask = add(dmask, masks.gradient(chunk, step, dy, whole_wo, preact, addend))
            dlora = lora.gradients(x, hidden, dpreact, dy, sums.lora)
            return (dpreact, lora.back(dpreact)), _Sums(dwi, dwo, dbi, dmask, dlora)

        def x_grad(inputs: Any, weights: Any) -> Array:
            (dpreact, low_rank), (wi, wi_a) = inputs, weights
            dx: Any = lora.dx(low_rank, wi_a)
            for part, w in zip(dpreact, wi, strict=True):
                dx, _ = schedule.dx(call, part, w, dx_type, total=dx)
            return dx

        tokens = {
            "dy": chunk.take_new(rows(dy)).astype(call.dtype),
            "x": chunk.take(rows(local.x)).astype(call.dtype),
        }
        sums, weights = sums or _Sums(), (wi, lora.of.wi_a)
        if schedule.token_ring:
            dx, sums = around_token_ring(
                call, schedule, tokens, gate_up_grad, sums, "dx", x_grad, weights, 0
            )
        else:
            gathered = [call.gather(name, plan.x.gather, array) for name, array in tokens.items()]
            dpreact, sums = gate_up_grad(0, gathered, sums)
            dx = call.reduce("dx", plan.x.reduce, x_grad(dpreact, weights), dx_type)
        return dx.astype(local.x.dtype), sums, None

    dx, sums, _ = schedule.chunks.run(one_chunk, preacts)
    dwo = call.gradient("wo", sums.wo, local.wo, schedule.dwo.beside_ring(2, plan.wo))
    dwi = call.gradient("wi", sums.wi, local.wi, schedule.dwi.beside_ring(2, plan.wi)) or None
    if preacts is None:
        # Memory comes first. A TPU would keep every layer's whole gradients, to sum them last.
        dx, dwi, dwo = lax.optimization_barrier((dx, dwi, dwo))
    dbi = call.gradient("bi", sums.bi, local.bi)
    dbo = None if local.bo is None else call.bias_gradient("dbo", plan.bo, dy, local.bo)
    dmask = None if "mask" in frozen else masks.reduce(sums.mask)
    dlora = Adapters(*map(call.gradient, Adapters._fields, sums.lora, local.lora))
    grads = MlpArrays(dx.reshape(local.x.shape), dwi, dwo, dbi, dbo, dmask, dlora)
    return stacked(grads) if schedule.as_pairs else grads


def _gather_adapters(call: MlpCall, local: MlpArrays) -> LoraTerms:
    """All-gathers them over the FSDP axes."""
    gathered = (
        jax.tree.map(functools.partial(call.gather, name, getattr(call.plan, name).gather), arrays)
        for name, arrays in local.lora._asdict().items()
    )
    return LoraTerms(Adapters(*gathered), call.options.precision)


def _gather_weights(
    call: MlpCall, schedule: MlpSchedule, local: MlpArrays, backward: bool
) -> tuple[Any, Any]:
    """All-gathers `wi` and `wo` over the FSDP axes. One that travels on a ring stays a shard."""
    plan = call.plan
    for_wi = schedule.dx.beside_ring(1, plan.wi) if backward else plan.wi.gather
    kind: Kind = "dx" if backward else "y"
    wi, wo = tuple(call.weight("wi", w, kind) for w in local.wi), call.weight("wo", local.wo, kind)

    def gather_wi(wi: Parts) -> Parts:
        return tuple(call.gather("wi", for_wi, w) for w in wi)

    on_ring = schedule.dwo.ring if backward else schedule.y.ring
    for_wo = plan.wo.gather.without_last() if on_ring else plan.wo.gather
    gather_wo = functools.partial(call.gather, "wo", for_wo)
    if not schedule.stagger:
        return gather_wi(wi), gather_wo(wo)
    # The second gather starts when the first ends, so the first has the links to itself and XLA
    # cannot combine the two. The first product does not wait for the second.
    if backward and call.options.save == "preact":
        wi, wo = lax.optimization_barrier((wi, gather_wo(wo)))
        return gather_wi(wi), wo
    wi, wo = lax.optimization_barrier((gather_wi(wi), wo))
    return wi, gather_wo(wo)


def _apart_from_forward(
    call: MlpCall, schedule: MlpSchedule, local: MlpArrays, preacts: Preacts | None, dy: Array
) -> tuple[MlpArrays, Preacts | None, Array]:
    """Without a barrier, XLA keeps the forward pass's gathers and products alive for reuse.

    Weights that stay at home are left out, so that XLA need not cast them twice. So are the
    pre-activations, which `scan` would copy, unless they must keep the steps of a ring in turn.
    """
    fenced: dict[str, Any] = {"x": local.x, "bi": local.bi, "mask": local.mask}
    if preacts is None or call.plan.wi.gather.travels or call.plan.wo.gather.travels:
        fenced |= {"wi": local.wi, "wo": local.wo}
    if schedule.token_ring or schedule.dwo.ring:
        fenced, preacts, dy = lax.optimization_barrier((fenced, preacts, dy))
    else:
        fenced, dy = lax.optimization_barrier((fenced, dy))
    return local._replace(**fenced), preacts, dy


@functools.partial(jax.jit, static_argnums=0)
def _mlp(call: MlpCall, arrays: MlpArrays) -> Array:
    """Each pass in its own `shard_map`, joined by one `custom_vjp`."""
    schedule, specs = schedule_mlp(call, arrays), arrays.partition_specs(call.plan)
    region = meshes.Region.here(call.mesh)
    preact_spec = schedule.preact_spec(call.plan, arrays)

    def on_devices(arrays: MlpArrays, keep_preact: bool) -> tuple[Array, Preacts | None]:
        body = functools.partial(forward, call, schedule, keep_preact=keep_preact)
        return region.on_each_device(body, (specs,), (specs.x, preact_spec))(arrays)

    def forward_rule(primals: Any) -> tuple[Array, Any]:
        arrays = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        y, preacts = on_devices(arrays, keep_preact=call.options.save == "preact")
        # The backward pass needs gate and up together, so for a pair either name saves both.
        for name in ("mlpwi_0", "mlpwi_1", "mlpwi") if len(arrays.wi) == 2 else ("mlpwi",):
            preacts = checkpoint_name(preacts, name)
        return y, (arrays, preacts, frozen_among(primals, "wi", "wo", "mask"))

    def backward_rule(residuals: Any, dy: Array) -> tuple[MlpArrays | None]:
        arrays, preacts, frozen = residuals
        if isinstance(dy, jax.custom_derivatives.SymbolicZero):
            return (None,)
        body = functools.partial(backward, call, schedule, frozen=frozen)
        grads = meshes.gradient_specs(specs._replace(**dict.fromkeys(frozen)))
        return (
            region.on_each_device(body, (specs, preact_spec, specs.x), grads)(arrays, preacts, dy),
        )

    differentiable = jax.custom_vjp(lambda arrays: on_devices(arrays, keep_preact=False)[0])
    differentiable.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    with jax.named_scope("shardmap.mlp"):
        y = call.enter(differentiable, arrays, arrays.x.shape, call.plan.x)
    return meshes.pin(y, call.specs.x, call.mesh)
