"""A decoder's whole training step on shardmap's functions, for the compiler to count its memory."""

import functools

import jax
import jax.numpy as jnp
from helpers import abstract
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.gpu import attention_mgpu
from jax.sharding import PartitionSpec as P

import shardmap
from shardmap import GemmSpecs, MlpSpecs, MoeSpecs

_PROJECTIONS = ["qkv_proj", "out_proj"]
SAVED = {
    "minimal": [*_PROJECTIONS, "mlpwi", "mlpwi_0", "mlpwi_1", "moe_mlpwi_0", "moe_mlpwi_1"],
    "save_dot_except_mlp": _PROJECTIONS,
    "full": [],
}
TILES = attention_mgpu.TuningConfig(
    block_q=64,
    block_kv=64,
    max_concurrent_steps=2,
    block_q_dkv=64,
    block_kv_dkv=64,
    block_q_dq=64,
    block_kv_dq=64,
    compute_wgs_bwd=2,
)


def norm(x):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def lower_step(model, mesh, roles, training):
    """With Adam in f32, scanned layers, and a fused attention kernel."""
    d, attention, experts = model.dense.width, model.attention, model.experts
    column, row = (GemmSpecs.from_axes(**roles, parallel=side) for side in ("column", "row"))
    mlp = MoeSpecs.from_axes(**roles) if experts else MlpSpecs.from_axes(**roles, fused=False)
    gemm = functools.partial(shardmap.gemm, mesh=mesh, overlap=False)
    q, kv = (heads * attention.head_size for heads in (attention.heads, attention.kv_heads))
    e, f = ((experts.experts,), experts.hidden) if experts else ((), model.dense.hidden)
    in_layers = {
        "q": ((d, q), column.w),
        "k": ((d, kv), column.w),
        "v": ((d, kv), column.w),
        "out": ((q, d), row.w),
        "gate": ((*e, d, f), mlp.wi),
        "up": ((*e, d, f), mlp.wi),
        "down": ((*e, f, d), mlp.wo),
    } | ({"router": ((d, *e), P())} if experts else {})
    params = {
        "layers": {
            name: abstract((model.layers, *shape), mesh, P(None, *spec), "float32")
            for name, (shape, spec) in in_layers.items()
        },
        "embedding": abstract((model.vocabulary, d), mesh, row.w, "float32"),
        "head": abstract((d, model.vocabulary), mesh, column.w, "float32"),
    }

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=column.out, out_specs=column.out, check_vma=False
    )
    def attend(*qkv):
        q, k, v = (a.reshape(*a.shape[:2], -1, attention.head_size) for a in qkv)
        return attention_mgpu.attention(q, k, v, TILES).reshape(qkv[0].shape)

    def layer(x, w):
        qkv = checkpoint_name([gemm(norm(x), w[name], column) for name in "qkv"], "qkv_proj")
        x += checkpoint_name(gemm(attend(*qkv), w["out"], row), "out_proj")
        arrays, options = (
            (norm(x), (w["gate"], w["up"]), w["down"]),
            {"mesh": mesh, "overlap": False},
        )
        if not experts:
            return x + shardmap.mlp(*arrays, mlp, **options), None
        scores, ids = jax.shard_map(
            lambda logits: tuple(lax.top_k(logits, experts.top_k)),
            mesh=mesh,
            in_specs=mlp.x,
            out_specs=mlp.x,
        )(arrays[0] @ w["router"])
        options["capacity_factor"] = training.options.capacity_factor
        return x + shardmap.moe(*arrays, ids, scores, mlp, **options), None

    def loss(params, ids):
        x = params["embedding"].astype(jnp.float16)[ids]  # All that the kernel takes.
        x = lax.with_sharding_constraint(x, jax.NamedSharding(mesh, column.x))
        policy = jax.checkpoint_policies.save_only_these_names(*SAVED[training.remat])
        x = lax.scan(jax.checkpoint(layer, policy=policy), x, params["layers"])[0]
        logits = gemm(norm(x), params["head"], column).astype(jnp.float32)
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(ids, model.vocabulary)).sum()

    def step(state, ids):
        params, mean, square = state

        def add(total, ids):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(params, ids)), None

        if training.microbatches == 1:
            grads = jax.grad(loss)(params, ids[0])
        else:
            grads = lax.scan(add, jax.tree.map(jnp.zeros_like, params), ids)[0]
        scale = lax.rsqrt(sum(jnp.square(g).sum() for g in jax.tree.leaves(grads)))
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * scale * g, mean, grads)
        square = jax.tree.map(lambda s, g: 0.9 * s + 0.1 * (scale * g) ** 2, square, grads)
        return (
            jax.tree.map(lambda p, m, s: p - m * lax.rsqrt(s), params, mean, square),
            mean,
            square,
        )

    state = (params,) * 3
    ids = abstract((training.microbatches, *training.tokens), mesh, P(None, column.x[0]), "int32")
    shardings = jax.tree.map(lambda a: a.sharding, state)
    return jax.jit(step, out_shardings=shardings, donate_argnums=0).lower(state, ids)
