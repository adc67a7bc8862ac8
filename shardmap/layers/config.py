"""What the Flax layers are made of: their options, their parameters and their call."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..comm import meshes
from ..fsdp_gemm import gemm
from ..fused_mlp import mlp
from ..kernels.activations import Activation, ActivationLike, hashable
from ..ops.mlp_arrays import MlpArrays
from ..ops.options import Options
from ..sharding.layouts import Layout, entry_axes, flat, only, whole_where_indivisible, without
from ..specs import GemmSpecs, MlpSpecs
from .draws import Initializer, KeepMask, Parameter, draw_sharded
from .norm import rms_norm
from .scales import FIRST_SCALE, blocks, in_fp8, scale_side, with_scale

type Features = int | Sequence[int]
type Parameters = Mapping[str, Mapping[str, Array]]  # By submodule, then by name.

# MaxText's names.
NORM, SCALE, LORA_A, LORA_B = "mlp_layer_norm", "kernel_scale", "kernel_lora_a", "kernel_lora_b"
LECUN_NORMAL: Initializer = jax.nn.initializers.lecun_normal()
ZEROS: Initializer = jax.nn.initializers.zeros
_FIRST_SCALE: Initializer = jax.nn.initializers.constant(FIRST_SCALE)
_LORA_A: Initializer = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PEFT's.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LayerConfig(Options):
    """The options that every layer has, beside those that it passes to its function."""

    use_bias: bool = False
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = LECUN_NORMAL
    bias_init: Initializer = ZEROS
    mesh: meshes.AnyMesh | None = None

    def without_initializers(self) -> Self:
        """What a layer keeps. Two layers with initialisers of their own then have one structure."""
        return dataclasses.replace(self, kernel_init=None, bias_init=None)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        """Only the options that were given."""
        given = (
            f"{field.name}={value!r}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) is not None and value != field.default
        )
        return f"{type(self).__name__}({', '.join(given)})"

    def _call_options(self) -> dict[str, Any]:
        return vars(Options.among(vars(self))) | {"mesh": self.mesh}

    def _layout(self, specs: Any, kind: type, name: str, shape: tuple[int, ...]) -> Layout:
        return meshes.stored_layout(specs, kind, name, shape, meshes.find_mesh(self.mesh))

    @property
    def wide_dtype(self) -> DTypeLike:
        """The type of all parameters but the kernels."""
        return jnp.float32 if in_fp8(self.param_dtype) else self.param_dtype

    def _scale(self, shape: tuple[int, ...]) -> Parameter:
        return Parameter(shape, ((),) * len(shape), _FIRST_SCALE, jnp.float32, shape)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class DenseConfig(LayerConfig):
    """A layer of plain projections, which may have LoRA adapters."""

    lora_rank: int = 0
    lora_alpha: float | None = None

    def __post_init__(self) -> None:
        rank, alpha = self.lora_rank, self.lora_alpha
        if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 0:
            raise ValueError(f"lora_rank is {rank!r}. Pass a whole number, or 0 for no adapters.")
        is_positive = isinstance(alpha, numbers.Real) and 0 < alpha < math.inf
        if alpha is not None and not (rank and is_positive):
            raise ValueError(
                f"lora_alpha is {alpha!r} and lora_rank is {rank}. Pass a number over 0 beside a "
                "rank, or leave it out."
            )

    def _dense(
        self,
        ins: tuple[int, ...],
        outs: tuple[int, ...],
        layout: Layout,
        bias: Layout,
        copies: int = 1,
        adapted: bool = True,
    ) -> dict[str, Parameter]:
        """With `copies`, `outs` is `(2, F)`, and gate and up each have an adapter and scales."""
        # Initialisers see a plain matrix, so fan-in and fan-out are those of one product.
        height, width, rank = math.prod(ins), math.prod(outs) // copies, int(self.lora_rank)
        pair = outs[:1] if copies > 1 else ()

        def create(shape: Any, layout: Layout, init: Initializer, *drawn: int) -> Parameter:
            return Parameter(shape, layout, init, self.wide_dtype, drawn, copies)

        kernel = create(ins + outs, layout, self.kernel_init, height, width)
        found = {"kernel": dataclasses.replace(kernel, dtype=self.param_dtype)}
        if self.use_bias:
            found["bias"] = create(outs, bias, self.bias_init, width)
        if in_fp8(self.param_dtype):
            columns = (*pair, blocks(width)) if pair else scale_side(outs)
            found[SCALE] = self._scale(scale_side(ins) + columns)
        if rank and adapted:
            of_a = (*layout[: len(ins) + len(pair)], ())
            found[LORA_A] = create((*ins, *pair, rank), of_a, _LORA_A, height, rank)
            found[LORA_B] = create((rank, *outs), ((), *layout[len(ins) :]), ZEROS, rank, width)
        return found

    def _frozen(self, parameters: Mapping[str, Array]) -> dict[str, Array]:
        """With a rank, only the adapters are differentiated."""
        return {
            name: lax.stop_gradient(x) if self.lora_rank and name not in (LORA_A, LORA_B) else x
            for name, x in parameters.items()
        }

    def _lora_options(self, lora: Any) -> dict[str, Any]:
        if not self.lora_rank:
            return {}
        return {"lora": lora, "lora_scale": (self.lora_alpha or self.lora_rank) / self.lora_rank}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MlpConfig(DenseConfig):
    specs: MlpSpecs | None = None
    activation: ActivationLike = "silu"
    gated: bool = True
    fused: bool | None = None
    use_pre_norm: bool = False
    epsilon: float = 1e-6
    dropout_rate: float = 0.0
    dropout_broadcast_dims: Sequence[int] = ()
    lora_targets: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.dropout_rate < 1:
            raise ValueError(f"dropout_rate is {self.dropout_rate}. Use a rate from 0 to under 1.")
        Activation.parse(self.activation, gated=self.gated)
        # Flax hashes a layer's options, and configs read from YAML hold lists.
        object.__setattr__(self, "dropout_broadcast_dims", tuple(self.dropout_broadcast_dims))
        object.__setattr__(self, "activation", hashable(self.activation))
        if self.fused is None:
            fused = not self.gated or fused_in(self.specs, meshes.find_mesh(self.mesh))
            object.__setattr__(self, "fused", fused)
        if self.lora_targets is not None:
            object.__setattr__(self, "lora_targets", self._checked_targets(self.lora_targets))

    def _checked_targets(self, given: Sequence[str]) -> tuple[str, ...]:
        """As the layer's own projections. `"wi"` and both of its halves mean the same."""
        names, halves = {given} if isinstance(given, str) else set(given), {"wi_0", "wi_1"}
        if self.gated and ("wi" in names or halves <= names):
            names = names - halves - {"wi"} | set(self.wi_names)
        if not (self.lora_rank and names and names <= set(self.projections)):
            raise ValueError(
                f"lora_targets is {given!r} and lora_rank is {self.lora_rank}. Pass a rank, and "
                f"some of {', '.join(self.projections)}. For gate or up alone, pass fused=False."
            )
        return tuple(sorted(names))

    @property
    def wi_names(self) -> tuple[str, ...]:
        return ("wi_0", "wi_1") if self.gated and not self.fused else ("wi",)

    @property
    def projections(self) -> tuple[str, ...]:
        return (*self.wi_names, "wo")

    def parameters(self, d: int, f: int) -> dict[str, dict[str, Parameter]]:
        (d,), (f,) = sizes("in_features", [d]), sizes("hidden_features", [f])
        outs = (2, f) if self.gated and self.fused else (f,)
        wi = self._layout(self.specs, MlpSpecs, "wi", (d, *outs))
        wo = self._layout(self.specs, MlpSpecs, "wo", (f, d))
        targets = self.lora_targets or self.projections
        found = {
            name: self._dense((d,), outs, wi, wi[1:], len(outs), name in targets)
            for name in self.wi_names
        }
        found["wo"] = self._dense((f,), (d,), wo, ((),), 1, "wo" in targets)
        if self.use_pre_norm:
            ones = jax.nn.initializers.ones
            found[NORM] = {"scale": Parameter((d,), ((),), ones, self.wide_dtype, (d,))}
        return found

    def apply(
        self,
        parameters: Parameters,
        x: Array,
        specs: MlpSpecs | None,
        hidden_mask: Array | None,
        dropout_key: Array | None,
    ) -> Array:
        parameters = {name: self._frozen(module) for name, module in parameters.items()}

        def first(read: Callable[[Mapping[str, Array]], Any]) -> Any:
            found = tuple(read(parameters[name]) for name in self.wi_names)
            return found if len(found) == 2 else found[0]

        specs = self.specs if specs is None else specs
        wi, wo, bo = first(_kernel), _kernel(parameters["wo"]), parameters["wo"].get("bias")
        keep = 1 - self.dropout_rate
        if self.use_pre_norm or dropout_key is not None:
            arrays = MlpArrays.parse(x, wi, wo, None, None, hidden_mask)
            mesh = meshes.find_mesh(self.mesh, arrays)
            used, axes = meshes.resolve_specs(specs, MlpSpecs, mesh, arrays), meshes.sizes_of(mesh)
            if self.indivisible == "replicate":
                used = whole_where_indivisible(used, x.shape[:-1], axes)
            plan = arrays.plan(used, axes)
            if self.use_pre_norm:
                x = rms_norm(arrays.x, parameters[NORM]["scale"], self.epsilon, plan.x.stored, mesh)
            if dropout_key is not None:
                kept = draw_sharded(
                    self._keep_mask((*x.shape[:-1], len(wo)), plan.hidden), dropout_key, mesh
                )
                mask = arrays.mask
                hidden_mask = kept if mask is None else kept.astype(mask.dtype) * mask
                # The mask stays boolean, one byte a value, and 1 / keep is applied to the output.
                bo = None if bo is None else bo * keep
        y = mlp(
            x,
            wi,
            wo,
            specs,
            activation=self.activation,
            bi=first(lambda module: module["bias"]) if self.use_bias else None,
            bo=bo,
            hidden_mask=hidden_mask,
            **self._lora_options(self._adapters(parameters)),
            **self._call_options(),
        )
        return y if dropout_key is None else (y.astype(jnp.float32) / keep).astype(y.dtype)

    def _adapters(self, parameters: Parameters) -> dict[str, tuple[Array, Array]]:
        found = {name: (p[LORA_A], p[LORA_B]) for name, p in parameters.items() if LORA_A in p}
        if self.gated and "wi" in found:
            a, b = found.pop("wi")
            found |= {f"wi_{i}": (a[:, i], b[:, i]) for i in (0, 1)}
        return found

    def _keep_mask(self, shape: tuple[int, ...], layout: Layout) -> KeepMask:
        rank = len(shape)
        if not all(-rank <= dim < rank for dim in self.dropout_broadcast_dims):
            raise ValueError(
                f"dropout_broadcast_dims is {self.dropout_broadcast_dims}, but the hidden value "
                f"has rank {rank}. Use dimensions from {-rank} to {rank - 1}."
            )
        shared = {dim % rank for dim in self.dropout_broadcast_dims}
        return KeepMask(
            tuple(1 if dim in shared else size for dim, size in enumerate(shape)),
            tuple(() if dim in shared else axes for dim, axes in enumerate(layout)),
            1 - self.dropout_rate,
        )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GemmConfig(DenseConfig):
    specs: GemmSpecs | None = None

    def parameters(self, in_features: Features, out_features: Features) -> dict[str, Parameter]:
        ins, outs = sizes("in_features", in_features), sizes("out_features", out_features)
        w = self._layout(self.specs, GemmSpecs, "w", ins + outs)
        # The bias keeps those axes of the kernel's features that split the output's too.
        kept: tuple[str, ...] = ()
        if self.specs is not None:
            x, out = (list(map(entry_axes, s.partitions)) for s in (self.specs.x, self.specs.out))
            kept = without(flat(out), flat(map(only, x, out)))
        return self._dense(ins, outs, w, tuple(only(axes, kept) for axes in w[len(ins) :]))

    def apply(
        self, parameters: Mapping[str, Array], x: Array, contract: int, specs: GemmSpecs | None
    ) -> Array:
        parameters = self._frozen(parameters)
        return gemm(
            x,
            _kernel(parameters),
            self.specs if specs is None else specs,
            bias=parameters.get("bias"),
            contract=contract,
            **self._lora_options((parameters.get(LORA_A), parameters.get(LORA_B))),
            **self._call_options(),
        )


def _kernel(module: Mapping[str, Array]) -> Any:
    return with_scale(module["kernel"], module.get(SCALE))


def fused_in(specs: MlpSpecs | None, mesh: meshes.AnyMesh) -> bool:
    """Whether a gated MLP's `specs.wi` is for `[D, 2, F]`, and not for a pair of `[D, F]`."""
    if not isinstance(specs, MlpSpecs) or len(specs.wi) != 2:
        return True
    if specs.on(mesh).wi.partitions[1] is not None:
        return False
    warnings.warn(
        f"specs.wi={specs.wi} fits both a pair of [D, F] and, padded, one [D, 2, F], which is "
        "taken. Pass fused=False or fused=True, so that the parameters are the same on any mesh.",
        stacklevel=2,
    )
    return True


def sizes(name: str, features: Any) -> tuple[int, ...]:
    found = tuple(features) if isinstance(features, Sequence) else (features,)
    if not found or not all(hasattr(size, "__index__") and size > 0 for size in found):
        raise ValueError(f"{name} is {found}. Use whole numbers from 1 up.")
    return tuple(map(int, found))


def configure[C](kind: type[C], layer: str, options: Mapping[str, Any]) -> C:
    known = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in options:
        if name not in known:
            raise TypeError(f"{layer} has no option {name!r}. Its options are {', '.join(known)}.")
    return kind(**options)
