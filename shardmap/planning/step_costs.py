"""Formulas for what each part of a transformer layer costs one device, for one microbatch.

A search weighs thousands of layouts, which is too many to trace. The tests hold the MLP's and the
experts' formulas to their traced plans.
"""

import dataclasses
import functools
import math

import jax.numpy as jnp

from ..arguments.options import Options
from ..quant.recipes import Quant
from ..schedule.experts import MOST_PIECES, MoeSchedule
from ..schedule.links import Links
from ..schedule.overlap import MAX_DEVICES
from ..schedule.trips import Phase
from ..sharding.layouts import Axes, flat, without
from ..sharding.moe_planner import MoePlan
from ..specs import MlpSpecs, spec_axes
from .models import Attention, ExpertSizes, Matrix, ModelSizes
from .rates import Rates

# How often memory-bound work reads or writes an array, in the forward and the backward pass.
_NORM_PASSES = 4, 4  # Over x, for a norm and the residual sum before it.
_ROPE_PASSES = 2, 2  # Over the queries and keys.
_LOSS_PASSES = 2, 2  # Over the logits.


@dataclasses.dataclass(frozen=True)
class Roles:
    """What the mesh's axes do, as an MLP's specs show it.

    Attributes:
        tokens: shard the tokens that meet a weight.
        context: those of them that shard the sequence.
        tensor: shard F, the heads and the vocabulary.
        between: those of them that shard the tokens or D between layers.
        fsdp: shard the weights, and are gathered.
    """

    tokens: Axes
    context: Axes
    tensor: Axes
    between: Axes
    fsdp: Axes

    @classmethod
    def of(cls, specs: MlpSpecs) -> "Roles":
        x, wo, hidden = spec_axes(specs.x, 3), spec_axes(specs.wo, 2), spec_axes(specs.hidden, 3)
        tokens, tensor = flat(hidden[:2]), hidden[2]
        return cls(tokens, hidden[1], tensor, without(flat(x), tokens), without(flat(wo), tensor))


def _per_pass() -> dict[Phase, float]:
    return {"forward": 0, "backward": 0}


@dataclasses.dataclass
class Cost:
    """Of one layer. Times are in seconds, and sizes in bytes.

    Attributes:
        compute: matmuls and attention, in each pass. The backward pass has what is recomputed.
        memory_bound: likewise, of norms, casts, the loss and other elementwise work.
        quantizing: likewise, of the matmuls' operands.
        weight_traffic: likewise, of the weights and their gradients. It runs beside the compute.
        token_traffic: in both passes, beyond what is hidden.
        final_sum: of the gradients over the replicas, once a step.
        sent: in all.
        parameters: on this device.
        gathered: the weights that it holds unsharded while it runs.
        kept: from the forward pass to the backward pass.
        restored: what the backward pass makes again, or copies out of a scan's stack, for a layer.
        working: the most that the backward pass of any one part adds to that.
    """

    compute: dict[Phase, float] = dataclasses.field(default_factory=_per_pass)
    memory_bound: dict[Phase, float] = dataclasses.field(default_factory=_per_pass)
    quantizing: dict[Phase, float] = dataclasses.field(default_factory=_per_pass)
    weight_traffic: dict[Phase, float] = dataclasses.field(default_factory=_per_pass)
    token_traffic: float = 0
    final_sum: float = 0
    sent: float = 0
    parameters: float = 0
    gathered: float = 0
    kept: float = 0
    restored: float = 0
    working: float = 0

    def busy(self, phase: Phase) -> float:
        return self.compute[phase] + self.memory_bound[phase] + self.quantizing[phase]


def _add(seconds: dict[Phase, float], forward: float, backward: float, again: bool) -> None:
    seconds["forward"] += forward
    seconds["backward"] += backward + (forward if again else 0)


@dataclasses.dataclass
class CostAdder:
    """Adds up the parts of one layer. `again` says whether a part's forward pass is recomputed.

    Attributes:
        rates: of the chip and the cluster.
        roles: the layout.
        tokens: the batch and the sequence of a microbatch.
        options: the layers'.
        weight_size: the bytes in which a weight is stored.
        cost: so far.
    """

    rates: Rates
    roles: Roles
    tokens: tuple[int, int]
    options: Options
    weight_size: int
    cost: Cost = dataclasses.field(default_factory=Cost)

    def __post_init__(self) -> None:
        self.dtype = jnp.dtype(self.options.dtype)
        self.quant = Quant.parse(self.options.quant)
        self.operand = jnp.dtype(self.quant.weight_qtype or self.dtype)
        self.reduce_size = jnp.dtype(self.options.reduce_dtype or self.dtype).itemsize

    @property
    def links(self) -> Links:
        return self.rates.links

    @functools.cached_property
    def rows(self) -> int:
        """The tokens that one device multiplies."""
        return self.tokens[0] * self.tokens[1] // self.links.count(self.roles.tokens)

    @functools.cached_property
    def shards(self) -> int:
        return self.links.count(self.roles.tensor)

    def x_bytes(self, width: int) -> float:
        """Of the value between layers."""
        return self.rows * width * self.dtype.itemsize / self.links.count(self.roles.between)

    def mlp(self, sizes: ModelSizes, again: bool) -> None:
        d, f = sizes.width, sizes.hidden
        matmuls = self.matrix(Matrix(d, sizes.parts * f, "columns"), again)
        matmuls += self.matrix(Matrix(f, d, "rows"), False)
        self._activation(self.rows * f // self.shards, sizes.parts, again)
        self.around_tensor_axes(d, matmuls, gathers=int(again))

    def norm(self, width: int) -> None:
        self._passes(self.x_bytes(width), *_NORM_PASSES, again=False)

    def logits(self, width: int, vocabulary: int) -> None:
        matmuls = self.matrix(Matrix(width, vocabulary, "columns"), False)
        self.around_tensor_axes(width, matmuls)
        # The logits' gradient takes their place.
        self.cost.working = self.rows * vocabulary * self.dtype.itemsize / self.shards
        self._passes(self.cost.working, *_LOSS_PASSES, again=False)

    def attention(self, sizes: Attention, width: int, again: bool, scores_again: bool) -> None:
        """Causal and fused, as FlashAttention is. `again` is for the projections."""
        matmuls = sum(self.matrix(matrix, again) for matrix in sizes.matrices(width))
        self.around_tensor_axes(width, matmuls, gathers=int(again), sums=int(again))
        heads, size, cost = -(-sizes.heads // self.shards), self.dtype.itemsize, self.cost
        seconds = self.rates.attention(
            self.rows * heads, sizes.keys(self.tokens[1]), sizes.head_size, sizes.value_size, size
        )
        _add(cost.compute, seconds, 2.5 * seconds, scores_again)  # Five matmuls for its two.
        query, out = (self.rows * heads * n * size for n in (sizes.head_size, sizes.value_size))
        kv = self.rows * sizes.kv_width * size / min(self.shards, sizes.kv_heads)
        self._passes(query + kv / 2, *_ROPE_PASSES, again=scores_again)
        gathered_kv = kv * self.links.count(self.roles.context)
        cost.token_traffic += self._send("all-gather", kv, self.roles.context, 2)
        cost.token_traffic += self._send("reduce-scatter", gathered_kv, self.roles.context)
        projections = query + kv + self.x_bytes(width)
        cost.kept += (
            self.x_bytes(width) + (0 if again else projections) + (0 if scores_again else out)
        )
        cost.restored += self.x_bytes(width) + out + projections
        cost.working = max(cost.working, query + out + 2 * gathered_kv + self.rows * width * size)

    def experts(
        self, sizes: ExpertSizes, plan: MoePlan, schedule: MoeSchedule, again: bool
    ) -> None:
        count, cost, d, parts = self.links.count, self.cost, sizes.width, sizes.parts
        f, held = sizes.hidden // count(plan.tensor), schedule.buffers.transport.load.held
        rates, trips, rows = self.rates, schedule.trips, schedule.buffers.usual_rows
        pieces, before = len(schedule.pieces), dict(cost.compute)
        # With `again`, the forward pass is repeated as far as the pre-activations.
        self._multiply((rows, d, parts * f), again, held, pieces)
        self._multiply((rows, f, d), False, held, pieces)
        self._activation(pieces * rows * f, parts, again)
        for phase, seconds in before.items():
            matmuls = cost.compute[phase] - seconds
            cost.token_traffic += rates.exposed_by_experts(schedule, phase, matmuls)
            cost.memory_bound[phase] += rates.copies(trips, phase)
            cost.sent += trips.sent(self.links, phase)
        if again:  # Half of the forward pass's trips.
            cost.token_traffic += rates.exposed_by_experts(schedule, "forward", math.inf) / 2
            cost.memory_bound["backward"] += rates.copies(trips, "forward") / 2
            cost.restored += schedule.buffers.rows * (d + f) * self.dtype.itemsize
        fsdp = without(flat(plan.wo.stored), plan.expert + plan.tensor)
        weights = held * (parts + 1) * d * f
        self._weight(weights, fsdp, without(plan.replicas, fsdp))
        self.matrix(Matrix(d, sizes.experts, None), True)

    def matrix(self, matrix: Matrix, again: bool) -> float:
        """Returns the time of its matmuls."""
        rows = matrix.rows // (self.shards if matrix.sharded == "rows" else 1)
        columns = -(-matrix.columns // (self.shards if matrix.sharded == "columns" else 1))
        self.weight(rows * columns)
        return self._multiply((self.rows, rows, columns), again)

    def weight(self, size: float) -> None:
        """One of this many values, once it is gathered."""
        self._weight(size, self.roles.fsdp, without(self.roles.tokens, self.roles.fsdp))

    def around_tensor_axes(
        self, width: int, matmuls: float, gathers: int = 0, sums: int = 0
    ) -> None:
        """x is gathered for each pass and dy once, y and dx are summed, and these many more."""
        between, block = self.roles.between, self.x_bytes(width)
        devices, term = self.links.count(between), block * self.reduce_size / self.dtype.itemsize
        seconds = self._send("all-gather", block, between, 3 + gathers)
        seconds += self._send("reduce-scatter", term * devices, between, 2 + sums)
        is_near = self.links.chip.platform == "tpu" or self.links.inside(between) == devices
        overlap = is_near if self.options.overlap == "auto" else self.options.overlap
        if overlap and devices <= MAX_DEVICES:
            seconds = self.rates.exposed_on_rings(seconds, matmuls)
        seconds += self._send("all-reduce", term, without(self.roles.tensor, between), 2 + sums)
        self.cost.token_traffic += seconds

    def _multiply(
        self, sizes: tuple[int, int, int], again: bool, groups: int = 1, pieces: int = 1
    ) -> float:
        """`sizes` are of one piece. Several pieces share a matmul for the weight's gradient."""
        (m, k, n), size, matmul = sizes, self.dtype.itemsize, self.rates.matmul
        y = pieces * matmul((m, k, n), self.operand, m * n * size, groups)
        dx = pieces * matmul((m, n, k), self.operand, m * k * size, groups)
        turns = -(-pieces // MOST_PIECES)
        summed = groups * k * n * (size + 8 * (turns - 1))  # Between turns, the sum is in f32.
        dw = turns * matmul((k, m * pieces // turns, n), self.operand, summed / turns)
        _add(self.cost.compute, y, dx + dw, again)
        if self.quant.quantizes:  # Each matmul has its own scales for x or dy.
            once = self.rates.quantize(pieces * m, size, bool(self.quant.tile_size))
            _add(self.cost.quantizing, k * once, (k + 2 * n) * once, again)
        return (2 if again else 1) * y + dx + dw

    def _activation(self, values: int, parts: int, again: bool) -> None:
        """Epilogues write the hidden value, and turn the pre-activations into their gradients."""
        once = self.rates.memory(values * self.dtype.itemsize)
        _add(self.cost.compute, once, 2 * parts * once, again)

    def _passes(self, size: float, forward: int, backward: int, again: bool) -> None:
        once = self.rates.memory(size)
        _add(self.cost.memory_bound, forward * once, backward * once, again)

    def _weight(self, size: float, fsdp: Axes, replicas: Axes) -> None:
        cost, shard = self.cost, size / self.links.count(fsdp)
        if self.quant.quantizes:
            seconds = self.rates.quantize(shard, self.weight_size, bool(self.quant.tile_size))
            _add(cost.quantizing, seconds, seconds, again=False)
        elif self.weight_size != self.dtype.itemsize:
            self._passes(shard * (self.weight_size + self.dtype.itemsize), 1, 1, again=False)
        for phase in cost.weight_traffic:
            cost.weight_traffic[phase] += self._send(
                "all-gather", shard * self.operand.itemsize, fsdp
            )
        gradient = size * self.reduce_size
        cost.weight_traffic["backward"] += self._send("reduce-scatter", gradient, fsdp)
        cost.final_sum += self._send("all-reduce", shard * self.reduce_size, replicas)
        cost.parameters += shard
        cost.gathered += size * self.dtype.itemsize

    def _send(self, kind: str, operand_bytes: float, axes: Axes, times: int = 1) -> float:
        sent, seconds = self.rates.collective(kind, int(operand_bytes), axes)
        self.cost.sent += times * sent
        return times * seconds
