"""What the Flax layers of experts are made of: their options, their parameters and their call."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ..expert_mlp import MoeStats, moe
from ..fsdp_gemm import gemm
from ..kernels.activations import Activation, ActivationLike, hashable
from ..ops.options import Transport
from ..ops.recipes import Quant
from ..router import Score, load_balance_loss, route
from ..specs import GemmSpecs, MlpSpecs, MoeSpecs, SpecError
from .config import ZEROS, LayerConfig, sizes
from .draws import Parameter
from .scales import blocks, in_fp8, with_scale


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MoeConfig(LayerConfig):
    k: int
    specs: MoeSpecs | None = None
    activation: ActivationLike = "silu"
    gated: bool = True
    fused: bool | None = None
    shared_features: int = 0
    score: Score = "softmax"
    renormalize: bool = True
    use_selection_bias: bool = False
    groups: int = 1
    top_groups: int | None = None
    scale: float = 1.0
    router_dtype: DTypeLike = jnp.float32
    transport: Transport = "auto"
    capacity_factor: float | None = None
    weight_inputs: bool = False

    def __post_init__(self) -> None:
        Activation.parse(self.activation, gated=self.gated)
        if self.shared_features:
            sizes("shared_features", [self.shared_features])
        object.__setattr__(self, "activation", hashable(self.activation))
        if self.fused is None:
            object.__setattr__(self, "fused", experts_fused_in(self.specs))

    @property
    def wi_names(self) -> tuple[str, ...]:
        return ("wi_0", "wi_1") if self.gated and not self.fused else ("wi",)

    def router_parameters(self, d: int, e: int) -> dict[str, Parameter]:
        (d,), (e,) = sizes("in_features", [d]), sizes("num_experts", [e])
        jax.eval_shape(self._route, jax.ShapeDtypeStruct((e,), jnp.float32), None)
        found = {"kernel": Parameter((d, e), ((), ()), self.kernel_init, self.wide_dtype, (d, e))}
        if self.use_selection_bias:
            found["bias"] = Parameter((e,), ((),), ZEROS, jnp.float32, (e,))
        return found

    def parameters(self, d: int, f: int, e: int) -> dict[str, Parameter]:
        (f,), copies = sizes("hidden_features", [f]), 2 if self.gated and self.fused else 1
        wi = self._layout(self.specs, MoeSpecs, "wi", (e, d, 2, f) if copies == 2 else (e, d, f))
        wo = self._layout(self.specs, MoeSpecs, "wo", (e, f, d))
        if copies == 2:
            wi = side_by_side(self.specs, wi)
        create = functools.partial(Parameter, dtype=self.param_dtype, experts=True)
        first = create((e, d, copies * f), wi, self.kernel_init, drawn=(d, f), copies=copies)
        found = dict.fromkeys(self.wi_names, first)
        found["wo"] = create((e, f, d), wo, self.kernel_init, drawn=(f, d))
        if in_fp8(self.param_dtype):
            scale = self._scale((e, blocks(d), copies * blocks(f)))
            found |= {f"{name}_scale": scale for name in self.wi_names}
            found["wo_scale"] = self._scale((e, blocks(f), blocks(d)))
        if self.use_bias:
            create = functools.partial(create, dtype=self.wide_dtype)
            bias = create((e, copies * f), wi[::2], self.bias_init, drawn=(f,), copies=copies)
            found |= {f"{name}_bias": bias for name in self.wi_names}
            found["wo_bias"] = create((e, d), (wo[0], ()), self.bias_init, drawn=(d,))
        return found

    def shared_specs(self, specs: MoeSpecs | None, ndim: int) -> MlpSpecs | None:
        specs = specs or self.specs
        fused = self.gated and bool(self.fused)
        return specs.dense(max(ndim, len(specs.x)), fused=fused) if specs else None

    @property
    def shared_options(self) -> dict[str, Any]:
        """Those of the `Mlp` that every token goes through."""
        names = [field.name for field in dataclasses.fields(LayerConfig)]
        options = {name: getattr(self, name) for name in (*names, "activation", "gated", "fused")}
        return options | {"specs": self.shared_specs(None, 2)}

    def apply(
        self,
        router: Mapping[str, Array],
        parameters: Mapping[str, Array],
        x: Array,
        specs: MoeSpecs | None,
        with_stats: bool,
    ) -> tuple[Array, MoeStats | None]:
        def part(name: str) -> Any:
            found = parameters.get(name)
            if found is not None and self.gated and self.fused:
                return found.reshape(*found.shape[:-1], 2, -1)
            return found

        def first(suffix: str) -> Any:
            names = [name + suffix for name in self.wi_names]
            found = tuple(with_scale(part(name), part(f"{name}_scale")) for name in names)
            return found if len(found) == 2 else found[0]

        specs = specs or self.specs
        logits = self._logits(x, router["kernel"], specs)
        ids, weights = self._route(logits, router.get("bias"))
        found = moe(
            x,
            first(""),
            with_scale(parameters["wo"], parameters.get("wo_scale")),
            ids,
            weights,
            specs,
            activation=self.activation,
            bi=first("_bias") if self.use_bias else None,
            bo=parameters.get("wo_bias"),
            transport=self.transport,
            capacity_factor=self.capacity_factor,
            weight_inputs=self.weight_inputs,
            with_stats=with_stats,
            **self._call_options(),
        )
        if not with_stats:
            return found, None
        loss = load_balance_loss(logits, ids, score=self.score)
        return found[0], found[1]._replace(load_balance_loss=loss)

    def _logits(self, x: Array, kernel: Array, specs: MoeSpecs | None) -> Array:
        """On XLA, and never in 8 bits: so narrow a product has nothing to gain."""
        own = None
        if specs is not None:
            entries: list[Any] = [*specs.x.partitions, *[None] * (x.ndim - len(specs.x))]
            *tokens, d = entries
            own = GemmSpecs(specs.x, jax.P(d), jax.P(*tokens))
        options: dict[str, Any] = {"dtype": self.router_dtype, "precision": self.precision}
        options |= {"overlap": False, "quant": Quant(), "indivisible": self.indivisible}
        return gemm(x, kernel, own, mesh=self.mesh, backend="xla", **options)

    def _route(self, logits: Array, bias: Array | None) -> tuple[Array, Array]:
        names = "score", "renormalize", "groups", "top_groups", "scale"
        return route(logits, self.k, bias=bias, **{name: getattr(self, name) for name in names})


def experts_fused_in(specs: MoeSpecs | None) -> bool:
    """Whether `specs.wi` is for `[E, D, 2, F]`."""
    return isinstance(specs, MoeSpecs) and len(specs.wi) == 4


def side_by_side(specs: Any, stacked: Any) -> Any:
    """The layout of a stored `[E, D, 2F]`, from that of the `[E, D, 2, F]` that it is used as."""
    if any(stacked[2:]):
        raise SpecError(
            f"specs.wi={specs.wi} splits F or the gate/up axis, but fused=True stores wi as "
            "[E, D, 2F], where that would part each gate from its up. Pass fused=False, or "
            "MoeSpecs with fused=True that leave F whole."
        )
    return (*stacked[:2], ())
