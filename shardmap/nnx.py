"""Flax NNX layers."""

from collections.abc import Mapping
from typing import Any

from flax import nnx
from jax import Array

from .comm.meshes import AnyMesh
from .layers.config import Features, GemmConfig, MlpConfig, configure, sizes
from .layers.draws import Parameter, draw_sharded
from .layers.moe_config import MoeConfig
from .specs import GemmSpecs, MlpSpecs, MoeSpecs

__all__ = ["Linear", "Mlp", "Moe"]


class _Group(nnx.Module):
    """Parameters under one name, such as `wi/kernel` and `wi/bias`."""

    kernel: nnx.Param[Array]
    bias: nnx.Param[Array] | None

    def __init__(
        self, parameters: Mapping[str, Parameter], mesh: AnyMesh | None, rngs: nnx.Rngs
    ) -> None:
        self._names = tuple(parameters)
        for name, parameter in parameters.items():
            value = draw_sharded(parameter, rngs.params(), mesh)
            metadata: dict[str, Any] = {}
            if any(parameter.layout):
                metadata = {"out_sharding": tuple(parameter.spec), "eager_sharding": False}
            setattr(self, name, nnx.Param(value, **metadata))
        if "kernel" in parameters and "bias" not in parameters:
            self.bias = nnx.data(None)

    def values(self) -> dict[str, Array]:
        return {name: getattr(self, name)[...] for name in self._names}


class Mlp(nnx.Module):
    """`shardmap.mlp` as a layer, with MaxText's parameter tree, created already sharded.

    The parameters are `wi/kernel` and `wo/kernel`, or with `fused=False` `wi_0/kernel` (the gate),
    `wi_1/kernel` and `wo/kernel`. With `use_bias`, each has a `bias` beside it. With
    `use_pre_norm`, there is `mlp_layer_norm/scale`.

    Args:
        in_features: the model width D.
        hidden_features: the hidden width F.
        rngs: its `params` stream draws the parameters, and its `dropout` stream the masks.
        deterministic: turns dropout off. `layer.eval()` and `layer.train()` set it.
        **options: `specs`, `gated`, `fused`, `use_bias`, `use_pre_norm`, `dropout_rate` and
            others, and the keywords of `shardmap.mlp`. docs/layers.md lists them.
    """

    wi: _Group
    wi_0: _Group
    wi_1: _Group
    wo: _Group

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        rngs: nnx.Rngs,
        deterministic: bool = False,
        **options: Any,
    ) -> None:
        self.in_features, self.hidden_features = in_features, hidden_features
        self.config = configure(MlpConfig, "Mlp", options)
        groups = self.config.parameters(in_features, hidden_features)
        self._groups = tuple(groups)
        for name, parameters in groups.items():
            setattr(self, name, _Group(parameters, self.config.mesh, rngs))
        self.deterministic = deterministic
        self.rngs = rngs.dropout.fork() if self.config.dropout_rate else nnx.data(None)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def specs(self) -> MlpSpecs | None:
        return self.config.specs

    def __call__(
        self,
        x: Array,
        *,
        specs: MlpSpecs | None = None,
        hidden_mask: Array | None = None,
        deterministic: bool | None = None,
    ) -> Array:
        """`[..., D]` to `[..., D]`. `specs` overrides the layer's own for this call."""
        parameters = {name: getattr(self, name).values() for name in self._groups}
        off = self.deterministic if deterministic is None else deterministic
        key = None if off or self.rngs is None else self.rngs()
        return self.config.apply(parameters, x, specs, hidden_mask, key)


class Linear(_Group):
    """`shardmap.gemm` as a layer, with a `kernel` and an optional `bias`, created already sharded.

    Args:
        in_features: the contracted size, or a tuple such as `(heads, head_dim)`.
        out_features: the output's size, or a tuple likewise.
        rngs: its `params` stream draws the parameters.
        **options: `specs`, `use_bias`, `param_dtype`, `kernel_init`, `bias_init`, and the
            keywords of `shardmap.gemm`. docs/layers.md lists them.
    """

    def __init__(
        self, in_features: Features, out_features: Features, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        self.in_features = sizes("in_features", in_features)
        self.out_features = sizes("out_features", out_features)
        self.config = configure(GemmConfig, "Linear", options)
        parameters = self.config.parameters(self.in_features, self.out_features)
        super().__init__(parameters, self.config.mesh, rngs)

    @property
    def specs(self) -> GemmSpecs | None:
        return self.config.specs

    def __call__(self, x: Array, *, specs: GemmSpecs | None = None) -> Array:
        """`[..., *in_features]` to `[..., *out_features]`. `specs` overrides the layer's own."""
        return self.config.apply(self.values(), x, len(self.in_features), specs)


class Moe(_Group):
    """A router and `shardmap.moe` as a layer, with MaxText's parameter tree, created sharded.

    The parameters are `gate/kernel`, and the bare arrays `wi_0`, `wi_1` and `wo`. With
    `shared_features`, every token also goes through an `Mlp` named `shared_experts`.

    Args:
        in_features: the model width D.
        hidden_features: one expert's hidden width F.
        num_experts: E.
        k: how many experts a token has.
        rngs: its `params` stream draws the parameters.
        **options: `specs`, and the keywords of `shardmap.route` and `shardmap.moe`, among others.
            docs/experts.md lists them.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        k: int,
        *,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.in_features, self.hidden_features = in_features, hidden_features
        self.num_experts = num_experts
        self.config = config = configure(MoeConfig, "Moe", options | {"k": k})
        self.gate = _Group(config.router_parameters(in_features, num_experts), config.mesh, rngs)
        parameters = config.parameters(in_features, hidden_features, num_experts)
        super().__init__(parameters, config.mesh, rngs)
        self.shared_experts = nnx.data(
            Mlp(in_features, config.shared_features, rngs=rngs, **config.shared_options)
            if config.shared_features
            else None
        )

    @property
    def specs(self) -> MoeSpecs | None:
        return self.config.specs

    def __call__(self, x: Array, *, specs: MoeSpecs | None = None, with_stats: bool = False) -> Any:
        """`[..., D]` to `[..., D]`, and if asked a `MoeStats` with the load-balance loss."""
        y, stats = self.config.apply(self.gate.values(), self.values(), x, specs, with_stats)
        if self.shared_experts is not None:
            y += self.shared_experts(x, specs=self.config.shared_specs(specs, x.ndim))
        return (y, stats) if with_stats else y
