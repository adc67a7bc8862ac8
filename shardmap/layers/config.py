"""What the dense Flax layers are made of: their options, their parameters and their call."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from ..arguments.missing_specs import is_left_to_xla
from ..arguments.mlp import MlpArrays
from ..arguments.options import Options
from ..comm import meshes
from ..fsdp_gemm import gemm
from ..fused_mlp import mlp
from ..sharding.layouts import Layout, entry_axes, flat, only, replicate_where_indivisible, without
from ..specs import GemmSpecs, MlpSpecs
from . import initializers
from .base import (
    Features,
    GatedConfig,
    LayerConfig,
    Modules,
    adapter_of,
    kernel_of,
    options_of,
    size,
    sizes,
)
from .draws import KeepMask, Parameter, draw_sharded
from .norm import rms_norm

NORM = "mlp_layer_norm"  # MaxText's name.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MlpConfig(GatedConfig):
    specs: MlpSpecs | None = None
    use_pre_norm: bool = False
    epsilon: float = 1e-6
    dropout_rate: float = 0.0
    dropout_broadcast_dims: Sequence[int] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.dropout_rate < 1:
            raise ValueError(f"dropout_rate is {self.dropout_rate}. Use a rate from 0 to under 1.")
        # Flax hashes a layer's options, and configs read from YAML hold lists.
        object.__setattr__(self, "dropout_broadcast_dims", tuple(self.dropout_broadcast_dims))
        if self.fused is None:
            fused = not self.gated or fused_in(self.specs, meshes.find_mesh(self.mesh))
            object.__setattr__(self, "fused", fused)
        if self.lora_targets is not None:
            targets = self._targets(self.lora_targets, self.projections)
            object.__setattr__(self, "lora_targets", targets)

    def parameters(self, d: int, f: int) -> dict[str, dict[str, Parameter]]:
        d, f = size("in_features", d), size("hidden_features", f)
        wi = self._layout(self.specs, MlpSpecs, "wi", (d, *self._wi_outputs(f)))
        wo = self._layout(self.specs, MlpSpecs, "wo", (f, d))
        found = self._mlp_parameters(d, f, wi, wo)
        if self.use_pre_norm:
            found[NORM] = {
                "scale": Parameter((d,), ((),), initializers.ONES, self.wide_dtype, (d,))
            }
        return found

    def apply(
        self,
        parameters: Modules,
        x: Array,
        specs: MlpSpecs | None,
        hidden_mask: Array | None,
        dropout_key: Array | None,
    ) -> Array:
        parameters = {name: self._frozen(module) for name, module in parameters.items()}
        specs = self.specs if specs is None else specs
        arguments = self._arguments(parameters)
        keep = 1 - self.dropout_rate
        if self.use_pre_norm or dropout_key is not None:
            wi, wo = arguments["wi"], arguments["wo"]
            arrays = MlpArrays.parse(x, wi, wo, None, None, hidden_mask)
            mesh = meshes.find_mesh(self.mesh, arrays)
            left_to_xla = specs is None and is_left_to_xla(arrays, mesh, Options())
            used, axes = meshes.resolve_specs(specs, MlpSpecs, mesh), meshes.sizes_of(mesh)
            if self.indivisible == "replicate":
                used = replicate_where_indivisible(used, x.shape[:-1], axes)
            plan = arrays.plan(used, axes)
            if self.use_pre_norm:
                layout = None if left_to_xla else plan.x.stored
                x = rms_norm(arrays.x, parameters[NORM]["scale"], self.epsilon, layout, mesh)
            if dropout_key is not None:
                draw = self._keep_mask((*x.shape[:-1], len(wo)), plan.hidden)
                kept = draw(dropout_key) if left_to_xla else draw_sharded(draw, dropout_key, mesh)
                mask = arrays.mask
                hidden_mask = kept if mask is None else kept.astype(mask.dtype) * mask
                # The mask stays boolean, one byte a value, and 1 / keep is applied to the output.
                if self.use_bias:
                    arguments["bo"] = arguments["bo"] * keep
        y = mlp(x, specs=specs, hidden_mask=hidden_mask, **arguments, **options_of(Options, self))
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
            tuple(1 if dim in shared else length for dim, length in enumerate(shape)),
            tuple(() if dim in shared else axes for dim, axes in enumerate(layout)),
            1 - self.dropout_rate,
        )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GemmConfig(LayerConfig):
    specs: GemmSpecs | None = None

    def parameters(self, in_features: Features, out_features: Features) -> dict[str, Parameter]:
        ins, outs = sizes("in_features", in_features), sizes("out_features", out_features)
        w = self._layout(self.specs, GemmSpecs, "w", ins + outs)
        # The bias keeps those axes of the kernel's features that shard the output's too.
        kept: tuple[str, ...] = ()
        if self.specs is not None:
            x = [entry_axes(entry) for entry in self.specs.x.partitions]
            out = [entry_axes(entry) for entry in self.specs.out.partitions]
            kept = without(flat(out), flat(map(only, x, out)))
        return self._projection(ins, outs, w, tuple(only(axes, kept) for axes in w[len(ins) :]))

    def apply(
        self, parameters: Mapping[str, Array], x: Array, contract: int, specs: GemmSpecs | None
    ) -> Array:
        parameters = self._frozen(parameters)
        return gemm(
            x,
            kernel_of(parameters),
            self.specs if specs is None else specs,
            bias=parameters.get("bias"),
            contract=contract,
            lora=adapter_of(parameters),
            lora_scale=self._lora_scale,
            mesh=self.mesh,
            **options_of(Options, self),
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
