"""How a GEMM's plan is carried out at given sizes: in what chunks, and on which rings."""

import dataclasses
import functools
import math

from jax import export

from ..arguments.gemm import GemmArrays
from ..call import GemmCall
from ..quant.recipes import Kind
from ..sharding.layouts import Layout, flat
from ..sharding.planner import OperandPlan
from ..sharding.resharding import Step
from .chunks import Chunks
from .matmuls import CollectiveMatmul, Side
from .overlap import MAX_DEVICES, Choice, OverlapPolicy, Sizes, Work

_NAMES: dict[Kind, tuple[str, str, str]] = {
    "y": ("x", "w", "y"),
    "dx": ("dy", "w", "dx"),
    "dw": ("x", "dy", "dw"),
}


@dataclasses.dataclass(frozen=True)
class GemmSchedule:
    chunks: Chunks
    choices: tuple[Choice, ...]
    y: CollectiveMatmul
    dx: CollectiveMatmul
    dw: CollectiveMatmul


def schedule_gemm(call: GemmCall, arrays: GemmArrays) -> GemmSchedule:
    contract = arrays.contract
    ranks = arrays.x.ndim - contract, contract, arrays.w.ndim - contract
    scheduler = _Scheduler(call, arrays, _chunks(call, arrays.x.shape[: ranks[0]]))
    # A weight that is gathered or scattered is sent as a matrix, and is multiplied as one.
    # So is one with scales.
    as_matrices = call.plan.w.gather.communicates or bool(call.scale_block)
    chosen = [
        scheduler.choose(CollectiveMatmul(kind, names, ranks, as_matrices=as_matrices))
        for kind, names in _NAMES.items()
    ]
    choices = tuple(choice for _, choice in chosen if choice)
    return GemmSchedule(scheduler.chunks, choices, *(matmul for matmul, _ in chosen))


def _chunks(call: GemmCall, tokens: Sizes) -> Chunks:
    """On the token dimension with the longest runs that no layout shards."""
    if call.options.chunks == 1 or not tokens:
        return Chunks()
    layouts = call.plan.x.stored, call.plan.out.stored, call.plan.out.used
    spans = [
        size // math.lcm(*(call.mesh_sizes.count(layout[dim]) for layout in layouts))
        for dim, size in enumerate(tokens)
    ]
    return Chunks.of(call.options.chunks, spans.index(max(spans)), max(spans))


@dataclasses.dataclass(frozen=True)
class _Scheduler:
    """A gradient, such as `"dw"`, has the plan and the shape of its array."""

    call: GemmCall
    arrays: GemmArrays
    chunks: Chunks

    def choose(self, whole: CollectiveMatmul) -> tuple[CollectiveMatmul, Choice | None]:
        """A matmul has one ring at most: for tokens before a weight, and then for most bytes."""
        policy, found = OverlapPolicy(self.call, self.arrays.x.shape), []
        for side, name in zip(Side, whole.names, strict=True):
            if step := self._replaceable(whole, side):
                devices = self.call.mesh_sizes.count(step.axes)
                scatter = dataclasses.replace(step, kind="reduce-scatter")
                block = scatter.result(self._block(name, self._plan(name).used), devices)
                size = 0 if any(map(export.is_symbolic_dim, block)) else math.prod(block)
                merit = devices <= MAX_DEVICES, name[-1] != "w", size * (devices - 1)
                found.append((merit, side, policy.ring(step, block), size, block[step.dim]))
        if not found:
            return whole, None
        _, side, ring, size, length = max(found, key=lambda each: each[0])
        ringed, name = whole.on(ring, side), whole.names[side]
        label = name if side == Side.OUT else f"{name} (for {whole.names[Side.OUT]})"
        cuts_a_weight = whole.kind != "dw" and ringed.ring_along(Side.B)
        cuts = [length // ring.directions] if cuts_a_weight else []
        work = functools.partial(self._work, ringed, size)
        choice = policy.choose((label,), ring, work, name[-1] == "w", cuts)
        return ringed if choice.rings else whole, choice

    def _replaceable(self, matmul: CollectiveMatmul, side: Side) -> Step | None:
        """The gather or scatter that is next to the matmul, if a ring can stand in for it."""
        name = matmul.names[side]
        if self._is_shared(matmul, name):
            return None
        if side == Side.OUT:
            scatters = self._plan(name).reduce.steps[:1]
            return next((step for step in scatters if step.kind == "reduce-scatter"), None)
        # Devices that differ only along the ring add in different orders. They must not be
        # replicas of each other, so the other operand has to be sharded over those axes.
        other = flat(self._plan(matmul.names[Side.B if side == Side.A else Side.A]).used)
        gathers = (step for step in self._plan(name).gather.steps[-1:] if step.kind == "all-gather")
        return next((step for step in gathers if set(step.axes) <= set(other)), None)

    def _is_shared(self, matmul: CollectiveMatmul, name: str) -> bool:
        """Chunks share one gather of the weight, and dw shares the gather of dy that dx made."""
        return (name[-1] == "w" and self.chunks.count > 1) or (name, matmul.kind) == ("dy", "dw")

    def _work(self, matmul: CollectiveMatmul, block: int) -> Work:
        traffic, runs = [], self.chunks.count
        for side, name in zip(Side, matmul.names, strict=True):
            plan, call = self._plan(name), self.call
            way, dtype = plan.gather, call.weight_dtype if name == "w" else call.dtype
            if side == Side.OUT:
                way, dtype = plan.reduce, call.reduce_dtype
            if not self._is_shared(matmul, name):
                traffic.append((way, self._block(name, way.source), dtype, runs))
        a, b = (self._block(name, self._plan(name).used) for name in matmul.names[:2])
        sums = int(matmul.ring_side == Side.OUT)
        return Work([matmul.sizes(a, b)], traffic, block, 1 - sums, sums, runs)

    def _plan(self, name: str) -> OperandPlan:
        plan = self.call.plan
        return {"x": plan.x, "w": plan.w, "y": plan.out}[name[-1]]

    def _block(self, name: str, layout: Layout) -> Sizes:
        """One device's block of one chunk."""
        arrays = self.arrays
        whole = {"x": arrays.x.shape, "w": arrays.w.shape, "y": arrays.out_shape}[name[-1]]
        block = self.call.mesh_sizes.block(whole, layout)
        return block if name[-1] == "w" else self.chunks.shape(block)
