"""How an MLP's plan is carried out at given sizes: in what chunks, and on which rings."""

import dataclasses
import functools
import math

from ..arguments.mlp import MlpArrays
from ..call import MlpCall
from ..comm.rings import Ring
from ..sharding.layouts import Axes, flat
from ..sharding.planner import OperandPlan
from ..specs import make_spec
from .chunks import Chunks
from .layer import LayerMatmuls, LayerSchedule, scales_need_pairs
from .overlap import Choice, OverlapPolicy, Sizes, Work

_WIDTH_BLOCKS = 4
# Each matmul's M, K and N, by the name of its result.
_DIMS = {"hidden": "TDF", "preact": "TDF", "dpreact": "TDF", "y": "TFD", "dx": "TFD"}
_DIMS |= {"dwi": "DTF", "dwo": "FTD"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlpSchedule(LayerSchedule):
    """Each chunk of tokens meets the matmuls as one block, or on a token ring, as several.

    Attributes:
        chunks: of one device's rows of x.
        blocks: how many a chunk has.
        hidden_width: one device's part of F.
        choices: which rings were weighed, and the reasons.
    """

    chunks: Chunks
    blocks: int
    hidden_width: int
    choices: tuple[Choice, ...]


def schedule_mlp(call: MlpCall, arrays: MlpArrays) -> MlpSchedule:
    """An MLP has one kind of ring at most: for its tokens, or else for its weights."""
    plan, policy = call.plan, OverlapPolicy(call, arrays.x.shape)
    sizes = MlpSizes(call, arrays)
    chunks, choices = sizes.chunks, []

    token_ring, blocks = None, 1
    if steps := sorted(plan.x.gather.steps, key=lambda step: step.dim):
        ring = policy.ring(steps[0], sizes.x)
        cuts = [sizes.x[1] // ring.directions] if ring.dim else []
        choices.append(
            policy.choose(("x", "y", "dy", "dx"), ring, sizes.around_tokens, False, cuts)
        )
        if choices[-1].rings:
            counts = (n for n in range(_WIDTH_BLOCKS, 0, -1) if sizes.x[0] % n == 0)
            token_ring, blocks = ring, next(counts) if ring.dim else ring.devices

    (_, d, f), wi_ring, wo_ring = sizes.matmul, None, None
    rings = _weight_ring(policy, plan.wi, (d, f)), _weight_ring(policy, plan.wo, (f, d))
    if rings[0] and rings[1] and rings[0].axes == rings[1].axes:
        names = ("wo", "wi (for dx)", "dwi", "dwo")
        if token_ring or chunks.count > 1:
            reason = "the tokens are on rings" if token_ring else "the chunks share one gather"
            choices.append(Choice(names, False, reason))
        else:
            work = functools.partial(sizes.around_weights, rings[0], rings[1])
            sides = (d, f)[rings[0].dim], (f, d)[rings[1].dim]
            cuts = [n // (r.devices * r.directions) for n, r in zip(sides, rings, strict=True) if r]
            choices.append(policy.choose(names, rings[0], work, True, cuts))
            wi_ring, wo_ring = rings if choices[-1].rings else (None, None)

    # A TPU would copy a gathered `[D, 2, F]` to multiply by it, and all-reduce its gradient.
    is_gathered = plan.wi.gather.communicates
    copies = is_gathered and (call.platform == "tpu" or wi_ring is not None)
    as_pairs = (arrays.stacked and copies) or scales_need_pairs(call, arrays, sizes.matmul[0])
    # Recomputing the pre-activations takes all of wi, which dx can then use too.
    dx_ring = wi_ring if call.options.save == "preact" else None
    gathers_both = is_gathered and plan.wo.gather.communicates and not wi_ring
    is_local = not (plan.x.gather.steps or is_gathered or plan.wo.gather.communicates)
    trains_in_8_bits = bool(call.quant.operand_types("dw")) and not call.reads_stored
    trains_in_8_bits &= call.dispatcher.for_gpu and call.options.save == "preact"

    preact: list[Axes] = [()] if chunks.count > 1 else []
    preact += [flat(plan.hidden[:-1])]
    preact += [()] if arrays.stacked and not as_pairs else []
    return MlpSchedule(
        matmuls=LayerMatmuls.of(arrays, as_pairs).on_rings(wi_ring, wo_ring, dx_ring),
        as_pairs=as_pairs,
        preact_spec=make_spec([*preact, plan.hidden[-1]]),
        stagger=gathers_both and call.options.overlap is not False,
        reduces_at_once=call.options.save == "nothing",
        reads_x_once=is_local and chunks.count == 1 and trains_in_8_bits,
        token_ring=token_ring,
        chunks=chunks,
        blocks=blocks,
        hidden_width=f,
        choices=tuple(choices),
    )


def _weight_ring(policy: OverlapPolicy, plan: OperandPlan, shape: Sizes) -> Ring | None:
    """A ring for a weight whose last gather is undone by its gradient's first scatter."""
    if not plan.gather.steps or plan.gather.steps[-1].kind != "all-gather":
        return None
    scatter = dataclasses.replace(plan.gather.steps[-1], kind="reduce-scatter")
    if plan.reduce.steps[:1] != (scatter,):
        return None
    return policy.ring(scatter, scatter.result(shape, policy.call.mesh_sizes.count(scatter.axes)))


@dataclasses.dataclass(frozen=True)
class MlpSizes:
    """One device's sizes."""

    call: MlpCall
    arrays: MlpArrays

    @property
    def whole_x(self) -> Sizes:
        """As a matrix."""
        *tokens, d = self.call.mesh_sizes.block(self.arrays.x.shape, self.call.plan.x.stored)
        return math.prod(tokens), d

    @property
    def chunks(self) -> Chunks:
        return Chunks.of(self.call.options.chunks, 0, self.whole_x[0])

    @property
    def x(self) -> Sizes:
        """Of one chunk."""
        return self.chunks.shape(self.whole_x)

    @property
    def matmul(self) -> Sizes:
        """The T, D and F of one chunk's matmuls."""
        count, plan, (f, d) = self.call.mesh_sizes.count, self.call.plan, self.arrays.wo.shape
        return self.x[0] * count(flat(plan.gathered)), d, f // count(plan.hidden[-1])

    def around_tokens(self) -> Work:
        plan, (t, _, _) = self.call.plan, self.matmul
        step = min(plan.x.gather.steps, key=lambda step: step.dim)
        block = math.prod(self.x) if step.dim == 0 else t * self.x[1]
        return self._work(dict.fromkeys(_DIMS, "T"), block, 3, 2)

    def around_weights(self, wi: Ring, wo: Ring) -> Work:
        (_, d, f), again = self.matmul, self.call.options.save == "nothing"
        of_wi, of_wo = "DF"[wi.dim], "FD"[wo.dim]
        cuts = {"y": of_wo, "dwo": of_wo, "dwi": of_wi} | ({} if again else {"dx": of_wi})
        parts = self.arrays.parts
        return self._work(cuts, d * f // wi.devices, 2 if again else 2 + parts, 1 + parts)

    def _work(self, cuts: dict[str, str], block: int, gathers: int, sums: int) -> Work:
        """`cuts` says which of T, D and F the ring cuts in each matmul."""
        call, plan, (t, d, f) = self.call, self.call.plan, self.matmul
        sizes, chunks = {"T": t, "D": d, "F": f}, self.chunks.count
        with_wi = ["hidden", "dx", "dwi"] + ["preact"] * (call.options.save == "nothing")
        matmuls = []
        for name in [*with_wi * self.arrays.parts, "y", "dpreact", "dwo"]:
            dims = _DIMS[name]
            cut = dims.index(cuts[name]) if name in cuts else None
            matmuls.append((tuple(sizes[dim] for dim in dims), cut))
        traffic = [(plan.x.gather, self.x, call.dtype, 3 * chunks)]
        traffic += [(plan.x.reduce, (t, d), call.reduce_dtype, 2 * chunks)]
        whole = self.arrays.wo.shape
        for weight, shape in [(plan.wi, whole[::-1])] * self.arrays.parts + [(plan.wo, whole)]:
            stored, used = (call.mesh_sizes.block(shape, x) for x in (weight.stored, weight.used))
            traffic += [(weight.gather, stored, call.weight_dtype, 2)]
            traffic += [(weight.reduce, used, call.reduce_dtype, 1)]
        return Work(matmuls, traffic, block, gathers, sums, chunks)
