"""Lines `hidden_mask` up with the rows of x that a product sees."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..comm.collectives import run
from ..kernels.base import FLOATS
from ..kernels.varying import vary
from ..sharding.layouts import flat
from ..sharding.planner import MlpPlan
from .products import rows


@dataclasses.dataclass(frozen=True)
class MaskLayout:
    """For a device whose x has the shape `[*tokens, D]`, and whose hidden value is `f` wide."""

    plan: MlpPlan
    tokens: tuple[int, ...]
    f: int
    compute: jnp.dtype

    def fetch(self, mask: Array) -> Array:
        """From the stored layout to the products'. It is not yet broadcast."""
        return vary(run(self.plan.mask, mask), frozenset(flat(self.plan.hidden)))

    def settle(self, gradient: Array, mask: Array) -> Array:
        """The gradient of the stored `mask`, from that of the fetched one."""
        _, pull_back = jax.vjp(self.fetch, mask.astype(jnp.float32))
        return pull_back(gradient)[0].astype(mask.dtype)

    def row_numbers(self, fetched: Array) -> Array:
        """For each row of the gathered x, which row of the mask it takes."""
        shape = (*fetched.shape[:-1], 1)
        return self._in_gathered_order(jnp.arange(math.prod(shape)).reshape(shape), 1).ravel()

    def spread(self, fetched: Array, numbers: Array | None) -> Array:
        """`[T, F]`, for the rows with these numbers, or for all."""
        if numbers is None:
            mask = self._in_gathered_order(fetched, self.f)
        else:
            picked = rows(fetched).at[numbers].get(mode="promise_in_bounds")
            mask = jnp.broadcast_to(picked, (len(numbers), self.f))
        if mask.dtype in FLOATS:
            return mask
        return mask.astype(self.compute if mask.dtype == bool else jnp.float32)

    def _in_gathered_order(self, mask: Array, width: int) -> Array:
        devices = [math.prod(map(lax.axis_size, axes)) for axes in self.plan.gathered]
        pairs = list(zip(devices, self.tokens, strict=True))
        mask = jnp.broadcast_to(mask, (*map(math.prod, pairs), width))
        mask = mask.reshape(*itertools.chain(*pairs), width)
        last = mask.ndim - 1
        return rows(mask.transpose(*range(0, last, 2), *range(1, last, 2), last))
