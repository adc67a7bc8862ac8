"""What to compute: a matmul and its epilogue, as data that every backend reads."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .activations import Activation
from .groups import Groups
from .quantized import INT8, INT32_DEPTH, Quantized, expand, magnitude, scale_shape

FLOATS = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))

# One array, or the gate's and the up's as they are stored: a pair, or one `[rows, 2, columns]`.
type Parts = tuple[Array, ...]


class Reduction(NamedTuple):
    """A sum over each row, to `[M]`, or the largest magnitudes along `axis`. Either is in f32.

    Those are of the stored output of the same name, with one for every `span` values or, with 0,
    for all. They keep both dimensions.
    """

    kind: Literal["sum", "max"]
    axis: int = 1
    span: int = 0

    @property
    def blocks(self) -> tuple[int, int]:
        return (1, self.span) if self.axis else (self.span, 1)


@dataclasses.dataclass(frozen=True)
class Output:
    """One result of an epilogue.

    Attributes:
        name: its key in what the epilogue's function returns.
        like: `"b"` or an input's name, if it has parts stored as that has. None for `[M, N]`.
        in_place: whether it may overwrite the input that it is `like`.
        reduction: if it is reduced. Such outputs come last, and maxima last of all.
    """

    name: str
    like: str | None = None
    in_place: bool = False
    reduction: Reduction | None = None

    @property
    def is_maxima(self) -> bool:
        return self.reduction is not None and self.reduction.kind == "max"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Epilogue:
    """Elementwise work on the accumulators, before anything is written.

    Attributes:
        function: takes `activation`, the accumulators, and each input by name. Returns each
            output by name. Every value is a list of f32 tiles, one for each part.
        activation: None for a plain matmul.
        inputs: the names of `Problem.aux_inputs`.
        row_inputs: the names of `Problem.row_inputs`, which it takes after those, broadcast.
        outputs: in the order that backends return them.
    """

    function: Callable[..., Mapping[str, Sequence[Array]]]
    activation: Activation | None = None
    inputs: tuple[str, ...] = ()
    row_inputs: tuple[str, ...] = ()
    outputs: tuple[Output, ...]

    def __call__(
        self, accumulators: Sequence[Array], aux_inputs: Sequence[Sequence[Array]]
    ) -> list[Sequence[Array]]:
        named = dict(zip(self.inputs + self.row_inputs, aux_inputs, strict=True))
        results = self.function(self.activation, accumulators, **named)
        return [
            list(map(magnitude, results[output.name])) if output.is_maxima else results[output.name]
            for output in self.outputs
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulSpec:
    """The static half of `epilogue(a @ b + bias)`. Products accumulate in f32.

    Attributes:
        name: the kernel's, as a profile shows it.
        operation: its name in a tuning file.
        epilogue: what is done to the product.
        out_dtype: of every output.
        transpose_a: `a` is `[K, M]`, not `[M, K]`.
        transpose_b: `b` is `[N, K]`, not `[K, N]`.
        contract: how many axes K has. In a plain matmul, M and N may have several too.
        precision: as for `jax.lax.dot`.
        paired: this is the gate's or the up's half of a plain matmul that may be tuned as one.
        grouped: what `Problem.groups` divides. With `"rows"`, `b` and the bias have a leading axis
            for the groups. With `"contraction"`, the outputs and `aux_inputs` have.
        tile_size: in 8 bits, how much of K shares a scale. 0 is all of it.
        columns_a_scale: how many consecutive columns are known to have equal scales.
    """

    name: str
    operation: str
    epilogue: Epilogue
    out_dtype: jnp.dtype
    transpose_a: bool = False
    transpose_b: bool = False
    contract: int = 1
    precision: lax.PrecisionLike = None
    paired: bool = False
    grouped: Literal["rows", "contraction"] | None = None
    tile_size: int = 0
    columns_a_scale: int = 1


class Sizes(NamedTuple):
    """Where an epilogue joins gate and up, `n` counts the columns of one."""

    m: int
    k: int
    n: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A spec and its operands: arrays, or their types, or inside a kernel their refs.

    `bias` is `b` without K. Each of `aux_inputs` has a value for every element of the product.
    Each of `row_inputs`, which only grouped rows may have, is `[M]` in f32.

    In 8 bits the operands are matrices with f32 scales: `a_scale` is `[blocks of K, M]`, and
    each of `b_scales` is `[blocks of K, N]`, after any axis for groups that `b` has.
    """

    spec: MatmulSpec = dataclasses.field(metadata={"static": True})
    a: Any
    b: tuple[Any, ...]
    bias: tuple[Any, ...] = ()
    aux_inputs: tuple[tuple[Any, ...], ...] = ()
    row_inputs: tuple[Any, ...] = ()
    groups: Groups | None = None
    a_scale: Any = None
    b_scales: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return f"{self.spec.operation} {'x'.join(map(str, self.sizes))}"

    def with_spec(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, **changes))

    def abstract(self) -> "Problem":
        """With types in place of arrays, and so hashable."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self)

    @property
    def dtype(self) -> jnp.dtype:
        return self.a.dtype

    @property
    def is_scaled(self) -> bool:
        return bool(self.b_scales)

    @property
    def sums_in_steps(self) -> bool:
        """Whether the 8-bit product must be summed in f32 from products over stretches of K."""
        return bool(self.spec.tile_size) or (self.dtype == INT8 and self.sizes.k > INT32_DEPTH)

    @property
    def promotes_on_hopper(self) -> bool:
        """Whether each step's product must be added to a sum in f32 registers there.

        wgmma keeps only about 14 bits of a sum of fp8 products, so small terms would be lost.
        """
        return self.is_scaled and (self.dtype != INT8 or self.sums_in_steps)

    @property
    def is_fused(self) -> bool:
        return self.spec.epilogue.activation is not None

    @property
    def by_rows(self) -> bool:
        """As a number, how many leading axes of `b` and the bias are for groups."""
        return self.spec.grouped == "rows"

    @property
    def by_contraction(self) -> bool:
        """As a number, how many leading axes of the outputs and `aux_inputs` are for groups."""
        return self.spec.grouped == "contraction"

    @property
    def block(self) -> int:
        """Every group starts at a multiple of this many rows. 0 if there are no groups."""
        rows = self.sizes.k if self.by_contraction else self.sizes.m
        return rows // self.groups.of_block.shape[0] if self.groups else 0

    @property
    def dims(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """The axes of M, of K and of N."""
        a, b, k = self.a.shape, self.b[0].shape[self.by_rows :], self.spec.contract
        m, depth = (a[k:], a[:k]) if self.spec.transpose_a else (a[:-k], a[-k:])
        return m, depth, b[:-k] if self.spec.transpose_b else b[k:]

    @property
    def sizes(self) -> Sizes:
        m, k, n = self.dims
        return Sizes(math.prod(m), math.prod(k), n[-1] if self.is_fused else math.prod(n))

    @property
    def accumulators(self) -> int:
        return 2 if self.is_fused and self.b[0].ndim == 3 + self.by_rows else len(self.b)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes) * self.accumulators

    def count(self, parts: Sequence[Any]) -> int:
        """How many tiles of `parts` the epilogue has for each tile of the product."""
        return 2 if self.is_fused and parts[0].ndim == 3 else len(parts)

    def bytes_per_element(self, arrays: Sequence[Sequence[Any]]) -> int:
        """What these inputs or outputs of the epilogue hold for one element of the product."""
        return sum(self.count(parts) * parts[0].dtype.itemsize for parts in arrays)

    @property
    def out_types(self) -> tuple[tuple[jax.ShapeDtypeStruct, ...], ...]:
        """Of every output that is not reduced."""
        (m, _, n), epilogue = self.dims, self.spec.epilogue
        m = (self.groups.number, *m) if self.groups and self.by_contraction else m
        shapes: dict[str | None, list[tuple[int, ...]]] = {
            None: [m + n[-1:]],
            "b": [m + n] * len(self.b),
        }
        for name, parts in zip(epilogue.inputs, self.aux_inputs, strict=True):
            shapes[name] = [part.shape for part in parts]
        return tuple(
            tuple(jax.ShapeDtypeStruct(shape, self.spec.out_dtype) for shape in shapes[output.like])
            for output in epilogue.outputs
            if not output.reduction
        )

    def all_out_types(self) -> tuple[tuple[jax.ShapeDtypeStruct, ...], ...]:
        (m, _, n), outputs, types = self.sizes, self.spec.epilogue.outputs, self.out_types
        parts = {output.name: len(own) for output, own in zip(outputs, types, strict=False)}

        def reduced(name: str, how: Reduction) -> tuple[jax.ShapeDtypeStruct, ...]:
            shape = scale_shape((m, n), how.blocks) if how.kind == "max" else (m,)
            return (jax.ShapeDtypeStruct(shape, jnp.float32),) * parts.get(name, 1)

        return types + tuple(reduced(out.name, out.reduction) for out in outputs if out.reduction)

    @property
    def reductions(self) -> list[tuple[Reduction, int]]:
        """That of each part of each reduced output, and its number among those along its axis."""
        pairs = zip(self.spec.epilogue.outputs, self.all_out_types(), strict=True)
        found = [output.reduction for output, parts in pairs for _ in parts if output.reduction]
        return [(how, sum(r.axis == how.axis for r in found[:i])) for i, how in enumerate(found)]

    @property
    def input_output_aliases(self) -> dict[int, int]:
        """For each of `aux_inputs` that is overwritten, the output that takes its place."""
        epilogue = self.spec.epilogue
        wanted = {
            epilogue.inputs.index(str(output.like)): number
            for number, output in enumerate(epilogue.outputs)
            if output.in_place
        }
        dtype = self.spec.out_dtype
        return {i: out for i, out in wanted.items() if self.aux_inputs[i][0].dtype == dtype}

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

    def scaled(self, a: Quantized, b: Sequence[Quantized]) -> "Problem":
        """With these matrices as operands. Any two that have blocks along K must have the same."""
        spec, (m, _, n), lead = self.spec, self.sizes, self.b[0].shape[: self.by_rows]
        k_first = a if spec.transpose_a else a.mT, *(x.mT if spec.transpose_b else x for x in b)
        scales = [(x.scale, x.blocks) for x in k_first]
        count, tile_size = max((scale.shape[-2], blocks[-2]) for scale, blocks in scales)
        shapes = [(count, m), *[(*lead, count, n)] * len(b)]
        a_scale, *b_scales = (
            jnp.broadcast_to(expand(scale, (*blocks[:-2], 1, blocks[-1]), shape), shape)
            for (scale, blocks), shape in zip(scales, shapes, strict=True)
        )
        return dataclasses.replace(
            self.with_spec(
                operation=spec.operation + "_block" * (count > 1),
                tile_size=tile_size * (count > 1),
                columns_a_scale=math.gcd(*(blocks[-1] for _, blocks in scales[1:]), 256),
            ),
            a=a.qvalue,
            b=tuple(x.qvalue for x in b),
            a_scale=a_scale,
            b_scales=tuple(b_scales),
        )

    def k_major(self) -> "Problem":
        """Matrices with K last in both, which is all that a GPU's 8-bit instructions read."""
        a = self.a.T if self.spec.transpose_a else self.a
        b = self.b if self.spec.transpose_b else tuple(x.swapaxes(-1, -2) for x in self.b)
        return dataclasses.replace(self.with_spec(transpose_a=False, transpose_b=True), a=a, b=b)

    def with_outputs(self, outputs: Iterable[Output]) -> "Problem":
        epilogue = dataclasses.replace(self.spec.epilogue, outputs=tuple(outputs))
        return self.with_spec(epilogue=epilogue)

    def out_of_place(self) -> "Problem":
        """The same, overwriting nothing."""
        outputs = self.spec.epilogue.outputs
        return self.with_outputs(dataclasses.replace(out, in_place=False) for out in outputs)


def unstack(parts: Parts) -> list[Array]:
    """The gate and the up as matrices, or the one matrix of an ungated MLP."""
    return [parts[0][:, 0], parts[0][:, 1]] if parts[0].ndim == 3 else list(parts)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
