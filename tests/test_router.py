"""`route` and `load_balance_loss`. Real families' routers are in checkpoints/test_experts.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import abstract, make_mesh, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import shardmap


@settings(max_examples=30)
@given(
    st.integers(0, 99),
    st.integers(1, 4),
    st.sampled_from(["softmax", "sigmoid"]),
    st.booleans(),
    st.booleans(),
)
def test_against_sorting(seed, k, score, renormalize, grouped):
    logits, bias = normal((5, 12), seed=seed), normal((12,), scale=0.1, seed=seed)
    scores = special.softmax(logits, 1) if score == "softmax" else special.expit(logits)
    merit, options = scores + bias, {"groups": 4, "top_groups": 2} if grouped else {}
    if grouped:
        worst = np.argsort(np.sort(merit.reshape(5, 4, 3))[..., 1:].sum(-1))[:, :2, None]
        np.put_along_axis(merit.reshape(5, 4, 3), worst, -np.inf, 1)
    want = np.argsort(-merit)[:, :k]
    picked = np.take_along_axis(scores, want, 1)
    ids, weights = shardmap.route(
        logits, k, score=score, renormalize=renormalize, bias=bias, scale=2.5, **options
    )
    np.testing.assert_array_equal(ids, want)
    np.testing.assert_allclose(
        weights, 2.5 * picked / (picked.sum(1, keepdims=True) if renormalize else 1), 1e-5
    )


def test_ties_and_ruled_out_experts_still_give_distinct_ids():
    ids, weights = shardmap.route(jnp.zeros(4), 3, bias=jnp.array([-jnp.inf, -jnp.inf, 0, 0]))
    assert ids.tolist() == [2, 3, 0]
    np.testing.assert_allclose(weights, 1 / 3, 1e-6)
    assert not shardmap.route(jnp.full(4, -1e4), 2, score="sigmoid")[1].any()


def test_a_nan_is_not_hidden():
    for score in ("softmax", "sigmoid"):
        assert np.isnan(shardmap.route(jnp.array([0, 1, jnp.nan, 2]), 2, score=score)[1]).any()


@pytest.mark.parametrize("explicit", [False, True])
def test_routing_sends_nothing(explicit):
    mesh = make_mesh(explicit, a=2, b=4)
    logits = abstract((8, 64, 16), mesh, jax.P("a", "b"), jnp.float32)
    gradient = jax.grad(lambda z: (shardmap.route(z, 4, groups=4, top_groups=2)[1] ** 2).sum())
    with jax.set_mesh(mesh):
        assert not shardmap.audit(gradient, logits).collectives


def test_the_load_balance_loss():
    loss, logits = shardmap.load_balance_loss, normal((6, 4))
    assert loss(logits, np.arange(12).reshape(6, 2) % 4) == pytest.approx(1)
    assert loss(np.tile([50.0, 0, 0, 0], (6, 1)), np.zeros((6, 1), int)) == pytest.approx(4)
    ids = np.array([[0, 1], [0, 2], [1, 0], [3, 0], [-1, -1], [-1, 4]])
    want = 4 * np.array([4, 2, 1, 1]) / 8 @ special.softmax(logits[:4], 1).mean(0)
    assert loss(logits, ids) == pytest.approx(want)
    gradient = jax.grad(loss)(logits, ids)
    assert (gradient[:4, 0] > 0).all()  # The busiest expert is pushed down.
    assert not gradient[4:].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 9}, "k is 9, and a token can choose among 8 experts"),
        ({"k": 2.0}, "k is 2.0"),
        ({"k": 3, "groups": 4, "top_groups": 1}, "k is 3, and a token can choose among 2"),
        ({"k": 1, "groups": 3}, "groups is 3. Use a number that divides the 8"),
        ({"k": 1, "score": "tanh"}, "score='tanh' is unknown"),
        ({"k": 1, "bias": np.zeros(4)}, r"bias has shape \(4,\).*\[E\] = \(8,\)"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        shardmap.route(normal((3, 8)), **options)
