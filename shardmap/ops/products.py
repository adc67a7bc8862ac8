"""A backend's products joined to a plan's routes: the pieces that every pass is made of."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ..comm.collectives import run
from ..kernels.base import Backend
from ..sharding.planner import Route
from .arguments import Types


def rows(x: Array, columns: int = 1) -> Array:
    """`x` as a matrix whose columns are its last `columns` axes."""
    split = x.ndim - columns
    return x.reshape(math.prod(x.shape[:split]), math.prod(x.shape[split:]))


def add(total: Array | None, term: Array | None) -> Array | None:
    """A sum in which None stands for nothing."""
    return term if total is None else total if term is None else total + term


@dataclasses.dataclass(frozen=True)
class Products:
    backend: Backend
    types: Types

    def fetch(self, route: Route, x: Array) -> Array:
        """An operand in the products' layout. It is cast before it travels."""
        return run(route.fetch, x.astype(self.types.compute))

    def settle(self, route: Route, term: Array, dtype: DTypeLike) -> Array:
        """This device's term of a gradient, summed and brought to its stored layout."""
        return run(route.settle, term.astype(self.types.of_result(route.settle, dtype))).astype(
            dtype
        )

    def output_form(
        self, route: Route, bias: Array | None
    ) -> tuple[Array | None, Array | None, jnp.dtype]:
        """The bias that the last product adds, the one for `output`, and that product's type."""
        dtype = self.types.compute
        if bias is not None and route.settle.steps:
            return None, bias.astype(dtype), self.types.of_result(route.settle, jnp.float32)
        early = None if bias is None else bias.astype(dtype)
        return early, None, self.types.of_result(route.settle, dtype)

    def output(self, settled: Array, bias: Array | None) -> Array:
        """In the compute type, with `bias` added once, after any sum."""
        if bias is not None:
            bias = jnp.broadcast_to(bias, settled.shape)
            settled = settled.astype(jnp.float32) + bias.astype(jnp.float32)
        return settled.astype(self.types.compute)

    def bias_gradient(self, route: Route, dout: Array, bias: Array) -> Array:
        """Sums `dout` over its tokens, on this device and across devices."""
        term = dout.sum(tuple(range(dout.ndim - len(route.stored))), dtype=jnp.float32)
        return self.settle(route, term, bias.dtype)
