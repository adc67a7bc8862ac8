"""The functions, forward and backward, where JAX promotes neither types nor ranks."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import BACKENDS, gemm_args, make_mesh, mlp_args, moe_args, normal

import shardmap
from shardmap import GemmSpecs, MlpSpecs, MoeSpecs

AXES = {"fsdp": "dp", "tensor_sequence": "tp"}
LORA = {
    "lora": {"wi_0": (normal((16, 2)), normal((2, 32))), "wo": (normal((32, 2)), normal((2, 16)))}
}
OPTIONS = {
    "plain": {},
    "rings": {"overlap": True, "chunks": 2, "save": "nothing"},
    "fp8_block": {"quant": "fp8_block"},
    "int8": {"quant": "int8"},
}


def call(name):
    """bf16 tokens beside f32 weights, as in mixed precision."""
    if name == "gemm":
        args = gemm_args((2, 8, 16), (16, 32))
        return functools.partial(shardmap.gemm, specs=GemmSpecs.from_axes(**AXES)), args
    if name == "moe":
        args = moe_args((2, 8), 16, 32, 4, 2, bias=True)
        specs = MoeSpecs.from_axes(expert="dp", tensor_sequence="tp")
        return functools.partial(shardmap.moe, specs=specs, expert_ids=args.pop("expert_ids")), args
    args = mlp_args((2, 8), 16, 32, bias=True) | LORA | {"hidden_mask": normal((32,))}
    return functools.partial(shardmap.mlp, specs=MlpSpecs.from_axes(**AXES)), args


@pytest.mark.parametrize("name", ["mlp", "gemm", "moe"])
@pytest.mark.parametrize(
    ("backend", "options"),
    [("xla", "plain")]
    + [pytest.param("xla", each, marks=pytest.mark.slow) for each in list(OPTIONS)[1:]]
    + [pytest.param(each, "plain", marks=pytest.mark.slow) for each in BACKENDS[1:]],
)
def test_strict_promotion_traces_the_same_types(name, backend, options):
    function, args = call(name)
    args["x"] = args["x"].astype(jnp.bfloat16)

    def loss(args):
        y = function(**args, backend=backend, interpret=True, **OPTIONS[options])
        return y.astype(jnp.float32).sum()

    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.set_mesh(make_mesh(dp=2, tp=2)), strict[0], strict[1]:
        gradients = jax.eval_shape(jax.grad(loss), args)
    assert jax.tree.map(lambda a: a.dtype, gradients) == jax.tree.map(lambda a: a.dtype, args)
