"""Turns one device's matmul into its 8-bit form.

An activation is rounded where it is multiplied, and its 8-bit form goes nowhere else. So its scales
come from this device's values alone, and take no collective.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from ..kernels.backend import Outputs
from ..kernels.quantized import Quantized, maxima, quantized, rounded, scale_of, scale_shape
from ..kernels.spec import Output, Problem, Reduction
from ..kernels.varying import vary, varying_axes
from .recipes import Kind, Quant

KINDS: dict[str, Kind] = {"hidden": "y", "preact": "y", "y": "y", "dpreact": "dx", "dhidden": "dx"}
KINDS |= {"dx": "dx", "dw": "dw", "dwi": "dw", "dwo": "dw"}
# For each fused matmul, the products that read its outputs.
_READERS: dict[str, tuple[tuple[str, Kind], ...]] = {
    "hidden": (("hidden", "y"),),
    "dpreact": (("dpreact", "dx"), ("dpreact", "dw"), ("hidden", "dw")),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measured:
    """A matrix, with the maxima that its epilogue made, by the axis that they run along."""

    value: Array
    maxima: dict[int, Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def dtype(self) -> jnp.dtype:
        return self.value.dtype


def plain(x: Any, dtype: Any = None) -> Array:
    """The values of an operand of any kind."""
    if isinstance(x, Quantized):
        return x.dequantize(dtype)
    return x.value if isinstance(x, Measured) else x


class UsedRows(NamedTuple):
    """Experts' buffers may be mostly unused, so they are rounded `window` rows at a time."""

    end: Array
    window: int
    k_major: bool


@dataclasses.dataclass(frozen=True)
class Rounding:
    """`dtype` is the compute type."""

    quant: Quant
    dtype: jnp.dtype

    def problem(self, name: str, problem: Problem, used: UsedRows | None = None) -> Problem:
        """With operands as the recipe has them, and asking for the maxima that later ones need."""
        kind, spec = KINDS[name], problem.spec
        if not (types := self.quant.operand_types(kind)):
            b = tuple(plain(x, self.dtype) for x in problem.b)
            return dataclasses.replace(problem, a=plain(problem.a), b=b)
        a = self._activation(problem.a, types[0], int(not spec.transpose_a), used)
        if kind == "dw":
            return problem.scaled(a, [self._activation(problem.b[0], types[1], 0, used)])
        written = {output.name for output in spec.epilogue.outputs}
        wanted = dict.fromkeys(
            Output(
                output, reduction=Reduction("max", self._axis(reader), self.quant.tile_size or 0)
            )
            for output, reader in _READERS.get(name, ())
            if output in written and self.quant.operand_types(reader)
        )
        scaled = problem.scaled(a, [self._weight(w, kind) for w in problem.b])
        return scaled.with_outputs((*spec.epilogue.outputs, *wanted))

    def ready(self, kind: Kind, which: int, x: Any, used: UsedRows | None = None) -> Any:
        """An operand of this kind of product, rounded ahead if several will read it."""
        types = self.quant.operand_types(kind)
        return self._activation(x, types[which], int(kind != "dw"), used) if types else x

    def _activation(
        self, x: Any, qtype: jnp.dtype, contracted: int, used: UsedRows | None = None
    ) -> Quantized:
        if isinstance(x, Quantized):
            return x
        blocks, per_tensor = self.quant.activation_blocks(contracted), self.quant.per_tensor
        largest = x.maxima.get(1 if per_tensor else contracted) if isinstance(x, Measured) else None
        x = lax.stop_gradient(plain(x))
        if largest is not None and per_tensor:
            largest = maxima(largest, blocks)
        if used and used.window < len(x):
            return _in_windows(x, largest, blocks, qtype, used, used.k_major and not contracted)
        scale = scale_of(
            maxima(x, blocks, used and used.end) if largest is None else largest, qtype
        )
        return Quantized(rounded(x, scale, blocks, qtype), scale, blocks)

    def _axis(self, reader: Kind) -> int:
        """A tensor's maximum comes from its rows', which a kernel finds at less cost."""
        return int(reader != "dw" or self.quant.per_tensor)

    def _weight(self, w: Quantized, kind: Kind) -> Quantized:
        """One that was stored in 8 bits is rounded again if its scales cut K in another way."""
        depth, tile = w.blocks[-1 if kind == "dx" else -2], self.quant.tile_size
        if depth in (0, tile) or (not tile and depth % 128 == 0):
            return w
        blocks = self.quant.weight_blocks(w.shape, w.ndim - 2, w.ndim - 1, kind)
        return quantized(w.dequantize(), blocks, self.quant.weight_qtype)


def with_maxima(problem: Problem, outs: Outputs) -> Any:
    """The outputs but for the maxima, which join the matrices that they describe."""
    named = list(zip(problem.spec.epilogue.outputs, outs, strict=True))

    def joined(name: str, part: int, x: Array) -> Any:
        own = ((out.reduction, parts) for out, parts in named if out.is_maxima and out.name == name)
        found = {how.axis: parts[part] for how, parts in own if how}
        return Measured(x, found) if found else x

    return tuple(
        tuple(joined(out.name, *each) for each in enumerate(parts))
        for out, parts in named
        if not out.is_maxima
    )


def _in_windows(
    x: Array,
    largest: Array | None,
    blocks: tuple[int, ...],
    qtype: jnp.dtype,
    used: UsedRows,
    transposed: bool,
) -> Quantized:
    """If `transposed`, it is written as a GPU will read it, and the two transposes cancel."""
    size, side = used.window, blocks[0]

    def row_major(array: Array) -> Array:
        """Or XLA would transpose a whole buffer outside the loop, and not each window inside."""
        return with_layout_constraint(array, Layout((0, 1))) if transposed else array

    def over_windows(step: Callable[[Array, Array, Array], Array], start: Array) -> Array:
        def one(number: Array, state: Array) -> Array:
            first = jnp.minimum(number * size, len(x) - size)
            return step(first, lax.dynamic_slice_in_dim(row_major(x), first, size), state)

        start = vary(start, varying_axes((x, used.end)))
        return lax.fori_loop(jnp.int32(0), (used.end + size - 1) // size, one, start)

    def measure(first: Array, window: Array, found: Array) -> Array:
        own = maxima(window, blocks, used.end - first)
        if side:
            return lax.dynamic_update_slice_in_dim(found, own, first // side, 0)
        return jnp.maximum(found, own)

    def write(first: Array, window: Array, out: Array) -> Array:
        own = lax.dynamic_slice_in_dim(scale, first // side, size // side) if side else scale
        piece = rounded(window, own, blocks, qtype)
        piece = piece.T if transposed else piece
        return row_major(lax.dynamic_update_slice_in_dim(out, piece, first, transposed))

    if largest is None:
        largest = over_windows(measure, jnp.zeros(scale_shape(x.shape, blocks), jnp.float32))
    scale = scale_of(largest, qtype)
    out = over_windows(write, lax.empty(x.shape[:: -1 if transposed else 1], qtype))
    return Quantized(out.T if transposed else out, scale, blocks)
