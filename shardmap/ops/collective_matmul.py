"""A plain matmul on arrays of any rank, alone or with one of its three arrays on a ring."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..comm.rings import Ring, add
from ..kernels import epilogues
from ..kernels.quantized import Quantized
from ..sharding.planner import OperandPlan
from ..sharding.resharding import Resharding
from .call import Call
from .eight_bits import plain
from .overlap import Sizes
from .recipes import Kind

type DimSizes = dict[tuple[str, int], int]

# The groups of dimensions in the two operands and the result: T tokens, K contracted, N features.
_GROUPS = {"y": ("TK", "KN", "TN"), "dx": ("TN", "KN", "TK"), "dw": ("TK", "TN", "KN")}


@dataclasses.dataclass(frozen=True)
class CollectiveMatmul:
    """One of `y = x w`, `dx = dy wᵀ` and `dw = xᵀ dy`.

    Attributes:
        kind: which of those.
        names: of the two operands and the result.
        ranks: how many dimensions T, K and N have.
        ring: stands in for the last gather of an operand, or the first scatter of the result.
        ring_operand: which of the three arrays that is.
        as_matrices: whether K and N are each joined into one dimension first, as T always is.
        paired: as in `MatmulSpec`.
    """

    kind: Kind
    names: tuple[str, str, str]
    ranks: tuple[int, int, int]
    ring: Ring | None = None
    ring_operand: int | None = None
    as_matrices: bool = False
    paired: bool = False

    def on(self, ring: Ring | None, which: int) -> "CollectiveMatmul":
        """With an operand or the result on `ring`, if there is one."""
        return dataclasses.replace(self, ring=ring, ring_operand=which) if ring else self

    def off_ring(self) -> "CollectiveMatmul":
        return dataclasses.replace(self, ring=None, ring_operand=None)

    def beside_ring(self, which: int, plan: OperandPlan) -> Resharding:
        """The whole collectives of an operand or the result: all but the ring's own step."""
        on_ring = which == self.ring_operand
        if which == 2:
            return plan.reduce.without_first(on_ring)
        return plan.gather.without_last() if on_ring else plan.gather

    def dims(self, which: int) -> list[tuple[str, int]]:
        """Labels for an array's dimensions, which match across the three."""
        groups = _GROUPS[self.kind][which]
        return [(group, i) for group in groups for i in range(self.ranks["TKN".index(group)])]

    def rings(self) -> list[Ring | None]:
        """The ring on each of the three arrays that has its dimension."""
        if self.ring is None or self.ring_operand is None:
            return [None] * 3
        label = self.dims(self.ring_operand)[self.ring.dim]
        each = map(self.dims, range(3))
        return [self.ring.on(dims.index(label)) if label in dims else None for dims in each]

    def sizes(self, a: Sizes, b: Sizes) -> tuple[Sizes, int | None]:
        """M, K and N for operands of these shapes, and which of those the ring cuts."""
        left, _, out = _GROUPS[self.kind]
        order = out[0] + left.replace(out[0], "") + out[1]
        sizes = dict(zip(self.dims(0) + self.dims(1), a + b, strict=True))
        found = tuple(
            math.prod(n for dim, n in sizes.items() if dim[0] == group) for group in order
        )
        if self.ring is None or self.ring_operand is None:
            return found, None
        return found, order.index(self.dims(self.ring_operand)[self.ring.dim][0])

    def __call__(
        self,
        call: Call[Any, Any],
        a: Any,
        b: Any,
        dtype: jnp.dtype,
        *,
        bias: Array | None = None,
        total: Array | None = None,
        gathering: Mapping[str, Any] | None = None,
    ) -> tuple[Array, list[Any]]:
        """`a b + bias + total`, and what the ring brought.

        That is an operand's block from each step, or beside a sum, each of `gathering` whole.
        """
        sizes = dict(zip(self.dims(0) + self.dims(1), a.shape + b.shape, strict=True))
        local = functools.partial(self._local, call, sizes)
        if self.ring is None or self.ring_operand is None:
            return local(a, b, dtype, bias, total), []
        ring, side, (*on_operands, on_result) = self.ring, self.ring_operand, self.rings()
        cut = self.dims(side)[ring.dim]
        sizes[cut] = (a, b)[side].shape[ring.dim] if side < 2 else sizes[cut] // ring.devices
        a, b = (
            plain(x) if along and not isinstance(x, Quantized) else self._ready(call, sizes, i, x)
            for i, (x, along) in enumerate(zip((a, b), on_operands, strict=True))
        )
        blocks, results = [], []

        def operands(pair: Sequence[Any], step: int) -> tuple[Any, Any]:
            a, b = (
                x if i == side or not along else along.pick(x, step)
                for i, (x, along) in enumerate(zip(pair, on_operands, strict=True))
            )
            return a, b

        def term(pair: Sequence[Any], step: int) -> Array:
            return local(*operands(pair, step), dtype)

        def multiply(step: int, held: Sequence[Array], total: Any) -> tuple[None, Array]:
            blocks.append(held[0])
            pair = operands(
                (held[0], b) if side == 0 else (a, ring.with_scales(held[0], b, step)), step
            )
            if on_result is None:  # The blocks are stretches of the contraction.
                last = step == ring.devices - 1
                form = (dtype, bias) if last else (jnp.dtype(jnp.float32), None)
                return None, local(*pair, *form, total)
            dim = on_result.dim - self.ranks[0]
            part = ring.on(dim).pick(bias, step) if bias is not None and dim >= 0 else bias
            results.append(local(*pair, dtype, part))
            return None, results[-1]

        if side == 2:
            shards = {name: _values(w) for name, w in (gathering or {}).items()}
            summed, wholes = ring.sum_and_gather(self.names[2], term, (a, b), shards)
            pairs = zip((gathering or {}).values(), wholes, strict=True)
            return summed, [w.with_values(x) if isinstance(w, Quantized) else x for w, x in pairs]
        start = total if on_result is None else None
        _, last = ring.gather_and_sum({self.names[side]: _values((a, b)[side])}, start, multiply)
        return add(total, on_result.assemble(results)) if on_result else last, blocks  # type: ignore[return-value]

    def _ready(self, call: Call[Any, Any], sizes: DimSizes, which: int, x: Any) -> Any:
        """An activation that every step reads whole is rounded once."""
        if isinstance(x, Quantized) or not call.options.quant.operand_types(self.kind):
            return x
        matrix = self._joined(sizes, _GROUPS[self.kind][which], x)
        return call.rounding.ready(self.kind, which, matrix)

    def _shape(self, sizes: DimSizes, groups: str) -> tuple[int, ...]:
        found = []
        for group in groups:
            dims = [size for (label, _), size in sorted(sizes.items()) if label == group]
            joined = self.as_matrices or group == "T" or not dims
            found += [math.prod(dims)] if joined else dims
        return tuple(found)

    def _joined(self, sizes: DimSizes, groups: str, x: Any) -> Any:
        if isinstance(x, Quantized):
            return x.as_matrix(self.ranks[1] if groups == "KN" else 1)
        return (
            x if x is None or x.shape == (shape := self._shape(sizes, groups)) else x.reshape(shape)
        )

    def _local(
        self,
        call: Call[Any, Any],
        sizes: DimSizes,
        a: Any,
        b: Any,
        dtype: jnp.dtype,
        bias: Array | None = None,
        total: Array | None = None,
    ) -> Array:
        left, right, out = _GROUPS[self.kind]
        joined = functools.partial(self._joined, sizes)
        ((product,),) = call.run(
            self.names[2],
            epilogues.matmul(
                joined(left, a),
                joined(right, b),
                transpose_a=left[0] != out[0],
                transpose_b=right[1] != out[1],
                contract=len(self._shape(sizes, left.replace(out[0], ""))),
                bias=joined("N", bias),
                accumulator=joined(out, total),
                out_dtype=dtype,
                paired=self.paired,
            ),
        )
        return product.reshape([sizes[dim] for dim in self.dims(2)])


def _values(x: Any) -> Array:
    return x.qvalue if isinstance(x, Quantized) else x
