"""Lines `hidden_mask` up with the rows of x that a product sees."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..comm.collectives import reshard
from ..kernels import epilogues
from ..kernels.spec import FLOATS, Parts
from ..kernels.varying import vary
from ..sharding.layouts import flat
from .arguments import rows
from .chunks import Chunk
from .mlp_arrays import MlpArrays
from .mlp_schedule import MlpCall, MlpSchedule


@dataclasses.dataclass(frozen=True)
class HiddenMask:
    """One device's mask, or its lack of one. `gathered` is not yet broadcast."""

    call: MlpCall
    schedule: MlpSchedule
    local: MlpArrays
    gathered: Any

    @classmethod
    def gather(cls, call: MlpCall, schedule: MlpSchedule, local: MlpArrays) -> "HiddenMask":
        return cls(call, schedule, local, None if local.mask is None else _gather(call, local.mask))

    def of(self, chunk: Chunk, step: int) -> Array | None:
        """The `[T, F]` of one block of tokens."""
        return None if self.gathered is None else self._spread(self.gathered, chunk, step)

    def gradient(
        self, chunk: Chunk, step: int, dy: Array, wo: Any, preact: Parts, addend: Array | None
    ) -> Array:
        """One block's term. It costs a seventh product, so only a differentiated mask gets it."""
        problem = epilogues.matmul(
            dy, wo, transpose_b=True, accumulator=addend, out_dtype=jnp.float32
        )
        ((dhidden,),) = self.call.run("dhidden", problem)
        wide = self.gathered.astype(jnp.float32)
        _, pull_back = jax.vjp(lambda mask: self._spread(mask, chunk, step), wide)
        return pull_back(dhidden * epilogues.hidden(preact, self.call.activation))[0]

    def reduce(self, gradient: Array) -> Array:
        """The gradient of the stored mask, from that of the gathered one."""
        mask: Any = self.local.mask
        _, pull_back = jax.vjp(lambda mask: _gather(self.call, mask), mask.astype(jnp.float32))
        return pull_back(gradient)[0].astype(mask.dtype)

    def _spread(self, gathered: Array, chunk: Chunk, step: int) -> Array:
        plan, schedule, count = self.call.plan, self.schedule, self.call.mesh_sizes.count
        f = len(self.local.wo) * count(plan.wo.stored[0]) // count(plan.hidden[-1])
        if schedule.blocks * schedule.chunks.count == 1:
            mask = self._in_gathered_order(gathered, f)
        else:
            shape = (*gathered.shape[:-1], 1)
            numbers = self._in_gathered_order(jnp.arange(math.prod(shape)).reshape(shape), 1)
            numbers = chunk.take(numbers.ravel())  # For each row of x, which row of the mask.
            if schedule.token_ring and schedule.token_ring.dim == 0:
                numbers = schedule.token_ring.pick(numbers, step)
            else:
                numbers = jnp.split(numbers, schedule.blocks)[step]
            picked = rows(gathered).at[numbers].get(mode="promise_in_bounds")
            mask = jnp.broadcast_to(picked, (len(numbers), f))
        if mask.dtype in FLOATS:
            return mask
        return mask.astype(self.call.dtype if mask.dtype == bool else jnp.float32)

    def _in_gathered_order(self, mask: Array, width: int) -> Array:
        devices = [math.prod(map(lax.axis_size, axes)) for axes in self.call.plan.gathered]
        pairs = list(zip(devices, self.local.x.shape[:-1], strict=True))
        mask = jnp.broadcast_to(mask, (*map(math.prod, pairs), width))
        mask = mask.reshape(*itertools.chain(*pairs), width)
        last = mask.ndim - 1
        return rows(mask.transpose(*range(0, last, 2), *range(1, last, 2), last))


def _gather(call: MlpCall, mask: Array) -> Array:
    return vary(reshard("hidden_mask", call.plan.mask, mask), frozenset(flat(call.plan.hidden)))
