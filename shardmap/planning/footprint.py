"""Models the memory that one layer takes on one device."""

import dataclasses
import math

from ..arguments.gemm import GemmArrays
from ..arguments.mlp import MlpArrays
from ..arguments.moe import MoeArrays
from ..call import AnyCall, Arrays, GemmCall, MlpCall, MoeCall
from ..schedule.dense import MlpSchedule, MlpSizes, schedule_mlp
from ..schedule.experts import MOST_PIECES, MoeSchedule, schedule_moe
from ..schedule.gemm import schedule_gemm
from ..sharding.layouts import flat
from ..sharding.moe_planner import MoePlan
from ..sharding.planner import GemmPlan, MlpPlan, OperandPlan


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


def footprint(call: AnyCall, arrays: Arrays) -> Footprint:
    if isinstance(call.plan, GemmPlan) and isinstance(arrays, GemmArrays):
        return _of_gemm(call, arrays, schedule_gemm(call, arrays).chunks.count)
    if isinstance(call.plan, MoePlan) and isinstance(arrays, MoeArrays):
        return footprint_of_experts(call, arrays, schedule_moe(call, arrays))
    assert isinstance(call.plan, MlpPlan)
    assert isinstance(arrays, MlpArrays)
    return _of_mlp(call, arrays, schedule_mlp(call, arrays))


def _quantized(call: AnyCall, rows: int, d: int, f: int) -> int:
    """Under `quant`, a matmul's two operands also exist in 8 bits."""
    return rows * (d + f) if call.quant.quantizes else 0


def _stored(call: AnyCall, operand: OperandPlan, shape: tuple[int, ...]) -> int:
    """The values in one device's shard."""
    return math.prod(shape) // call.mesh_sizes.count(flat(operand.stored))


def _gathered(call: AnyCall, operand: OperandPlan, shape: tuple[int, ...]) -> int:
    """The values in its copy in the matmuls' layout, if it needs one."""
    if not operand.gather.communicates:
        return 0
    return math.prod(shape) // call.mesh_sizes.count(flat(operand.used))


def footprint_of_experts(call: MoeCall, arrays: MoeArrays, schedule: MoeSchedule) -> Footprint:
    """Of the first round. Later ones reuse its memory."""
    size, plan, buffers = call.dtype.itemsize, call.plan, schedule.buffers
    parts, pieces, rows = arrays.parts, len(schedule.pieces), buffers.rows
    _, f, d = shape = arrays.wo.shape
    f //= call.mesh_sizes.count(plan.tensor)
    kept = x = _stored(call, plan.x, arrays.x.shape)
    # Pieces that share a weight's gradient all hold their hidden value, and dy or later x.
    held, (gathered, *hops) = min(pieces, MOST_PIECES), buffers.transport.tokens
    # One more is on its way, through each hop's buffer. Or gathered x arrives while dx is summed.
    working = x + held * rows * (d + f) + (max(rows, 2 * gathered) + sum(hops)) * d
    if pieces > held:  # The gradients are summed in f32.
        working += buffers.transport.load.held * (parts + 1) * d * f * 4 // size
    if call.options.save == "preact":
        kept += parts * f * rows * pieces
    else:
        working += parts * f * rows * held
    # The gathered weights, and one unsharded gradient at a time.
    working += parts * _gathered(call, plan.wi, shape) + 2 * _gathered(call, plan.wo, shape)
    weights = parts * _stored(call, plan.wi, shape) + _stored(call, plan.wo, shape)
    return Footprint(weights * size, kept * size, working * size + _quantized(call, rows, d, f))


def _of_mlp(call: MlpCall, arrays: MlpArrays, schedule: MlpSchedule) -> Footprint:
    size, plan, parts, shape = call.dtype.itemsize, call.plan, arrays.parts, arrays.wo.shape
    t, d, f = MlpSizes(call, arrays).matmul
    t //= schedule.blocks
    blocks = schedule.blocks * schedule.chunks.count
    kept = x = _stored(call, plan.x, arrays.x.shape)
    if blocks > 1:
        # dy and dx, a block of those and of x, its hidden value, and the f32 sums of the gradients.
        tokens, sums = 2 * x + 3 * t * d + t * f, (parts + 1) * d * f * 4
    else:
        # dy, and the hidden value, which is gone before x is gathered and dx is made.
        gathered_dy = t * d if plan.x.gather.communicates else 0
        tokens, sums = x + gathered_dy + max(t * f, t * d), 0
    if call.options.save == "preact":  # The pre-activations' gradient takes their place.
        kept += t * parts * f * blocks
    else:
        tokens += t * parts * f
    gathered = parts * _gathered(call, plan.wi, shape) + _gathered(call, plan.wo, shape)
    weights = parts * _stored(call, plan.wi, shape) + _stored(call, plan.wo, shape)
    working = (gathered + tokens) * size + sums + _quantized(call, t, d, f)
    return Footprint(weights * size, kept * size, working)


def _of_gemm(call: GemmCall, arrays: GemmArrays, chunks: int) -> Footprint:
    size, plan = call.dtype.itemsize, call.plan
    x, w, out = (plan.x, arrays.x.shape), (plan.w, arrays.w.shape), (plan.out, arrays.out_shape)
    shard, gathered = _stored(call, *w), _gathered(call, *w)
    tokens = _stored(call, *x) + _stored(call, *out)
    tokens += (2 * _gathered(call, *x) + _gathered(call, *out)) // chunks
    sums = max(gathered, shard) * 4 if chunks > 1 else gathered * size
    return Footprint(shard * size, _stored(call, *x) * size, (gathered + tokens) * size + sums)
