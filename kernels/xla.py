"""The XLA backend: each matmul as plain JAX writes it, on arrays as they are stored."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .backend import Backend, Outputs, with_maxima_after
from .groups import Groups
from .quantized import INT8, INT32_DEPTH
from .spec import Parts, Problem, unstack
from .varying import vary, varying_axes

_F32 = jnp.dtype(jnp.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class XlaBackend(Backend):
    """Leaves layouts, tiling and fusion to XLA. Runs on any device."""

    def __call__(self, problem: Problem, tiles: Any = None) -> Outputs:
        if problem.spec.epilogue.outputs[-1].is_maxima:
            return with_maxima_after(self, problem)
        # Only a TPU has a grouped matmul. Elsewhere `ragged_dot` gives every row to every group.
        on_tpu = getattr(self.device, "platform", None) == "tpu"
        if problem.groups and (problem.spec.tile_size or not on_tpu):
            return self._in_steps(problem, problem.groups)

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

        products = self._products(problem)
        if problem.bias:
            products = tuple(map(functools.partial(_add_bias, problem), products, problem.bias))
        accumulators = widened(products)
        rows = [[jnp.broadcast_to(x[:, None], accumulators[0].shape)] for x in problem.row_inputs]
        results = problem.spec.epilogue(accumulators, [*map(widened, problem.aux_inputs), *rows])
        sums = ((tile.sum(1),) for (tile,) in results[len(problem.out_types) :])
        return *map(stored, results, problem.out_types), *sums

    def _in_steps(self, problem: Problem, groups: Groups) -> Outputs:
        """A loop of plain matmuls, each on a window of one group's rows."""
        problem = jax.tree.map(jnp.asarray, problem)
        length, axes = len(problem.a), varying_axes(problem)
        size = min(problem.block**2 // 64, length)  # About half of a usual group.
        steps = groups.steps(length, size)
        plain = dataclasses.replace(problem.with_spec(grouped=None), groups=None)

        def step(number: Array, outs: Outputs) -> Outputs:
            group, first = steps.group[number], steps.row[number]
            start = jnp.minimum(first, length - size)
            rows = start + jnp.arange(size, dtype=jnp.int32)
            own = (rows >= first) & (rows < groups.offsets[group + 1])

            def window(x: Array) -> Array:
                return lax.dynamic_slice_in_dim(x, start, size)

            def own_or(new: Array, old: Any = 0) -> Array:
                return jnp.where(lax.expand_dims(own, range(1, new.ndim)), new, old)

            if problem.by_contraction:
                a, b = jax.tree.map(lambda x: own_or(window(x)), (problem.a, problem.b))
                scales = problem.a_scale, problem.b_scales
                if tile := problem.spec.tile_size:
                    blocks = (start + jnp.arange(0, size, tile, dtype=jnp.int32)) // tile
                    scales = jax.tree.map(
                        lambda x: jnp.where(own[::tile, None], x[blocks], 0), scales
                    )
                one = Problem(plain.spec, a, b, a_scale=scales[0], b_scales=scales[1])
                ((total,),), (term,) = outs, self._products(one.with_spec(out_dtype=_F32))
                return ((lax.dynamic_update_index_in_dim(total, total[group] + term, group, 0),),)
            b, bias, b_scales = jax.tree.map(
                lambda x: x[group], (problem.b, problem.bias, problem.b_scales)
            )
            a, aux, weights = jax.tree.map(
                window, (problem.a, problem.aux_inputs, problem.row_inputs)
            )
            a_scale = jax.tree.map(lambda x: window(x.T).T, problem.a_scale)
            return jax.tree.map(
                lambda out, new: lax.dynamic_update_slice_in_dim(
                    out, own_or(new, window(out)), start, 0
                ),
                outs,
                self(Problem(plain.spec, a, b, bias, aux, weights, None, a_scale, b_scales)),
            )

        types = problem.all_out_types()
        if problem.by_contraction:
            zeros = jax.tree.map(jnp.zeros_like, types)
            outs = jax.tree.map(lambda x: x.astype(_F32), problem.aux_inputs or zeros)
        else:
            outs = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), types)
        outs = lax.fori_loop(0, steps.number, step, vary(outs, axes))
        return jax.tree.map(lambda out, like: out.astype(like.dtype), outs, types)

    def _products(self, problem: Problem) -> Parts:
        if problem.is_scaled:
            return tuple(map(functools.partial(_scaled_dot, problem), problem.b, problem.b_scales))
        return tuple(self._dot(problem, b) for b in problem.b)

    def _dot(self, problem: Problem, b: Array) -> Array:
        spec, a = problem.spec, problem.a

        def contracted(x: Array, first: bool) -> Sequence[int]:
            return range(spec.contract) if first else range(x.ndim - spec.contract, x.ndim)

        axes = contracted(a, spec.transpose_a), contracted(b, not spec.transpose_b)
        dot: Any = functools.partial(
            lax.dot_general, dimension_numbers=(axes, ((), ())), precision=spec.precision
        )
        if problem.groups:
            dot = functools.partial(_ragged_dot, problem, jnp.diff(problem.groups.offsets))
        # A product that goes through memory is rounded first, unless it joins a wider sum.
        summed = () if problem.is_fused else jax.tree.leaves(problem.aux_inputs)
        if all(dtype == a.dtype for dtype in (spec.out_dtype, *(x.dtype for x in summed))):
            return dot(a, b)
        if self.device is None or self.device.platform == "cpu":
            # XLA lacks some 16-bit products with an f32 result there.
            a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return dot(a, b, preferred_element_type=jnp.float32)


def _scaled_dot(problem: Problem, b: Array, b_scale: Array) -> Array:
    """Multiplies the 8-bit values, and scales the result, a stretch of K at a time."""
    spec, depth, groups = problem.spec, problem.sizes.k, problem.groups
    a_axis, b_axis = int(not spec.transpose_a), spec.transpose_b + problem.by_rows
    is_integer = problem.dtype == INT8
    # At the default precision, a GPU would keep an fp8 sum in the tensor core's short accumulator.
    options: dict[str, Any] = {
        "preferred_element_type": jnp.int32 if is_integer else jnp.float32,
        "precision": None if is_integer else lax.Precision.HIGHEST,
    }
    size = (spec.tile_size or INT32_DEPTH) if problem.sums_in_steps else depth

    def term(number: Any, length: int = size) -> Array:
        start, block = number * size, number if spec.tile_size else 0
        left = lax.dynamic_slice_in_dim(problem.a, start, length, a_axis)
        right = lax.dynamic_slice_in_dim(b, start, length, b_axis)
        columns = b_scale[..., block, :]
        if groups is None:
            product = lax.dot_general(left, right, (((a_axis,), (b_axis,)), ((), ())), **options)
        else:
            ends = (groups.offsets - start).clip(0, length) if a_axis == 0 else groups.offsets
            piece = dataclasses.replace(problem, a=left, b=(right,))
            product = _ragged_dot(piece, jnp.diff(ends), left, right, **options)
        if groups and problem.by_rows:
            columns = columns[groups.of_block].repeat(problem.block, 0)
        scale = problem.a_scale[block][:, None] * jnp.atleast_2d(columns)
        return product.astype(_F32) * jnp.broadcast_to(scale, product.shape)

    last = max(depth - 1, 0) // max(size, 1)
    total = term(last, depth - last * size)
    return lax.fori_loop(0, last, lambda i, total: total + term(i), total) if last else total


def _ragged_dot(problem: Problem, sizes: Array, a: Array, b: Array, **options: Any) -> Array:
    (m, _, n), (_, k, columns), spec = problem.dims, problem.sizes, problem.spec
    a, options = lax.collapse(a, 1), {"precision": spec.precision} | options
    if problem.by_contraction:
        numbers = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        product = lax.ragged_dot_general(a, lax.collapse(b, 1), sizes, numbers, **options)
        return product.reshape(-1, *m, *n)
    b = b.reshape(len(b), columns, k).swapaxes(1, 2) if spec.transpose_b else lax.collapse(b, 2)
    return lax.ragged_dot(a, b, sizes, **options).reshape(m + n)


def _add_bias(problem: Problem, product: Array, bias: Array) -> Array:
    if problem.groups:
        bias = bias[problem.groups.of_block].repeat(problem.block, 0)
    return product + jnp.broadcast_to(bias.astype(product.dtype), product.shape)


def _stack(halves: Sequence[Array]) -> Array:
    """As differentiating two slices does: XLA fuses that into the matmuls that read it."""
    padded = (jnp.pad(x[:, None], [(0, 0), (i, 1 - i), (0, 0)]) for i, x in enumerate(halves))
    return functools.reduce(operator.add, padded)
