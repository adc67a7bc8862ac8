"""How a GEMM's plan is carried out at given sizes: in what pieces, and on which rings."""

import dataclasses
import math

from jax import export

from ..sharding.layouts import Axes, Layout, flat
from ..sharding.planner import GemmPlan, Route
from ..sharding.resharding import Move, Step
from .arguments import Types
from .chunks import Chunks
from .collective_matmul import GemmProduct
from .gemm_arrays import GemmArrays
from .overlap import MAX_DEVICES, Choice, Setting
from .tally import PHASES, Phase, Sizes, Tally, after


@dataclasses.dataclass(frozen=True)
class GemmSchedule:
    chunks: Chunks
    y: GemmProduct
    dx: GemmProduct
    dw: GemmProduct


def route_of(plan: GemmPlan, name: str) -> Route:
    return {"x": plan.x, "w": plan.w, "y": plan.out}[name[-1]]


def whole_steps(plan: GemmPlan, product: GemmProduct, name: str) -> Move:
    """The move of one of a product's arrays, less the step that its ring stands in for."""
    route, on_ring = route_of(plan, name), name == product.traveller
    if name == product.names[2]:
        return route.settle.without_first(on_ring)
    return route.fetch.without_last() if on_ring else route.fetch


@dataclasses.dataclass(frozen=True)
class GemmJob:
    """One call's plan and sizes."""

    plan: GemmPlan
    arrays: GemmArrays
    contract: int
    types: Types
    setting: Setting

    def schedule(self, chunks: int) -> tuple[GemmSchedule, list[Choice]]:
        x, w = self.arrays.x, self.arrays.w
        ranks = x.ndim - self.contract, self.contract, w.ndim - self.contract
        pieces = self._chunks(chunks, ranks[0])
        products, choices = [], []
        for names in (("x", "w", "y"), ("dy", "w", "dx"), ("x", "dy", "dw")):
            product, choice = self._choose(GemmProduct(names, ranks), pieces)
            products.append(product)
            choices += choice
        return GemmSchedule(pieces, *products), choices

    def _chunks(self, wanted: int, rank: int) -> Chunks:
        """On the token dimension with the longest runs that no layout splits."""
        if wanted == 1 or rank == 0:
            return Chunks()
        layouts = self.plan.x.stored, self.plan.out.stored, self.plan.out.settle.source
        spans = [
            size // math.lcm(*(self.setting.mesh.count(layout[dim]) for layout in layouts))
            for dim, size in enumerate(self.arrays.x.shape[:rank])
        ]
        return Chunks.of(wanted, spans.index(max(spans)), max(spans))

    def _shape(self, name: str, layout: Layout, chunks: Chunks) -> Sizes:
        """One device's block of one chunk."""
        x, w = self.arrays.x.shape, self.arrays.w.shape
        whole = {"x": x, "w": w, "y": x[: -self.contract] + w[self.contract :]}[name[-1]]
        block = self.setting.mesh.block(whole, layout)
        return block if name[-1] == "w" else chunks.shape(block)

    def _used(self, name: str) -> Layout:
        return route_of(self.plan, name).settle.source

    def _choose(self, whole: GemmProduct, chunks: Chunks) -> tuple[GemmProduct, list[Choice]]:
        """A product has one ring at most: for tokens before a weight, and then for most bytes."""
        found = []
        for name in whole.names:
            if step := self._replaceable(whole, name, chunks):
                devices = self.setting.mesh.count(step.axes)
                scatter = dataclasses.replace(step, kind="reduce-scatter")
                block = after(scatter, self._shape(name, self._used(name), chunks), devices)
                sent = 0 if any(map(export.is_symbolic_dim, block)) else math.prod(block)
                found.append((sent * (devices - 1), name, self.setting.ring(step, block)))
        if not found:
            return whole, []
        _, name, ring = max(
            found, key=lambda f: (f[2].devices <= MAX_DEVICES, f[1][-1] != "w", f[0])
        )
        ringed = dataclasses.replace(whole, ring=ring, traveller=name)
        choice = self.setting.choose(
            (name if name == whole.names[2] else f"{name} (for {whole.names[2]})",),
            ring,
            lambda use: [self._tally(ringed if use else whole, chunks)],
            for_weight=name[-1] == "w",
        )
        return ringed if choice.rings else whole, [choice]

    def _replaceable(self, product: GemmProduct, name: str, chunks: Chunks) -> Step | None:
        """The gather or scatter of `name` that is next to the product, if a ring can stand in."""
        route = route_of(self.plan, name)
        # Chunks share one gather of the weight, and dw shares the gather of dy that dx made.
        if (name[-1] == "w" and chunks.count > 1) or (name, product.names[2]) == ("dy", "dw"):
            return None
        if name == product.names[2]:
            return next((s for s in route.settle.steps[:1] if s.kind == "reduce-scatter"), None)
        # Devices that differ only along the ring add in different orders. They must not be
        # replicas of each other, so the other operand has to be split over those axes.
        other: Axes = flat(self._used(product.names[name == product.names[0]]))
        gathers = (s for s in route.fetch.steps[-1:] if s.kind == "all-gather")
        return next((step for step in gathers if set(step.axes) <= set(other)), None)

    def tally(self, schedule: GemmSchedule) -> list[Tally]:
        plan, chunks, types = self.plan, schedule.chunks, self.types
        forward, backward, last = map(self._new_tally, (*PHASES, PHASES[1]))
        if chunks.count > 1:
            stored = self._shape("w", plan.w.stored, chunks)
            for tally in (forward, backward):
                tally.move("w", plan.w.fetch.steps, stored, types.compute)
            last.move(
                "dw", plan.w.settle.steps, self._shape("w", self._used("w"), chunks), types.reduce
            )
        if (bias := self.arrays.bias) is not None:
            block = last.local(plan.bias.settle, bias.shape)
            last.move("dbias", plan.bias.settle.steps, block, types.reduce)
        y, dx, dw = (self._tally(p, chunks) for p in (schedule.y, schedule.dx, schedule.dw))
        return [forward, y, backward, dx, dw, last]

    def _new_tally(self, phase: Phase, runs: int = 1) -> Tally:
        return Tally(phase, self.setting.mesh, self.setting.chip, runs)

    def _tally(self, product: GemmProduct, chunks: Chunks) -> Tally:
        """One product and the traffic that each chunk has for it."""
        (a, b, out), types, chunked = product.names, self.types, chunks.count > 1
        tally = self._new_tally("forward" if out == "y" else "backward", chunks.count)
        for name in (a, b):
            if (name, out) != ("dy", "dw") and not (name == "w" and chunked):
                move = whole_steps(self.plan, product, name)
                tally.move(name, move.steps, self._shape(name, move.source, chunks), types.compute)
        shapes = [self._shape(name, self._used(name), chunks) for name in product.names]
        sums = chunked and out == "dw"
        product.tally(tally, shapes[0], shapes[1], (types.compute, types.reduce), sums)
        if product.ring and product.traveller == out:
            scatter = route_of(self.plan, out).settle.steps[0]
            shapes[2] = after(scatter, shapes[2], product.ring.devices)
        if not sums:
            tally.move(out, whole_steps(self.plan, product, out).steps, shapes[2], types.reduce)
        return tally
