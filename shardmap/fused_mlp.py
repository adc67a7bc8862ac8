"""`mlp`, and the one forward and backward pass that dense layers and experts both run.

Each pass gathers the weights, and gives its two halves to a `TokenFlow`, which brings them the
tokens a block at a time and takes their result home.
"""

import dataclasses
import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from . import plain_jax
from .arguments.adapters import Adapters
from .arguments.checks import Weight, WeightLike, rows
from .arguments.mlp import LayerArrays, MlpArrays
from .arguments.moe import MoeArrays
from .arguments.options import Indivisible, Options, Overlap, Save
from .call import LayerCall, MlpCall, prepare
from .comm import meshes
from .comm.rings import add
from .kernels import epilogues
from .kernels.activations import ActivationLike
from .kernels.problem import Operand, OperandLike, Parts
from .lora import LoraTerms
from .passes import Forward, Gradients, Passes, Preacts, no_tokens
from .quant.experts import UsedRows
from .quant.operands import plain
from .quant.readers import Reader, operands
from .quant.recipes import Kind, QuantLike
from .schedule.dense import schedule_mlp
from .schedule.layer import LayerSchedule
from .schedule.matmuls import CollectiveMatmul, Factors, Side
from .specs import MlpSpecs, make_spec
from .tokens import flow_for
from .tokens.flow import Block, Blocks, Halfway, Inner, Sums, WeightGradients, Weights

_F32 = jnp.dtype(jnp.float32)


def mlp(
    x: ArrayLike,
    wi: WeightLike | Sequence[WeightLike],
    wo: WeightLike,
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
        wo: `[F, D]`. A weight may be in 8 or 4 bits already, as `quantize` makes it.
        specs: the layouts. An argument placed otherwise is resharded on entry. Left out, XLA
            partitions the layer over any Auto axes, as it would plain JAX.
        mesh: by default, the mesh of `jax.set_mesh`.
        activation: a name, an elementwise function, or a `(gate, up)` pair of these.
        bi: `[2, F]`, a pair of `[F]`, or `[F]`, following `wi`.
        bo: `[D]`.
        hidden_mask: a multiplier that broadcasts to the `[..., F]` hidden value.
        dtype: the compute and output type, by default that of `x`. Matmuls accumulate in f32.
        reduce_dtype: the type in which partial sums cross devices, by default `dtype`.
        precision: as for `jax.lax.dot`.
        backend: `"auto"`, `"xla"`, `"pallas_gpu"`, `"pallas_tpu"` or `"triton"`. A named
            backend runs every matmul or raises.
        interpret: run the named backend's kernels on the CPU.
        overlap: whether tokens or weights are sent on rings, between the matmuls. `"auto"` decides
            from a model of the chip, and `shardmap.plan` shows its choice.
        save: `"preact"` keeps the pre-activations for the backward pass, and `"nothing"`
            computes them again there.
        chunks: runs each device's tokens in up to this many pieces, to cap memory.
        quant: multiplies in 8 bits, by `"fp8_block"` (start there), `"fp8_row"`, `"int8"`, `"fp8"`,
            `"mxfp8"` or a `Quant`. With `"fp8"` all tokens share a scale, so a large one spoils
            the others.
        lora: an adapter `(a, b)` for any of `"wi_0"` (the gate), `"wi_1"` and `"wo"`, which then
            acts as if the weight had `lora_scale * a @ b` added.
        lora_scale: a number.
        indivisible: `"replicate"` replicates a token dimension that its axes do not divide.

    Returns:
        `[..., D]`, with the layout `specs.x`.

    Raises:
        SpecError: while tracing, if `specs` does not fit the mesh or the shapes.
    """
    arrays = MlpArrays.parse(x, wi, wo, bi, bo, hidden_mask, lora, lora_scale)
    options = Options(
        dtype=dtype,
        reduce_dtype=reduce_dtype,
        precision=precision,
        backend=backend,
        interpret=interpret,
        overlap=overlap,
        save=save,
        chunks=chunks,
        quant=quant,
        indivisible=indivisible,
    )
    call = prepare(arrays, specs, meshes.find_mesh(mesh, arrays), options, activation)
    run = plain_jax.mlp if call.left_to_xla else _dense
    y: Array = checkpoint_name(run(call, call.place(arrays)), "mlpwo")
    return y


@functools.partial(jax.jit, static_argnums=0)
def _dense(call: MlpCall, arrays: MlpArrays) -> Array:
    with jax.named_scope("shardmap.mlp"):
        return Layer(call, schedule_mlp(call, arrays)).apply(arrays).y


class Layer(NamedTuple):
    """A dense MLP or a mixture of experts. The passes run on one device, inside `shard_map`."""

    call: LayerCall
    schedule: LayerSchedule

    def apply(self, arrays: MlpArrays | MoeArrays) -> Forward:
        """On whole arrays."""
        call = self.call
        if not arrays.x.size:
            y = no_tokens(arrays.x.shape, call.dtype, call.plan.x.stored, call.mesh, arrays)
            return Forward(meshes.pin(y, call.specs.x, call.mesh))
        passes = Passes(
            forward=self.forward,
            backward=self.backward,
            specs=call.specs_of(arrays),
            y_spec=make_spec(call.plan.x.stored),
            preact_spec=self.schedule.preact_spec,
            preact_names=arrays.preact_names if call.options.save == "preact" else (),
            may_freeze=("wi", "wo", "mask"),
        )
        y, counts, _ = passes.on(call.mesh)(call.enter(arrays))
        return Forward(meshes.pin(y, call.specs.x, call.mesh), counts)

    # The forward pass.

    def forward(self, local: LayerArrays, keep_preact: bool) -> Forward:
        """Gathers the weights and x, multiplies twice, and reduces y."""
        local = local.as_pairs() if self.schedule.as_pairs else local
        both_forms = self.quantized_once if keep_preact else ()
        weights = self.gather_weights(local, "y", with_bi=True, both_forms=both_forms)
        flow = flow_for(self.call, self.schedule, local, weights)
        mapped = flow.map(functools.partial(self.hidden, keep_preact), self.y)
        # Without the barrier XLA keeps the hidden value alive, to reuse it in the backward pass.
        preacts = jax.tree.map(lax.optimization_barrier, mapped.preacts)
        return Forward(mapped.out, mapped.counts, preacts)

    def hidden(self, keep_preact: bool, weights: Weights, block: Block) -> Halfway:
        """`activation(x @ gate) * (x @ up)`."""
        lora = self.lora(weights, block.used)
        assert block.x is not None
        problem = epilogues.gate_up(
            self.in_both_forms(block.x) if keep_preact else block.x,
            weights.wi,
            self.call.activation,
            bias=weights.bi,
            mask=block.mask,
            addend=lora.preact(block.x, weights.stacked),
            keep_preact=keep_preact,
            groups=block.groups,
            out_dtype=self.call.dtype,
        )
        readers = [self.schedule.matmuls.y.reader(Side.A), *_plain_for(weights.lora.wo_a)]
        out = self.call.bind("hidden", problem, block.used, {"hidden": readers})()
        (hidden,) = operands(out, "hidden")
        return Halfway(Inner((hidden,), (lora.down(hidden),)), out.get("preact"))

    def y(self, weights: Weights, inner: Inner, dtype: jnp.dtype, used: UsedRows | None) -> Array:
        """`hidden @ wo`."""
        (hidden,), (low_rank,) = inner
        addend = self.lora(weights, used).dot(low_rank, weights.lora.wo_b)
        return self.schedule.matmuls.y(
            self.call, hidden, weights.wo, dtype, bias=weights.bo, total=addend, used=used
        )

    # The backward pass.

    def backward(
        self, local: LayerArrays, preacts: Preacts | None, dy: Array, frozen: Container[str]
    ) -> Gradients:
        """Gathers the weights, dy and x, multiplies four times, and reduces each gradient.

        Those of `wi`, `wo` and `mask` that are `frozen` get no gradient, and cost no matmul.
        """
        call, plan = self.call, self.call.plan
        local, preacts, dy = self.apart_from_forward(local, preacts, dy)
        local = local.as_pairs() if self.schedule.as_pairs else local
        layer = self.without_dwo() if "wo" in frozen else self
        may_recompute = preacts is None or self.schedule.may_recompute
        both_forms = self.quantized_once if preacts is not None else ("wi",)
        weights = layer.gather_weights(local, "dx", may_recompute, both_forms)
        has_both = call.quant.tile_size and not plan.wi.gather.steps
        if preacts is None and (call.quant.has_two_forms or has_both):
            weights = weights._replace(wi_forward=self.forward_wi(local.wi, both_forms))
        elif call.quant.has_two_forms and may_recompute:
            weights = weights._replace(wi_shards=local.wi)

        wanted = Wanted(
            wi=None if "wi" in frozen else call.result_type(plan.wi.reduce, local.wi[0].dtype),
            wo=None if "wo" in frozen else call.result_type(plan.wo.reduce, local.wo.dtype),
            bi=bool(local.bi),
            mask="mask" not in frozen,
        )
        flow = flow_for(call, layer.schedule, local, weights, dy, preacts)
        of_weights = WeightGradients(
            functools.partial(layer.dwo, wanted), functools.partial(layer.dwi, wanted)
        )
        dpreact = functools.partial(layer.dpreact, wanted)
        dx, sums, _, _, of_flow = flow.map(dpreact, layer.dx, of_weights)

        matmuls = layer.schedule.matmuls
        dwo = call.gradient("wo", sums.wo, local.wo, matmuls.dwo.remaining_reduction(plan.wo))
        dwi = call.gradient("wi", sums.wi, local.wi, matmuls.dwi.remaining_reduction(plan.wi))
        if self.schedule.reduces_at_once:
            # Memory comes first. A TPU would keep every layer's whole gradients, to sum them last.
            dx_rows, dwi, dwo = lax.optimization_barrier((rows(dx), dwi, dwo))
            dx = dx_rows.reshape(dx.shape)
        dbi, dbo = call.gradient("bi", sums.bi, local.bi), call.gradient("bo", sums.bo, local.bo)
        dlora = Adapters._make(map(call.gradient, Adapters._fields, sums.lora, local.lora))
        if self.schedule.as_pairs:
            dwi, dbi = (parts and (jnp.stack(parts, -2),) for parts in (dwi, dbi))
        return {"x": dx, "wi": dwi, "wo": dwo, "bi": dbi, "bo": dbo, "lora": dlora, **of_flow}

    def dpreact(self, wanted: "Wanted", weights: Weights, block: Block) -> Halfway:
        """The pre-activations' gradient, from `dy @ wo.T`."""
        call, ring_dwo, lora = self.call, self.schedule.matmuls.dwo, self.lora(weights, block.used)
        dy, wo, used = block.dy, weights.wo, block.used
        assert dy is not None
        preact, addend = block.preact or self.preact_again(weights, block), lora.dhidden(dy)

        hidden: OperandLike | None = None
        dwo, dmask = None, None
        if ring_dwo.ring and wanted.wo is not None:
            # Nothing comes before `dy @ wo.T` for wo to be gathered beside, so dwo goes first.
            hidden = epilogues.hidden(preact, call.activation, block.mask).astype(call.dtype)
            dwo, (wo,) = ring_dwo.scattering(call, hidden, dy, _sum_type(wanted.wo, block), wo=wo)
        elif wanted.wo is not None:
            dy = call.quantizer.for_both(dy, ["dx", "dw"], used)
        readers = self.readers_of_dpreact(wanted, weights)
        problem = epilogues.gate_up_grad(
            dy,
            wo,
            preact,
            call.activation,
            mask=block.mask,
            addend=addend,
            with_hidden=bool(readers["hidden"]) and hidden is None,
            groups=block.groups,
            weights=block.row_weights,
        )
        out = call.bind("dpreact", problem, used, readers)()
        if wanted.mask:  # It costs a seventh matmul.
            problem = epilogues.matmul(dy, wo, transpose_b=True, accumulator=addend, out_dtype=_F32)
            (dhidden,) = call.bind("dhidden", problem)()["out"]
            dmask = dhidden * epilogues.hidden(preact, call.activation)
        (hidden,) = operands(out, "hidden") or (hidden,)
        (drow_weights,) = out.get("dweights", [None])
        parts = tuple(
            call.quantizer.for_both(x, readers["dpreact"], used) for x in operands(out, "dpreact")
        )
        for_dwo = None if dy is block.dy else Operand.of(dy).by_columns
        inner = Inner(parts, lora.back(parts))
        return Halfway(inner, None, hidden, dwo, dmask, drow_weights, for_dwo)

    def readers_of_dpreact(self, wanted: "Wanted", weights: Weights) -> dict[str, list[Reader]]:
        """Of both outputs of that matmul."""
        matmuls, lora = self.schedule.matmuls, weights.lora
        dpreact = [matmuls.dx.reader(Side.A), *_plain_for(lora.wi_b, wanted.bi or None)]
        dpreact += [] if wanted.wi is None else [matmuls.dwi.reader(Side.B)]
        hidden: list[Reader] = [] if wanted.wo is None else ["dw"]
        return {"dpreact": dpreact, "hidden": hidden + _plain_for(lora.wo_a)}

    def dwo(self, wanted: "Wanted", weights: Weights, blocks: Blocks, sums: Sums) -> Sums:
        """Adds `hidden.T @ dy`, and the gradients of the adapter beside `wo`."""
        terms, dlora = [], sums.lora
        for block, halfway in blocks:
            if halfway.hidden is not None and block.dy is not None:
                dy = block.dy if halfway.dy is None else halfway.dy
                terms.append(Factors(halfway.hidden, dy, block.used))
                dlora = self.lora(weights, block.used).of_wo(halfway.hidden, block.dy, dlora)
        last, halfway = blocks[-1]
        dwo = halfway.dwo  # On a ring it came first, and there is only one block.
        if wanted.wo is not None and dwo is None:
            dtype = _sum_type(wanted.wo, last)
            dwo = self.schedule.matmuls.dwo.summed(self.call, terms, dtype, sums.wo)
        return sums._replace(wo=dwo, lora=dlora)

    def dwi(self, wanted: "Wanted", weights: Weights, blocks: Blocks, sums: Sums) -> Sums:
        """Adds `x.T @ dpreact`, and the gradients of `bi` and of the adapters beside `wi`."""
        matmul, each_block, dbi, dlora = self.schedule.matmuls.dwi, [], sums.bi, sums.lora
        for block, halfway in blocks:
            inner = halfway.inner
            assert block.x is not None
            x = block.x if wanted.wi is None else self.shared_by_parts(matmul, block)
            each_block.append([Factors(x, part, block.used) for part in inner.parts])
            dlora = self.lora(weights, block.used).of_wi(block.x, *inner, dlora)
            if wanted.bi:
                pairs = itertools.zip_longest(dbi, inner.parts)
                dbi = tuple(add(total, block.sum_rows(plain(part))) for total, part in pairs)
        dwi = []
        if wanted.wi is not None:
            last, _ = blocks[-1]
            dtype = _sum_type(wanted.wi, last)
            for terms, total in itertools.zip_longest(zip(*each_block, strict=True), sums.wi):
                dwi.append(matmul.summed(self.call, terms, dtype, total))
        return sums._replace(wi=tuple(dwi), bi=dbi, lora=dlora)

    def dx(self, weights: Weights, inner: Inner, dtype: jnp.dtype, used: UsedRows | None) -> Array:
        """`dpreact @ wi.T`, summed over gate and up."""
        addend = self.lora(weights, used).dx(inner.low_rank, weights.lora.wi_a)
        terms = [Factors(part, w, used) for part, w in zip(inner.parts, weights.wi, strict=True)]
        return self.schedule.matmuls.dx.summed(self.call, terms, dtype, addend)

    def preact_again(self, weights: Weights, block: Block) -> Parts:
        """`x @ wi`, where the forward pass did not keep it."""
        call, matmul, used = self.call, self.schedule.matmuls.preact, block.used
        assert block.x is not None
        addends = self.lora(weights, used).preact(block.x, weights.stacked)
        wi = weights.wi_forward or self.forward_wi(weights.wi_shards) or weights.wi
        x = self.shared_by_parts(matmul, block)
        return tuple(
            matmul(call, x, w, call.dtype, bias=bias, total=addend, used=used)
            for w, bias, addend in itertools.zip_longest(wi, weights.bi, addends)
        )

    def forward_wi(
        self, shards: Sequence[Weight], both_forms: Container[str] = ()
    ) -> tuple[Weight, ...]:
        """Gathered as the forward pass has them."""
        call, gather = self.call, self.call.plan.wi.gather
        parts = call.weights({"wi": shards}, "y", both_forms)["wi"]
        return tuple(call.gather_weight("wi", gather, w) for w in parts)

    def shared_by_parts(self, matmul: CollectiveMatmul, block: Block) -> OperandLike:
        """x, which gate and up both read, quantised once for the two."""
        assert block.x is not None
        if matmul.reader(Side.A) == "plain":
            return block.x
        return self.call.quantizer.ready(matmul.kind, 0, self.in_both_forms(block.x), block.used)

    def in_both_forms(self, x: OperandLike) -> OperandLike:
        return self.call.quantizer.for_both(x, ["y", "dw"]) if self.schedule.reads_x_once else x

    def apart_from_forward[A: LayerArrays](
        self, local: A, preacts: Preacts | None, dy: Array
    ) -> tuple[A, Preacts | None, Array]:
        """Without a barrier, XLA keeps the forward pass's gathers and matmuls alive for reuse.

        Weights that are not gathered are left out, so that XLA need not cast them twice. So are the
        pre-activations, which `scan` would copy, unless they must keep a ring's steps in turn.
        """
        plan, fenced = self.call.plan, local.beside_weights
        if self.schedule.reads_x_once:
            del fenced["x"]
        is_gathered = plan.wi.gather.communicates or plan.wo.gather.communicates
        if preacts is None or is_gathered or self.call.reads_stored:  # Or its widened copy is kept.
            fenced |= {"wi": local.wi, "wo": local.wo}
        if self.schedule.token_ring or self.schedule.matmuls.dwo.ring:
            behind, preacts, dy = lax.optimization_barrier((fenced, preacts, dy))
        else:
            behind, dy = lax.optimization_barrier((fenced, dy))
        return dataclasses.replace(local, **behind), preacts, dy

    def without_dwo(self) -> "Layer":
        """With no dwo, there is no ring for wo to be gathered on."""
        matmuls = self.schedule.matmuls._replace(dwo=self.schedule.matmuls.dwo.off_ring())
        return self._replace(schedule=dataclasses.replace(self.schedule, matmuls=matmuls))

    # Both passes.

    @property
    def quantized_once(self) -> tuple[str, ...]:
        """The weights that one read serves for both passes, since no barrier parts the two."""
        plan = self.call.plan
        return () if plan.wi.gather.communicates or plan.wo.gather.communicates else ("wi", "wo")

    def gather_weights(
        self, local: LayerArrays, kind: Kind, with_bi: bool, both_forms: Container[str]
    ) -> Weights:
        """All-gathers the parameters over the FSDP axes. One that is on a ring stays a shard."""
        call, plan, matmuls = self.call, self.call.plan, self.schedule.matmuls
        shards = call.weights({"wi": local.wi, "wo": [local.wo]}, kind, both_forms)
        wi, (wo,) = shards["wi"], shards["wo"]
        if kind == "y":
            for_wi, for_wo = plan.wi.gather, matmuls.y.remaining_gather(Side.B, plan.wo)
        else:
            for_wi = matmuls.dx.remaining_gather(Side.B, plan.wi)
            for_wo = plan.wo.gather.without_last() if matmuls.dwo.ring else plan.wo.gather

        # Staggered, the second gather starts when the first ends. So the first has the links to
        # itself, XLA cannot combine the two, and the first matmul does not wait for the second.
        def fence[T](arrays: T) -> T:
            return lax.optimization_barrier(arrays) if self.schedule.stagger else arrays

        if self.schedule.stagger and kind == "dx" and call.options.save == "preact":
            wi, wo = fence((wi, call.gather_weight("wo", for_wo, wo)))
            wi = tuple(call.gather_weight("wi", for_wi, w) for w in wi)
        else:
            wi, wo = fence((tuple(call.gather_weight("wi", for_wi, w) for w in wi), wo))
            wo = call.gather_weight("wo", for_wo, wo)

        def gathered[T](name: str, arrays: T) -> T:
            return jax.tree.map(lambda x: call.gather(name, getattr(plan, name).gather, x), arrays)

        bi, bo = gathered("bi", local.bi if with_bi else ()), gathered("bo", local.bo)
        lora = Adapters._make(map(gathered, Adapters._fields, local.lora))
        return Weights(wi, wo, bi, bo, lora)

    def lora(self, weights: Weights, used: UsedRows | None) -> LoraTerms:
        return LoraTerms(weights.lora, self.call.dispatcher, used and used.groups)


class Wanted(NamedTuple):
    """Which gradients a backward pass makes. For a weight, that is the type to write, or None."""

    wi: jnp.dtype | None
    wo: jnp.dtype | None
    bi: bool
    mask: bool


def _plain_for(*users: object) -> list[Reader]:
    """Adapters and biases read the value itself, if there are any."""
    return ["plain"] if jax.tree.leaves(users) else []


def _sum_type(final: jnp.dtype, block: Block) -> jnp.dtype:
    """Sums stay in f32 until their last term is in."""
    return final if block.is_last else _F32
