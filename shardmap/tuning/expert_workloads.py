"""The workloads of a layer of experts on one device: the dense ones, a group at a time."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import NDArray

from ..expert_mlp import moe
from ..fused_mlp import mlp
from ..kernels.groups import Groups, block_rows
from ..kernels.problem import Problem, Results
from . import float64, workloads
from .eight_bit_workloads import in_eight_bits
from .workloads import Matmul, Normal, Shape, WholeMlp, Wi


class ExpertShape(NamedTuple):
    """One device's tokens, widths and experts, and the experts a token."""

    t: int
    d: int
    f: int
    e: int
    k: int
    skewed: bool = False

    @property
    def ids(self) -> NDArray[np.int32]:
        """Seeded. Under skew, an expert's share falls as 1 / its rank."""
        prior = -np.log(np.arange(1, self.e + 1)) * self.skewed
        merit = prior + np.random.default_rng(0).gumbel(size=(self.t, self.e))
        return np.argsort(-merit)[:, : self.k].astype(np.int32)

    @property
    def sizes(self) -> NDArray[np.int32]:
        return np.bincount(self.ids.ravel(), minlength=self.e).astype(np.int32)


type AnyShape = Shape | ExpertShape

_EVEN = {
    "qwen3-30b-a3b": ExpertShape(8192, 2048, 768, 128, 8),
    "mixtral-8x7b": ExpertShape(8192, 4096, 14336, 8, 2),
    "deepseek-v3": ExpertShape(4096, 7168, 2048, 32, 8),  # An eighth of its experts.
    "tiny-moe": ExpertShape(96, 64, 128, 4, 2),
}
SHAPES = _EVEN | {f"{name}-skewed": shape._replace(skewed=True) for name, shape in _EVEN.items()}


def parse_shape(text: str) -> AnyShape:
    """A dense shape, or one of experts."""
    if text in SHAPES:
        return SHAPES[text]
    if re.fullmatch(r"[1-9]\d{0,6}(x[1-9]\d{0,6}){4}", text):
        t, d, f, e, k = map(int, text.split("x"))
        if k > e:
            raise ValueError(f"The shape {text!r} gives a token {k} of {e} experts. Use TxDxFxExK.")
        return ExpertShape(t, d, f, e, k)
    try:
        return workloads.parse_shape(text)
    except ValueError as error:
        raise ValueError(f"{error} For experts, use TxDxFxExK or {', '.join(SHAPES)}.") from None


def operations(
    shape: AnyShape,
    form: str = "fused",
    platform: str = "gpu",
    quant: str | None = None,
    dtype: DTypeLike = jnp.bfloat16,
) -> list[Matmul]:
    """As `workloads.operations`. Experts' rows are padded as `moe` pads them on this platform.

    With `quant`, operands are in 8 bits, and results in `dtype`.
    """
    form = "pair" if quant and form == "fused" else form
    if isinstance(shape, Shape):
        found = workloads.operations(shape, form)
    else:
        block = max(block_rows(platform, shape.t * shape.k / shape.e), 128 if quant else 0)
        sizes = shape.sizes + -shape.sizes % block
        rows = int(sizes.sum())
        groups = jax.device_get(Groups.of(jnp.asarray(sizes), rows, block))
        dense = workloads.operations(Shape(rows, shape.d, shape.f), form)
        found = [_in_groups(each, groups, each.flops // rows * shape.t * shape.k) for each in dense]
    return [in_eight_bits(each, quant, dtype, platform) for each in found] if quant else found


def _in_groups(dense: Matmul, groups: Groups, flops: int) -> Matmul:
    """Its second input becomes one for each group, unless the groups divide the contraction."""
    spans = [slice(*edges) for edges in itertools.pairwise(groups.offsets.tolist())]
    by_rows, inputs = not dense.problem(jnp.bfloat16).spec.transpose_a, list(dense.inputs)
    if by_rows:
        inputs[1] = jax.tree.map(lambda w: Normal((len(spans), *w.shape), w.scale), inputs[1])

    def of_group(number: int, inputs: Sequence[object]) -> list[object]:
        indices = [number if by_rows and i == 1 else spans[number] for i in range(len(inputs) - 1)]
        return [
            jax.tree.map(lambda x, at=at: x[at], each)
            for each, at in zip(inputs, indices, strict=False)
        ]

    def plain(*inputs: object) -> Results:
        each = (dense.plain(*of_group(number, inputs)) for number in range(len(spans)))
        return jax.tree.map(lambda *xs: (jnp.concatenate if by_rows else jnp.stack)(xs), *each)

    def exact(*inputs: object) -> float64.Results:
        *arrays, rows = inputs
        assert isinstance(rows, slice)
        if by_rows:
            own = [slice(-span.start % rows.step, None, rows.step) for span in spans]
            each = [dense.exact(*of_group(number, arrays), at) for number, at in enumerate(own)]
            return jax.tree.map(lambda *xs: np.concatenate(xs), *each)
        each = [dense.exact(*of_group(number, arrays)) for number in range(len(spans))[rows]]
        return jax.tree.map(lambda *xs: np.stack(xs), *each)

    def describe(a: Array, b: Wi, *rest: object) -> Problem:
        *aux, groups = rest
        assert isinstance(groups, Groups)
        one = dense.describe(a, jax.tree.map(lambda w: w[0], b) if by_rows else b, *aux)
        return one.with_values(a, jax.tree.leaves(b)).in_groups(groups)

    return Matmul(dense.name, [*inputs, groups], plain, flops, describe, exact)


def sorted_moe(
    dot: Callable[[Array, Array, Array], Array],
    x: Array,
    wi: Wi,
    wo: Array,
    ids: Array,
    weights: Array,
    activation: Callable[[Array], Array] = jax.nn.silu,
) -> Array:
    """The usual layer in plain JAX, around a function such as `jax.lax.ragged_dot`."""
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(wo))
    rows = x[order // ids.shape[1]]
    both = [dot(rows, jax.lax.collapse(w, 2), sizes) for w in jax.tree.leaves(wi)]
    gate, *up = jnp.split(both[0], 2, 1) if both[0].shape[1] > wo.shape[1] else both
    out = dot(activation(gate) * up[0] if up else activation(gate), wo, sizes)
    out = out[jnp.argsort(order)].reshape(*ids.shape, -1)
    return (out.astype(jnp.float32) * weights[..., None]).sum(1).astype(x.dtype)


def group_by_group(sizes: NDArray[np.int32], x: Array, w: Array, *_: Array) -> Array:
    """`ragged_dot` for sizes that are known while tracing."""
    return jnp.concatenate(
        [rows @ w[i] for i, rows in enumerate(jnp.split(x, np.cumsum(sizes)[:-1]))]
    )


def expert_step(
    layer: Callable[..., Array],
    x: Array,
    wi: Wi,
    wo: Array,
    ids: Array,
    weights: Array,
    target: Array,
) -> tuple[Array, ...]:
    """The output, and the gradients of a squared error."""
    y, pull_back = jax.vjp(lambda *a: layer(*a[:3], ids, a[3]), x, wi, wo, weights)
    return y, *pull_back(y - target)


def layer_for(shape: AnyShape) -> Callable[..., Array]:
    return mlp if isinstance(shape, Shape) else moe


def training_step(shape: AnyShape, form: str) -> WholeMlp:
    """Forward and backward. Its `run` takes a function such as that from `layer_for`."""
    step = workloads.whole_mlps(Shape(*shape[:3]), form)[1]
    if isinstance(shape, Shape):
        return step

    x, *dense, target = step.inputs
    wi, wo = jax.tree.map(lambda w: Normal((shape.e, *w.shape), w.scale), dense)
    plain = functools.partial(sorted_moe, functools.partial(group_by_group, shape.sizes))
    inputs = [x, wi, wo, shape.ids, Normal((shape.t, shape.k), shape.k**-0.5), target]
    plain_step = functools.partial(expert_step, plain)
    return WholeMlp("moe_train", inputs, plain_step, step.flops * shape.k, expert_step)
