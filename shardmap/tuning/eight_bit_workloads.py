"""A matmul's workload on operands that are already in 8 bits, so that it times the kernel alone."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ..kernels.backend import with_maxima_after
from ..kernels.quantized import Quantized, is_quantized
from ..kernels.spec import Problem
from ..ops.eight_bits import KINDS, Rounding, plain
from ..ops.recipes import Quant
from . import float64
from .workloads import Matmul, Normal

# What each workload makes, as the passes name it.
_RESULTS = {"gate_up": "hidden", "gate_up_train": "hidden", "gate_up_grad": "dpreact"}


def in_eight_bits(work: Matmul, recipe: str, dtype: Any, platform: str) -> Matmul:
    """On a GPU the operands are stored with K last, as the passes write them."""
    quant, result = Quant.parse(recipe), _RESULTS.get(work.name, work.name.removeprefix("matmul_"))
    kind, spec = KINDS[result], work.problem(dtype).spec
    flips = [platform != "tpu" and flip for flip in (spec.transpose_a, not spec.transpose_b)]

    def rounded(which: int, x: Normal) -> Normal:
        rank, types = len(x.shape), quant.operand_types(kind)
        assert types
        if which and kind != "dw":
            blocks = quant.weight_blocks(x.shape, rank - 2, rank - 1, kind)
        else:
            blocks = quant.activation_blocks(kind != "dw")
        shape, blocks = (s[:-2] + s[:-3:-1] if flips[which] else s for s in (x.shape, blocks))
        return Normal(shape, x.scale, (blocks, types[which]))

    def operands(inputs: Any, widen: Any = lambda x: x) -> list[Any]:
        """The inputs as the 16-bit workload has them."""
        return [
            jax.tree.map(lambda x, flip=flip: widen(x.mT if flip else x), own, is_leaf=is_quantized)
            for own, flip in zip(inputs, flips, strict=False)
        ] + list(inputs[2:])

    def widened(*inputs: Any) -> list[Any]:
        return operands(inputs, lambda x: plain(x, dtype))

    def describe(*inputs: Any) -> Problem:
        a, b, *_ = operands(inputs)
        parts = tuple(jax.tree.leaves(b, is_leaf=is_quantized))
        problem = dataclasses.replace(work.describe(*widened(*inputs)), a=a, b=parts)
        return Rounding(quant, jnp.dtype(dtype)).problem(result, problem)

    def in_float64(x: Quantized) -> Any:
        return float64.dequantize(x.qvalue, x.scale, x.blocks)

    inputs = [jax.tree.map(lambda x, i=i: rounded(i, x), work.inputs[i]) for i in (0, 1)]
    eight_bit = Matmul(
        work.name,
        [*inputs, *work.inputs[2:]],
        lambda *inputs: with_maxima_after(lambda _: work.plain(*widened(*inputs)), problem),
        work.flops,
        describe,
        lambda *inputs: work.exact(*operands(inputs, in_float64)),
    )
    # A benchmark's groups leave no row unused.
    problem = dataclasses.replace(eight_bit.problem(dtype), groups=None)
    return eight_bit
