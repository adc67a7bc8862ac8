"""Counts what a schedule sends and computes, and models how long that takes on a chip."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp

from ..chips import Chip
from ..comm.rings import Ring
from ..sharding.layouts import Axes, MeshSizes
from ..sharding.resharding import Move, Step
from ..sharding.traffic import bytes_sent

type Phase = Literal["forward", "backward"]
type Sizes = tuple[int, ...]

PHASES: tuple[Phase, ...] = ("forward", "backward")
PRODUCT_SECONDS = 10e-6  # For a product to start and to drain, beside its arithmetic.
HOP_SECONDS = 5e-6  # For one step between neighbours, beside its bytes.


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective.

    Attributes:
        phase: `"forward"` or `"backward"`.
        array: what travels, such as `"x"`, or `"dwi"` for the gradient of `wi`.
            `"dy, x"` is both, stacked on a ring.
        kind: `"all-gather"`, `"reduce-scatter"`, `"all-reduce"` or `"collective-permute"`.
        axes: the mesh axes, from major to minor.
        dtype: the type in which it travels.
        shape: one device's operand, or None if `plan` was given no arrays.
        bytes: what one device sends on a ring, over all runs, or None likewise.
        runs: how often it runs: once for each chunk, and for each step and direction of a ring.
    """

    phase: Phase
    array: str
    kind: str
    axes: Axes
    dtype: str
    shape: Sizes | None
    bytes: int | None
    runs: int = 1


@dataclasses.dataclass(frozen=True)
class Seconds:
    """Modelled time: in products and copies, and in traffic that nothing runs beside."""

    compute: float
    exposed: float

    @property
    def total(self) -> float:
        return self.compute + self.exposed


@dataclasses.dataclass
class Tally:
    """The work of one stretch of a pass, in which ring steps may run beside any product.

    With no `chip` it counts collectives only.
    """

    phase: Phase
    mesh: MeshSizes
    chip: Chip | None
    runs: int = 1
    collectives: list[Collective] = dataclasses.field(default_factory=list)
    _products: float = 0
    _copies: float = 0
    _whole: float = 0
    _beside: float = 0

    def local(self, move: Move, shape: Sizes) -> Sizes:
        """One device's block of a global array, where `move` starts."""
        return self.mesh.block(shape, move.source)

    def move(
        self, array: str, steps: tuple[Step, ...], block: Sizes, dtype: jnp.dtype, times: int = 1
    ) -> None:
        """Counts whole collectives on one device's `block`."""
        for step in steps:
            devices = self.mesh.count(step.axes)
            if step.kind != "slice":
                sent = self._note(array, step.kind, step.axes, block, dtype, times)
                hops = {"collective-permute": 1, "all-reduce": 2 * devices - 2}.get(step.kind)
                directions = self.chip.directions if self.chip and devices > 2 else 1
                self._whole += times * self._transfer(sent / directions, hops or devices - 1)
            block = after(step, block, devices)

    def ring(
        self, arrays: Sequence[str], ring: Ring, block: Sizes, dtype: jnp.dtype, times: int = 1
    ) -> None:
        """Counts `times` rounds of these arrays' blocks, which on two lanes travel as one."""
        steps, half = ring.devices - 1, resized(block, ring.dim, block[ring.dim] // ring.lanes)
        if ring.lanes > 1 and len(arrays) > 1:
            arrays, half = [", ".join(arrays)], (len(arrays), *half)
        for array in arrays:
            runs = times * steps * ring.lanes
            sent = self._note(array, "collective-permute", ring.axes, half, dtype, runs)
            self._beside += times * self._transfer(sent * steps, steps)

    def product(
        self, m: int, k: int, n: int, dtype: jnp.dtype, more: int = 0, times: int = 1
    ) -> None:
        """`[m, k] @ [k, n]`, which also reads and writes `more` bytes."""
        if chip := self.chip:
            rate = chip.flops * 2 / dtype.itemsize
            moved = (m * k + k * n + m * n) * dtype.itemsize + more
            self._products += times * (
                max(2 * m * k * n / rate, moved / chip.bandwidth) + PRODUCT_SECONDS
            )

    def copy(self, moved: int) -> None:
        """Bytes that are read or written outside any product."""
        self._copies += moved / self.chip.bandwidth if self.chip else 0

    @property
    def seconds(self) -> Seconds:
        exposed = self._whole + max(self._beside - self._products, 0)
        return Seconds(self.runs * (self._products + self._copies), self.runs * exposed)

    def _note(
        self, array: str, kind: str, axes: Axes, block: Sizes, dtype: jnp.dtype, runs: int
    ) -> int:
        sent = bytes_sent(kind, math.prod(block) * dtype.itemsize, self.mesh.count(axes))
        runs *= self.runs
        found = Collective(self.phase, array, kind, axes, dtype.name, block, sent * runs, runs)
        self.collectives.append(found)
        return sent

    def _transfer(self, sent: float, hops: int) -> float:
        return sent / self.chip.link + hops * HOP_SECONDS if self.chip else 0


def seconds(tallies: list[Tally]) -> Seconds:
    each = [tally.seconds for tally in tallies]
    return Seconds(sum(s.compute for s in each), sum(s.exposed for s in each))


def resized(shape: Sizes, dim: int, size: int) -> Sizes:
    return (*shape[:dim], size, *shape[dim + 1 :])


def after(step: Step, block: Sizes, devices: int) -> Sizes:
    """The shape of a block after one step over that many devices."""
    if step.kind == "all-gather":
        return resized(block, step.dim, block[step.dim] * devices)
    if step.kind in ("reduce-scatter", "slice"):
        return resized(block, step.dim, block[step.dim] // devices)
    return block
