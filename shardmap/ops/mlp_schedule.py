"""How an MLP's plan is carried out at given sizes: in what chunks, and on which rings."""

import dataclasses
import functools
import math

from jax.sharding import PartitionSpec as P

from ..comm.rings import Ring
from ..sharding.layouts import flat
from ..sharding.planner import MlpPlan, OperandPlan
from ..specs import MlpSpecs, make_spec
from .call import Call
from .chunks import Chunks
from .collective_matmul import CollectiveMatmul
from .mlp_arrays import MlpArrays
from .overlap import Choice, OverlapPolicy, Sizes, Work

type MlpCall = Call[MlpSpecs, MlpPlan]

_WIDTH_BLOCKS = 4
# Each matmul's M, K and N, by the name of its result.
_DIMS = {"hidden": "TDF", "preact": "TDF", "dpreact": "TDF", "y": "TFD", "dx": "TFD"}
_DIMS |= {"dwi": "DTF", "dwo": "FTD"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlpSchedule:
    """Each chunk of tokens meets the products as one block, or on a token ring, as several.

    Attributes:
        chunks: of one device's rows of x.
        token_ring: over the tensor axes that split the tokens, where each step brings a block.
            Or else over those that split D. A fused product needs all of D, so there the blocks
            are stretches of rows, and each goes all the way round before its products.
        blocks: how many a chunk has.
        stagger: whether the second weight is gathered during the first product.
        as_pairs: whether a shard of `[D, 2, F]` is taken apart before it travels.
        y: a plain matmul, as are the next four. With weight rings, all but `preact` have one.
        choices: which rings were weighed, and the reasons.
    """

    chunks: Chunks
    token_ring: Ring | None
    blocks: int
    stagger: bool
    as_pairs: bool
    y: CollectiveMatmul
    preact: CollectiveMatmul
    dx: CollectiveMatmul
    dwi: CollectiveMatmul
    dwo: CollectiveMatmul
    choices: tuple[Choice, ...]

    def preact_spec(self, plan: MlpPlan, arrays: MlpArrays) -> P:
        chunks = [()] * (self.chunks.count > 1)
        gate_up = [()] * (arrays.wi[0].ndim == 3 and not self.as_pairs)
        return make_spec([*chunks, flat(plan.hidden[:-1]), *gate_up, plan.hidden[-1]])


def schedule_mlp(call: MlpCall, arrays: MlpArrays) -> MlpSchedule:
    """An MLP has one kind of ring at most: for its tokens, or else for its weights."""
    plan, policy = call.plan, OverlapPolicy(call, arrays.x.shape)
    sizes = MlpSizes(call, arrays)
    chunks, choices = sizes.chunks, []

    token_ring, blocks = None, 1
    if steps := sorted(plan.x.gather.steps, key=lambda step: step.dim):
        ring = policy.ring(steps[0], sizes.x)
        cuts = [sizes.x[1] // ring.directions] * ring.dim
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
    travels = plan.wi.gather.travels
    stacked = arrays.wi[0].ndim == 3
    copies = travels and (policy.platform == "tpu" or wi_ring is not None)
    as_pairs = stacked and (copies or bool(call.scale_block))  # Gate and up have their own scales.
    paired = as_pairs or len(arrays.wi) == 2
    with_wi = functools.partial(
        CollectiveMatmul, ranks=(1, 1, 1 + (stacked and not as_pairs)), paired=paired
    )
    with_wo = functools.partial(CollectiveMatmul, ranks=(1, 1, 1))
    # Recomputing the pre-activations takes all of wi, which dx can then use too.
    dx_ring = wi_ring if call.options.save == "preact" else None
    return MlpSchedule(
        chunks=chunks,
        token_ring=token_ring,
        blocks=blocks,
        stagger=call.options.overlap is not False
        and travels
        and plan.wo.gather.travels
        and not wi_ring,
        as_pairs=as_pairs,
        y=with_wo("y", ("hidden", "wo", "y")).on(wo_ring, 1),
        preact=with_wi("y", ("x", "wi", "preact")),
        dx=with_wi("dx", ("dpreact", "wi", "dx")).on(dx_ring, 1),
        dwi=with_wi("dw", ("x", "dpreact", "dwi")).on(wi_ring, 2),
        dwo=with_wo("dw", ("hidden", "dy", "dwo")).on(wo_ring, 2),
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
    def parts(self) -> int:
        return 1 + self.arrays.gated

    @property
    def matmul(self) -> Sizes:
        """The T, D and F of one chunk's products."""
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
        return self._work(cuts, d * f // wi.devices, 2 + self.parts * (not again), 1 + self.parts)

    def _work(self, cuts: dict[str, str], block: int, gathers: int, sums: int) -> Work:
        """`cuts` says which of T, D and F the ring cuts in each matmul."""
        call, plan, (t, d, f) = self.call, self.call.plan, self.matmul
        sizes, chunks = {"T": t, "D": d, "F": f}, self.chunks.count
        with_wi = ["hidden", "dx", "dwi"] + ["preact"] * (call.options.save == "nothing")
        matmuls = []
        for name in [*with_wi * self.parts, "y", "dpreact", "dwo"]:
            dims = _DIMS[name]
            cut = dims.index(cuts[name]) if name in cuts else None
            matmuls.append((tuple(sizes[dim] for dim in dims), cut))
        traffic = [(plan.x.gather, self.x, call.dtype, 3 * chunks)]
        traffic += [(plan.x.reduce, (t, d), call.reduce_dtype, 2 * chunks)]
        whole = self.arrays.wo.shape
        for weight, shape in [(plan.wi, whole[::-1])] * self.parts + [(plan.wo, whole)]:
            stored, used = (call.mesh_sizes.block(shape, x) for x in (weight.stored, weight.used))
            traffic += [(weight.gather, stored, call.weight_dtype, 2)]
            traffic += [(weight.reduce, used, call.reduce_dtype, 1)]
        return Work(matmuls, traffic, block, gathers, sums, chunks)
