"""A mixture of experts: `moe`. Its passes are those of a dense layer, in `fused_mlp.py`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from .arguments.checks import WeightLike
from .arguments.moe import MoeArrays
from .arguments.options import Indivisible, MoeOptions, Overlap, Save, Transport
from .call import MoeCall, prepare
from .comm import meshes
from .fused_mlp import Layer
from .kernels.activations import ActivationLike
from .passes import Counts
from .quant.recipes import QuantLike
from .schedule.experts import schedule_moe
from .specs import MoeSpecs


class MoeStats(NamedTuple):
    """Over the whole mesh.

    Attributes:
        tokens_per_expert: `[E]`, how often each expert was chosen, before any was dropped.
        dropped: how many of those choices a `capacity_factor` dropped.
        load_balance_loss: from a layer, which has the router's logits. None from `moe`.
        rounds: the most that any tokens took. It is 1 unless the routing overflowed a buffer.
    """

    tokens_per_expert: Array
    dropped: Array
    load_balance_loss: Array | None = None
    rounds: Array | None = None


def moe(
    x: ArrayLike,
    wi: WeightLike | Sequence[WeightLike],
    wo: WeightLike,
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    specs: MoeSpecs | None = None,
    *,
    mesh: meshes.AnyMesh | None = None,
    activation: ActivationLike = "silu",
    bi: ArrayLike | Sequence[ArrayLike] | None = None,
    bo: ArrayLike | None = None,
    transport: Transport = "auto",
    capacity_factor: float | None = None,
    buffer_factor: float | None = None,
    node_size: int | None = None,
    weight_inputs: bool = False,
    with_stats: bool = False,
    dtype: DTypeLike | None = None,
    reduce_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    backend: str = "auto",
    interpret: bool = False,
    overlap: Overlap = "auto",
    save: Save = "preact",
    chunks: int = 1,
    quant: QuantLike = None,
    lora: Mapping[str, Sequence[ArrayLike]] | None = None,
    lora_scale: ArrayLike = 1.0,
    indivisible: Indivisible = "error",
) -> Any:
    """Sums, for each token, the MLPs of its k experts, each times its weight.

    Shapes are global: E counts experts, D is the model width and F an expert's hidden width.

    Args:
        x: `[..., D]` tokens.
        wi: a `(gate, up)` pair of `[E, D, F]`, one `[E, D, 2, F]`, or one `[E, D, F]` for ungated
            experts.
        wo: `[E, F, D]`.
        expert_ids: `[..., k]` integers. One outside `0..E-1` means no expert.
        expert_weights: `[..., k]`.
        specs: the layouts. They may be left out only if no argument can be sharded.
        mesh: by default, the mesh of `jax.set_mesh`.
        activation: as for `mlp`.
        bi: `wi` without D.
        bo: `[E, D]`.
        transport: `"gather"` sends each token to every device, and `"all_to_all"` once to each
            that has one of its experts. `"two_level"` does that between nodes, and then inside
            them. `"ragged"` sends it once for each expert. `"auto"` takes the one that is modelled
            fastest.
        capacity_factor: None drops no token. With a number, each expert keeps the first tokens
            up to that multiple of an even share.
        buffer_factor: the multiple of an even share that a device takes in one round. What does
            not fit runs in further rounds. None is 1.5, with the padding. Small experts get room
            for the padding of each, and for 256 choices at least.
        node_size: how many devices share fast links, if not as in the chip's usual systems.
        weight_inputs: multiply an expert's input by its weight, and not its output.
        with_stats: return a `MoeStats` too.
        dtype: as for `mlp`.
        reduce_dtype: as for `mlp`.
        precision: as for `mlp`.
        backend: as for `mlp`.
        interpret: as for `mlp`.
        overlap: whether tokens run in pieces, so that one is sent during another's matmuls.
            `"auto"` decides from a model of the chip.
        save: as for `mlp`.
        chunks: runs each device's tokens in up to this many pieces, which are unrolled.
        quant: as for `mlp`.
        lora: as for `mlp`, with a leading E on `a` and `b`.
        lora_scale: as for `mlp`.
        indivisible: as for `mlp`.

    Returns:
        `[..., D]`, with the layout `specs.x`. With `with_stats`, that and a `MoeStats`.

    Raises:
        SpecError: while tracing, if `specs` does not fit the mesh or the shapes.
    """
    arrays = MoeArrays.parse(x, wi, wo, expert_ids, expert_weights, bi, bo, lora, lora_scale)
    options = MoeOptions(
        dtype=dtype,
        reduce_dtype=reduce_dtype,
        precision=precision,
        backend=backend,
        interpret=interpret,
        overlap=overlap,
        save=save,
        chunks=chunks,
        quant=quant,
        indivisible=indivisible,
        transport=transport,
        capacity_factor=capacity_factor,
        buffer_factor=buffer_factor,
        node_size=node_size,
        weight_inputs=weight_inputs,
        with_stats=with_stats,
    )
    call = prepare(arrays, specs, meshes.find_mesh(mesh, arrays), options, activation)
    y, stats = _moe(call, call.place(arrays))
    y = checkpoint_name(y, "moe_mlpwo")
    return (y, stats) if with_stats else y


@functools.partial(jax.jit, static_argnums=0)
def _moe(call: MoeCall, arrays: MoeArrays) -> tuple[Array, MoeStats | None]:
    schedule = schedule_moe(call, arrays)
    with jax.named_scope("shardmap.moe"):
        y, counts, _ = Layer(call, schedule).apply(arrays)
    if not arrays.x.size:
        counts = Counts(jnp.zeros((2, schedule.experts), jnp.int32), jnp.int32(1))
    if counts is None:
        return y, None
    asked, kept = counts.choices
    return y, MoeStats(asked, (asked - kept).sum(), rounds=counts.rounds)
