"""A stack of residual MLPs under FSDP, in plain JAX and on shardmap, to compare their memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardmap
from shardmap.tuning.workloads import Shape

from .common import overlap_flags

type Layer = Callable[[Array, Array, Array], Array]

SPECS = shardmap.MlpSpecs.from_axes(fsdp="fsdp")


@dataclasses.dataclass(frozen=True)
class Stack:
    mesh: Mesh | AbstractMesh  # With one axis, "fsdp".
    shape: Shape
    layers: int

    @classmethod
    def on(cls, devices: Sequence[jax.Device], shape: Shape, layers: int) -> "Stack":
        return cls(Mesh(np.array(devices), ("fsdp",)), shape, layers)

    def plain(self, x: Array, wi: Array, wo: Array) -> Array:
        def by_batch(array: Array) -> Array:
            return lax.with_sharding_constraint(array, NamedSharding(self.mesh, P("fsdp")))

        both = checkpoint_name(by_batch(jnp.einsum("bsd,dgf->bsgf", x, wi)), "mlpwi")
        return by_batch(by_batch(jax.nn.silu(both[:, :, 0]) * both[:, :, 1]) @ wo)

    def chunked(self, x: Array, wi: Array, wo: Array) -> Array:
        """The least that plain JAX needs: eight pieces of each sequence, each under full remat."""
        pieces = x.reshape(len(x), 8, -1, x.shape[-1]).swapaxes(0, 1)
        y = lax.map(jax.checkpoint(lambda piece: self.plain(piece, wi, wo)), pieces)
        return y.swapaxes(0, 1).reshape(x.shape)

    def contenders(self, backend: str) -> dict[str, Layer]:
        mlpwi = jax.checkpoint_policies.save_only_these_names("mlpwi")
        ours = functools.partial(shardmap.mlp, specs=SPECS, mesh=self.mesh, backend=backend)
        return {
            "plain JAX, no remat": self.plain,
            "plain JAX, saving mlpwi": jax.checkpoint(self.plain, policy=mlpwi),
            "plain JAX, full remat": jax.checkpoint(self.plain),
            "plain JAX, full remat, 8 chunks by hand": self.chunked,
            "save='preact'": ours,
            "save='preact', chunks=8": functools.partial(ours, chunks=8),
            "save='nothing'": functools.partial(ours, save="nothing"),
            "save='nothing', chunks=8": functools.partial(ours, save="nothing", chunks=8),
        }

    def lower(
        self, layer: Layer, unrolled: bool, platform: str | None = None
    ) -> jax.stages.Lowered:
        """The gradient of a loss with respect to x and every weight."""
        (t, d, f), count = self.shape, self.layers

        def loss(x: Array, weights: Any) -> Array:
            def step(x: Array, pair: Sequence[Array]) -> tuple[Array, None]:
                return x + layer(x, *pair), None

            if unrolled:
                for pair in weights:
                    x, _ = step(x, pair)
            else:
                x, _ = lax.scan(step, x, weights)
            return jnp.square(x.astype(jnp.float32)).mean()

        def abstract(shape: tuple[int, ...], spec: P, stack: bool = False) -> jax.ShapeDtypeStruct:
            shape, spec = ((count, *shape), P(None, *spec)) if stack else (shape, spec)
            return jax.ShapeDtypeStruct(shape, "bfloat16", sharding=NamedSharding(self.mesh, spec))

        pair = abstract((d, 2, f), SPECS.wi, not unrolled), abstract((f, d), SPECS.wo, not unrolled)
        args = abstract((self.mesh.size, t, d), SPECS.x), [pair] * count if unrolled else pair
        shardings = jax.tree.map(lambda arg: arg.sharding, args)
        traced = jax.jit(jax.grad(loss, (0, 1)), out_shardings=shardings).trace(*args)
        return traced.lower(lowering_platforms=(platform,) if platform else None)

    def temporary_bytes(self, layer: Layer, unrolled: bool) -> int:
        flags = overlap_flags(self.mesh.abstract_mesh.abstract_device)
        memory = self.lower(layer, unrolled).compile(flags).memory_analysis()
        assert memory is not None
        return int(memory.temp_size_in_bytes)
