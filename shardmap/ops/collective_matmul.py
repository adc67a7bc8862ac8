"""A GEMM's three products, on arrays of any rank, whole or on a ring."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..comm.rings import Ring
from ..kernels.base import Backend
from .products import add, rows
from .tally import Sizes, Tally, resized

# Each array's two groups of dimensions: T for tokens, K for contracted ones and N for features.
_GROUPS = {"x": "TK", "w": "KN", "y": "TN"}


@dataclasses.dataclass(frozen=True)
class GemmProduct:
    """One of `y = x w`, `dx = dy wᵀ` and `dw = xᵀ dy`.

    Attributes:
        names: of the two operands and the result.
        ranks: how many dimensions T, K and N have.
        ring: stands in for the last gather of an operand, or the first scatter of the result.
        traveller: which of `names` that is.
    """

    names: tuple[str, str, str]
    ranks: tuple[int, int, int]
    ring: Ring | None = None
    traveller: str | None = None

    def dims(self, name: str) -> list[tuple[str, int]]:
        """Labels for an array's dimensions, which match across the three."""
        groups = _GROUPS[name[-1]]
        return [(group, i) for group in groups for i in range(self.ranks["TKN".index(group)])]

    def result(self, a: Sizes, b: Sizes) -> Sizes:
        sizes = dict(zip(self.dims(self.names[0]) + self.dims(self.names[1]), a + b, strict=True))
        return tuple(sizes[dim] for dim in self.dims(self.names[2]))

    def _rings(self) -> list[Ring | None]:
        """The ring on each of the three arrays that has its dimension."""
        assert self.ring
        assert self.traveller
        label = self.dims(self.traveller)[self.ring.dim]
        each = map(self.dims, self.names)
        return [self.ring.on(dims.index(label)) if label in dims else None for dims in each]

    def run(
        self,
        backend: Backend,
        a: Array,
        b: Array,
        dtype: jnp.dtype,
        *,
        bias: Array | None = None,
        total: Array | None = None,
    ) -> tuple[Array, list[Array]]:
        """`a b + bias + total`, and the blocks that a ring brought. `bias` has the shape of N."""
        if self.ring is None:
            return self._local(backend, a, b, dtype, bias, total), []
        *on_operands, on_result = self._rings()
        side, last = self.names.index(str(self.traveller)), self.ring.devices - 1
        blocks, results = [], []

        def operands(step: int, block: Array | None) -> tuple[Array, Array]:
            pair = [
                block if i == side else ring.pick(whole, step) if ring else whole
                for i, (whole, ring) in enumerate(zip((a, b), on_operands, strict=True))
            ]
            return pair[0], pair[1]  # type: ignore[return-value]

        def add_block(step: int, held: tuple[Array], total: Any) -> tuple[None, Array]:
            (block,) = held
            blocks.append(block)
            form = (dtype, bias) if step == last else (jnp.dtype(jnp.float32), None)
            return None, self._local(backend, *operands(step, block), *form, total)

        def place_block(step: int, held: tuple[Array], _: Any) -> tuple[None, Array]:
            assert on_result
            (block,) = held
            blocks.append(block)
            dim = on_result.dim - self.ranks[0]
            part = on_result.on(dim).pick(bias, step) if bias is not None and dim >= 0 else bias
            results.append(self._local(backend, *operands(step, block), dtype, part))
            return None, results[-1]

        if side == 2:
            summed, _ = self.ring.run(
                (),
                None,
                lambda step, *_: (operands(step, None), None),
                lambda pair: self._local(backend, pair[0], pair[1], dtype),
            )
        elif on_result is None:
            summed = self.ring.run(((a, b)[side],), total, add_block)[1]
        else:
            self.ring.run(((a, b)[side],), None, place_block)
            summed = add(total, on_result.assemble(results))
        assert summed is not None
        return summed, blocks

    def _local(
        self,
        backend: Backend,
        a: Array,
        b: Array,
        dtype: jnp.dtype,
        bias: Array | None = None,
        total: Array | None = None,
    ) -> Array:
        left, right, out = (_GROUPS[name[-1]] for name in self.names)

        def matrix(array: Array, groups: str) -> Array:
            return rows(array, self.ranks["TKN".index(groups[1])])

        product = backend.matmul(
            matrix(a, left),
            matrix(b, right),
            transpose_a=left[0] != out[0],
            transpose_b=right[1] != out[1],
            bias=None if bias is None else bias.ravel(),
            accumulator=None if total is None else matrix(total, out),
            out_dtype=dtype,
        )
        return product.reshape(self.result(a.shape, b.shape))

    def tally(self, tally: Tally, a: Sizes, b: Sizes, dtypes: tuple[Any, Any], sums: bool) -> None:
        """Counts `run`, on operands and a result of these types, given the operands' whole shapes.

        `sums` says whether it is given a `total`.
        """
        shapes, steps = [a, b, self.result(a, b)], 1
        if self.ring:
            rings, steps = self._rings(), self.ring.devices
            shapes = [
                resized(shape, ring.dim, shape[ring.dim] // steps) if ring else shape
                for shape, ring in zip(shapes, rings, strict=True)
            ]
            side = self.names.index(str(self.traveller))
            tally.ring([self.names[side]], self.ring, shapes[side], dtypes[side == 2])
            # The other array with that dimension is cut or joined. A sum reads two and writes one.
            for i, ring in enumerate(rings):
                passes = (3 if i == 2 else 2 * (self.ring.lanes > 1)) if i == side else 2
                tally.copy(
                    bool(ring) * passes * steps * math.prod(shapes[i]) * dtypes[i == 2].itemsize
                )
            sums = sums or rings[2] is None
        split = self.ranks["TKN".index(_GROUPS[self.names[2][-1]][0])]
        m, n = math.prod(shapes[2][:split]), math.prod(shapes[2][split:])
        k = math.prod(shapes[0]) // m if m else 0
        tally.product(m, k, n, dtypes[0], 8 * m * n * sums, steps)
