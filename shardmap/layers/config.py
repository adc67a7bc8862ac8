"""What the Flax layers are made of: their options, their parameters and their call."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ..comm import meshes
from ..fsdp_gemm import gemm
from ..fused_mlp import mlp
from ..kernels.activations import Activation, ActivationLike, hashable
from ..ops.mlp_arrays import MlpArrays
from ..ops.options import Options
from ..sharding.layouts import Layout, entry_axes, flat, only, without
from ..specs import GemmSpecs, MlpSpecs
from .draws import Initializer, KeepMask, Parameter, draw_sharded
from .norm import rms_norm

type Features = int | Sequence[int]
type Parameters = Mapping[str, Mapping[str, Array]]  # By submodule, then by name.

# MaxText's names.
NORM, SCALE, LORA_A, LORA_B = "mlp_layer_norm", "kernel_scale", "kernel_lora_a", "kernel_lora_b"
LECUN_NORMAL: Initializer = jax.nn.initializers.lecun_normal()
ZEROS: Initializer = jax.nn.initializers.zeros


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

    def _dense(
        self,
        ins: tuple[int, ...],
        outs: tuple[int, ...],
        layout: Layout,
        bias: Layout,
        copies: int = 1,
    ) -> dict[str, Parameter]:
        # Initialisers see a plain matrix, so fan-in and fan-out are those of one product.
        width = math.prod(outs) // copies
        create = functools.partial(Parameter, dtype=self.param_dtype, copies=copies)
        found = {
            "kernel": create(ins + outs, layout, self.kernel_init, drawn=(math.prod(ins), width))
        }
        if self.use_bias:
            found["bias"] = create(outs, bias, self.bias_init, drawn=(width,))
        return found


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MlpConfig(LayerConfig):
    specs: MlpSpecs | None = None
    activation: ActivationLike = "silu"
    gated: bool = True
    fused: bool | None = None
    use_pre_norm: bool = False
    epsilon: float = 1e-6
    dropout_rate: float = 0.0
    dropout_broadcast_dims: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.dropout_rate < 1:
            raise ValueError(f"dropout_rate is {self.dropout_rate}. Use a rate from 0 to under 1.")
        Activation.parse(self.activation, gated=self.gated)
        # Flax hashes a layer's options, and configs read from YAML hold lists.
        object.__setattr__(self, "dropout_broadcast_dims", tuple(self.dropout_broadcast_dims))
        object.__setattr__(self, "activation", hashable(self.activation))
        if self.fused is None:
            fused = not self.gated or fused_in(self.specs, meshes.find_mesh(self.mesh))
            object.__setattr__(self, "fused", fused)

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
        found = {name: self._dense((d,), outs, wi, wi[1:], len(outs)) for name in self.wi_names}
        found["wo"] = self._dense((f,), (d,), wo, ((),))
        if self.use_pre_norm:
            ones = jax.nn.initializers.ones
            found[NORM] = {"scale": Parameter((d,), ((),), ones, self.param_dtype, (d,))}
        return found

    def apply(
        self,
        parameters: Parameters,
        x: Array,
        specs: MlpSpecs | None,
        hidden_mask: Array | None,
        dropout_key: Array | None,
    ) -> Array:
        def first(name: str) -> Any:
            found = tuple(parameters[module][name] for module in self.wi_names)
            return found if len(found) == 2 else found[0]

        specs = self.specs if specs is None else specs
        wi, wo, bo = first("kernel"), parameters["wo"]["kernel"], parameters["wo"].get("bias")
        keep = 1 - self.dropout_rate
        if self.use_pre_norm or dropout_key is not None:
            arrays = MlpArrays.parse(x, wi, wo, None, None, hidden_mask)
            mesh = meshes.find_mesh(self.mesh, arrays)
            plan = arrays.plan(
                meshes.resolve_specs(specs, MlpSpecs, mesh, arrays), meshes.sizes_of(mesh)
            )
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
            bi=first("bias") if self.use_bias else None,
            bo=bo,
            hidden_mask=hidden_mask,
            **self._call_options(),
        )
        return y if dropout_key is None else (y.astype(jnp.float32) / keep).astype(y.dtype)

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
class GemmConfig(LayerConfig):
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
        return gemm(
            x,
            parameters["kernel"],
            self.specs if specs is None else specs,
            bias=parameters.get("bias"),
            contract=contract,
            **self._call_options(),
        )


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
