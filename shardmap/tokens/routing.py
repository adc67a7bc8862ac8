"""Takes the tokens that have arrived to their experts' rows, and the results back.

An assignment is one of a token's k choices. Rows past the last expert's are unused, and nothing
here reads those.
"""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..comm.collectives import as_bytes, reshard
from ..comm.ragged import Slices, ragged_all_to_all
from ..kernels.groups import Groups
from ..kernels.problem import round_up
from ..kernels.varying import vary, varying_axes
from ..quant.experts import UsedRows
from ..schedule.experts import Buffers
from ..sharding.layouts import Axes
from ..sharding.resharding import plan_resharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """Where the assignments of the tokens on this device go.

    They are first sorted by expert: into the experts' rows, or where they are `exchanged`, into a
    buffer from which each expert's slice is sent.

    Attributes:
        place: `[T, k]`, each one's sorted row. Past the end if it finds no room, or no expert.
        source: for each sorted row, its assignment. Past the end for padding.
        groups: of the experts' rows.
        taken: how many assignments each of this device's experts has room for.
        there: the slices that go to the experts.
        back: the slices that come home.
        exchanged: the axes over which they are sent, if any.
        rows: of the experts' buffers.
        even_rows: how many of those an even routing fills.
        block: each expert's rows start at a multiple of this.
    """

    place: Array
    source: Array
    groups: Groups
    taken: Array
    there: Slices
    back: Slices
    exchanged: Axes = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})
    even_rows: int = dataclasses.field(metadata={"static": True})
    block: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, buffers: Buffers, slots: Array) -> "Routing":
        """`slots` is `[T, k]`: places among the experts in reach, or their number for none."""
        axes, held = buffers.transport.ragged_axes, buffers.transport.load.held
        devices, me = (lax.axis_size(axes), lax.axis_index(axes)) if axes else (1, 0)
        shape, slots, block = slots.shape, slots.ravel(), buffers.block
        ranks, counts = ranks_among(slots, devices * held)

        # Every device works out every offset, as `[sender, receiver, expert]`.
        everyone = plan_resharding((axes, ()), ((), ()))
        asked = reshard("counts", everyone, counts[None]).reshape(devices, devices, held)
        taken = asked = vary(asked, varying_axes(slots))
        starts = _before((asked.sum(0, dtype=jnp.int32) + block - 1) // block * block, 1)
        arrive = starts[None] + _before(asked, 0)
        if not buffers.has_rows_for_all:  # The last experts are cut off where the rows end.
            arrive = jnp.minimum(arrive, buffers.rows)
            taken = jnp.minimum(asked, buffers.rows - arrive)
        depart = _before(taken.reshape(devices, -1), 1).reshape(taken.shape)

        length = len(slots) if axes else buffers.rows
        room, first = taken[me].ravel(), (depart if axes else arrive)[me].ravel()
        place = jnp.where(ranks < take(room, slots), first[slots] + ranks, length)
        numbers = jnp.arange(len(slots), dtype=jnp.int32)
        sizes = taken[:, me].sum(0, dtype=jnp.int32)
        return cls(
            place=place.reshape(shape),
            source=jnp.full(length, len(slots), jnp.int32).at[place].set(numbers, mode="drop"),
            groups=Groups.of(sizes, buffers.rows, block),
            taken=sizes,
            there=Slices(depart[me], taken[me], arrive[me], taken[:, me]),
            back=Slices(arrive[:, me], taken[:, me], depart[:, me], taken[me]),
            exchanged=axes,
            rows=buffers.rows,
            even_rows=min(buffers.even_rows, len(slots)),  # The last piece may be short.
            block=block,
        )

    @property
    def kept(self) -> Array:
        """`[T, k]`: whether an expert takes the assignment from this device."""
        return self.place < len(self.source)

    @property
    def is_one_gather(self) -> bool:
        """Whether `dispatch` is. Buffers that are mostly unused are filled in steps instead."""
        return not self.exchanged and self.rows <= 2 * self.even_rows

    def used_rows(self, platform: str | None) -> UsedRows:
        """One window holds a usual routing, with its padding."""
        padding = self.groups.number * self.block
        usual = round_up(self.even_rows * 5 // 4 + 1, self.block) + padding
        window = usual if 2 * usual < self.rows else self.rows
        return UsedRows(self.groups, self.taken, self.block, window, platform != "tpu")

    def dispatch(self, name: str, x: Array, weights: Array | None = None) -> Array:
        """From `[T, D]` to the experts' rows, each times its assignment's weight if given."""
        if self.exchanged or self.is_one_gather:
            return as_bytes(functools.partial(self._send, name), self._sorted(x, weights))
        in_steps = jax.custom_jvp(Routing._sorted_in_steps)
        # For second derivatives: a loop of unknown length has no reverse mode.
        in_steps.defjvp(functools.partial(jax.jvp, Routing._sorted))
        return in_steps(self, x, weights)

    def dispatch_weights(self, weights: Array) -> Array:
        """From `[T, k]` to one for each of the experts' rows."""
        return self._send("expert_weights", take(weights.ravel(), self.source))

    def collect(self, name: str, rows: Array) -> list[Array]:
        """From the experts' rows to `[T, ...]` in f32 for each of the k choices, or zeros."""
        if self.exchanged:
            home = self._empty(len(self.source), rows)
            rows = ragged_all_to_all(name, rows, home, self.back, self.exchanged, self.even_rows)
        return [take(rows, place).astype(jnp.float32) for place in self.place.T]

    def _sorted(self, x: Array, weights: Array | None, source: Array | None = None) -> Array:
        """The sorted rows: all of them, or those of this piece of `source`."""
        source = self.source if source is None else source
        rows = take(x, source // self.place.shape[1])
        if weights is None:
            return rows
        scale = take(weights.ravel(), source)[:, None]
        return (rows.astype(scale.dtype) * scale).astype(x.dtype)

    def _sorted_in_steps(self, x: Array, weights: Array | None) -> Array:
        """The same, as far as the rows are in use."""
        size = min(max(self.even_rows // 2, 256), self.rows)

        def step(number: Array, rows: Array) -> Array:
            source = lax.dynamic_slice_in_dim(self.source, number * size, size)
            piece = self._sorted(x, weights, source)
            return lax.dynamic_update_slice_in_dim(rows, piece, number * size, 0)

        steps = (self.groups.offsets[-1] + size - 1) // size
        return lax.fori_loop(jnp.int32(0), steps, step, self._empty(self.rows, x))

    def _send(self, name: str, rows: Array) -> Array:
        if not self.exchanged:
            return rows
        offsets, block = self.groups.offsets, self.block
        # The rows that pad each group, and a few after them, which are overwritten or unused.
        ends = offsets[:-1] + self.taken
        padding = ends[:, None] + jnp.arange(block - 1, dtype=jnp.int32)[None]
        output = self._empty(self.rows, rows).at[padding.ravel()].set(0, mode="drop")
        return ragged_all_to_all(name, rows, output, self.there, self.exchanged, self.even_rows)

    def _empty(self, rows: int, like: Array) -> Array:
        return vary(lax.empty((rows, *like.shape[1:]), like.dtype), varying_axes(self))


@functools.partial(jax.jit, inline=True)  # Indexing is slow to trace, and shapes recur.
def take(x: Array, rows: Array) -> Array:
    """These rows of `x`, with zeros for those past its end."""
    return x.at[rows].get(mode="fill", fill_value=0)


def weighted_sum(terms: list[Array], weights: Array | None) -> Array:
    """Of `[T, D]` for each choice, by `[T, k]`."""
    if weights is not None:
        terms = [term * weight[:, None] for term, weight in zip(terms, weights.T, strict=True)]
    return functools.reduce(operator.add, terms)


def ranks_among(slots: Array, count: int) -> tuple[Array, Array]:
    """How many earlier assignments have each one's slot, and how many each slot has."""
    numbers = vary(jnp.arange(len(slots), dtype=jnp.int32), varying_axes(slots))
    in_order, order = lax.sort_key_val(slots, numbers)
    # Where each slot starts. This is one fusion, where a binary search is a chain of small ones.
    edges = (slots[None] < jnp.arange(count + 1, dtype=jnp.int32)[:, None]).sum(1, dtype=jnp.int32)
    ranks = jnp.zeros_like(slots).at[order].set(numbers - edges[in_order], unique_indices=True)
    return ranks, jnp.diff(edges)


def _before(x: Array, axis: int) -> Array:
    """The sum of the earlier entries along `axis`."""
    return jnp.cumsum(x, axis, dtype=jnp.int32) - x
