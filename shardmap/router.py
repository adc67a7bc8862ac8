"""From a router's logits to each token's experts. It is plain JAX, and tokens do not mix."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .ops.arguments import as_float_array, as_integer_array, expect_shape

type Score = Literal["softmax", "sigmoid"]


def route(
    logits: ArrayLike,
    k: int,
    *,
    score: Score = "softmax",
    renormalize: bool = True,
    bias: ArrayLike | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    """Each token's k best experts, best first, and their weights. Ties go to the lower id.

    Args:
        logits: `[..., E]`.
        k: how many experts a token has.
        score: how logits become scores, in f32.
        renormalize: whether a token's k scores are scaled to sum to 1.
        bias: `[E]`, added to the scores to choose experts, but not to weigh them.
        groups: the experts form this many equal groups, each scored by its best two.
        top_groups: a token chooses only within its best this many groups. By default, all.
        scale: multiplies the weights at the end.

    Returns:
        The ids as int32 and the weights as f32, both `[..., k]`.
    """
    scores = _scores(logits, score)
    experts, top_groups = scores.shape[-1], groups if top_groups is None else top_groups
    _expect_count("groups", groups, experts, f"there are {experts} experts")
    if experts % groups:
        raise ValueError(f"groups is {groups}. Use a number that divides the {experts} experts.")
    _expect_count("top_groups", top_groups, groups, f"groups={groups}")
    open_to = experts // groups * top_groups
    _expect_count("k", k, open_to, f"a token can choose among {open_to} experts")

    merit = lax.stop_gradient(scores)
    if bias is not None:
        bias = as_float_array("bias", bias)
        expect_shape("bias", bias.shape, (experts,), "[E]", f"logits has shape {scores.shape}")
        merit += lax.expand_dims(lax.stop_gradient(bias).astype(jnp.float32), range(merit.ndim - 1))
    merit = jnp.maximum(merit, -1e30)  # Below that are only the experts that are ruled out.
    if top_groups < groups:
        grouped = merit.reshape(*merit.shape[:-1], groups, -1)
        of_group = _top(grouped, min(2, experts // groups))[0].sum(-1)
        allowed = _marked(_top(of_group, top_groups)[1], groups).any(-2)
        merit = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(merit.shape)
    ids = _top(merit, k)[1]
    weights = jnp.where(_marked(ids, experts), scores[..., None, :], 0).sum(-1)
    if renormalize:
        weights /= weights.sum(-1, keepdims=True) + 1e-20  # Sigmoids may all be 0.
    return ids, weights * scale


def load_balance_loss(
    logits: ArrayLike, expert_ids: ArrayLike, *, score: Score = "softmax"
) -> Array:
    """E times the sum, over experts, of their share of the choices times their mean probability.

    It is 1 under an even routing, and E if one expert takes all. A token whose ids are all outside
    `0..E-1`, as padding's may be, does not count.
    """
    scores = _scores(logits, score)
    ids = as_integer_array("expert_ids", expert_ids, "the first result of route")
    wanted = scores.shape[:-1] + (ids.shape[-1:] or (1,))
    expect_shape("expert_ids", ids.shape, wanted, "[..., k]", f"logits has shape {scores.shape}")
    tokens, chosen = tuple(range(scores.ndim - 1)), _marked(ids.astype(jnp.int32), scores.shape[-1])
    counted = chosen.any((-2, -1))[..., None]
    shares = scores / (scores.sum(-1, keepdims=True) + 1e-20)
    choices = chosen.sum((*tokens, -2), dtype=jnp.float32)
    probability = jnp.where(counted, shares, 0).sum(tokens) / counted.sum(dtype=jnp.float32).clip(1)
    return scores.shape[-1] * (choices / choices.sum().clip(1) * probability).sum()


def _scores(logits: ArrayLike, score: Score) -> Array:
    array = as_float_array("logits", logits)
    if array.ndim < 1 or not array.shape[-1]:
        raise ValueError(f"logits has shape {array.shape}. Give it the shape [..., E].")
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"score={score!r} is unknown. Use 'softmax' or 'sigmoid'.")
    return (jax.nn.softmax if score == "softmax" else jax.nn.sigmoid)(
        jnp.asarray(array, jnp.float32)
    )


def _top(x: Array, k: int) -> tuple[Array, Array]:
    """By k maxima. XLA partitions those by token, where it may gather the operand of `top_k`."""
    values, ids = [], []
    for _ in range(k):
        values.append(x.max(-1))
        ids.append(x.argmax(-1).astype(jnp.int32))
        x = jnp.where(_marked(ids[-1], x.shape[-1]), -jnp.inf, x)
    return jnp.stack(values, -1), jnp.stack(ids, -1)


def _marked(ids: Array, count: int) -> Array:
    """One-hot, on a new last axis. Unlike a gather, this keeps the tokens' sharding on any mesh."""
    return ids[..., None] == lax.expand_dims(jnp.arange(count, dtype=ids.dtype), range(ids.ndim))


def _expect_count(name: str, value: object, most: int, because: str) -> None:
    if (
        isinstance(value, bool)
        or not hasattr(value, "__index__")
        or not 1 <= value.__index__() <= most
    ):
        raise ValueError(
            f"{name} is {value!r}, and {because}. Use a whole number from 1 to {most}."
        )
