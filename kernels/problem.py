"""What to compute: a matmul and its epilogue, as data that every backend reads."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .groups import Groups
from .outputs import Epilogue, Output, Reduction
from .quantized import MX_BLOCK, Format, Quantized, TwiceScaled, expand, scale_shape, scaled_once

FLOATS = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))

# One array, or the gate's and the up's as they are stored: a pair, or one `[rows, 2, columns]`.
type Parts = tuple[Array, ...]
type PartTypes = tuple[jax.ShapeDtypeStruct, ...]
# By the name of each `Output`. One that has a format has an `Operand` for each part.
type Results = dict[str, tuple[Any, ...]]
type OperandLike = Array | Quantized | Operand
# What a kernel writes: the outputs that are not reduced, then pieces of those that are.
type Written = tuple[Parts, ...]


class UnsupportedError(ValueError):
    """A backend, or its tiles, cannot run a problem. `auto` then takes another."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """One side of a matmul.

    Attributes:
        values: floats, or quantised values.
        scales: if it is quantised. They start as those of a `Quantized`, and `Problem.scaled` lays
            them out for the backends.
        format: if it is quantised. Its blocks have a side for each axis of `scales`. If `values`
            has one more, the scales are those of gate and up side by side.
        column_maxima: the largest magnitudes down its columns, if the epilogue that wrote it
            took them. Quantising it then needs no pass to find them.
        row_maxima: the same along its rows.
        by_rows: the same matrix, if it was quantised ahead for a matmul that contracts its columns.
        by_columns: likewise, for one that contracts its rows.
        tensor_scale: that of a `TwiceScaled`, which multiplies `scales`.
    """

    values: Array
    scales: Array | None = None
    format: Format | None = dataclasses.field(default=None, metadata={"static": True})
    column_maxima: Array | None = None
    row_maxima: Array | None = None
    by_rows: Quantized | None = None
    by_columns: Quantized | None = None
    tensor_scale: Array | None = None

    @classmethod
    def of(cls, x: OperandLike) -> "Operand":
        if isinstance(x, Quantized):
            tensor_scale = x.tensor_scale if isinstance(x, TwiceScaled) else None
            return cls(x.qvalue, x.scale, x.format, tensor_scale=tensor_scale)
        return x if isinstance(x, Operand) else cls(x)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.values.dtype)

    @property
    def quantized(self) -> Quantized | None:
        """The `Quantized` that it was made from, if any."""
        if self.scales is None or self.format is None:
            return None
        values = self.values if self.ndim == self.scales.ndim else lax.collapse(self.values, -2)
        if self.tensor_scale is None:
            return Quantized(values, self.scales, self.format.blocks)
        return TwiceScaled(values, self.scales, self.format.blocks, tensor_scale=self.tensor_scale)

    def with_values(self, values: Array) -> "Operand":
        return dataclasses.replace(self, values=values)

    def map_scales(self, function: Callable[[Array], Array]) -> "Operand":
        return dataclasses.replace(self, scales=jax.tree.map(function, self.scales))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulSpec:
    """The static half of `epilogue(a @ b + bias)`. The matmul accumulates in f32.

    Attributes:
        name: the kernel's, as a profile shows it.
        operation: its name in a tuning file.
        epilogue: what is done to the accumulators.
        transpose_a: `a` is `[K, M]`, not `[M, K]`.
        transpose_b: `b` is `[N, K]`, not `[K, N]`.
        contract: how many axes K has. In a plain matmul, M and N may have several too.
        precision: as for `jax.lax.dot`.
        paired: this is the gate's or the up's half of a plain matmul that may be tuned as one.
        grouped: what `Problem.groups` divides. With `"rows"`, `b` and the bias have a leading axis
            for the groups. With `"contraction"`, the outputs and `aux_inputs` have.
    """

    name: str
    operation: str
    epilogue: Epilogue
    transpose_a: bool = False
    transpose_b: bool = False
    contract: int = 1
    precision: lax.PrecisionLike = None
    paired: bool = False
    grouped: Literal["rows", "contraction"] | None = None

    @property
    def k_axes(self) -> tuple[int, int]:
        """Which axis is K in the matrix `a`, and which in the matrix `b`."""
        return 0 if self.transpose_a else 1, 1 if self.transpose_b else 0


class Sizes(NamedTuple):
    """Where an epilogue joins gate and up, `n` counts the columns of one."""

    m: int
    k: int
    n: int


class Reduced(NamedTuple):
    """One part of a reduced output, and its `place` among all that are reduced along its axis."""

    output: Output
    how: Reduction
    part: int
    place: int


class Term(NamedTuple):
    """Another `a @ b` in the same sum. It has its own groups where those divide K."""

    a: Array
    b: Array
    groups: Groups | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A spec and its operands. The leaves are arrays, or their types, or in a kernel their refs.

    `bias` is `b` without K. Each of `aux_inputs` has a value for every element of `a @ b`.
    Each of `row_inputs`, which only grouped rows may have, is `[M]` in f32.

    A grouped matmul with no activation or scales may add `more_terms`, all in one accumulator.
    Their operands have the shapes and types of `a` and `b`.

    With no `b` nothing is multiplied. The epilogue takes `a` itself, `[M, N]` or `[G, M, N]`, only
    to quantise it or to find its maxima. Each output whose blocks are whole rows or columns then
    has an entry in `given_scales`, with a scale for each of those.
    """

    spec: MatmulSpec = dataclasses.field(metadata={"static": True})
    a: Operand
    b: tuple[Operand, ...]
    bias: Parts = ()
    aux_inputs: tuple[Parts, ...] = ()
    row_inputs: tuple[Array, ...] = ()
    groups: Groups | None = None
    more_terms: tuple[Term, ...] = ()
    given_scales: tuple[Array, ...] = ()

    def __str__(self) -> str:
        return f"{self.spec.operation} {'x'.join(map(str, self.sizes))}"

    # Operands and their scales.

    @property
    def dtype(self) -> jnp.dtype:
        return self.a.dtype

    @property
    def b_values(self) -> Parts:
        return tuple(part.values for part in self.b)

    @property
    def is_scaled(self) -> bool:
        return self.a.format is not None

    @property
    def multiplies(self) -> bool:
        return bool(self.b)

    @property
    def widens(self) -> bool:
        """Whether a narrow `b` is read as it is stored, and widened to the float type of `a`."""
        return self.is_scaled and self.dtype in FLOATS

    @property
    def is_microscaled(self) -> bool:
        """Whether both operands are in MXFP8. Their scales are powers of two, though in f32."""
        return self.a.format is not None and self.a.format.powers_of_two

    @property
    def dequantizes(self) -> bool:
        """Whether `b` is also scaled as it is widened, as `dequantizing` has it."""
        return self.is_scaled and self.a.scales is None

    @property
    def a_scales(self) -> Array:
        assert self.a.scales is not None
        return self.a.scales

    @property
    def b_scales(self) -> Parts:
        return tuple(part.scales for part in self.b if part.scales is not None)

    @property
    def scale_k(self) -> int:
        """How much of K shares a scale. 0 is all of it."""
        return self.a.format.blocks[0] if self.a.format else 0

    @property
    def scale_n(self) -> int:
        """How many consecutive columns are known to have equal scales."""
        return self.b[0].format.blocks[-1] if self.b and self.b[0].format else 1

    @property
    def scales_by_group(self) -> bool:
        """Whether groups divide K, and each has one row of scales for all of its stretch."""
        return self.is_scaled and self.by_contraction and not self.scale_k

    @property
    def sum_dtype(self) -> jnp.dtype:
        """The type in which a matrix unit accumulates."""
        return self.a.format.sum_dtype if self.a.format else jnp.dtype(jnp.float32)

    @property
    def step_k(self) -> int:
        """How much of K a matrix unit may accumulate before the sum moves to f32. 0 is all."""
        if self.dequantizes:
            return 0
        limit = self.a.format.longest_sum if self.a.format else None
        return self.scale_k or (limit if limit and self.sizes.k > limit else 0)

    @property
    def promotes_on_hopper(self) -> bool:
        """Whether each step's result must be added to a sum in f32 registers there.

        wgmma keeps only about 14 bits of a sum of fp8 terms, so small ones would be lost.
        """
        return self.a.format is not None and not (self.a.format.is_integer and not self.step_k)

    @property
    def needs_true_f32(self) -> bool:
        """Whether its precision forbids rounding f32 operands, as `jax.lax.dot` does by default."""
        precision = self.spec.precision
        each = precision if isinstance(precision, tuple | list) else (precision,)
        fastest = (None, lax.Precision.DEFAULT, "default", "bfloat16", "fastest")
        return self.dtype == jnp.float32 and not all(p in fastest for p in each)

    # Terms.

    @property
    def terms(self) -> list["Problem"]:
        """For each term, the problem that has only that one."""
        first = dataclasses.replace(self, more_terms=())
        return [first] + [
            dataclasses.replace(first.with_values(a, [b]), groups=groups or self.groups)
            for a, b, groups in self.more_terms
        ]

    def map_terms(self, function: Callable[["Problem"], "Problem"]) -> "Problem":
        """With `function`, which changes a problem of one term, applied to every term."""
        first, *others = map(function, self.terms)
        more = (
            Term(each.a.values, each.b[0].values, each.groups if self.by_contraction else None)
            for each in others
        )
        return dataclasses.replace(first, more_terms=tuple(more))

    # Groups.

    @property
    def by_rows(self) -> bool:
        return self.spec.grouped == "rows"

    @property
    def by_contraction(self) -> bool:
        return self.spec.grouped == "contraction"

    @property
    def b_lead(self) -> int:
        """How many leading axes of `b` and the bias are for groups."""
        return 1 if self.by_rows else 0

    @property
    def b_groups(self) -> tuple[int, ...]:
        """The shape of those axes."""
        return self.b[0].shape[: self.b_lead]

    @property
    def out_lead(self) -> int:
        """How many leading axes of the outputs and `aux_inputs` are for groups."""
        return 1 if self.by_contraction or (not self.b and self.a.ndim == 3) else 0

    @property
    def out_count(self) -> int:
        """How many matrices each part of an output holds."""
        if not self.out_lead:
            return 1
        return self.groups.number if self.groups else self.a.shape[0]

    @property
    def block(self) -> int:
        """Every group starts at a multiple of this many rows. 0 if there are no groups."""
        rows = self.sizes.k if self.by_contraction else self.sizes.m
        return rows // self.groups.of_block.shape[0] if self.groups else 0

    @property
    def rows_sharing_b(self) -> int:
        """How many consecutive rows are known to be multiplied by the same `b`."""
        return self.block if self.by_rows else self.sizes.m

    # Shapes.

    @property
    def is_fused(self) -> bool:
        return self.spec.epilogue.activation is not None

    @property
    def b_shape(self) -> tuple[int, ...]:
        """Of one part of one group's `b`."""
        return self.b[0].shape[self.b_lead :]

    @property
    def dims(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """The axes of M, of K and of N."""
        if not self.b:
            return self.a.shape[-2:-1], (), self.a.shape[-1:]
        a, b, k = self.a.shape, self.b_shape, self.spec.contract
        m, depth = (a[k:], a[:k]) if self.spec.transpose_a else (a[:-k], a[-k:])
        return m, depth, b[:-k] if self.spec.transpose_b else b[k:]

    @property
    def sizes(self) -> Sizes:
        m, k, n = self.dims
        return Sizes(math.prod(m), math.prod(k), n[-1] if self.is_fused else math.prod(n))

    @property
    def accumulators(self) -> int:
        return 2 if self.is_fused and len(self.b_shape) == 3 else max(len(self.b), 1)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes) * self.accumulators * len(self.terms)

    def count(self, parts: Parts | PartTypes) -> int:
        """How many tiles of `parts` the epilogue has for each tile of `a @ b`."""
        return 2 if self.is_fused and parts[0].ndim == 3 else len(parts)

    def bytes_per_element(self, arrays: Iterable[Parts | PartTypes]) -> int:
        """What these inputs or outputs of the epilogue hold for one element of `a @ b`."""
        return sum(self.count(parts) * parts[0].dtype.itemsize for parts in arrays)

    # Outputs.

    @property
    def outputs(self) -> tuple[Output, ...]:
        return self.spec.epilogue.outputs

    @property
    def result_types(self) -> Results:
        """With the type of each array in its place."""
        types: Results = {}
        for output in self.outputs:
            shapes, how = self._shapes(output), output.reduction
            if output.format:
                types[output.name] = tuple(self._quantized_type(output.format, s) for s in shapes)
                continue
            if how and output.is_maxima:
                sizes = *shapes[0][: self.out_lead], self.sizes.m, self.sizes.n
                shapes = [scale_shape(sizes, (1,) * self.out_lead + how.blocks)] * len(shapes)
            elif how:
                shapes = [(self.sizes.m,)]
            types[output.name] = tuple(jax.ShapeDtypeStruct(s, output.dtype) for s in shapes)
        return types

    def _shapes(self, output: Output) -> list[tuple[int, ...]]:
        """Of each part of the value that `output` is, or is made from."""
        if output.is_maxima:
            output = next((each for each in self.outputs if each.name == output.source), output)
        m, _, n = self.dims
        m = (self.out_count, *m) if self.out_lead else m
        if output.like is None:
            return [m + n[-1:]]
        if output.like == "b":
            return [m + n] * len(self.b)
        return [x.shape for x in self.aux_inputs[self.spec.epilogue.inputs.index(output.like)]]

    def _quantized_type(self, target: Format, shape: tuple[int, ...]) -> Operand:
        lead = self.out_lead
        target = target.in_blocks((1,) * lead + target.blocks)
        scales = scale_shape((*shape[: lead + 1], math.prod(shape[lead + 1 :])), target.blocks)
        types: list[Any] = [
            jax.ShapeDtypeStruct(shape, target.dtype),
            jax.ShapeDtypeStruct(scales, target.scale_dtype),
        ]
        return Operand(types[0], types[1], target)

    @property
    def out_types(self) -> tuple[PartTypes, ...]:
        """Of the outputs that are not reduced, in the order that kernels write them.

        After the plain ones, each that has a format takes two places. Its values are matrices with
        the blocks' long side last, and its scales are `[blocks, rows]` of those, unless given.
        """
        types = self.result_types
        found = [types[output.name] for output in self.spec.epilogue.stored]
        for output in self.spec.epilogue.quantized:
            parts = types[output.name]
            lead, (m, *n) = parts[0].shape[: self.out_lead], parts[0].shape[self.out_lead :]
            rows, columns = (math.prod(n), m) if output.transposed else (m, math.prod(n))
            values = jax.ShapeDtypeStruct((*lead, rows, columns), parts[0].dtype)
            assert output.format
            blocks = columns // max(output.format.blocks)
            scales = jax.ShapeDtypeStruct((*lead, blocks, rows), jnp.float32)
            found += [(values,) * len(parts), () if output.takes_scales else (scales,) * len(parts)]
        return tuple(found)

    def given_for(self, output: Output) -> Array | None:
        """Its entry in `given_scales`, if it has one."""
        takers = [each.name for each in self.outputs if each.takes_scales]
        return self.given_scales[takers.index(output.name)] if output.takes_scales else None

    @property
    def reductions(self) -> list[Reduced]:
        found: list[Reduced] = []
        types = self.result_types
        for output in self.outputs:
            if how := output.reduction:
                for part in range(len(types[output.name])):
                    place = sum(other.how.axis == how.axis for other in found)
                    found.append(Reduced(output, how, part, place))
        return found

    @property
    def input_output_aliases(self) -> dict[int, int]:
        """For each of `aux_inputs` that is overwritten, the output that takes its place."""
        return {
            aux: number
            for aux, name in enumerate(self.spec.epilogue.inputs)
            for number, output in enumerate(self.outputs)
            if output.in_place and output.like == name
            if output.dtype == self.aux_inputs[aux][0].dtype
        }

    @property
    def skips_empty_groups(self) -> bool:
        """Whether it adds to its result in place, so that a group with no rows needs no work."""
        return self.by_contraction and bool(self.input_output_aliases)

    # Changed copies.

    def abstract(self) -> "Problem":
        """With types in place of arrays, and so hashable."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self)

    def with_spec(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, **changes))

    def with_values(self, a: Array, b: Iterable[Array]) -> "Problem":
        """The operands keep their scales."""
        parts = tuple(part.with_values(x) for part, x in zip(self.b, b, strict=True))
        return dataclasses.replace(self, a=self.a.with_values(a), b=parts)

    def map_scales(
        self, of_a: Callable[[Array], Array], of_b: Callable[[Array], Array]
    ) -> "Problem":
        a = self.a.map_scales(of_a)
        return dataclasses.replace(self, a=a, b=tuple(part.map_scales(of_b) for part in self.b))

    def with_outputs(self, outputs: Iterable[Output]) -> "Problem":
        epilogue = dataclasses.replace(self.spec.epilogue, outputs=tuple(outputs))
        return self.with_spec(epilogue=epilogue)

    def stored_in(self, dtype: jnp.dtype) -> "Problem":
        """With this type for every output that is not reduced."""
        return self.with_outputs(
            out if out.reduction else dataclasses.replace(out, dtype=dtype) for out in self.outputs
        )

    def unquantized(self) -> "Problem":
        """With a plain output for each value that is only written quantised, and no format."""
        if not (epilogue := self.spec.epilogue).quantized:
            return self
        stored = {output.source: output.unquantized() for output in epilogue.quantized}
        stored |= {output.name: output for output in epilogue.stored}
        reduced = (output for output in self.outputs if output.reduction)
        return dataclasses.replace(self.with_outputs((*stored.values(), *reduced)), given_scales=())

    def out_of_place(self) -> "Problem":
        """The same, overwriting nothing."""
        return self.with_outputs(dataclasses.replace(out, in_place=False) for out in self.outputs)

    def in_groups(self, groups: Groups | None) -> "Problem":
        """With the first axis of `a` in these groups, if there are any."""
        if groups is None:
            return self
        grouped = self.with_spec(
            grouped="contraction" if self.spec.transpose_a else "rows",
            name=self.spec.name.replace("shardmap_", "shardmap_grouped_"),
            operation=f"grouped_{self.spec.operation}",
        )
        return dataclasses.replace(grouped, groups=groups)

    def scaled(
        self, a: Quantized, b: Sequence[Quantized], powers_of_two: bool = False
    ) -> "Problem":
        """With these matrices as operands, in the shapes that the operands had.

        Each row and column gets its own entry in the scales. Those of `a` are `[blocks of K, M]`,
        and those of `b` `[blocks of K, N]`, after any axis for groups. Where groups divide K, an
        operand with no blocks along K may have a scale for each group: `[G, M]` and `[G, N]`.
        `powers_of_two` says that every scale is one.
        """
        spec, (m, k, _), n = self.spec, self.sizes, math.prod(self.dims[2])
        b = list(map(scaled_once, b))
        a_by_k = a if spec.transpose_a else a.mT
        b_by_k = [x.mT if spec.transpose_b else x for x in b]
        scale_k = _common_depth([a_by_k, *b_by_k])
        count = -(-k // scale_k) if scale_k else 1
        scale_n = math.gcd(*(x.blocks[-1] for x in b_by_k), 256)
        if self.groups and self.by_contraction and not scale_k:
            count = self.groups.number

        is_mx = powers_of_two and scale_k == MX_BLOCK

        def operand(
            old: Operand, x: Quantized, by_k: Quantized, shape: tuple[int, ...], side: int
        ) -> Operand:
            *lead, depth, width = by_k.blocks
            scales = expand(by_k.scale, (*lead, depth // scale_k if scale_k else 1, width), shape)
            scales = scales.astype(jnp.float32)
            target = Format(x.dtype, (*[1] * len(lead), scale_k, side), scales.dtype, is_mx)
            return Operand(x.qvalue.reshape(old.shape), jnp.broadcast_to(scales, shape), target)

        of_b = (*self.b_groups, count, n)
        operation = spec.operation + ("_mx" if is_mx else "_block" * bool(scale_k))
        operation += "_widened" * (a.dtype in FLOATS)
        return dataclasses.replace(
            self.with_spec(operation=operation),
            a=operand(self.a, a, a_by_k, (count, m), 1),
            b=tuple(operand(*part, of_b, scale_n) for part in zip(self.b, b, b_by_k, strict=True)),
        )

    def dequantizing(self, a: Array, b: Sequence[Quantized]) -> "Problem":
        """With floats for `a`, and `[K, N]` weights that are scaled before they are multiplied.

        That suits blocks that are too short for a matmul each. `a` has no scales. Those of `b` are
        `[blocks of K, N]`, and stay in their stored type. Any tensor scale is `[1, N]`, and
        multiplies the sums.
        """
        k, n, lead = self.sizes.k, math.prod(self.dims[2]), self.b_groups
        scale_k = _common_depth(b)

        def operand(old: Operand, x: Quantized) -> Operand:
            *of_lead, depth, width = x.blocks

            def laid_out(scales: Array, count: int) -> Array:
                shape, repeats = (*lead, count, n), depth // scale_k if scale_k else 1
                return jnp.broadcast_to(expand(scales, (*of_lead, repeats, width), shape), shape)

            of_tensor = None
            if isinstance(x, TwiceScaled) and x.tensor_scale.shape[-2] == 1:
                of_tensor = laid_out(x.tensor_scale, 1)
            else:
                x = scaled_once(x)
            scales = laid_out(x.scale, -(-k // scale_k) if scale_k else 1)
            target = Format(x.dtype, (*[1] * len(lead), scale_k, 1), scales.dtype)
            return Operand(x.qvalue.reshape(old.shape), scales, target, tensor_scale=of_tensor)

        bits = jax.dtypes.itemsize_bits(b[0].dtype)
        return dataclasses.replace(
            self.with_spec(operation=f"{self.spec.operation}_from_{bits}_bits"),
            a=Operand(a.reshape(self.a.shape), None, Format(jnp.dtype(a.dtype), (scale_k, 1))),
            b=tuple(operand(*part) for part in zip(self.b, b, strict=True)),
        )

    def as_matrices(self) -> "Problem":
        """With the axes of M, of K and of N joined, and so any gate and up side by side."""
        spec, (m, k, n) = self.spec, map(math.prod, self.dims)
        a = self.a.values.reshape((k, m) if spec.transpose_a else (m, k))
        of_b = self.b_groups + ((n, k) if spec.transpose_b else (k, n))
        b = (x.reshape(of_b) for x in self.b_values)
        return self.with_spec(contract=1).with_values(a, b)

    def k_major(self) -> "Problem":
        """With K last in both operands, which is all that a GPU's 8-bit instructions read."""
        flat, (_, k, _) = self.as_matrices(), self.sizes
        a = flat.a.values.T if self.spec.transpose_a else flat.a.values
        b = (x if self.spec.transpose_b else x.swapaxes(-1, -2) for x in flat.b_values)
        b = (x.reshape(*self.b_groups, *self.dims[2], k) for x in b)
        return flat.with_spec(transpose_a=False, transpose_b=True).with_values(a, b)


def _common_depth(matrices: Iterable[Quantized]) -> int:
    """How much of K shares a scale in every one of these `[K, N]`. 0 is all of it."""
    return math.gcd(*(x.blocks[-2] for x in matrices if x.scale.shape[-2] > 1))


def unstack(parts: Parts) -> list[Array]:
    """The gate and the up as matrices, or the one matrix of an ungated MLP."""
    return [parts[0][:, 0], parts[0][:, 1]] if parts[0].ndim == 3 else list(parts)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def bytes_of(arrays: object) -> int:
    """Of a pytree of arrays, or of their types."""
    return sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(arrays)) // 8
