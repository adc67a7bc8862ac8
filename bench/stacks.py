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
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardmap
from shardmap.tuning.workloads import Shape

type Layer = Callable[[Array, Array, Array], Array]

SPECS = shardmap.MlpSpecs.from_axes(fsdp="fsdp")


@dataclasses.dataclass(frozen=True)
class Stack:
    devices: Sequence[Any]
    shape: Shape
    layers: int

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("fsdp",))

    def plain(self, x: Array, wi: Array, wo: Array) -> Array:
        def by_batch(array: Array) -> Array:
            return lax.with_sharding_constraint(array, NamedSharding(self.mesh, P("fsdp")))

        both = checkpoint_name(by_batch(jnp.einsum("bsd,dgf->bsgf", x, wi)), "mlpwi")
        return by_batch(by_batch(jax.nn.silu(both[:, :, 0]) * both[:, :, 1]) @ wo)

    def contenders(self, backend: str) -> dict[str, Layer]:
        mlpwi = jax.checkpoint_policies.save_only_these_names("mlpwi")
        ours = functools.partial(shardmap.mlp, specs=SPECS, mesh=self.mesh, backend=backend)
        return {
            "plain JAX, no remat": self.plain,
            "plain JAX, saving mlpwi": jax.checkpoint(self.plain, policy=mlpwi),
            "plain JAX, full remat": jax.checkpoint(self.plain),
            "save='preact'": ours,
            "save='preact', chunks=8": functools.partial(ours, chunks=8),
            "save='nothing'": functools.partial(ours, save="nothing"),
            "save='nothing', chunks=8": functools.partial(ours, save="nothing", chunks=8),
        }

    def compile(self, layer: Layer, unrolled: bool) -> Any:
        """The gradient of a loss with respect to x and every weight."""
        (t, d, f), count = self.shape, self.layers

        def loss(x: Array, weights: Any) -> Array:
            def step(x: Array, pair: Any) -> tuple[Array, None]:
                return x + layer(x, *pair), None

            if unrolled:
                for pair in weights:
                    x, _ = step(x, pair)
            else:
                x, _ = lax.scan(step, x, weights)
            return jnp.square(x.astype(jnp.float32)).mean()

        def abstract(shape: tuple[int, ...], spec: P, stacked: bool = False) -> Any:
            shape, spec = ((count, *shape), P(None, *spec)) if stacked else (shape, spec)
            return jax.ShapeDtypeStruct(
                shape, jnp.bfloat16, sharding=NamedSharding(self.mesh, spec)
            )

        pair = abstract((d, 2, f), SPECS.wi, not unrolled), abstract((f, d), SPECS.wo, not unrolled)
        args = abstract((self.mesh.size, t, d), SPECS.x), [pair] * count if unrolled else pair
        shardings = jax.tree.map(lambda arg: arg.sharding, args)
        return jax.jit(jax.grad(loss, (0, 1)), out_shardings=shardings).lower(*args).compile()

    def temporary_bytes(self, layer: Layer, unrolled: bool) -> int:
        return int(self.compile(layer, unrolled).memory_analysis().temp_size_in_bytes)
