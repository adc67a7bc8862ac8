"""What a `TokenFlow` and the two halves of a layer hand each other.

A layer is two halves. Going forward, `up` makes the hidden value and `down` makes y. Going back,
`up` makes the pre-activations' gradient and `down` makes dx. The weights' gradients follow `up`,
for one block or for several at once.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ..arguments.adapters import Adapters
from ..arguments.checks import Weight
from ..kernels.groups import Groups
from ..kernels.problem import OperandLike, Parts
from ..kernels.quantized import Quantized
from ..passes import Counts, Preacts
from ..quant.experts import UsedRows


class Weights(NamedTuple):
    """The parameters of one pass, gathered over the FSDP axes. One on a ring is still a shard.

    A backward pass may have `wi` quantised in another way than the forward pass had. To compute the
    pre-activations again it then has `wi_forward`, or if that is rare, the `wi_shards` to make it.
    """

    wi: tuple[Weight, ...]
    wo: Weight
    bi: Parts
    bo: Array | None
    lora: Adapters
    wi_forward: tuple[Weight, ...] = ()
    wi_shards: tuple[Weight, ...] = ()

    @property
    def stacked(self) -> bool:
        """Whether `wi` has an axis for gate and up."""
        return self.wi[0].ndim > self.wo.ndim


class Block(NamedTuple):
    """Tokens that meet the matmuls together, as rows of matrices.

    Attributes:
        x: `[T, D]`. It and `dy` may be missing where they are not read.
        dy: `[T, D]`, in a backward pass.
        preact: those that the forward pass kept, if it did.
        mask: `[T, F]`, multiplies the hidden value.
        is_last: whether no later block adds to the weights' gradients.
        used: for experts, which rows belong to each.
        row_weights: `[T]`, by which an expert's outputs are multiplied.
    """

    x: OperandLike | None
    dy: OperandLike | None = None
    preact: Parts | None = None
    mask: Array | None = None
    is_last: bool = True
    used: UsedRows | None = None
    row_weights: Array | None = None

    @property
    def groups(self) -> Groups | None:
        return self.used and self.used.groups

    def sum_rows(self, x: Array) -> Array:
        """In f32, and for experts over each one's own."""
        if not (groups := self.groups):
            return x.sum(0, dtype=jnp.float32)
        blocks = x.reshape(len(groups.of_block), -1, *x.shape[1:])
        used = jnp.arange(len(blocks), dtype=jnp.int32) * blocks.shape[1] < groups.offsets[-1]
        owners = jnp.where(used, groups.of_block, groups.number)
        return jax.ops.segment_sum(blocks.sum(1, dtype=jnp.float32), owners, groups.number)


class Sums(NamedTuple):
    """One device's terms of the gradients that are summed over tokens. Each starts with none."""

    wi: Parts = ()
    wo: Array | None = None
    bi: Parts = ()
    bo: Array | None = None
    mask: Array | None = None
    lora: Adapters = Adapters()


class Inner(NamedTuple):
    """What `down` reads: the hidden value or the pre-activations' gradient, and its adapters'."""

    parts: tuple[OperandLike, ...]
    low_rank: tuple[Array | None, ...]


class Halfway(NamedTuple):
    """What `up` gives.

    Attributes:
        inner: for `down`.
        preact: to keep for the backward pass.
        hidden: the hidden value again, for the gradient of `wo`.
        dwo: that gradient, if it had to come first.
        dmask: the gradient of the block's `mask`, if that is wanted.
        drow_weights: the gradient of its `row_weights`.
        dy: the block's, as the gradient of `wo` reads it, if that came from the same read.
    """

    inner: Inner
    preact: Parts | None = None
    hidden: OperandLike | None = None
    dwo: Array | None = None
    dmask: Array | None = None
    drow_weights: Array | None = None
    dy: Quantized | None = None


class Mapped(NamedTuple):
    """What comes home.

    Attributes:
        out: y or dx, laid out as x is.
        sums: over all blocks, and not yet over devices.
        preacts: what `up` kept.
        counts: for `MoeStats`.
        gradients: of the arguments that the flow itself reads, by name.
    """

    out: Array
    sums: Sums
    preacts: Preacts | None = None
    counts: Counts | None = None
    gradients: Mapping[str, Array] = {}


type Up = Callable[[Weights, Block], Halfway]
# It also takes the type to write, and a block's `used`. It adds `Weights.bo`, if the flow left it.
type Down = Callable[[Weights, Inner, jnp.dtype, UsedRows | None], Array]
type Blocks = Sequence[tuple[Block, Halfway]]  # Each with what `up` gave for it.
type OverBlocks = Callable[[Weights, Blocks, Sums], Sums]


class WeightGradients(NamedTuple):
    """Each adds the terms of some blocks to the sums. `wo` reads their dy, and `wi` their x."""

    wo: OverBlocks
    wi: OverBlocks


class Halves(NamedTuple):
    """The arguments of `TokenFlow.map`."""

    up: Up
    down: Down
    gradients: WeightGradients | None


class TokenFlow(Protocol):
    """One pass's way of taking its tokens to the matmuls and back."""

    def map(self, up: Up, down: Down, gradients: WeightGradients | None = None) -> Mapped:
        """Brings each block of tokens, calls both halves on it, and takes the result home."""
        ...
