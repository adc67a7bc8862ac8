"""Decides between rings and whole collectives. docs/overlap.md states the rules."""

import dataclasses
from collections.abc import Callable

from jax import export

from ..chips import Chip, chip_of
from ..comm.rings import Ring
from ..kernels.base import Device
from ..sharding.layouts import MeshSizes
from ..sharding.resharding import Step
from .arguments import Overlap
from .tally import Sizes, Tally, seconds

MAX_DEVICES = 32  # Rings are unrolled, so the program grows with them.
MARGIN = 0.02  # The model is rough, and whole collectives compile faster.


@dataclasses.dataclass(frozen=True)
class Choice:
    """Whether some arrays travel on rings, and why.

    Attributes:
        arrays: those that could.
        rings: whether they do.
        reason: in words.
        whole_seconds: the modelled time of the work around them without rings, on a known chip.
        ring_seconds: likewise, with rings.
    """

    arrays: tuple[str, ...]
    rings: bool
    reason: str
    whole_seconds: float | None = None
    ring_seconds: float | None = None

    def __str__(self) -> str:
        how = "rings" if self.rings else "whole collectives"
        return f"{', '.join(self.arrays)}: {how}, since {self.reason}."


@dataclasses.dataclass(frozen=True)
class Setting:
    """All that a schedule depends on, beside the plan and the sizes."""

    mesh: MeshSizes
    overlap: Overlap
    chip: Chip | None
    directions: int

    @classmethod
    def on(cls, device: Device | None, mesh: MeshSizes, overlap: Overlap, x: Sizes) -> "Setting":
        """A symbolic shape of x, as `jax.export` allows, cannot be modelled."""
        chip = chip_of(device.kind) if device and not any(map(export.is_symbolic_dim, x)) else None
        on_gpu = device is not None and device.platform in ("gpu", "cuda", "rocm")
        return cls(mesh, overlap, chip, 1 if on_gpu else 2)

    @classmethod
    def on_chip(cls, chip: Chip, mesh: MeshSizes, overlap: Overlap) -> "Setting":
        return cls(mesh, overlap, chip, chip.directions)

    def ring(self, step: Step, block: Sizes) -> Ring:
        """The ring that would stand in for a gather from, or a scatter to, blocks of this shape."""
        devices = self.mesh.count(step.axes)
        halves = devices > 2 and block[step.dim] % 2 == 0
        return Ring(step.axes, step.dim, devices, self.directions if halves else 1)

    def choose(
        self,
        arrays: tuple[str, ...],
        ring: Ring,
        tally: Callable[[bool], list[Tally]],
        *,
        for_weight: bool = False,
    ) -> Choice:
        """`tally` counts the work around `arrays`, with rings or without."""
        devices, chip = ring.devices, self.chip
        times = [seconds(tally(rings)).total for rings in (False, True)] if chip else []
        if self.overlap is False:
            use, reason = False, "overlap=False"
        elif devices > MAX_DEVICES:
            use, reason = (
                False,
                f"a ring is unrolled for at most {MAX_DEVICES} devices, not {devices}",
            )
        elif self.overlap is True:
            use, reason = True, "overlap=True"
        elif for_weight:
            use, reason = False, "overlap='auto' leaves it to XLA to send weights early"
        elif chip is None:
            use, reason = False, "overlap='auto' has no chip and sizes to model"
        elif chip.node and devices > chip.node:
            use, reason = False, f"a ring of {devices} would leave a node of {chip.node}"
        else:
            use = times[1] < (1 - MARGIN) * times[0]
            whole, ringed = (f"{time * 1e3:.3g} ms" for time in times)
            reason = f"{chip.name} is modelled at {ringed} with rings and {whole} without"
        return Choice(arrays, use, reason, *times)
