"""The steps that take an array from one layout to another. No arrays and no devices."""

import dataclasses
from typing import Literal

from .layouts import Axes, Layout, flat, only, without

type Kind = Literal["all-gather", "reduce-scatter", "all-reduce", "collective-permute", "slice"]


@dataclasses.dataclass(frozen=True)
class Step:
    """One collective, or a local slice.

    Attributes:
        kind: what happens.
        axes: the mesh axes that it happens over, from major to minor.
        dim: the dimension that it joins, scatters or reorders.
        order: for a permute, the same axes in their new order. For a strided slice, all the axes
            that the dimension is counted in, of which only `axes` are indexed.
    """

    kind: Kind
    axes: Axes
    dim: int = 0
    order: Axes = ()

    def result(self, block: tuple[int, ...], devices: int) -> tuple[int, ...]:
        """The shape of one device's block after this step over that many devices."""
        if self.kind in ("all-reduce", "collective-permute"):
            return block
        size = block[self.dim]
        size = size * devices if self.kind == "all-gather" else size // devices
        return (*block[: self.dim], size, *block[self.dim + 1 :])


@dataclasses.dataclass(frozen=True)
class Resharding:
    """The steps for an array that starts in `source`.

    `columns_from` is set for a GEMM's weight: its dimensions from there on are a matmul's columns.
    `row_major` is set for the experts' weights, which a GPU's kernels read in no other order.
    """

    source: Layout
    steps: tuple[Step, ...]
    columns_from: int | None = None
    row_major: bool = False

    @property
    def communicates(self) -> bool:
        return any(step.kind != "slice" for step in self.steps)

    def stacked(self) -> "Resharding":
        """For an array that has a gate/up axis before its last one."""
        last = len(self.source) - 1
        steps = (dataclasses.replace(s, dim=last + 1) if s.dim == last else s for s in self.steps)
        source = *self.source[:last], (), self.source[last]
        return Resharding(source, tuple(steps), row_major=self.row_major)

    def without_first(self, count: int = 1) -> "Resharding":
        """The steps that are left when a ring stands in for the first ones."""
        return dataclasses.replace(self, steps=self.steps[count:])

    def without_last(self) -> "Resharding":
        return dataclasses.replace(self, steps=self.steps[:-1])


def plan_resharding(source: Layout, target: Layout, summed: Axes = ()) -> Resharding:
    """From `source`, where each device along `summed` holds one term of a sum, to `target`."""
    before, after, start, end = [], [], [], []
    for dim, (have, want) in enumerate(zip(source, target, strict=True)):
        # An axis that stays on its dimension but changes place would be gathered and then sliced
        # again. Bringing it to the front with a permute sends less.
        common = _common(have, want)
        old, new = have[common:], want[common:]
        stays = only(old, new) if set(old) < set(new) else only(new, old)
        first, last = stays + without(old, stays), stays + without(new, stays)
        if first != old:
            before.append(Step("collective-permute", old, dim, first))
        if last != new:
            after.append(Step("collective-permute", last, dim, new))
        start.append(have[:common] + first)
        end.append(want[:common] + last)
    return Resharding(source, (*before, *_gather_and_split(start, end, summed), *after))


def _gather_and_split(layout: list[Axes], target: list[Axes], summed: Axes) -> list[Step]:
    """Takes whichever step shrinks the array first, so that the others carry less."""
    steps: list[Step] = []
    while layout != target or summed:
        if step := _next_split(layout, target, summed):
            layout[step.dim] += step.axes
        elif everywhere := without(summed, flat(target)):
            step = Step("all-reduce", everywhere)
        else:
            dim = next(d for d, have in enumerate(layout) if have != target[d][: len(have)])
            common = _common(layout[dim], target[dim])
            step = Step("all-gather", layout[dim][common:], dim)
            layout[dim] = layout[dim][:common]
        summed = without(summed, step.axes)
        steps.append(step)
    return steps


def _next_split(layout: list[Axes], target: list[Axes], summed: Axes) -> Step | None:
    """A slice if one is possible now, since it is free. Otherwise a reduce-scatter."""
    busy = flat(layout)
    for sums in (False, True):
        for dim, (have, want) in enumerate(zip(layout, target, strict=True)):
            if want[: len(have)] != have:
                continue
            axes: Axes = ()
            for axis in want[len(have) :]:
                if axis in busy or (axis in summed) != sums:
                    break
                axes += (axis,)
            if axes:
                return Step("reduce-scatter" if sums else "slice", axes, dim)
    return None


def plan_strided(source: Layout, counted_in: Layout) -> Resharding:
    """From contiguous blocks to the strided ones that a gather of major axes leaves.

    Each dimension of `counted_in` holds that dimension's axes in `source`, among others. Each
    device ends with what it would hold if it were sharded so and the others were then gathered.
    """
    steps = []
    for dim, (have, order) in enumerate(zip(source, counted_in, strict=True)):
        common = _common(have, order)
        if rest := have[common:]:
            steps += [Step("all-gather", rest, dim), Step("slice", rest, dim, order[common:])]
    return Resharding(source, tuple(steps))


def _common(a: Axes, b: Axes) -> int:
    """The length of the common prefix."""
    length = 0
    while length < min(len(a), len(b)) and a[length] == b[length]:
        length += 1
    return length
