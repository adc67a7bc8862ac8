"""The XLA backend: each matmul as plain JAX writes it, on arrays as they are stored."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .backend import Backend, Outputs
from .spec import Parts, Problem, unstack


@dataclasses.dataclass(frozen=True, kw_only=True)
class XlaBackend(Backend):
    """Leaves layouts, tiling and fusion to XLA. Runs on any device."""

    def __call__(self, problem: Problem, tiles: Any = None) -> Outputs:
        def widened(parts: Parts) -> list[Array]:
            """A plain matmul's sum stays in the product's type, so that XLA can fuse the two."""
            if not problem.is_fused:
                return [x.astype(products[0].dtype) for x in parts]
            return [x.astype(jnp.float32) for x in unstack(parts)]

        def stored(results: Sequence[Array], like: Sequence[Any]) -> Parts:
            if results is accumulators:  # Do not take the product apart only to join it again.
                results = products
            results = [result.astype(problem.spec.out_dtype) for result in results]
            return tuple(results) if len(results) == len(like) else (_stack(results),)

        products = tuple(self._dot(problem, b) for b in problem.b)
        if problem.bias:
            products = tuple(map(_add_bias, products, problem.bias))
        accumulators = widened(products)
        results = problem.spec.epilogue(accumulators, list(map(widened, problem.aux_inputs)))
        return tuple(map(stored, results, problem.out_types))

    def _dot(self, problem: Problem, b: Array) -> Array:
        spec, a = problem.spec, problem.a

        def contracted(x: Array, first: bool) -> Sequence[int]:
            return range(spec.contract) if first else range(x.ndim - spec.contract, x.ndim)

        axes = contracted(a, spec.transpose_a), contracted(b, not spec.transpose_b)
        dot = functools.partial(
            lax.dot_general, dimension_numbers=(axes, ((), ())), precision=spec.precision
        )
        # A product that goes through memory is rounded first, unless it joins a wider sum.
        summed = () if problem.is_fused else jax.tree.leaves(problem.aux_inputs)
        if all(dtype == a.dtype for dtype in (spec.out_dtype, *(x.dtype for x in summed))):
            return dot(a, b)
        if self.device is None or self.device.platform == "cpu":
            # XLA lacks some 16-bit products with an f32 result there.
            a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return dot(a, b, preferred_element_type=jnp.float32)


def _add_bias(product: Array, bias: Array) -> Array:
    return product + jnp.broadcast_to(bias.astype(product.dtype), product.shape)


def _stack(halves: Sequence[Array]) -> Array:
    """As differentiating two slices does: XLA fuses that into the matmuls that read it."""
    padded = (jnp.pad(x[:, None], [(0, 0), (i, 1 - i), (0, 0)]) for i, x in enumerate(halves))
    return functools.reduce(operator.add, padded)
