"""An all-gather or a reduce-scatter as steps between neighbours, so that products fit between."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..kernels.varying import vary, varying_axes
from ..ops.products import add
from ..sharding.layouts import Axes
from .collectives import device_numbers

type Lanes = list[list[Array]]  # What travels each way.


@dataclasses.dataclass(frozen=True)
class Ring:
    """The `devices` along `axes`, each of which starts with one block of dimension `dim`.

    After s steps, device i holds block i - s. With two `lanes` that goes for the first half of
    what it holds, and the second half, which travels the other way, is that of block i + s.
    Methods run inside `shard_map`.
    """

    axes: Axes
    dim: int
    devices: int
    lanes: int = 1

    def on(self, dim: int) -> "Ring":
        """The same ring, for an array that has its dimension in another place."""
        return dataclasses.replace(self, dim=dim)

    def _pack(self, blocks: Sequence[Array]) -> Lanes:
        """On two lanes, blocks travel as one: a TPU has at most five permutes under way."""
        halves = [jnp.split(vary(b, frozenset(self.axes)), self.lanes, self.dim) for b in blocks]
        lanes = [list(arrays) for arrays in zip(*halves, strict=True)]
        stacks = self.lanes > 1 and len(blocks) > 1
        return [[jnp.stack(arrays)] for arrays in lanes] if stacks else lanes

    def _unpack(self, lanes: Lanes, count: int) -> tuple[Array, ...]:
        apart = (arrays if len(arrays) == count else jnp.unstack(arrays[0]) for arrays in lanes)
        return tuple(jnp.concatenate(halves, self.dim) for halves in zip(*apart, strict=True))

    def _shift(self, lanes: Lanes) -> Lanes:
        """One step."""
        axes, numbers = device_numbers(self.axes)
        ahead = list(zip(numbers, numbers[1:] + numbers[:1], strict=True))
        routes = (ahead, [pair[::-1] for pair in ahead])
        return [
            [lax.ppermute(a, axes, routes[i]) for a in arrays] for i, arrays in enumerate(lanes)
        ]

    def pick(self, whole: Array, step: int) -> Array:
        """The part of `whole` that goes with what this device holds after `step` steps."""
        size = whole.shape[self.dim] // (self.devices * self.lanes)
        whole = vary(whole, frozenset(self.axes))
        halves = [lax.dynamic_slice_in_dim(whole, i * size, size, self.dim) for i in self._at(step)]
        return jnp.concatenate(halves, self.dim)

    def assemble(self, blocks: Sequence[Array]) -> Array:
        """The inverse of `pick`, from the block of every step."""
        shape = list(blocks[0].shape)
        size = shape[self.dim] // self.lanes
        shape[self.dim] *= self.devices
        axes = varying_axes(blocks).union(self.axes)
        whole = vary(lax.empty(tuple(shape), blocks[0].dtype), axes)
        for step, block in enumerate(blocks):
            halves = jnp.split(vary(block, axes), self.lanes, self.dim)
            for half, i in zip(halves, self._at(step), strict=True):
                whole = lax.dynamic_update_slice_in_dim(whole, half, i * size, self.dim)
        return whole

    def _at(self, step: int) -> list[Array]:
        """Which half-block each lane holds."""
        index = lax.axis_index(self.axes)
        blocks = (index + self.devices - step, index + step)[: self.lanes]
        return [block % self.devices * self.lanes + lane for lane, block in enumerate(blocks)]

    def run[S](
        self,
        travellers: tuple[Array, ...],
        state: S,
        begin: Callable[[int, Any, S], tuple[Any, S]],
        finish: Callable[[Any], Array] | None = None,
    ) -> tuple[Array | None, S]:
        """Sends arrays round while working on them, and sums results on their way home.

        Args:
            travellers: this device's blocks of the arrays to gather, alike in shape and type.
            state: whatever `begin` carries from step to step.
            begin: takes the step, the blocks held then and the state. Returns the argument for
                `finish` and the new state.
            finish: returns this device's term of the sum for those blocks' owner.

        Returns:
            The sum for this device's own block, and the state.
        """
        own: Any = None
        total: Any = None
        count, packed = len(travellers), self._pack(travellers)
        for step in range(self.devices):
            packed = self._shift(packed) if step < self.devices - 1 else []
            passed = [] if total is None else self._shift(self._pack([total]))
            inner, state = begin(step, travellers, state)
            # The own block's term is left for last, to run beside the sum's last step.
            own, term = (own, finish and finish(inner)) if step else (inner, None)
            packed, passed, term, own, state = _fence((packed, passed, term, own, state))
            travellers = self._unpack(packed, count)
            total = add(self._unpack(passed, 1)[0], term) if passed else term
        if finish is None:
            return None, state
        leaving, own = _fence((self._pack([total]), own))
        passed, last = _fence((self._shift(leaving), finish(own)))
        return self._unpack(passed, 1)[0] + last, state

    def sum_and_gather(
        self, inner: Array, term: Callable[[Array, int], Array], travellers: tuple[Array, ...]
    ) -> tuple[Array, tuple[Array, ...]]:
        """Sums `term(inner, step)` on its way home, and gathers `travellers` beside it."""
        total, packed, held = term(inner, 1), self._pack(travellers), [travellers]
        for step in (*range(2, self.devices), 0):
            leaving, packed, inner = _fence((self._pack([total]), packed, inner))
            passed, packed, new, inner = _fence(
                (self._shift(leaving), self._shift(packed), term(inner, step), inner)
            )
            total = self._unpack(passed, 1)[0] + new
            held.append(self._unpack(packed, len(travellers)))
        return total, tuple(map(self.assemble, zip(*held, strict=True)))


def _fence[T](arrays: T) -> T:
    """Ends a step. XLA would otherwise fuse the sum into a product, making that wait for it.

    Permutes meet it before their halves are joined, or a TPU may start them after the product.
    """
    return lax.optimization_barrier(arrays)
