"""A matmul's workload on operands that are already in 8 bits, so that it times the kernel alone."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..kernels.dispatch import Dispatcher
from ..kernels.problem import Operand, Problem, Results
from ..kernels.quantized import E8M0, Format, Quantized, is_quantized
from ..kernels.reductions import with_maxima_after
from ..quant.operands import KINDS, Quantizer, plain
from ..quant.readers import Readers, for_readers
from ..quant.recipes import Quant
from . import float64
from .workloads import Matmul, Normal

# What each workload makes, as the passes name it.
_RESULTS = {"gate_up": "hidden", "gate_up_train": "hidden", "gate_up_grad": "dpreact"}
# The matmuls that read those in a usual step.
READERS: dict[str, Readers] = {
    "hidden": {"hidden": ["y"]},
    "dpreact": {"dpreact": ["dx", "dw"], "hidden": ["dw"]},
}


def in_eight_bits(work: Matmul, recipe: str, dtype: DTypeLike, platform: str) -> Matmul:
    """On a GPU the operands are stored with K last, as the passes write them."""
    quant, result = Quant.parse(recipe), _RESULTS.get(work.name, work.name.removeprefix("matmul_"))
    kind, spec = KINDS[result], work.problem(dtype).spec
    flips = [platform != "tpu" and flip for flip in (spec.transpose_a, not spec.transpose_b)]

    scale_dtype = E8M0 if quant.microscaled else jnp.dtype(jnp.float32)

    def quantized(which: int, x: Normal) -> Normal:
        rank, types = len(x.shape), quant.operand_types(kind)
        assert types
        if which and kind != "dw":
            blocks = quant.weight_blocks(x.shape, rank - 2, rank - 1, kind)
        else:
            blocks = quant.activation_blocks(0 if kind == "dw" else 1)
        shape, blocks = (s[:-2] + s[:-3:-1] if flips[which] else s for s in (x.shape, blocks))
        return Normal(shape, x.scale, Format(types[which], blocks, scale_dtype))

    def operands(inputs: Sequence[object], widen: Callable[[Quantized], object]) -> list[object]:
        """The inputs as the 16-bit workload has them."""
        return [
            jax.tree.map(lambda x, flip=flip: widen(x.mT if flip else x), own, is_leaf=is_quantized)
            for own, flip in zip(inputs, flips, strict=False)
        ] + list(inputs[2:])

    def widened(*inputs: object) -> list[object]:
        return operands(inputs, lambda x: plain(x, dtype))

    def describe(*inputs: object) -> Problem:
        a, *b = jax.tree.leaves(operands(inputs, lambda x: x)[:2], is_leaf=is_quantized)
        problem = work.describe(*widened(*inputs))
        problem = dataclasses.replace(problem, a=Operand.of(a), b=tuple(map(Operand.of, b)))
        quantizer = Quantizer(quant, jnp.dtype(dtype), Dispatcher(name="xla", device=None))
        problem = quantizer.problem(result, problem)
        return for_readers(problem, READERS.get(result, {}), quant, on_gpu=platform != "tpu")

    def by_output[T](results: dict[str, T]) -> dict[str, T]:
        """A quantised output is compared with the value that it is made from."""
        named = results | {x.name: results[x.source] for x in problem.spec.epilogue.quantized}
        return {x.name: named[x.name] for x in problem.outputs if x.name in named}

    def plain_jax(*inputs: object) -> Results:
        return with_maxima_after(lambda _: by_output(work.plain(*widened(*inputs))), problem)

    def in_float64(x: Quantized) -> float64.Matrix:
        return float64.dequantize(x.qvalue, x.scale, x.blocks)

    inputs = [jax.tree.map(lambda x, i=i: quantized(i, x), work.inputs[i]) for i in (0, 1)]
    eight_bit = Matmul(
        work.name,
        [*inputs, *work.inputs[2:]],
        plain_jax,
        work.flops,
        describe,
        lambda *inputs: by_output(work.exact(*operands(inputs, in_float64))),
    )
    # A benchmark's groups leave no row unused.
    problem = dataclasses.replace(eight_bit.problem(dtype), groups=None)
    if problem.scales_by_group:
        return _with_a_scale_for_each_group(eight_bit, problem)
    return eight_bit


def _with_a_scale_for_each_group(work: Matmul, problem: Problem) -> Matmul:
    """Both operands' scales differ between groups, so a kernel that reads another's is wrong."""
    factors = np.float32(1.25) ** (np.arange(problem.a_scales.shape[0], dtype=np.float32) % 5 - 2)
    of_outputs = (factors**2)[:, None, None]

    def describe(*inputs: object) -> Problem:
        def varied(scales: jax.Array) -> jax.Array:
            return scales * factors[:, None]

        return work.describe(*inputs).map_scales(varied, varied)

    def plain_jax(*inputs: object) -> Results:
        return jax.tree.map(lambda x: (x * of_outputs).astype(x.dtype), work.plain(*inputs))

    def exact(*inputs: object) -> float64.Results:
        rows = inputs[-1]
        assert isinstance(rows, slice)
        return jax.tree.map(lambda x: x * of_outputs[rows], work.exact(*inputs))

    return dataclasses.replace(work, plain=plain_jax, describe=describe, exact=exact)
