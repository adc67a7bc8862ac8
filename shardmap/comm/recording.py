"""Notes what a pass does while it is traced. That is how `plan` learns it."""

import contextlib
import contextvars
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from ..sharding.layouts import Axes

type Level = Literal["between nodes", "inside a node"]

_EVENTS: contextvars.ContextVar[Counter[Hashable] | None] = contextvars.ContextVar(
    "shardmap_events", default=None
)


class Sent(NamedTuple):
    """One collective. `shape` is that of one device's operand.

    It is among all the devices along `axes`, unless it has a `level` and a number of `peers`.
    """

    array: str
    kind: str
    axes: Axes
    dtype: str
    shape: tuple[int, ...]
    on_ring: bool = False
    level: Level | None = None
    peers: int | None = None

    @property
    def operand_bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


def record(event: Hashable, times: int = 1) -> None:
    if times and (events := _EVENTS.get()) is not None:
        events[event] += times


@contextlib.contextmanager
def recording() -> Iterator[Counter[Hashable]]:
    """How often each event happens inside the block, in the order that each first does."""
    events: Counter[Hashable] = Counter()
    token = _EVENTS.set(events)
    try:
        yield events
    finally:
        _EVENTS.reset(token)


@contextlib.contextmanager
def repeated(times: int) -> Iterator[None]:
    """For the body of a loop, which is traced once and runs this often."""
    with recording() as inner:
        yield
    for event, count in inner.items():
        record(event, count * times)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Recorded:
    events: tuple[tuple[Hashable, int], ...]


def traced_once[R](function: Callable[..., R], static_argnums: tuple[int, ...]) -> Callable[..., R]:
    """`function` under an inlined `jit`. A call that reuses a trace records its events again."""

    def with_events(*args: object) -> tuple[R, _Recorded]:
        with recording() as events:
            result = function(*args)
        return result, _Recorded(tuple(events.items()))

    with_events.__name__ = function.__name__  # As a profile shows it.
    jitted = jax.jit(with_events, static_argnums=static_argnums, inline=True)

    def call(*args: object) -> R:
        result, recorded = jitted(*args)
        for event, count in recorded.events:
            record(event, count)
        return result

    return call
