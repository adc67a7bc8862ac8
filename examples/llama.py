"""A Llama-architecture model in Flax NNX, on shardmap's layers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from tokenizers import Tokenizer

from shardmap import GemmSpecs, MlpSpecs
from shardmap.checkpoints import CheckpointError, HfCheckpoint
from shardmap.checkpoints.hub import Model
from shardmap.nnx import Linear, Mlp


class LayerOptions(TypedDict, total=False):
    """What the model hands on to shardmap's layers."""

    backend: str
    interpret: bool
    dtype: DTypeLike
    quant: str | None
    lora_rank: int


@dataclasses.dataclass(frozen=True)
class Layout:
    """Attention keeps the tokens where they are, so its heads need not divide by any axis.

    Its weights are gathered as in FSDP, and its keys and values over the sequence.
    """

    axes: tuple[str, str]
    mlp: MlpSpecs
    stored: str | tuple[str, ...]  # The axes that shard attention's weights.

    def projection(self, name: str) -> GemmSpecs:
        batch, sequence, _ = self.mlp.x
        tokens = P(batch, sequence)
        if name == "o_proj":
            return GemmSpecs(x=tokens, w=P(None, None, self.stored), out=tokens)
        return GemmSpecs(x=tokens, w=P(self.stored), out=tokens if name == "q_proj" else P(batch))


_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_FSDP = ("fsdp", "expert")
LAYOUTS = {
    "tensor_sequence": Layout(
        ("data", "tensor_sequence"),
        MlpSpecs.from_axes(data="data", tensor_sequence="tensor_sequence"),
        "tensor_sequence",
    ),
    "tuple_fsdp": Layout(_FSDP, MlpSpecs.from_axes(fsdp=_FSDP), _FSDP),
}


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    d: int
    f: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    activation: str = "silu"
    epsilon: float = 1e-5
    rope_theta: float = 1e4
    rope_scaling: tuple[float, ...] = ()  # Llama 3's factor, low, high and original length.
    tied: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_scale: float | None = None

    @classmethod
    def of(
        cls, checkpoint: HfCheckpoint, model_type: str = "llama", layers: int | None = None
    ) -> "Config":
        """With `layers`, that of only the first layers."""
        hf = checkpoint.config
        rope = hf.get("rope_parameters") or hf.get("rope_scaling") or {}
        kind = rope.get("rope_type", rope.get("type", "default"))
        if hf.get("model_type") != model_type or kind not in ("default", "llama3"):
            raise CheckpointError(
                f"config.json has model_type={hf.get('model_type')!r} and {kind!r} RoPE. This "
                "example runs 'llama' models, or with --moe 'granitemoe' ones, with 'default' or "
                "'llama3' RoPE."
            )
        try:
            heads = hf["num_attention_heads"]
            return cls(
                vocabulary=hf["vocab_size"],
                d=hf["hidden_size"],
                f=hf["intermediate_size"],
                layers=min(layers or hf["num_hidden_layers"], hf["num_hidden_layers"]),
                heads=heads,
                kv_heads=hf.get("num_key_value_heads") or heads,
                head_dim=hf.get("head_dim") or hf["hidden_size"] // heads,
                activation=checkpoint.activation,
                epsilon=hf.get("rms_norm_eps", 1e-6),
                rope_theta=rope.get("rope_theta", hf.get("rope_theta", 1e4)),
                rope_scaling=tuple(rope[key] for key in _SCALING) if kind == "llama3" else (),
                tied=hf.get("tie_word_embeddings", False),
                attention_bias=hf.get("attention_bias", False),
                mlp_bias=hf.get("mlp_bias", False),
            )
        except KeyError as error:
            raise CheckpointError(f"config.json lacks {error}. Download it again.") from error

    @property
    def projections(self) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
        """The input and output features of each."""
        d, q, kv = (self.d,), (self.heads, self.head_dim), (self.kv_heads, self.head_dim)
        return {"q_proj": (d, q), "k_proj": (d, kv), "v_proj": (d, kv), "o_proj": (q, d)}


def rotate(x: Array, config: Config) -> Array:
    """Rotary position embedding of `[B, S, N, H]`."""
    rates = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if config.rope_scaling:
        factor, low, high, length = config.rope_scaling
        kept = np.clip((length * rates / (2 * np.pi) - low) / (high - low), 0, 1)
        rates *= kept + (1 - kept) / factor
    angles = jnp.arange(x.shape[1])[:, None, None] * rates.astype(np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return rotated.astype(x.dtype)


class Attention(nnx.Module):
    """Causal, so padding at the end of a sequence needs no mask."""

    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear

    def __init__(
        self, config: Config, layout: Layout, rngs: nnx.Rngs, **options: Unpack[LayerOptions]
    ) -> None:
        self.config = config
        linear = functools.partial(Linear, use_bias=config.attention_bias, rngs=rngs, **options)
        for name, features in config.projections.items():
            setattr(self, name, linear(*features, specs=layout.projection(name)))

    def __call__(self, x: Array) -> Array:
        q, k = rotate(self.q_proj(x), self.config), rotate(self.k_proj(x), self.config)
        scale = self.config.attention_scale
        return self.o_proj(
            jax.nn.dot_product_attention(q, k, self.v_proj(x), scale=scale, is_causal=True)
        )


class Block(nnx.Module):
    def __init__(
        self, config: Config, layout: Layout, rngs: nnx.Rngs, **options: Unpack[LayerOptions]
    ) -> None:
        self.input_layernorm = nnx.RMSNorm(config.d, epsilon=config.epsilon, rngs=rngs)
        self.self_attn = Attention(config, layout, rngs, **options)
        self.mlp = Mlp(
            config.d,
            config.f,
            specs=layout.mlp,
            activation=config.activation,
            use_bias=config.mlp_bias,
            use_pre_norm=True,
            epsilon=config.epsilon,
            rngs=rngs,
            **options,
        )

    def __call__(self, x: Array) -> Array:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(x)


class Decoder(nnx.Module):
    """Embeddings around a stack of blocks. Make it under `jax.set_mesh`, with Auto axes."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        rngs: nnx.Rngs,
        block: Callable[[nnx.Rngs], nnx.Module],
    ) -> None:
        self.layout = layout
        self.embed_tokens = nnx.Embed(config.vocabulary, config.d, rngs=rngs)
        self.norm = nnx.RMSNorm(config.d, epsilon=config.epsilon, rngs=rngs)
        self.lm_head = (
            nnx.data(None) if config.tied else nnx.Embed(config.vocabulary, config.d, rngs=rngs)
        )

        # The blocks are stacked on a leading axis and scanned, so one is compiled for all.
        @nnx.split_rngs(splits=config.layers)
        @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
        def blocks(rngs: nnx.Rngs) -> nnx.Module:
            return block(rngs)

        self.layers = blocks(rngs)

    def embed(self, tokens: Array) -> Array:
        return jax.lax.with_sharding_constraint(self.embed_tokens(tokens), self.layout.mlp.x)

    def logits(self, x: Array) -> Array:
        return (self.lm_head or self.embed_tokens).attend(self.norm(x))


class Llama(Decoder):
    """`options` go to shardmap's layers."""

    def __init__(
        self, config: Config, layout: Layout, rngs: nnx.Rngs, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(config, layout, rngs, lambda rngs: Block(config, layout, rngs, **options))

    def __call__(self, tokens: Array) -> Array:
        """`[B, S]` tokens to `[B, S, vocabulary]` logits."""
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), self.embed(tokens), self.layers)
        return self.logits(x)


def read_decoder(
    checkpoint: HfCheckpoint,
    config: Config,
    layout: Layout,
    after_attention: Callable[[str], dict[str, object]],
) -> dict[str, object]:
    """A `Decoder`'s parameters. `after_attention` reads the rest of the block of a given name."""

    def block(prefix: str) -> dict[str, object]:
        return after_attention(prefix) | {
            "input_layernorm": {"scale": checkpoint.array(f"{prefix}.input_layernorm.weight")},
            "self_attn": {
                name: checkpoint.linear(
                    f"{prefix}.self_attn.{name}", *features, layout.projection(name)
                )
                for name, features in config.projections.items()
            },
        }

    def stack(*arrays: Array) -> Array:
        stacked: Array = jax.device_put(jnp.stack(arrays), P(None, *arrays[0].sharding.spec))  # type: ignore[attr-defined]
        stacked.block_until_ready()
        for array in arrays:  # Otherwise the whole model is held twice.
            array.delete()
        return stacked

    by_row = P(layout.axes) if config.vocabulary % jax.sharding.get_mesh().size == 0 else P()
    parameters = {
        "embed_tokens": {"embedding": checkpoint.array("model.embed_tokens.weight", by_row)},
        "norm": {"scale": checkpoint.array("model.norm.weight")},
        "layers": jax.tree.map(stack, *(block(f"model.layers.{i}") for i in range(config.layers))),
    }
    if not config.tied:
        parameters["lm_head"] = {"embedding": checkpoint.array("lm_head.weight", by_row)}
    return parameters


def load(
    source: str, layout: Layout, layers: int | None = None, **options: Unpack[LayerOptions]
) -> Llama:
    """The model called `source` on the hub or in that folder, in f32, or just its first layers."""
    checkpoint = HfCheckpoint(source, dtype=jnp.float32)
    config = Config.of(checkpoint, layers=layers)

    def mlp(prefix: str) -> dict[str, object]:
        norm = {"scale": checkpoint.array(f"{prefix}.post_attention_layernorm.weight")}
        return {"mlp": checkpoint.mlp(f"{prefix}.mlp", layout.mlp) | {"mlp_layer_norm": norm}}

    model = nnx.eval_shape(lambda: Llama(config, layout, nnx.Rngs(0), **options))
    nnx.update(model, read_decoder(checkpoint, config, layout, mlp))
    return model


def tokenizer_of(source: str) -> Callable[[str], np.ndarray]:
    tokenizer = Tokenizer.from_file(str(Model(source).file("tokenizer.json"))).compile()
    return lambda text: np.array(tokenizer.encode(text).ids, np.int32)
