"""Quantises the operands of one device's matmul.

An activation is quantised on the device that holds it. So its scales come from that device's values
alone, and take no collective.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..kernels import forms
from ..kernels.dispatch import Dispatcher
from ..kernels.problem import Operand, OperandLike, Problem
from ..kernels.quantized import (
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    MX_BLOCK,
    SHORT_BLOCKS,
    Format,
    Quantized,
    maxima,
)
from ..kernels.triton.backend import has_jax_triton
from ..kernels.xla import SUMMED_ROWS
from . import one_read
from .experts import UsedRows, quantize_rows
from .readers import Reader, Readers, for_readers
from .recipes import Kind, Quant

# The kind of each matmul, by the name of its result.
KINDS: dict[str, Kind] = {"hidden": "y", "preact": "y", "y": "y", "dpreact": "dx", "dhidden": "dx"}
KINDS |= {"dx": "dx", "dw": "dw", "dwi": "dw", "dwo": "dw"}
# Up to this many rows for each weight, a matmul takes as long as reading the weights.
FEW_ROWS = 256
_FEW_ROWS_IN_BLOCKS = 64  # Beyond these, XLA's results for each block outweigh a widened copy.


def plain(x: OperandLike, dtype: DTypeLike | None = None) -> Array:
    """The values of an operand of any kind. One that is quantised is widened to `dtype`."""
    operand = Operand.of(x)
    quantized = operand.quantized
    return operand.values if quantized is None else quantized.dequantize(dtype).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """Applies a recipe.

    Attributes:
        quant: the recipe.
        dtype: the compute type.
        dispatcher: for the kernels that only quantise.
        reads_stored: whether the weights were stored in 8 bits, and so in a layout that is given.
    """

    quant: Quant
    dtype: jnp.dtype
    dispatcher: Dispatcher
    reads_stored: bool = False

    def problem(
        self,
        name: str,
        problem: Problem,
        used: UsedRows | None = None,
        readers: Readers | None = None,
    ) -> Problem:
        """With operands as the recipe has them, and with the outputs that `readers` need."""
        kind = KINDS[name]
        target = self.quant.activation_format(kind, is_cotangent=False)
        if self._dequantizes(kind, problem):
            x = self._activation(problem.a, target, kind, used) if target else problem.a
            weights = [_as_matrices(w, problem) for w in problem.b]
            return problem.dequantizing(plain(x, jnp.bfloat16), weights)  # It holds any MXFP8.
        widens = self._widens(kind, problem)
        if target:
            a = self._activation(problem.a, target, kind, used)
        elif widens:
            a = Quantized(problem.a.values, jnp.ones((1, 1), jnp.float32), (0, 0))
        else:
            b = tuple(Operand(plain(x, self.dtype)) for x in problem.b)
            return dataclasses.replace(problem, a=Operand(plain(problem.a)), b=b)
        if kind == "dw":
            of_b = self.quant.activation_format(kind, is_cotangent=True)
            assert of_b
            b_by_k = self._activation(problem.b[0], of_b, kind, used)
            return problem.scaled(a, [b_by_k], self.quant.microscaled)
        if widens and target:
            a = a.with_values(a.qvalue.astype(jnp.bfloat16))  # It holds every 8-bit value.
        weights = [_as_matrices(w, problem) for w in problem.b]
        weights = [self._weight(w, kind) if target else w for w in weights]
        scaled = problem.scaled(a, weights, self.quant.microscaled and target is not None)
        on_gpu = one_read.has_kernels(self.dispatcher, self.quant)
        return for_readers(scaled, readers or {}, self.quant, on_gpu)

    def ready(
        self, kind: Kind, which: int, x: OperandLike, used: UsedRows | None = None
    ) -> OperandLike:
        """An operand of this kind of matmul, quantised ahead because several will read it."""
        target = self.quant.activation_format(kind, is_cotangent=which == 1)
        return self._activation(Operand.of(x), target, kind, used) if target else x

    def for_both(
        self,
        x: OperandLike,
        readers: Sequence[Reader],
        used: UsedRows | None = None,
        token_dims: int = 1,
    ) -> OperandLike:
        """With its forms for dw, and for y or dx, if both read it and one kernel makes the two."""
        operand = Operand.of(x)
        kinds: tuple[Kind, Kind] = "dx" if "dx" in readers else "y", "dw"
        rows, columns = (self.quant.activation_format(kind, "dx" in kinds) for kind in kinds)
        has_a_form = operand.format or operand.by_rows is not None
        if not (rows and columns and set(kinds) <= set(readers)) or has_a_form:
            return x
        matrix = lax.collapse(lax.collapse(operand.values, token_dims), 0, token_dims)
        if not one_read.can_read_once(self.dispatcher, self.quant, matrix, used and used.block):
            return x
        targets = {False: rows, True: columns}
        if self.quant.is_tile_local:
            both = one_read.in_tiles(self.dispatcher, matrix, targets, used and used.groups)
        elif self.quant.tile_size or used:
            return x
        else:
            both = one_read.in_lines(self.dispatcher, operand.with_values(matrix), targets)
        return Operand(operand.values, by_rows=both[False], by_columns=both[True])

    def kernel_dequantizes(self, stored: Format, k_axis: int, k: int, n: int) -> bool:
        """Whether Triton may read a `[k, n]` weight in an MX format or NVFP4, as it is stored."""
        dispatcher, depth = self.dispatcher, stored.blocks[k_axis]
        may_choose_it = dispatcher.name == "auto" and dispatcher.for_gpu and has_jax_triton()
        if not (dispatcher.name == "triton" or may_choose_it):
            return False
        in_fp8 = [dtype for dtype in (stored.dtype, stored.scale_dtype) if dtype in (E4M3, E5M2)]
        if dispatcher.device and dispatcher.device.sm and any(map(dispatcher.device.lacks, in_fp8)):
            return False
        if stored.dtype == E2M1:
            is_read = n % 2 == 0 and depth in SHORT_BLOCKS and depth < k
            return is_read and not self.quant.operand_types("y")
        is_mxfp8 = stored.scale_dtype == E8M0 and not stored.is_integer and depth == MX_BLOCK < k
        return is_mxfp8 and (self.quant.microscaled or not self.quant.operand_types("y"))

    def _dequantizes(self, kind: Kind, problem: Problem) -> bool:
        """Whether the matmul takes stored weights with their short blocks' scales, as they lie."""
        stored, (rows, k, n) = problem.b[0].format, problem.sizes
        if kind != "y" or not (self.reads_stored and stored and isinstance(rows, int)):
            return False
        most = FEW_ROWS * (problem.groups.number if problem.groups else 1)
        if self.kernel_dequantizes(stored, problem.b_lead, k, n):
            return rows <= most
        if stored.dtype != E2M1 or self.quant.operand_types(kind) or self.dispatcher.for_tpu:
            return False
        may_take_xla = self.dispatcher.name in ("auto", "xla") and not self.quant.microscaled
        return may_take_xla and rows <= (most if problem.groups else SUMMED_ROWS)

    def _widens(self, kind: Kind, problem: Problem) -> bool:
        """Whether to read stored weights as they lie. Else a GPU transposes or widens a copy."""
        w, rows = problem.b[0], problem.sizes.m
        if kind != "y" or not (self.reads_stored and w.format and isinstance(rows, int)):
            return False
        device, is_triton = self.dispatcher.device, self.dispatcher.name == "triton"
        if self.dispatcher.for_tpu or (is_triton and device and device.lacks(w.dtype)):
            return False
        is_named = self.dispatcher.for_blackwell and self.dispatcher.name != "auto"
        if self.quant.microscaled or is_named:  # Blackwell's main loop widens nothing.
            return False
        if w.dtype == E2M1:
            return False
        depth = w.format.blocks[problem.b_lead]
        if problem.groups:
            rows //= problem.groups.number
        elif depth and not self.quant.operand_types(kind):
            return rows <= _FEW_ROWS_IN_BLOCKS and depth % self._least_depth == 0
        return rows <= FEW_ROWS and depth % self._least_depth == 0

    @property
    def _least_depth(self) -> int:
        """The shortest stretch of K that the backend can scale."""
        return forms.TILE if self.dispatcher.name.startswith("pallas") else 32

    def _activation(
        self, x: Operand, target: Format, kind: Kind, used: UsedRows | None
    ) -> Quantized:
        by_columns = kind == "dw"
        if (ahead := x.by_columns if by_columns else x.by_rows) is not None:
            return ahead
        if (quantized := x.quantized) is not None:
            return quantized
        largest = x.column_maxima if by_columns and not self.quant.per_tensor else x.row_maxima
        values = lax.stop_gradient(lax.collapse(x.values, 1))
        is_whole = one_read.can_read_once(self.dispatcher, self.quant, values, used and used.block)
        if is_whole and self.quant.is_tile_local:
            targets, groups = {by_columns: target}, used and used.groups
            return one_read.in_tiles(self.dispatcher, values, targets, groups)[by_columns]
        if used:
            return quantize_rows(values, largest, target, used, rows_contracted=by_columns)
        if largest is not None and self.quant.per_tensor:
            largest = maxima(largest, target.blocks)
        return target.quantize(values, largest)

    def _weight(self, w: Quantized, kind: Kind) -> Quantized:
        """One that was stored quantised is quantised again if its scales cut K in another way."""
        depth, tile = w.blocks[-1 if kind == "dx" else -2], self.quant.tile_size
        can_stay = w.dtype != E2M1 and (w.scale.dtype == E8M0 or not self.quant.microscaled)
        if can_stay and (depth in (0, tile) or (not tile and depth % 128 == 0)):
            return w
        if can_stay and tile and depth % self._least_depth == 0:
            return w  # The other operand's scales are repeated to match.
        target = self.quant.weight_format(w.shape, w.ndim - 2, w.ndim - 1, kind)
        return target.quantize(w.dequantize())


def _as_matrices(operand: Operand, problem: Problem) -> Quantized:
    w = operand.quantized
    assert w is not None, "A weight is quantised before it is gathered."
    return w.side_by_side() if len(problem.b_shape) == 3 else w
