"""Low-rank adapters: `(x @ a) @ b` beside a weight, which never forms `a @ b`.

Their products are too thin to gain from a kernel or from 8 bits, so XLA runs them in the compute
type. In an MLP they use the tokens that the weights' products do, and add no traffic but their own.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..kernels.spec import Parts, unstack
from .arguments import Shaped, as_float_array, expect_shape, expect_widths
from .eight_bits import plain

type Pair = tuple[Array, Array]


def parse_pair(
    name: str, pair: Any, rows: Sequence[int], columns: Sequence[int], scale: Any
) -> Pair:
    """`a` and `scale * b`, for a weight with these rows and columns."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} is a {type(pair).__name__}. Pass a pair (a, b) of arrays.")
    a, b = (as_float_array(f"{name}[{i}]", x) for i, x in enumerate(pair))
    rank, because = a.shape[-1:] or (1,), f"its weight has shape {(*rows, *columns)}"
    expect_shape(f"{name}[0]", a.shape, (*rows, *rank), "[K, rank]", because)
    expect_shape(f"{name}[1]", b.shape, (*rank, *columns), "[rank, N]", because)
    expect_widths(f"{name}[0]", a.shape)
    if isinstance(scale, bool | str) or scale is None or jnp.shape(scale):
        raise TypeError(f"lora_scale is {scale!r}. Pass one number.")
    if isinstance(b, Shaped) or (isinstance(scale, int | float) and scale == 1):
        return a, b
    return a, (jnp.asarray(b, jnp.float32) * jnp.asarray(scale, jnp.float32)).astype(b.dtype)


class Adapters(NamedTuple):
    """An MLP's. `wi_a` and `wi_b` have an entry for the gate and the up, which may be None."""

    wi_a: tuple[Array | None, ...] = ()
    wi_b: tuple[Array | None, ...] = ()
    wo_a: Array | None = None
    wo_b: Array | None = None

    @classmethod
    def parse(cls, lora: Any, scale: Any, d: int, f: int, gated: bool) -> "Adapters":
        if lora is None:
            return cls()
        names = ("wi_0", "wi_1", "wi", "wo") if gated else ("wi", "wi_0", "wo")
        if not isinstance(lora, Mapping):
            raise TypeError(f"lora is a {type(lora).__name__}. Pass a dict with any of {names}.")
        if not set(lora) <= set(names) or ("wi" in lora and {"wi_0", "wi_1"} & set(lora)):
            raise ValueError(
                f"lora has the keys {tuple(lora)}. Use any of {names}, but 'wi' only in place of "
                "the numbered ones."
            )
        shapes = {"wo": ((f,), (d,)), "wi": ((d,), (2, f) if gated else (f,))}
        pairs = {
            name: parse_pair(f"lora[{name!r}]", pair, *shapes.get(name, ((d,), (f,))), scale)
            for name, pair in lora.items()
        }
        if "wi" in pairs:
            a, b = pairs["wi"]
            halves = (
                [dataclasses.replace(b, shape=(b.shape[0], f))] * 2
                if isinstance(b, Shaped)
                else unstack((b,))
            )
            pairs |= {f"wi_{i}": (a, half) for i, half in enumerate(halves)}
        first = [pairs.get(f"wi_{i}", (None, None)) for i in range(1 + gated)]
        wi_a, wi_b = zip(*first, strict=True) if pairs.keys() - {"wo"} else ((), ())
        return cls(wi_a, wi_b, *pairs.get("wo", (None, None)))


@dataclasses.dataclass(frozen=True)
class LoraTerms:
    """What gathered adapters add to each product of one device. None or empty is nothing."""

    of: Adapters
    precision: Any

    def preact(self, x: Array, stacked: bool) -> Parts:
        """Stored as the pre-activations are."""
        terms = [a if a is None else self.dot(self.dot(x, a), b) for a, b in self._first]
        some = [term for term in terms if term is not None]
        parts = tuple(jnp.zeros_like(some[0]) if term is None else term for term in terms)
        return (jnp.stack(parts, 1),) if parts and stacked else parts

    def down(self, hidden: Any) -> Array | None:
        """`[T, rank]`, which goes on to meet `wo_b`."""
        return self.dot(plain(hidden), self.of.wo_a)

    def up(self, dy: Array) -> Array | None:
        """The gradient of `down`."""
        return None if self.of.wo_b is None else self.dot(dy, self.of.wo_b.T)

    def dhidden(self, dy: Array) -> Array | None:
        return None if self.of.wo_a is None else self.dot(self.up(dy), self.of.wo_a.T)

    def back(self, dpreact: Sequence[Any]) -> tuple[Array | None, ...]:
        """The gradient of each `x @ a`."""
        pairs = zip(unstack(tuple(map(plain, dpreact))), self.of.wi_b, strict=False)
        return tuple(b if b is None else self.dot(part, b.T) for part, b in pairs)

    def dx(self, back: Sequence[Array | None], wi_a: Sequence[Array | None]) -> Array | None:
        terms = [self.dot(u, a.T) for u, a in zip(back, wi_a, strict=True) if a is not None]
        return functools.reduce(jnp.add, terms) if terms else None

    def gradients(
        self, x: Array, hidden: Any, dpreact: Sequence[Any], dy: Array, total: Adapters | None
    ) -> Adapters:
        """Added to `total`, in f32."""

        def outer(left: Array | None, right: Array | None) -> Any:
            return None if left is None else self.dot(left.T, right, jnp.float32)

        pairs = zip(self.of.wi_a, unstack(tuple(map(plain, dpreact))), strict=False)
        found = Adapters(
            tuple(outer(x, u) for u in self.back(dpreact)),
            tuple(outer(self.dot(x, a), part) for a, part in pairs),
            outer(plain(hidden), self.up(dy)),
            outer(self.down(hidden), dy),
        )
        return found if total is None else jax.tree.map(jnp.add, total, found)

    def dot(self, a: Array | None, b: Array | None, dtype: Any = None) -> Any:
        if a is None or b is None:
            return None
        return jnp.dot(a, b, precision=self.precision, preferred_element_type=dtype)

    @property
    def _first(self) -> list[tuple[Any, Any]]:
        return list(zip(self.of.wi_a, self.of.wi_b, strict=True))
