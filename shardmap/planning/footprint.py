"""Models the memory that one layer takes on one device."""

import dataclasses
import math

from ..ops.gemm_schedule import GemmJob, GemmSchedule
from ..ops.mlp_schedule import MlpJob, MlpSchedule
from ..sharding.layouts import Layout, flat


@dataclasses.dataclass(frozen=True)
class Footprint:
    """In bytes, with every array in the compute type.

    Attributes:
        weights: its shards. Their gradients take as much again.
        kept: from the forward pass to the backward pass.
        working: during the backward pass, if XLA frees nothing early. Layers share this.
    """

    weights: int
    kept: int
    working: int

    def total(self, layers: int) -> int:
        return layers * (2 * self.weights + self.kept) + self.working


def mlp_footprint(job: MlpJob, schedule: MlpSchedule) -> Footprint:
    size, plan = job.types.compute.itemsize, job.plan
    (t, d, f), parts, x = job.block(schedule), job.wi[1], math.prod(job.x)
    blocks = schedule.blocks * schedule.chunks.count
    whole = d * job.wi[2]
    stored = parts * whole // _shards(job, plan.wi.stored) + whole // _shards(job, plan.wo.stored)
    used = (parts + 1) * d * f
    gathered = (parts * plan.wi.fetch.travels + plan.wo.fetch.travels) * d * f
    preact = t * parts * f
    # dy and dx, a block of those and of x, and its hidden value and the pre-activations' gradient.
    tokens = 2 * x + 3 * t * d * bool(plan.x.fetch.travels or blocks > 1) + t * f + preact
    tokens += preact * (schedule.save == "nothing")
    sums = used * 4 if blocks > 1 else gathered * size
    kept = x + preact * blocks * (schedule.save == "preact")
    return Footprint(stored * size, kept * size, (gathered + tokens) * size + sums)


def gemm_footprint(job: GemmJob, schedule: GemmSchedule) -> Footprint:
    size, plan, chunks = job.types.compute.itemsize, job.plan, schedule.chunks.count
    x, w = job.arrays.x.shape, job.arrays.w.shape
    shapes = x, w, x[: -job.contract] + w[job.contract :]
    routes = list(zip(map(math.prod, shapes), (plan.x, plan.w, plan.out), strict=True))
    stored = [whole // _shards(job, route.stored) for whole, route in routes]
    used = [
        whole // _shards(job, route.settle.source) * route.fetch.travels for whole, route in routes
    ]
    tokens = stored[0] + stored[2] + (2 * used[0] + used[2]) // chunks
    sums = max(used[1], stored[1]) * 4 if chunks > 1 else used[1] * size
    return Footprint(stored[1] * size, stored[0] * size, (used[1] + tokens) * size + sums)


def _shards(job: MlpJob | GemmJob, layout: Layout) -> int:
    return job.setting.mesh.count(flat(layout))
