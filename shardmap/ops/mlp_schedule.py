"""How an MLP's plan is carried out at given sizes: in what pieces, and on which rings."""

import dataclasses
import math

import jax

from ..comm.rings import Ring
from ..sharding.layouts import flat
from ..sharding.planner import MlpPlan, Route
from ..sharding.resharding import Move
from .arguments import Save, Types
from .chunks import Chunks
from .mlp_arrays import MlpArrays
from .overlap import Choice, Setting
from .tally import PHASES, Phase, Sizes, Tally

_WIDTH_PIECES = 4


@dataclasses.dataclass(frozen=True)
class MlpSchedule:
    """Each chunk of tokens meets the products as one block, or with rings, as several.

    Attributes:
        save: what the forward pass keeps.
        chunks: of one device's rows of x.
        stagger: whether the second weight is sent during the first product.
        tokens: the ring over the tensor axes that split the tokens. Each step brings a block.
        width: or else the ring over those that split D. A fused product needs all of D, so the
            blocks are pieces of rows, and each goes all the way round before its products.
        blocks: how many a chunk has.
    """

    save: Save
    chunks: Chunks
    stagger: bool
    tokens: Ring | None = None
    width: Ring | None = None
    blocks: int = 1

    @property
    def ring(self) -> Ring | None:
        return self.tokens or self.width

    def beside_ring(self, route: Route) -> tuple[Move, Move]:
        """The whole collectives before and after the products of each block of tokens."""
        if not self.tokens:
            return route.fetch, route.settle
        fetch = tuple(step for step in route.fetch.steps if step.dim)
        settle = tuple(step for step in route.settle.steps[: len(route.fetch.steps)] if step.dim)
        return Move((), fetch), Move((), settle)

    def after_ring(self, route: Route) -> Move:
        """The sum over the tensor axes that split nothing of x."""
        return route.settle.without_first(len(route.fetch.steps))


@dataclasses.dataclass(frozen=True)
class MlpJob:
    """One call's plan and sizes."""

    plan: MlpPlan
    arrays: MlpArrays
    types: Types
    setting: Setting

    @property
    def x(self) -> Sizes:
        """One device's x, as a matrix."""
        *tokens, d = self.arrays.x.shape
        count, stored = self.setting.mesh.count, self.plan.x.stored
        return math.prod(tokens) // count(flat(stored[:-1])), d // count(stored[-1])

    @property
    def wi(self) -> Sizes:
        """The global `[D, P, F]`."""
        return self.arrays.x.shape[-1], 1 + self.arrays.gated, self.arrays.wo.shape[0]

    def schedule(self, save: Save, chunks: int) -> tuple[MlpSchedule, list[Choice]]:
        plan, setting = self.plan, self.setting
        stagger = setting.overlap is not False and plan.wi.fetch.travels and plan.wo.fetch.travels
        whole = MlpSchedule(save, Chunks.of(chunks, 0, self.x[0]), stagger)
        block = whole.chunks.shape(self.x)
        rings = {step.dim: setting.ring(step, block) for step in plan.x.fetch.steps}
        if not rings:
            return whole, []
        if 0 in rings:
            ringed = dataclasses.replace(whole, tokens=rings[0], blocks=rings[0].devices)
        else:
            pieces = next(count for count in range(_WIDTH_PIECES, 0, -1) if block[0] % count == 0)
            ringed = dataclasses.replace(whole, width=rings[1], blocks=pieces)
        choice = setting.choose(
            ("x", "y", "dy", "dx"),
            rings[min(rings)],
            lambda use: self.tally(ringed if use else whole),
        )
        return ringed if choice.rings else whole, [choice]

    def tally(self, schedule: MlpSchedule) -> list[Tally]:
        return [tally for phase in PHASES for tally in self._tally(phase, schedule)]

    def block(self, schedule: MlpSchedule) -> Sizes:
        """The T, D and F of one block's products."""
        count, (d, _, f) = self.setting.mesh.count, self.wi
        rows = schedule.chunks.shape(self.x)[0] * count(flat(self.plan.gathered))
        return rows // schedule.blocks, d, f // count(self.plan.hidden[-1])

    def _tally(self, phase: Phase, schedule: MlpSchedule) -> list[Tally]:
        plan, arrays, types, (d, parts, f) = self.plan, self.arrays, self.types, self.wi
        before, each, last = (
            Tally(phase, self.setting.mesh, self.setting.chip, runs)
            for runs in (1, schedule.chunks.count, 1)
        )
        if (mask := arrays.mask) is not None:
            mask_type = jax.dtypes.canonicalize_dtype(mask.dtype)
            before.move(
                "hidden_mask", plan.mask.steps, before.local(plan.mask, mask.shape), mask_type
            )
        weights: dict[str, tuple[Route, Sizes]] = {
            "wi": (plan.wi, self.wi),
            "wo": (plan.wo, (f, d)),
        }
        if arrays.bi is not None:
            weights["bi"] = plan.bi, (parts, f)
        recomputes = phase == "backward" and schedule.save == "nothing"
        for name, (route, shape) in weights.items():
            if name != "bi" or phase == "forward" or recomputes:
                before.move(
                    name, route.fetch.steps, before.local(route.fetch, shape), types.compute
                )
        self._tally_tokens(each, schedule)
        self._tally_products(each, schedule, recomputes)
        if arrays.bo is not None:
            weights["bo"] = plan.bo, (d,)
        for name, (route, shape) in weights.items() if phase == "backward" else ():
            last.move(f"d{name}", route.settle.steps, last.local(route.settle, shape), types.reduce)
        return [before, each, last]

    def _tally_tokens(self, tally: Tally, schedule: MlpSchedule) -> None:
        route, types, piece = self.plan.x, self.types, schedule.chunks.shape(self.x)
        *gathered, summed = ("x", "y") if tally.phase == "forward" else ("dy", "x", "dx")
        (t, d, _), blocks, ring = self.block(schedule), schedule.blocks, schedule.ring
        fetch, settle = schedule.beside_ring(route)
        block, sums, gathers = piece, 1, 1  # What goes round the ring, and how often.
        if schedule.width:  # The first piece has no product to travel beside.
            block, sums, gathers = (t, piece[1]), blocks, blocks - 1
        if ring and gathers:
            tally.ring(gathered, ring, block, types.compute, gathers)
        for name in gathered:
            tally.move(name, fetch.steps, block, types.compute, 1 if schedule.width else blocks)
        if not schedule.width:
            tally.move(summed, settle.steps, (t, d), types.reduce, blocks)
        if ring:
            tally.ring([summed], ring, block, types.reduce, sums)
            tally.move(summed, schedule.after_ring(route).steps, piece, types.reduce)
            # A sum reads two blocks and writes one. Joining lanes or columns copies them.
            joins = 2 * len(gathered) * (bool(schedule.width) or ring.lanes > 1)
            moved = 3 * types.reduce.itemsize + joins * types.compute.itemsize
            tally.copy(moved * blocks * t * d)

    def _tally_products(self, tally: Tally, schedule: MlpSchedule, recomputes: bool) -> None:
        (t, d, f), parts, dtype = self.block(schedule), self.wi[1], self.types.compute
        hidden = t * f * dtype.itemsize
        cuts = schedule.width.devices if schedule.width else 1
        last = f if tally.phase == "forward" else parts * f
        tally.product(t, last, d // cuts, dtype, 0, schedule.blocks * cuts)
        if tally.phase == "forward":
            products = [(t, d, parts * f, hidden)]
        else:
            # Over several blocks, each weight's gradient is read and written again, in f32.
            summed = 8 * d * f * (schedule.blocks * schedule.chunks.count > 1)
            products = [(t, d, parts * f, 0)] * recomputes + [
                (t, d, f, 2 * parts * hidden),
                (f, t, d, summed),
                (d, t, parts * f, parts * summed),
            ]
        for m, k, n, more in products:
            tally.product(m, k, n, dtype, more, schedule.blocks)
