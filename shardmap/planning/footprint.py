"""Models the memory that one layer takes on one device."""

import dataclasses
import math
from typing import Any

from ..ops.call import Arrays, Call
from ..ops.gemm_arrays import GemmArrays
from ..ops.gemm_schedule import GemmCall, schedule_gemm
from ..ops.mlp_arrays import MlpArrays
from ..ops.mlp_schedule import MlpCall, MlpSchedule, MlpSizes, schedule_mlp
from ..ops.moe_arrays import MoeArrays
from ..ops.moe_schedule import MoeCall, MoeSchedule, schedule_moe
from ..sharding.layouts import flat


@dataclasses.dataclass(frozen=True)
class Footprint:
    """In bytes, with every array in the compute type.

    Attributes:
        weights: its shards. Their gradients take as much again.
        kept: from the forward pass to the backward pass.
        working: the most that the backward pass adds. Layers share this.
    """

    weights: int
    kept: int
    working: int

    def total(self, layers: int) -> int:
        return layers * (2 * self.weights + self.kept) + self.working


def footprint(call: Call[Any, Any], arrays: Arrays) -> Footprint:
    if isinstance(arrays, GemmArrays):
        return _of_gemm(call, arrays, schedule_gemm(call, arrays).chunks.count)
    if isinstance(arrays, MoeArrays):
        return _of_moe(call, arrays, schedule_moe(call, arrays))
    return _of_mlp(call, arrays, schedule_mlp(call, arrays))


def _rounded(call: Call[Any, Any], rows: int, d: int, f: int) -> int:
    """Under `quant`, a product's two operands also exist in 8 bits."""
    return rows * (d + f) * call.options.quant.rounds


def _of_moe(call: MoeCall, arrays: MoeArrays, schedule: MoeSchedule) -> Footprint:
    size, plan, count = call.dtype.itemsize, call.plan, call.mesh_sizes.count
    (experts, f, d), parts, chunks = arrays.wo.shape, 1 + arrays.gated, schedule.chunks
    wi, wo = (experts * f * d // count(flat(weight.stored)) for weight in (plan.wi, plan.wo))
    f //= count(plan.tensor)
    matrix = experts // count(plan.expert) * d * f
    x = math.prod(call.mesh_sizes.block(arrays.x.shape, plan.x.stored))
    gathered = math.prod(count(step.axes) for step in schedule.tokens.x.gather.steps)
    # The buffers have room for any routing. They hold dy, x (and then dx) and the hidden value.
    rows, saves = chunks[0].rows, call.options.save == "preact"
    # Where tokens are exchanged, x arrives late, once dy and the hidden value are done with.
    buffers = d + max(d, f) if schedule.tokens.exchanged else 2 * d + f
    working = x + rows * (buffers + parts * f * (not saves))
    working += 2 * x * gathered * (gathered > 1) // len(chunks)
    # The gathered weights, and one whole gradient at a time.
    working += matrix * (parts * plan.wi.gather.travels + 2 * plan.wo.gather.travels)
    if len(chunks) > 1:  # The next chunk is on its way, and the gradients are summed in f32.
        working += rows * d + (parts + 1) * matrix * 4 // size
    kept = x + saves * parts * f * sum(chunk.rows for chunk in chunks)
    return Footprint(
        (parts * wi + wo) * size, kept * size, working * size + _rounded(call, rows, d, f)
    )


def _of_mlp(call: MlpCall, arrays: MlpArrays, schedule: MlpSchedule) -> Footprint:
    size, plan, sizes = call.dtype.itemsize, call.plan, MlpSizes(call, arrays)
    (t, d, f), parts, x = sizes.matmul, sizes.parts, math.prod(sizes.whole_x)
    t, blocks = t // schedule.blocks, schedule.blocks * schedule.chunks.count
    wi, wo = (
        math.prod(arrays.wo.shape) // call.mesh_sizes.count(flat(weight.stored))
        for weight in (plan.wi, plan.wo)
    )
    used = (parts + 1) * d * f
    gathered = (parts * plan.wi.gather.travels + plan.wo.gather.travels) * d * f
    preact = t * parts * f
    travels = plan.x.gather.travels
    if blocks > 1:
        # dy and dx, a block of those and of x, its hidden value, and the f32 sums of the gradients.
        tokens, sums = 2 * x + 3 * t * d + t * f, used * 4
    else:
        # dy, and the hidden value, which is gone before x is gathered and dx is made.
        tokens, sums = x + t * d * travels + max(t * f, t * d), 0
    # The pre-activations' gradient takes their place.
    tokens += preact * (call.options.save == "nothing")
    kept = x + preact * blocks * (call.options.save == "preact")
    working = (gathered + tokens) * size + sums + _rounded(call, t, d, f)
    return Footprint((parts * wi + wo) * size, kept * size, working)


def _of_gemm(call: GemmCall, arrays: GemmArrays, chunks: int) -> Footprint:
    size, plan, count = call.dtype.itemsize, call.plan, call.mesh_sizes.count
    shapes = arrays.x.shape, arrays.w.shape, arrays.out_shape
    each = list(zip(map(math.prod, shapes), (plan.x, plan.w, plan.out), strict=True))
    stored = [whole // count(flat(array.stored)) for whole, array in each]
    used = [whole // count(flat(array.used)) * array.gather.travels for whole, array in each]
    tokens = stored[0] + stored[2] + (2 * used[0] + used[2]) // chunks
    sums = max(used[1], stored[1]) * 4 if chunks > 1 else used[1] * size
    return Footprint(stored[1] * size, stored[0] * size, (used[1] + tokens) * size + sums)
