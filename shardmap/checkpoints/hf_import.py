"""Reads the layers of a Hugging Face checkpoint onto a mesh."""

import functools
import os
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ..kernels.activations import ActivationLike
from ..layers.base import Features, sizes
from ..layers.moe_config import SHARED, experts_fused_in, shared_specs
from ..specs import GemmSpecs, MlpSpecs, MoeSpecs
from .activations import activation_for, activation_of
from .clamps import clamp_keys
from .errors import CheckpointError
from .families import REFUSED
from .hf_experts import StoredMoe, find_moes
from .hf_layouts import (
    StoredMlp,
    dense_among,
    family_among,
    find_mlps,
    gated_modules,
    projections_by_module,
)
from .hf_routing import family_of, routing_of, unknown_routing
from .hub import Model
from .loading import load_experts, load_gates, load_linear, load_mlp, load_ungated
from .reading import Loader, Reader
from .settings import Part, expect_plain_mlp
from .tensor_checks import Scales, scales_of
from .towers import text_tower, towers_of


class HfCheckpoint(Reader):
    """A model in safetensors, in one file or several, by its name on the hub or from a folder.

    A layer is read whole or not at all. Weights in fp8 or MXFP4 stay so, each with its scale
    beside it. `model.safetensors` wins over an index beside it.

    Args:
        source: the name or the folder.
        mesh: where to put the arrays, by default the mesh of `jax.set_mesh`.
        dtype: the type to cast wider floats to. By default they keep their own, bit for bit.
        dequantize: whether to read such weights times their scales, so that they can be trained.
            They are then in `dtype`, or else fp8 in f32 and MXFP4 in bf16.
        ignore_keys: keys of config.json that you have found not to change the layers that you
            read. Without this, a layer is refused if a key may change it.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        mesh: Mesh | None = None,
        dtype: DTypeLike | None = None,
        dequantize: bool = False,
        ignore_keys: Collection[str] = (),
    ) -> None:
        if isinstance(ignore_keys, str):
            raise CheckpointError(f"ignore_keys is a string. Pass a list: [{ignore_keys!r}].")
        super().__init__(Loader(Model(source), mesh, dtype, dequantize))
        self._ignored = frozenset(ignore_keys)

    @property
    def activation(self) -> str:
        """Our name for its language model's activation. `mlp_options` gives any tower's."""
        return activation_of(self.config)

    @property
    def mlps(self) -> list[str]:
        """The names of its dense gated MLPs, in layer order."""
        return [stored.prefix for stored in self._dense]

    def mlp_options(self, layer: int | str) -> dict[str, Any]:
        """The sizes, activation and storage of one MLP, as keywords of `nnx.Mlp`."""
        stored, model = self._mlp(layer), self._model
        d, f = stored.widths(model)
        self._expect_plain(stored.prefix, self._part(stored))
        activation = self._activation_of(stored.prefix, self._part(stored))
        options = {"in_features": d, "hidden_features": f, "activation": activation}
        options["use_bias"] = any(name in model.tensors for name in stored.names("bias"))
        return options | self._storage(scales_of(model, stored.names()))

    def mlp(
        self,
        layer: int | str,
        specs: MlpSpecs | None = None,
        *,
        fused: bool | None = None,
        interleave: int | None = None,
    ) -> dict[str, dict[str, Array]]:
        """One MLP's parameters, in the tree of the `Mlp` layers, with biases if it has them.

        Args:
            layer: its place in `mlps`, or its name.
            specs: the layout to load into.
            fused: whether to give `wi`, or `wi_0` and `wi_1`. By default, as a layer would have.
            interleave: for a `gate_up_proj` whose gate and up alternate in blocks of this size.
        """
        stored = self._mlp(layer)
        self._expect_plain(stored.prefix, self._part(stored))
        return load_mlp(self._loader, stored, specs, fused, interleave)

    @property
    def moes(self) -> list[str]:
        """The names of its layers of experts, in order."""
        return list(self._experts)

    def moe_options(self, layer: int | str) -> dict[str, Any]:
        """The sizes, activation and routing of one layer of experts, as keywords of `nnx.Moe`."""
        stored, model = self._moe(layer), self._model
        prefix = stored.prefix
        towers = towers_of(self.config, prefix)
        routings = [routing_of(stored, tower, self._ignored) for tower in towers]
        e, d, f = stored.sizes(model)
        self._expect_plain(prefix, "experts")
        options: dict[str, object] = {"in_features": d, "hidden_features": f, "num_experts": e}
        options["activation"] = self._activation_of(prefix, "experts")
        if stored.shared:
            options["shared_features"] = stored.shared_features(model)
            activation = self._activation_of(stored.shared.prefix, "shared expert")
            if activation != options["activation"]:
                options["shared_activation"] = activation
        if not stored.layout.gated:
            options["gated"] = False
        has = {
            "use_bias": stored.biases,
            "use_router_bias": stored.logit_bias,
            "use_shared_gate": stored.shared_gate,
        }
        options |= {name: True for name, tensor in has.items() if tensor}
        if stored.layout.mxfp4 and not self._loader.dequantize:
            options["param_dtype"] = jnp.float4_e2m1fn
        return (
            options | self._storage(stored.scales(model, e)) | _agreed(routings, "routing", prefix)
        )

    def moe(
        self, layer: int | str, specs: MoeSpecs | None = None, *, fused: bool | None = None
    ) -> dict[str, Any]:
        """One layer of experts, with its router, in the tree of the `Moe` layers.

        Args:
            layer: its place in `moes`, or its name.
            specs: the layout to load into.
            fused: whether to give `wi` as `[E, D, 2F]`, or `wi_0` and `wi_1`. By default, as a
                layer would have.
        """
        stored, model = self._moe(layer), self._model
        e, d, f = stored.sizes(model)
        self._expect_plain(stored.prefix, "experts")
        gated = stored.layout.gated
        fused = gated and (experts_fused_in(specs) if fused is None else fused)
        found: dict[str, object] = {**load_gates(self._loader, stored, d, e)}
        found |= load_experts(self._loader, stored, (e, d, f), specs, fused)
        if shared := stored.shared:
            self._expect_plain(shared.prefix, "shared expert")
            dense = shared_specs(specs, fused)
            if gated:
                found[SHARED] = load_mlp(self._loader, shared, dense, fused, None)
            else:
                width = stored.shared_features(model)
                found[SHARED] = load_ungated(self._loader, shared, d, width, dense)
        return found

    def linear(
        self,
        name: str,
        in_features: Features,
        out_features: Features,
        specs: GemmSpecs | None = None,
    ) -> dict[str, Array]:
        """The parameters of the `torch.nn.Linear` called `name`, for a `Linear` or a `Dense`."""
        ins, outs = sizes("in_features", in_features), sizes("out_features", out_features)
        spec = self._loader.spec(specs, GemmSpecs, "w", ins + outs)
        return load_linear(self._loader, name, ins, outs, spec)

    def stored(self, name: str) -> StoredMoe | StoredMlp | None:
        """How the module called `name` is stored, for `to_hf`. None is as a linear layer."""
        if name in self._experts:
            return self._moe(name)
        if not self._model.under(name):
            raise CheckpointError(f"{self._model.source} has no module {name!r}. Check the name.")
        return self._gated_by_name.get(name)

    # Each is found once, so that reading every layer takes time in proportion to the tensors.

    @functools.cached_property
    def _gated_by_name(self) -> dict[str, StoredMlp]:
        return {stored.prefix: stored for stored in gated_modules(self._model)}

    @functools.cached_property
    def _dense(self) -> list[StoredMlp]:
        return dense_among(set(self._gated_by_name.values()), self._model)

    @functools.cached_property
    def _experts(self) -> list[str]:
        return find_moes(self._model)

    def _mlp(self, layer: int | str) -> StoredMlp:
        if layer in self._gated_by_name:
            return self._gated_by_name[str(layer)]
        if self._model.under(f"{layer}.experts"):
            raise CheckpointError(f"{layer} is a layer of experts. Read it with moe().")
        if isinstance(layer, str) and self._model.under(layer):
            family = family_among(projections_by_module(self._model).get(layer, set()))
            if family:  # It has only some of an MLP's projections, and is told which it lacks.
                return StoredMlp(layer, family)
        dense = self._dense or find_mlps(self._model)
        return dense[_place_of(layer, len(dense), dense[0].prefix)]

    def _moe(self, layer: int | str) -> StoredMoe:
        model, names = self._model, self._experts
        if not names and text_tower(self.config).model_type in REFUSED:
            raise unknown_routing(text_tower(self.config))
        if not names:
            raise CheckpointError(
                f"{model.source} has no layer of experts. Use a model such as Mixtral, "
                "Qwen3-MoE, DeepSeek-V3 or Granite MoE."
            )
        prefix = str(layer) if layer in names else names[_place_of(layer, len(names), names[0])]
        towers = towers_of(self.config, prefix)
        family = _agreed([family_of(tower) for tower in towers], "model_type", prefix)
        stored = (
            StoredMoe.found(model, prefix, family) if family else StoredMoe.guessed(model, prefix)
        )
        if stored is None:
            raise unknown_routing(towers[0])
        return stored

    def _storage(self, scales: Scales | None) -> dict[str, object]:
        """The options of a layer whose weights have these scales."""
        if (kept := self._loader.kept(scales)) is None:
            return {}
        by_channel = {"scale_per": kept.per} if kept.per == "channel" else {}
        return {"param_dtype": jnp.float8_e4m3fn, **by_channel}

    def _part(self, stored: StoredMlp) -> Part:
        if not stored.is_expert(self._model):
            return "dense"
        return "experts" if stored.prefix.rpartition(".")[2].isdigit() else "shared expert"

    def _expect_plain(self, module: str, part: Part) -> None:
        for tower in towers_of(self.config, module):
            expect_plain_mlp(tower, module, part, self._ignored | clamp_keys(tower))

    def _activation_of(self, module: str, part: Part) -> ActivationLike:
        towers = towers_of(self.config, module)
        activations = [activation_for(tower, module, part) for tower in towers]
        return _agreed(activations, "activation", module)


def expect_checkpoint(base: object) -> None:
    """For the `base=` of an adapter, which may be left out."""
    if base is not None and not isinstance(base, HfCheckpoint):
        raise CheckpointError(f"base is a {type(base).__name__}. Pass an HfCheckpoint.")


def _agreed[T](answers: Sequence[T], what: str, module: str) -> T:
    """The answer of every tower that `module` may belong to."""
    if any(answer != answers[0] for answer in answers):
        raise CheckpointError(
            f"The name {module!r} does not tell which part of config.json describes it, and they "
            f"differ in their {what}. Give the layer its options yourself."
        )
    return answers[0]


def _place_of(layer: int | str, count: int, example: str) -> int:
    if isinstance(layer, str) or layer not in range(count):
        raise CheckpointError(
            f"layer is {layer!r}. Use 0 to {count - 1}, or a name such as {example!r}."
        )
    return int(layer)
