"""Follows Qwix's rules for quantised training. Its adapters need no help: they are in the trace."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from flax import nnx
from jax import Array, lax

from ..comm import qwix_private
from ..quant.qwix_rules import Rule, recipe_of
from ..quant.recipes import Quant
from .graphs import Path
from .record import UnsupportedError


def followed_recipe(rule: Rule | None) -> Quant:
    try:
        return recipe_of(rule)
    except ValueError as error:
        raise UnsupportedError(f"quant= cannot follow its Qwix rule: {error}") from error


@dataclasses.dataclass
class Recipes:
    """The matmuls that Qwix would have quantised, and that were traced unquantised for `quant=`."""

    matmuls: list[tuple[Path, Quant]] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def taken_from(self, linears: Mapping[Path, nnx.Linear]) -> Iterator[None]:
        """While these Linears are traced. They must be copies."""
        stock = {path: x.dot_general for path, x in linears.items() if qwix_private.has_seen(x)}
        for path, dot_general in stock.items():
            vars(linears[path])["dot_general"] = functools.partial(self._dot, path, dot_general)
        yield
        for path, dot_general in stock.items():
            vars(linears[path])["dot_general"] = dot_general

    def _dot(self, path: Path, stock: Callable[..., Array], *args: object, **kw: object) -> Array:
        rule = qwix_private.current_rule("dot_general")
        if rule is None or rule.weight_qtype is None:
            return stock(*args, **kw)
        providers = [type(provider).__name__ for provider in qwix_private.active_providers()]
        if not qwix_private.is_quantised_training():
            raise UnsupportedError(f"Qwix's {' and '.join(providers)} quantises its weights.")
        if stock is not lax.dot_general:
            raise UnsupportedError("Qwix quantises a Linear that has a dot_general of its own.")
        if rule.tile_size is not None:
            raise UnsupportedError("its Qwix rule has a tile_size, and quant= has other blocks.")
        self.matmuls.append((path, followed_recipe(rule)))
        return qwix_private.shielded_now(stock)(*args, **kw)

    @property
    def quant(self) -> Quant | None:
        return self.matmuls[0][1] if self.matmuls else None

    def check(self, replaced: Iterable[Path]) -> None:
        """Those matmuls must be exactly the ones that `mlp` took over, and have one recipe."""
        expected = Counter((path, self.quant) for path in replaced)
        if self.matmuls and Counter(self.matmuls) != expected:
            raise UnsupportedError(
                "Qwix quantises its Linears, but not with one rule for gate, up and down alone."
            )
