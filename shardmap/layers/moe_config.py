"""What the Flax layers of experts are made of: their options, their parameters and their call."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ..arguments.options import MoeOptions, Transport
from ..arguments.padding import fill_padding, parse_mask
from ..comm import meshes
from ..expert_mlp import MoeStats, moe
from ..fsdp_gemm import gemm
from ..kernels.activations import Activation, ActivationLike, hashable
from ..quant.recipes import Quant
from ..router import BiasOn, GroupScore, Score, load_balance_loss, route
from ..sharding.layouts import Layout
from ..specs import GemmSpecs, MlpSpecs, MoeSpecs, SpecError
from . import initializers
from .base import (
    LORA_A,
    LORA_B,
    SCALE,
    GatedConfig,
    Modules,
    Shape,
    adapter_of,
    is_adapter,
    options_of,
    size,
)
from .draws import Parameter

ROUTER, SHARED, SHARED_GATE = "gate", "shared_experts", "shared_expert_gate"  # MaxText's names.
# Experts' parameters are bare arrays: what an MLP has as `wo/bias` is `wo_bias`.
SUFFIXES = {"kernel": "", SCALE: "_scale", "bias": "_bias", LORA_A: "_lora_a", LORA_B: "_lora_b"}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MoeConfig(GatedConfig):
    k: int
    specs: MoeSpecs | None = None
    shared_features: int = 0
    shared_activation: ActivationLike | None = None
    use_shared_gate: bool = False
    score: Score = "softmax"
    renormalize: bool = True
    use_router_bias: bool = False
    use_selection_bias: bool = False
    bias_on: BiasOn = "scores"
    groups: int = 1
    top_groups: int | None = None
    group_score: GroupScore = "top2"
    scale: float = 1.0
    router_dtype: DTypeLike = jnp.float32
    transport: Transport = "auto"
    capacity_factor: float | None = None
    buffer_factor: float | None = None
    node_size: int | None = None
    weight_inputs: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shared_features:
            size("shared_features", self.shared_features)
        elif self.use_shared_gate or self.shared_activation is not None:
            option = "use_shared_gate" if self.use_shared_gate else "shared_activation"
            raise ValueError(
                f"{option} is set, but there is no shared expert. Pass shared_features."
            )
        if self.shared_activation is not None:
            Activation.parse(self.shared_activation, gated=self.gated)
            object.__setattr__(self, "shared_activation", hashable(self.shared_activation))
        if self.fused is None:
            object.__setattr__(self, "fused", experts_fused_in(self.specs))
        if self.lora_targets is not None:
            shared = [f"{SHARED}/{name}" for name in self.projections if self.shared_features]
            gates = (ROUTER, SHARED_GATE) if self.use_shared_gate else (ROUTER,)
            targets = self._targets(self.lora_targets, (*self.projections, *shared, *gates))
            object.__setattr__(self, "lora_targets", targets)

    def gates(self, d: int, e: int) -> dict[str, dict[str, Parameter]]:
        """The parameters of the router, and of any gate on the shared expert."""
        d, e = size("in_features", d), size("num_experts", e)
        jax.eval_shape(self._route, jax.ShapeDtypeStruct((e,), jnp.float32), None, None)
        found = {ROUTER: self._gate(ROUTER, d, e)}
        if self.use_selection_bias:
            found[ROUTER]["bias"] = Parameter((e,), ((),), initializers.ZEROS, jnp.float32, (e,))
        if self.use_router_bias:
            found[ROUTER]["logit_bias"] = Parameter(
                (e,), ((),), self.bias_init, self.wide_dtype, (e,)
            )
        if self.use_shared_gate:
            found[SHARED_GATE] = self._gate(SHARED_GATE, d, 1)
        return found

    def _gate(self, name: str, d: int, n: int) -> dict[str, Parameter]:
        """Replicated, and with no scales. It has an adapter only if `lora_targets` names it."""
        plain = dataclasses.replace(self, param_dtype=self.wide_dtype, use_bias=False)
        adapted = name in (self.lora_targets or ())
        return plain._projection((d,), (n,), ((), ()), ((),), adapted=adapted)

    def parameters(self, d: int, f: int, e: int) -> dict[str, Parameter]:
        """The routed experts': those of an MLP, `e` times over."""
        f, mesh = size("hidden_features", f), meshes.find_mesh(self.mesh)
        wi = experts_layout(self.specs, "wi", (e, d, *self._wi_outputs(f)), mesh)
        wo = experts_layout(self.specs, "wo", (e, f, d), mesh)
        modules = self._mlp_parameters(d, f, wi[1:], wo[1:])

        def stacked(name: str, leaf: str) -> Parameter:
            one, experts = modules[name][leaf], (wo if name == "wo" else wi)[0]
            if leaf == SCALE and not self._is_mxfp4:
                experts = ()
            shape, layout = (e, *one.shape), (experts, *one.layout)
            if self._is_side_by_side(name, leaf):
                shape, layout = (*shape[:-2], 2 * shape[-1]), layout[:-1]
            return dataclasses.replace(one, shape=shape, layout=layout, experts=True)

        # This order decides which random key each is drawn with.
        return {
            name + SUFFIXES[leaf]: stacked(name, leaf)
            for leaves in (["kernel"], [SCALE], ["bias"], [LORA_A, LORA_B])
            for name, module in modules.items()
            for leaf in leaves
            if leaf in module
        }

    def _is_side_by_side(self, name: str, leaf: str) -> bool:
        """Whether it is stored as `[..., 2F]`, and used as `[..., 2, F]`."""
        return self.gated and name == "wi" and not is_adapter(leaf)

    def _module(self, experts: Mapping[str, Array], name: str) -> dict[str, Array]:
        """One projection of the routed experts, as an MLP holds it."""
        found = {
            leaf: experts[name + end] for leaf, end in SUFFIXES.items() if name + end in experts
        }
        return {
            leaf: x.reshape(*x.shape[:-1], 2, -1) if self._is_side_by_side(name, leaf) else x
            for leaf, x in found.items()
        }

    @property
    def shared_options(self) -> dict[str, Any]:
        """Those of the `Mlp` that every token goes through."""
        targets = [name for name in self.projections if self._is_adapted(f"{SHARED}/{name}")]
        return options_of(GatedConfig, self) | {
            "lora_targets": tuple(targets) if self.lora_rank else None,
            "specs": shared_specs(self.specs, self._has_pair_axis),
            "activation": self.shared_activation or self.activation,
        }

    def apply(
        self,
        gates: Modules,
        experts: Mapping[str, Array],
        shared: Callable[..., Array] | None,
        x: Array,
        specs: MoeSpecs | None,
        mask: ArrayLike | None,
        with_stats: bool,
    ) -> Array | tuple[Array, MoeStats]:
        """The layer's call. `shared` is that of its shared expert."""
        specs, real = specs or self.specs, parse_mask(mask, "x", x.shape)
        x, experts = fill_padding(x, real), self._frozen(experts)
        gates = {name: self._frozen(gate) for name, gate in gates.items()}
        logits = self._logits(x, gates[ROUTER], specs)
        ids, weights = self._route(logits, gates[ROUTER].get("bias"), real)
        arguments = self._arguments(
            {name: self._module(experts, name) for name in self.projections}
        )
        arguments |= options_of(MoeOptions, self, with_stats=with_stats)
        found = moe(x, expert_ids=ids, expert_weights=weights, specs=specs, **arguments)
        y, stats = found if with_stats else (found, None)
        if shared is not None:
            # A bias would give padding a hidden value, which an 8-bit scale would see.
            hidden_mask = None if real is None else real[..., None]
            dense = shared_specs(specs, self._has_pair_axis, x.ndim)
            more = shared(x, specs=dense, hidden_mask=hidden_mask)
            if self.use_shared_gate:
                gate = jax.nn.sigmoid(self._logits(x, gates[SHARED_GATE], specs))
                more = (gate * more).astype(more.dtype)
            y += more
        y = fill_padding(y, real)
        if stats is None:
            return y
        return y, stats._replace(load_balance_loss=load_balance_loss(logits, ids, score=self.score))

    def _logits(self, x: Array, gate: Mapping[str, Array], specs: MoeSpecs | None) -> Array:
        """On XLA, and never in 8 bits: so narrow a matmul has nothing to gain."""
        router_specs = None
        if specs is not None:
            *tokens, d = specs.x.partitions + (None,) * (x.ndim - len(specs.x))
            router_specs = GemmSpecs(specs.x, jax.P(d), jax.P(*tokens))
        return gemm(
            x,
            gate["kernel"],
            router_specs,
            bias=gate.get("logit_bias"),
            lora=adapter_of(gate),
            lora_scale=self._lora_scale,
            mesh=self.mesh,
            dtype=self.router_dtype,
            precision=self.precision,
            backend="xla",
            overlap=False,
            quant=Quant(),
            indivisible=self.indivisible,
        )

    def _route(self, logits: Array, bias: Array | None, mask: Array | None) -> tuple[Array, Array]:
        return route(
            logits,
            self.k,
            score=self.score,
            renormalize=self.renormalize,
            bias=bias,
            bias_on=self.bias_on,
            groups=self.groups,
            top_groups=self.top_groups,
            group_score=self.group_score,
            scale=self.scale,
            mask=mask,
        )


def shared_specs(specs: MoeSpecs | None, fused: bool, ndim: int = 2) -> MlpSpecs | None:
    """Those of the shared expert, for tokens of this rank."""
    return specs.dense(max(ndim, len(specs.x)), fused=fused) if specs else None


def experts_fused_in(specs: MoeSpecs | None) -> bool:
    """Whether `specs.wi` is for `[E, D, 2, F]`."""
    return isinstance(specs, MoeSpecs) and len(specs.wi) == 4


def experts_layout(specs: MoeSpecs | None, name: str, shape: Shape, mesh: meshes.AnyMesh) -> Layout:
    """That of `wi` or `wo`. In an `[E, D, 2, F]`, the last two axes are never sharded."""
    layout = meshes.stored_layout(specs, MoeSpecs, name, shape, mesh)
    if specs and len(shape) == 4 and any(layout[2:]):
        raise SpecError(
            f"specs.wi={specs.wi} shards F or the gate/up axis, but fused=True stores wi as "
            "[E, D, 2F], where that would part each gate from its up. Pass fused=False, or "
            "MoeSpecs with fused=True that leave F unsharded."
        )
    return layout
