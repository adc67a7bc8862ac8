"""A plain matmul on arrays of any rank, alone or with one of its three arrays on a ring."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from ..arguments.checks import Weight
from ..call import AnyCall
from ..comm.rings import Ring, add
from ..kernels import epilogues
from ..kernels.problem import Operand, OperandLike, Term
from ..kernels.quantized import Quantized
from ..quant.experts import UsedRows
from ..quant.operands import plain
from ..quant.readers import Reader
from ..quant.recipes import Kind
from ..sharding.planner import OperandPlan
from ..sharding.resharding import Resharding
from .overlap import Sizes

type DimSizes = dict[tuple[str, int], int]

# The groups of dimensions in the two operands and the result: T tokens, K contracted, N features.
_GROUPS = {"y": ("TK", "KN", "TN"), "dx": ("TN", "KN", "TK"), "dw": ("TK", "TN", "KN")}


class Side(enum.IntEnum):
    """The three arrays of `out = a b`."""

    A = 0
    B = 1
    OUT = 2


class Factors(NamedTuple):
    """One term `a b` of a sum. With `used`, the tokens are experts' rows."""

    a: OperandLike
    b: OperandLike
    used: UsedRows | None


@dataclasses.dataclass(frozen=True)
class CollectiveMatmul:
    """One of `y = x w`, `dx = dy wᵀ` and `dw = xᵀ dy`.

    Attributes:
        kind: which of those.
        names: of each `Side`.
        ranks: how many dimensions T, K and N have.
        ring: stands in for the last gather of an operand, or the first scatter of the result.
        ring_side: which of the three arrays that is.
        as_matrices: whether K and N are each joined into one dimension first, as T always is.
        paired: as for `epilogues.matmul`.
    """

    kind: Kind
    names: tuple[str, str, str]
    ranks: tuple[int, int, int]
    ring: Ring | None = None
    ring_side: Side | None = None
    as_matrices: bool = False
    paired: bool = False

    def on(self, ring: Ring | None, side: Side) -> Self:
        """With an operand or the result on `ring`, if there is one."""
        return dataclasses.replace(self, ring=ring, ring_side=side) if ring else self

    def off_ring(self) -> Self:
        return dataclasses.replace(self, ring=None, ring_side=None)

    def remaining_gather(self, side: Side, plan: OperandPlan) -> Resharding:
        """The collectives that bring an operand, less the step that the ring takes over."""
        return plan.gather.without_last() if side == self.ring_side else plan.gather

    def remaining_reduction(self, plan: OperandPlan) -> Resharding:
        """The same, for those that take the result home."""
        return plan.reduce.without_first(1 if self.ring_side == Side.OUT else 0)

    def dims(self, side: Side) -> list[tuple[str, int]]:
        """Labels for an array's dimensions, which match across the three."""
        groups = _GROUPS[self.kind][side]
        return [(group, i) for group in groups for i in range(self.ranks["TKN".index(group)])]

    def ring_along(self, side: Side) -> Ring | None:
        """The ring, for an array that has the dimension which it cuts."""
        if self.ring is None or (label := self._cut) not in self.dims(side):
            return None
        return self.ring.on(self.dims(side).index(label))

    def reader(self, side: Side) -> Reader:
        """What it needs of that operand. One that the ring cuts is quantised a piece at a time."""
        return "plain" if self.ring_along(side) else self.kind

    def sizes(self, a: Sizes, b: Sizes) -> tuple[Sizes, int | None]:
        """M, K and N for operands of these shapes, and which of those the ring cuts."""
        left, _, out = _GROUPS[self.kind]
        order, sizes = out[0] + left.replace(out[0], "") + out[1], self._dim_sizes(a, b)
        found = tuple(
            math.prod(n for dim, n in sizes.items() if dim[0] == group) for group in order
        )
        return found, order.index(self._cut[0]) if self.ring else None

    def __call__(
        self,
        call: AnyCall,
        a: OperandLike,
        b: OperandLike,
        dtype: jnp.dtype,
        *,
        bias: Array | None = None,
        total: Array | None = None,
        used: UsedRows | None = None,
    ) -> Array:
        """`a b + bias + total`. With `used`, the tokens are experts' rows."""
        if used:
            return self._run(call, [Factors(a, b, used)], dtype, bias, total)
        if self.ring is None:
            return self._local(call, self._dim_sizes(a.shape, b.shape), a, b, dtype, bias, total)
        if self.ring_side == Side.OUT:
            return self.scattering(call, a, b, dtype)[0]
        return self.gathering(call, a, b, dtype, bias, total)[0]

    def summed(
        self, call: AnyCall, terms: Sequence[Factors], dtype: jnp.dtype, total: Array | None
    ) -> Array:
        """`total` and every term. For experts, one matmul takes all that have no scales."""
        *earlier, last = terms
        is_scaled = call.quant.operand_types(self.kind) or isinstance(last.b, Quantized)
        if last.used and not is_scaled:
            return self._run(call, terms, dtype, None, total)
        so_far = jnp.dtype(jnp.float32) if self.kind == "dw" else dtype
        for a, b, used in earlier:
            total = self(call, a, b, so_far, total=total, used=used)
        return self(call, last.a, last.b, dtype, total=total, used=last.used)

    def scattering(
        self,
        call: AnyCall,
        a: OperandLike,
        b: OperandLike,
        dtype: jnp.dtype,
        **shards: Weight,
    ) -> tuple[Array, list[Weight]]:
        """The result, reduce-scattered on the ring, and `shards`, gathered on it meanwhile."""
        assert self.ring
        sizes = self._dim_sizes(a.shape, b.shape)
        sizes[self._cut] //= self.ring.devices

        def term(pair: tuple[OperandLike, OperandLike], step: int) -> Array:
            return self._local(call, sizes, *self._at_step(*pair, step), dtype)

        values = {name: _values(w) for name, w in shards.items()}
        pair = self._ready(call, sizes, Side.A, a), self._ready(call, sizes, Side.B, b)
        summed, wholes = self.ring.sum_and_gather(self.names[Side.OUT], term, pair, values)
        pairs = zip(shards.values(), wholes, strict=True)
        return summed, [w.with_values(x) if isinstance(w, Quantized) else x for w, x in pairs]

    def gathering(
        self,
        call: AnyCall,
        a: OperandLike,
        b: OperandLike,
        dtype: jnp.dtype,
        bias: Array | None = None,
        total: Array | None = None,
    ) -> tuple[Array, list[Array]]:
        """The result, with one operand gathered on the ring, and that one's block at each step."""
        ring, side, on_result = self.ring, self.ring_side, self.ring_along(Side.OUT)
        assert ring
        assert side is not None
        sizes = self._dim_sizes(a.shape, b.shape)
        sizes[self._cut] = (a, b)[side].shape[ring.dim]
        a, b = self._ready(call, sizes, Side.A, a), self._ready(call, sizes, Side.B, b)
        blocks, results = [], []

        def multiply(step: int, held: Sequence[Array], so_far: Array | None) -> Array | None:
            blocks.append(held[0])
            if side == Side.A:
                pair = self._at_step(held[0], b, step)
            else:
                pair = self._at_step(a, ring.with_scales(held[0], _sliceable(b), step), step)
            if on_result:  # Each step makes a stretch of the result.
                dim = on_result.dim - self.ranks[0]
                part = ring.on(dim).pick(bias, step) if bias is not None and dim >= 0 else bias
                results.append(self._local(call, sizes, *pair, dtype, part))
                return results[-1]
            if step < ring.devices - 1:  # Each step takes a stretch of the contraction.
                return self._local(call, sizes, *pair, jnp.dtype(jnp.float32), None, so_far)
            return self._local(call, sizes, *pair, dtype, bias, so_far)

        sent = {self.names[side]: _values(_sliceable((a, b)[side]))}
        last = ring.gather(sent, None if on_result else total, multiply)
        if on_result:
            return add(total, on_result.assemble(results)), blocks
        assert last is not None
        return last, blocks

    @property
    def _cut(self) -> tuple[str, int]:
        """The label of the dimension that the ring cuts."""
        assert self.ring
        assert self.ring_side is not None
        return self.dims(self.ring_side)[self.ring.dim]

    def _dim_sizes(self, a: Sizes, b: Sizes) -> DimSizes:
        return dict(zip(self.dims(Side.A) + self.dims(Side.B), a + b, strict=True))

    def _at_step(
        self, a: OperandLike, b: OperandLike, step: int
    ) -> tuple[OperandLike, OperandLike]:
        """An operand that stays at home is cut to match the block that the ring holds."""
        if self.ring_side != Side.A and (ring := self.ring_along(Side.A)):
            a = ring.pick_weight(_sliceable(a), step)
        if self.ring_side != Side.B and (ring := self.ring_along(Side.B)):
            b = ring.pick_weight(_sliceable(b), step)
        return a, b

    def _ready(self, call: AnyCall, sizes: DimSizes, side: Side, x: OperandLike) -> OperandLike:
        """An activation that every step reads whole is quantised once."""
        if isinstance(x, Quantized):
            return x
        if self.ring_along(side):
            return _sliceable(x)
        if not call.quant.operand_types(self.kind):
            return x
        return call.quantizer.ready(
            self.kind, side, self._joined(sizes, _GROUPS[self.kind][side], x)
        )

    def _shape(self, sizes: DimSizes, groups: str) -> tuple[int, ...]:
        found = []
        for group in groups:
            dims = [size for (label, _), size in sorted(sizes.items()) if label == group]
            joined = self.as_matrices or group == "T" or not dims
            found += [math.prod(dims)] if joined else dims
        return tuple(found)

    def _joined(self, sizes: DimSizes, groups: str, x: OperandLike) -> OperandLike:
        if isinstance(x, Quantized):
            return x.as_matrix(self.ranks[1] if groups == "KN" else 1) if self.as_matrices else x
        shape = self._shape(sizes, groups)
        if x.shape == shape:
            return x
        if isinstance(x, Operand):
            return x.with_values(x.values.reshape(shape))
        return x.reshape(shape)

    def _local(
        self,
        call: AnyCall,
        sizes: DimSizes,
        a: OperandLike,
        b: OperandLike,
        dtype: jnp.dtype,
        bias: Array | None = None,
        total: Array | None = None,
    ) -> Array:
        """With the token dimensions joined, as the backends take them."""
        left, right, out = _GROUPS[self.kind]
        a, b = self._joined(sizes, left, a), self._joined(sizes, right, b)
        bias = None if bias is None else bias.reshape(self._shape(sizes, "N"))
        total = None if total is None else total.reshape(self._shape(sizes, out))
        result = self._run(call, [Factors(a, b, None)], dtype, bias, total)
        return result.reshape([sizes[dim] for dim in self.dims(Side.OUT)])

    def _run(
        self,
        call: AnyCall,
        terms: Sequence[Factors],
        dtype: jnp.dtype,
        bias: Array | None,
        total: Array | None,
    ) -> Array:
        """One matmul for the sum. Only in dw do later terms have groups of their own."""
        (a, b, used), *others = terms
        more_terms = [
            Term(plain(x.a), plain(x.b), x.used.groups if x.used and self.kind == "dw" else None)
            for x in others
        ]
        problem = epilogues.matmul(
            a,
            b,
            transpose_a=self.kind == "dw",
            transpose_b=self.kind == "dx",
            contract=1 if self.kind == "dw" else a.ndim - 1,
            bias=bias,
            accumulator=total,
            out_dtype=dtype,
            paired=self.paired,
            groups=used and used.groups,
            more_terms=more_terms,
        )
        (out,) = call.bind(self.names[Side.OUT], problem, used)()["out"]
        return out


def _values(x: Weight) -> Array:
    return x.qvalue if isinstance(x, Quantized) else x


def _sliceable(x: OperandLike) -> Weight:
    """Without any maxima or forms that came with it, which describe the whole."""
    return x if isinstance(x, Quantized) else plain(x)
