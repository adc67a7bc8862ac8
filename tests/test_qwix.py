"""Under `qwix.quantize_model`, a rule is applied as `quant=` or refused, and goes no further."""

import shardmap  # isort: skip

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
import reference
from flax import linen, nnx
from helpers import mlp_args, moe_args

INT8 = {"weight_qtype": jnp.int8, "act_qtype": jnp.int8, "bwd_qtype": jnp.int8}


class Block(nnx.Module):
    def __init__(self, hidden, **options):
        self.mlp = shardmap.nnx.Mlp(16, hidden, fused=False, rngs=nnx.Rngs(0), **options)

    def __call__(self, x):
        return self.mlp(x)


def outputs(model, x):
    return jax.tree.leaves((model(x), nnx.grad(lambda m: jnp.square(m(x)).sum())(model)))


def under(model, x, *rules, provider=qwix.QtProvider):
    return qwix.quantize_model(model, provider(rules), x, rngs=nnx.Rngs(1))


X = mlp_args((8,), 16, 1)["x"]


@pytest.mark.parametrize(("hidden", "plain_first"), [(41, True), (43, False)])
@pytest.mark.parametrize("path", [".*", "mlp", "mlp/(wi_0|wi_1|wo)"])
def test_a_rule_is_applied_and_reaches_no_other_model(hidden, plain_first, path):
    plain = Block(hidden)
    if plain_first:
        plain(X)
    got = outputs(under(plain, X, qwix.QtRule(module_path=path, **INT8)), X)
    for a, b in zip(got, outputs(Block(hidden, quant="int8"), X), strict=True):
        np.testing.assert_array_equal(a, b)
    wi = plain.mlp.wi_0.kernel[...], plain.mlp.wi_1.kernel[...]
    want, _ = reference.mlp({"x": X, "wi": wi, "wo": plain.mlp.wo.kernel[...]}, X)
    assert reference.error(plain(X), want) < 2e-5 < 1e-3 < reference.error(got[0], want)


def test_a_rule_for_another_module_and_a_stated_recipe_are_left_alone():
    want = Block(47)(X)
    elsewhere = under(Block(47), X, qwix.QtRule(module_path="attention", **INT8))
    stated = under(Block(47, quant=shardmap.Quant()), X, qwix.QtRule(**INT8))
    np.testing.assert_array_equal([elsewhere(X), stated(X)], [want, want])


def test_passes_that_are_traced_later_inside_the_model_are_out_of_reach():
    """The gradient is taken while Qwix is active, but after `mlp` has returned."""
    args = mlp_args((8,), 16, 53)

    def gradient(x):
        return jax.grad(lambda x: shardmap.mlp(**args | {"x": x}, quant=shardmap.Quant()).sum())(x)

    class Model(linen.Module):
        def __call__(self, x):
            return gradient(x)

    got = qwix.quantize_model(Model(), qwix.QtProvider([qwix.QtRule(**INT8)])).apply({}, X)
    want = reference.mlp(args, np.ones(X.shape))[1]["x"]
    assert max(reference.error(got, want), reference.error(gradient(X), want)) < 2e-5


def test_gemm_and_moe_in_linen():
    args = moe_args((8,), 16, 16, 4, 2)

    def both(x, **options):
        return shardmap.moe(**args | {"x": shardmap.gemm(x, args["wo"][0], **options)}, **options)

    class Model(linen.Module):
        def __call__(self, x):
            return both(x)

    rule = qwix.QtRule(weight_qtype="fp8", act_qtype="fp8", disable_channelwise_axes=True)
    got = qwix.quantize_model(Model(), qwix.QtProvider([rule])).apply({}, X)
    np.testing.assert_array_equal(got, both(X, quant="fp8"))


@pytest.mark.parametrize(
    ("provider", "rule", "message"),
    [
        (qwix.QtProvider, qwix.QtRule(weight_qtype=jnp.int4), "weight_qtype is .*int4"),
        (qwix.QtProvider, qwix.QtRule(**INT8, act_static_scale=True), "sets act_static_scale=True"),
        (qwix.QtProvider, qwix.QtRule(**INT8, weight_calibration_method="minmax"), "minmax"),
        (
            qwix.QtProvider,
            qwix.QtRule(**INT8, module_path="mlp/wo"),
            "one recipe for wi_0, wi_1, wo",
        ),
        (qwix.PtqProvider, qwix.QuantizationRule(weight_qtype=jnp.int8), "only QtProvider's"),
        (
            qwix.LoraProvider,
            qwix.LoraRule(module_path=".*wi_0", rank=2, alpha=1),
            "cannot add adapters",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused(provider, rule, message):
    with pytest.raises(ValueError, match=f"rule for 'mlp'.*{message}.*quant="):
        under(Block(8), X, rule, provider=provider)
