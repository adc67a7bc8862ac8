"""The XLA backend: each matmul as plain JAX writes it, on arrays as they are stored."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .backend import Backend, term_by_term
from .forms import with_forms_after
from .problem import Operand, Parts, PartTypes, Problem, Results, Term, unstack
from .reductions import with_maxima_after
from .varying import vary, varying_axes

_F32 = jnp.dtype(jnp.float32)
SUMMED_ROWS = 8  # Up to this many rows, a weight in 4 bits is multiplied with no matmul.

# No index here is negative, and wrapping one would add operations to every step of a loop.
_slice = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
_index = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_update = functools.partial(lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class XlaBackend(Backend[None]):
    """Leaves layouts, tiling and fusion to XLA. Runs on any device."""

    @property
    def has_ragged_dot(self) -> bool:
        """Only a TPU has a grouped matmul. Elsewhere `ragged_dot` gives all rows to every group."""
        return self.platform == "tpu"

    @property
    def may_be_cpu(self) -> bool:
        return self.platform in (None, "cpu")

    def block_rows(self, rows_each: float) -> int:
        return 1 if self.has_ragged_dot else super().block_rows(rows_each)

    def configs(self, problem: Problem) -> list[None]:
        return [None]

    def __call__(self, problem: Problem, tiles: None = None) -> Results:
        if any(output.is_maxima for output in problem.outputs):
            return with_maxima_after(self, problem)
        if problem.spec.epilogue.quantized:
            return with_forms_after(self, problem)
        if not problem.multiplies:
            return {"out": (problem.a.values,)}
        if problem.by_contraction and problem.more_terms:
            return term_by_term(self, problem)
        if problem.groups and (problem.scale_k or not self.has_ragged_dot):
            in_steps = jax.custom_jvp(lambda problem: self._in_steps(problem))
            # For second derivatives: a loop of unknown length has no reverse mode.
            every_step = functools.partial(self._in_steps, fixed_length=True)
            in_steps.defjvp(functools.partial(jax.jvp, every_step))
            return in_steps(problem)

        def widened(parts: Parts) -> list[Array]:
            """A plain matmul's sum stays in the dot's type, so that XLA can fuse the two."""
            if not problem.is_fused:
                return [x.astype(dots[0].dtype) for x in parts]
            return [x.astype(jnp.float32) for x in unstack(parts)]

        def stored(tiles: Sequence[Array], like: PartTypes) -> Parts:
            if tiles is accumulators:  # Do not take a dot's result apart only to join it again.
                tiles = dots
            tiles = [tile.astype(like[0].dtype) for tile in tiles]
            return tuple(tiles) if len(tiles) == len(like) else (_stack(tiles),)

        dots = self._dots(problem)
        if problem.bias:
            dots = tuple(map(functools.partial(_add_bias, problem), dots, problem.bias))
        accumulators = widened(dots)
        rows = [[jnp.broadcast_to(x[:, None], accumulators[0].shape)] for x in problem.row_inputs]
        tiles_of = problem.spec.epilogue(accumulators, [*map(widened, problem.aux_inputs), *rows])
        results, types = {}, problem.result_types
        for output in problem.outputs:
            own = tiles_of[output.name]
            results[output.name] = (
                (own[0].sum(1),) if output.reduction else stored(own, types[output.name])
            )
        return results

    def _in_steps(self, problem: Problem, fixed_length: bool = False) -> Results:
        """A loop of plain matmuls, each on a window of one group's rows.

        With `fixed_length` it takes as many steps as any groups could need, and some do nothing.
        """
        problem = jax.tree.map(jnp.asarray, problem)
        groups = problem.groups
        assert groups is not None
        length, axes = len(problem.a.values), varying_axes(problem)
        size = min(problem.block**2 // 64, length)  # About half of a usual group.
        steps = groups.steps(length, size)
        spec, types = dataclasses.replace(problem.spec, grouped=None), problem.result_types

        def step(number: Array, outs: list[Parts]) -> list[Parts]:
            group, first = _index(steps.group, number), _index(steps.row, number)
            start = jnp.minimum(first, length - size)
            rows = start + jnp.arange(size, dtype=jnp.int32)
            own = (rows >= first) & (rows < _index(groups.offsets, group + 1))

            def window(x: Array) -> Array:
                return _slice(x, start, size)

            def own_or(new: Array, old: Array | int = 0) -> Array:
                return jnp.where(lax.expand_dims(own, range(1, new.ndim)), new, old)

            def own_scales(scales: Array) -> Array:
                """Where groups divide K."""
                if tile := problem.scale_k:
                    blocks = (start + jnp.arange(0, size, tile, dtype=jnp.int32)) // tile
                    return jnp.where(own[::tile, None], scales[blocks], 0)
                return _slice(scales, group, 1)

            if problem.by_contraction:
                values = problem.a.values, problem.b_values
                one = Problem(spec, problem.a, problem.b).stored_in(_F32)
                one = one.with_values(*jax.tree.map(lambda x: own_or(window(x)), values))
                ((total,),), (term,) = outs, self._dots(one.map_scales(own_scales, own_scales))
                return [(_update(total, _slice(total, group, 1) + term[None], group),)]
            b, bias = jax.tree.map(lambda x: _index(x, group), (problem.b, problem.bias))
            lefts = [term.a.values for term in problem.terms]
            by_row = jax.tree.map(window, (lefts, problem.aux_inputs, problem.row_inputs))
            if fixed_length:  # Or a derivative would multiply an unused row's junk by 0.
                by_row = jax.tree.map(own_or, by_row)
            (values, *more_a), aux_inputs, row_inputs = by_row
            a = problem.a.with_values(values).map_scales(lambda x: window(x.T).T)
            more = tuple(map(Term, more_a, (_index(term.b, group) for term in problem.more_terms)))
            results = self(Problem(spec, a, b, bias, aux_inputs, row_inputs, None, more))
            return jax.tree.map(
                lambda out, new: _update(out, own_or(new, window(out)), start),
                outs,
                [results[name] for name in types],
            )

        if problem.by_contraction:
            zeros = jax.tree.map(jnp.zeros_like, problem.out_types)
            outs = jax.tree.map(lambda x: x.astype(_F32), list(problem.aux_inputs or zeros))
        else:
            outs = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), list(types.values()))
        count = len(steps.group) if fixed_length else steps.number
        outs = lax.fori_loop(0, count, step, vary(outs, axes))
        results = dict(zip(types, outs, strict=True))
        return jax.tree.map(lambda out, like: out.astype(like.dtype), results, types)

    def _dots(self, problem: Problem) -> Parts:
        if problem.is_scaled:
            flat, (m, _, n) = problem.as_matrices(), problem.dims
            if problem.widens and self.may_be_cpu:
                flat = flat.with_values(flat.a.values.astype(_F32), flat.b_values)
            is_narrow = problem.is_microscaled or problem.dequantizes
            multiply = self._dequantized_dot if is_narrow else _scaled_dot
            dots = (multiply(flat, part) for part in range(len(problem.b)))
            return tuple(dot.reshape(dot.shape[:-2] + m + n) for dot in dots)
        each = ([self._dot(term, b) for b in term.b_values] for term in problem.terms)
        return tuple(functools.reduce(operator.add, dots) for dots in zip(*each, strict=True))

    def _dequantized_dot(self, problem: Problem, part: int) -> Array:
        """Blocks of 32 or 16 are too short for a matmul each. bf16 holds an MX format exactly."""
        (m, k, _), (a_axis, b_axis) = problem.sizes, problem.spec.k_axes

        def widened(x: Operand, axis: int) -> Array:
            if x.scales is None:
                return x.values.astype(_F32)
            each = x.scales.astype(_F32).repeat(problem.scale_k or k, 0)[:k]
            return x.values.astype(_F32) * (each.T if axis else each)

        def scaled(dot: Array) -> Array:
            of_tensor = problem.b[part].tensor_scale
            return dot if of_tensor is None else dot * of_tensor

        a, b = widened(problem.a, a_axis), widened(problem.b[part], b_axis)
        if problem.widens and m <= SUMMED_ROWS and (a_axis, b_axis) == (1, 0):
            # XLA fuses the widening into a sum, but writes a copy of `b` for a matmul.
            return scaled(jnp.stack([(row[:, None] * b).sum(0) for row in a]) if m else a @ b)
        dtype = problem.dtype if problem.widens else jnp.bfloat16
        if not self.may_be_cpu:
            a, b = a.astype(dtype), b.astype(dtype)
        axes = ((a_axis,), (b_axis,)), ((), ())
        return scaled(lax.dot_general(a, b, axes, problem.spec.precision, _F32))

    def _dot(self, problem: Problem, b: Array) -> Array:
        spec, a = problem.spec, problem.a.values

        def contracted(x: Array, first: bool) -> Sequence[int]:
            return range(spec.contract) if first else range(x.ndim - spec.contract, x.ndim)

        axes = contracted(a, spec.transpose_a), contracted(b, not spec.transpose_b)
        dot: Callable[..., Array] = functools.partial(
            lax.dot_general, dimension_numbers=(axes, ((), ())), precision=spec.precision
        )
        if problem.groups:
            dot = functools.partial(_ragged_dot, problem, jnp.diff(problem.groups.offsets))
        # A result that goes through memory is rounded first, unless it joins a wider sum.
        summed = () if problem.is_fused else jax.tree.leaves(problem.aux_inputs)
        if all(dtype == a.dtype for dtype in (*spec.epilogue.dtypes, *(x.dtype for x in summed))):
            return dot(a, b)
        if self.may_be_cpu:  # XLA lacks some 16-bit matmuls with an f32 result there.
            a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return dot(a, b, preferred_element_type=jnp.float32)


def _scaled_dot(problem: Problem, part: int) -> Array:
    """Multiplies the quantised values, and scales the result, a stretch of K at a time."""
    depth, groups, (a_axis, b_axis) = problem.sizes.k, problem.groups, problem.spec.k_axes
    a, b = problem.a.values, problem.b_values[part]
    a_scales, b_scales = problem.a_scales, problem.b_scales[part]
    b_axis += problem.b_lead
    # At the default precision, a GPU would keep an fp8 sum in the tensor core's short accumulator.
    precision: lax.PrecisionLike = lax.Precision.HIGHEST if problem.sum_dtype == _F32 else None
    size = problem.step_k or depth
    if problem.widens:  # XLA fuses the cast into the matmul, which then reads any layout.
        b, precision = b.astype(a.dtype), problem.spec.precision
        if problem.scale_k and not (groups or depth % size or a_axis == 0 or b_axis == 1):
            # With so few rows, the results of all blocks together are smaller than `b`.
            left, right = a.reshape(len(a), -1, size), b.reshape(-1, size, b.shape[1])
            dots = lax.dot_general(left, right, (([2], [1]), ([1], [0])), precision, _F32)
            return (dots * (a_scales[:, :, None] * b_scales[:, None, :])).sum(0)

    def term(number: Array | int, length: int = size) -> Array:
        start, block = number * size, number if problem.scale_k else 0
        left = _slice(a, start, length, a_axis)
        right = _slice(b, start, length, b_axis)
        if groups is None:
            axes = ((a_axis,), (b_axis,)), ((), ())
            dot = lax.dot_general(left, right, axes, precision, problem.sum_dtype)
        else:
            ends = (groups.offsets - start).clip(0, length) if a_axis == 0 else groups.offsets
            piece = dataclasses.replace(problem, a=Operand(left), b=(Operand(right),))
            piece = piece.with_spec(precision=precision)
            dot = _ragged_dot(piece, jnp.diff(ends), left, right, problem.sum_dtype)
        if problem.scales_by_group:
            return dot.astype(_F32) * (a_scales[:, :, None] * b_scales[:, None, :])
        columns = b_scales[..., block, :]
        if groups and problem.by_rows:
            columns = columns[groups.of_block].repeat(problem.block, 0)
        scale = a_scales[block][:, None] * jnp.atleast_2d(columns)
        return dot.astype(_F32) * jnp.broadcast_to(scale, dot.shape)

    last = max(depth - 1, 0) // max(size, 1)
    total = term(last, depth - last * size)
    return lax.fori_loop(0, last, lambda i, total: total + term(i), total) if last else total


def _ragged_dot(
    problem: Problem,
    sizes: Array,
    a: Array,
    b: Array,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    (m, _, n), (_, k, columns), spec = problem.dims, problem.sizes, problem.spec
    a, options = lax.collapse(a, 1), (spec.precision, preferred_element_type)
    if problem.by_contraction:
        numbers = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        dot = lax.ragged_dot_general(a, lax.collapse(b, 1), sizes, numbers, *options)
        return dot.reshape(-1, *m, *n)
    b = b.reshape(len(b), columns, k).swapaxes(1, 2) if spec.transpose_b else lax.collapse(b, 2)
    return lax.ragged_dot(a, b, sizes, *options).reshape(m + n)


def _add_bias(problem: Problem, dot: Array, bias: Array) -> Array:
    if problem.groups:
        bias = bias[problem.groups.of_block].repeat(problem.block, 0)
    return dot + jnp.broadcast_to(bias.astype(dot.dtype), dot.shape)


def _stack(halves: Sequence[Array]) -> Array:
    """As differentiating two slices does: XLA fuses that into the matmuls that read it."""
    padded = (jnp.pad(x[:, None], [(0, 0), (i, 1 - i), (0, 0)]) for i, x in enumerate(halves))
    return functools.reduce(operator.add, padded)
