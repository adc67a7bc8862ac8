"""From a router's logits to each token's experts. It is plain JAX, and tokens do not mix.

Scores underflow and saturate in f32 while their logits are still ordinary numbers. So their ratios
are taken from logarithms, and the logits settle what their order leaves open.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .arguments.checks import as_float_array, as_integer_array, expect_choice, expect_shape
from .arguments.padding import fill_padding, parse_mask

type Score = Literal["softmax", "sigmoid", "sqrt_softplus"]
type BiasOn = Literal["scores", "logits"]
type GroupScore = Literal["top2", "max"]

_LARGEST = float(jnp.finfo(jnp.float32).max)


def route(
    logits: ArrayLike,
    k: int,
    *,
    score: Score = "softmax",
    renormalize: bool = True,
    bias: ArrayLike | None = None,
    bias_on: BiasOn = "scores",
    groups: int = 1,
    top_groups: int | None = None,
    group_score: GroupScore = "top2",
    scale: float = 1.0,
    mask: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Each token's k best experts, best first, and their weights.

    Of experts whose scores are equal in f32, the larger logit wins, and then the lower id. A logit
    of `-inf` has a weight of 0.

    Args:
        logits: `[..., E]`.
        k: how many experts a token has.
        score: how logits become scores, in f32.
        renormalize: whether a token's k scores are scaled to sum to 1.
        bias: `[E]`, added to the scores to choose experts, but not to weigh them.
        bias_on: with `"logits"`, experts are chosen by their logits plus `bias` instead.
        groups: the experts form this many equal groups.
        top_groups: a token chooses only within its best this many groups. By default, all.
        group_score: whether a group is scored by its best two experts, or its best one.
        scale: multiplies the weights at the end.
        mask: `[...]` booleans, true for real tokens. Padding gets ids of -1 and weights of 0.

    Returns:
        The ids as int32 and the weights as f32, both `[..., k]`.
    """
    logits = _checked(logits, score)
    mask = parse_mask(mask, "logits", logits.shape)
    logits, experts = fill_padding(logits, mask), logits.shape[-1]
    expect_choice("bias_on", bias_on, ("scores", "logits"))
    expect_choice("group_score", group_score, ("top2", "max"))
    top_groups = groups if top_groups is None else top_groups
    _expect_count("groups", groups, experts, f"there are {experts} experts")
    if experts % groups:
        raise ValueError(f"groups is {groups}. Use a number that divides the {experts} experts.")
    _expect_count("top_groups", top_groups, groups, f"groups={groups}")
    open_to = experts // groups * top_groups
    _expect_count("k", k, open_to, f"a token can choose among {open_to} experts")

    log_scores = _log_scores(logits, score)
    scores = _normalised(log_scores) if score == "softmax" else jnp.exp(log_scores)
    merit, logits = lax.stop_gradient((scores if bias_on == "scores" else logits, logits))
    if bias is not None:
        bias = as_float_array("bias", bias)
        expect_shape("bias", bias.shape, (experts,), "[E]", f"logits has shape {logits.shape}")
        merit += lax.expand_dims(lax.stop_gradient(bias).astype(jnp.float32), range(merit.ndim - 1))
    merit = jnp.maximum(merit, -1e30)  # Below that are only the experts that are ruled out.
    if top_groups < groups:
        merit = _within_best_groups(merit, logits, score, groups, top_groups, group_score)
    ids = _top(merit, logits, k)
    weights = _normalised(_pick(log_scores, ids)) if renormalize else _pick(scores, ids)
    return fill_padding(ids, mask, -1), fill_padding(weights * scale, mask)


def load_balance_loss(
    logits: ArrayLike,
    expert_ids: ArrayLike,
    *,
    score: Score = "softmax",
    mask: ArrayLike | None = None,
) -> Array:
    """E times the sum, over experts, of their share of the choices times their mean probability.

    It is 1 under an even routing, and E if one expert takes all. Padding does not count and gets
    no gradient, whatever its logits are. It is where `mask` is false, and any token whose ids are
    all outside `0..E-1`.
    """
    logits = _checked(logits, score)
    ids = as_integer_array("expert_ids", expert_ids, "the first result of route")
    wanted = logits.shape[:-1] + (ids.shape[-1:] or (1,))
    expect_shape("expert_ids", ids.shape, wanted, "[..., k]", f"logits has shape {logits.shape}")
    tokens = tuple(range(logits.ndim - 1))
    ids = fill_padding(ids.astype(jnp.int32), parse_mask(mask, "logits", logits.shape), -1)
    chosen = _marked(ids, logits.shape[-1])
    counted = chosen.any((-2, -1))[..., None]
    # Padding may hold anything, and a NaN would reach the gradient past a later `where`.
    shares = _normalised(_log_scores(jnp.where(counted, logits, 0), score))
    choices = chosen.sum((*tokens, -2), dtype=jnp.float32)
    probability = jnp.where(counted, shares, 0).sum(tokens) / counted.sum(dtype=jnp.float32).clip(1)
    return logits.shape[-1] * (choices / choices.sum().clip(1) * probability).sum()


def _checked(logits: ArrayLike, score: Score) -> Array:
    """The logits in f32."""
    array = as_float_array("logits", logits)
    if array.ndim < 1 or not array.shape[-1]:
        raise ValueError(f"logits has shape {array.shape}. Give it the shape [..., E].")
    expect_choice("score", score, ("softmax", "sigmoid", "sqrt_softplus"))
    array = jnp.asarray(array, jnp.float32)
    return jnp.where(array == jnp.inf, _LARGEST, array)  # A softmax would take inf - inf.


def _log_scores(logits: Array, score: Score) -> Array:
    """The logarithms of the scores. A softmax's lack a constant, which normalising removes."""
    if score == "sqrt_softplus":  # Below -20, softplus is exp to within f32's precision.
        return 0.5 * jnp.where(logits < -20, logits, jnp.log(jax.nn.softplus(logits.clip(-30))))
    return logits if score == "softmax" else jax.nn.log_sigmoid(logits)


def _normalised(log_scores: Array) -> Array:
    """Each score over their sum, or zeros if all are 0."""
    all_zero = (log_scores == -jnp.inf).all(-1, keepdims=True)
    return jnp.where(all_zero, 0, jax.nn.softmax(jnp.where(all_zero, 0, log_scores)))


def _within_best_groups(
    merit: Array, logits: Array, score: Score, groups: int, top_groups: int, by: GroupScore
) -> Array:
    """`merit`, with `-inf` outside each token's best groups."""
    shape = merit.shape
    merit, logits = (x.reshape(*shape[:-1], groups, shape[-1] // groups) for x in (merit, logits))
    best = _top(merit, logits, min(2 if by == "top2" else 1, merit.shape[-1]))
    best_logits = _pick(logits, best)
    # What a logit is to an expert, this is to a group: it grows with the sum of those scores.
    group_logits = jax.nn.logsumexp(_log_scores(best_logits, score), -1)
    if score == "sigmoid":
        group_logits -= jax.nn.logsumexp(jax.nn.log_sigmoid(-best_logits), -1)
    chosen = _top(_pick(merit, best).sum(-1), group_logits, top_groups)
    return jnp.where(_marked(chosen, groups).any(-2)[..., None], merit, -jnp.inf).reshape(shape)


def _top(merit: Array, logits: Array, k: int) -> Array:
    """The ids of the k best by `merit`, and then by `logits`. A NaN comes first, so that it shows.

    It takes k maxima. XLA partitions those by token, where it may gather the operand of `top_k`.
    """
    ids, logits = [], jnp.maximum(logits, -_LARGEST)
    for _ in range(k):
        tied = (merit == merit.max(-1, keepdims=True)) | jnp.isnan(merit)
        ids.append(jnp.where(tied, logits, -jnp.inf).argmax(-1).astype(jnp.int32))
        merit = jnp.where(_marked(ids[-1], merit.shape[-1]), -jnp.inf, merit)
    return jnp.stack(ids, -1)


def _pick(x: Array, ids: Array) -> Array:
    """From `[..., E]` to `[..., k]`."""
    return jnp.where(_marked(ids, x.shape[-1]), x[..., None, :], 0).sum(-1)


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
