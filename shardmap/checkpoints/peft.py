"""Reads LoRA adapters from the files of Hugging Face's PEFT."""

import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from ..layers.base import LORA_A, LORA_B, Features, adapter_names, sizes
from ..layers.config import fused_in
from ..layers.moe_config import SHARED, experts_fused_in, experts_layout, shared_specs
from ..specs import GemmSpecs, MlpSpecs, MoeSpecs, make_spec
from .adapter_names import MOE_PARTS, ModuleTree, as_loaded, holder_of, is_left_alone
from .errors import CheckpointError
from .hf_import import HfCheckpoint, expect_checkpoint
from .hub import Model
from .names import split_at_layer
from .peft_experts import BaseLayer, ExpertAdapters
from .peft_factors import Factors
from .peft_format import CONFIG, STEM, Pair, expect_plain_lora
from .reading import Loader, Reader


class PeftAdapter(Reader):
    """A LoRA adapter as PEFT saves it, by its name on the hub or from a folder.

    Modules go by their names in the base model, such as `"model.layers.0.mlp"`. The adapter's own
    may differ from those by wrappers, such as `language_model` or `_orig_mod`.

    Args:
        source: the name or the folder.
        mesh: where to put the arrays, by default the mesh of `jax.set_mesh`.
        dtype: the type to cast them to. By default they keep their own.
        base: the model that it adapts, which tells a module with no adapter from a wrong name, and
            how its experts are laid out. By default, the folder that its config names, if any.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        mesh: Mesh | None = None,
        dtype: DTypeLike | None = None,
        base: HfCheckpoint | None = None,
    ) -> None:
        super().__init__(Loader(Model(source, CONFIG, f"{STEM}.safetensors"), mesh, dtype))
        expect_checkpoint(base)
        expect_plain_lora(self.config, CONFIG)
        self._given_base = base

    @property
    def modules(self) -> list[str]:
        """Every module that it adapts, by its own name for it."""
        return self._factors.modules

    def options(self, name: str) -> dict[str, Any]:
        """The LoRA keywords of the layer for an MLP, experts or a linear module, if it is adapted.

        `lora_alpha` is always the config's. Any other scale is folded into the adapter's B.

        Raises:
            CheckpointError: if the adapter's model has no module of this name.
        """
        module, factors = self._own_name(name), self._factors
        if module is None:
            self._expect_left_alone(name)
            return {}
        if factors.has(module):
            factors.expect_only(module, [module], "a LoRA adapter")
            return {"lora_rank": factors.rank(module), "lora_alpha": factors.alpha()}
        if factors.children(module) & MOE_PARTS:
            experts = self._experts(name)
            rank, targets = experts.rank, experts.targets
        else:
            adapted = factors.projections(module)
            rank, targets = max(map(factors.rank, adapted.values())), tuple(adapted)
        return {"lora_rank": rank, "lora_alpha": factors.alpha(), "lora_targets": targets}

    def mlp(
        self, name: str, specs: MlpSpecs | None = None, *, fused: bool | None = None
    ) -> dict[str, dict[str, Array]]:
        """An MLP's adapters, in the tree of an `Mlp` with `options(name)`.

        Where its projections differ in rank or scale, the smaller are padded and rescaled.
        """
        own = self._own_name(name)
        if not own or not (adapted := self._factors.projections(own)):
            raise CheckpointError(f"{self._model.source} adapts no gated MLP called {name!r}.")
        rank = max(map(self._factors.rank, adapted.values()))
        return self._mlp(own, self._factors.mlp_pairs(adapted, rank), specs, fused)

    def moe(
        self, name: str, specs: MoeSpecs | None = None, *, fused: bool | None = None
    ) -> dict[str, Any]:
        """The adapters of a layer of experts, in the tree of a `Moe` with `options(name)`.

        They may be stored stacked or one by one. The smaller ranks are padded and rescaled.
        """
        experts, loader = self._experts(name), self._loader
        fused = experts.layout.gated and (experts_fused_in(specs) if fused is None else fused)
        routed = _fused(name, experts.routed()) if fused else experts.routed()
        found: dict[str, Any] = {k: self._placed(x, P(), 1) for k, x in experts.gates().items()}
        for ours, (a, b) in routed.items():
            shape, weight = a.shape[:2] + b.shape[2:], "wo" if ours == "wo" else "wi"
            e, ins, *outs = experts_layout(specs, weight, shape, loader.mesh)
            layouts = (e, ins, *outs[:-1], ()), (e, (), *outs)
            for key, x, own in zip(adapter_names(ours), (a, b), layouts, strict=True):
                found[key] = loader.place(x.shape, make_spec(own), x.__getitem__)
        if shared := experts.shared():
            dense = shared_specs(specs, fused)
            found[SHARED] = self._mlp(f"{name}'s shared expert", shared, dense, fused)
        return found

    def linear(
        self,
        name: str,
        in_features: Features,
        out_features: Features,
        specs: GemmSpecs | None = None,
    ) -> dict[str, Array]:
        """A linear module's adapter, in the tree of a `Linear` with `options(name)`."""
        ins, outs = sizes("in_features", in_features), sizes("out_features", out_features)
        module = self._own_name(name)
        if not module or not self._factors.has(module):
            raise CheckpointError(f"{self._model.source} adapts no linear module called {name!r}.")
        rank = self._factors.rank(module)
        self._factors.expect_only(module, [module], "a LoRA adapter")
        self._factors.expect_sizes(module, math.prod(ins), math.prod(outs))
        a, b = self._factors.pair(module, rank)
        spec = self._loader.spec(specs, GemmSpecs, "w", ins + outs)
        return self._placed((a.reshape(*ins, rank), b.reshape(rank, *outs)), spec, len(ins))

    @functools.cached_property
    def _tree(self) -> ModuleTree:
        return ModuleTree(self._model.tensors)

    @functools.cached_property
    def _factors(self) -> Factors:
        return Factors(self._model)

    @functools.cached_property
    def _checkpoint(self) -> HfCheckpoint | None:
        """The base model, if there is one to read."""
        folder = self.config.get("base_model_name_or_path")
        if self._given_base is not None or not folder:
            return self._given_base
        try:
            found = HfCheckpoint(Path(folder))
            return found if found.tensor_names else None
        except (CheckpointError, OSError, TypeError):  # It is a name on the hub, or it is gone.
            return None

    @functools.cached_property
    def _base(self) -> ModuleTree | None:
        return ModuleTree(self._checkpoint.tensor_names) if self._checkpoint else None

    def _own_name(self, name: str) -> str | None:
        """The adapter's name for a module, if it has a tensor in it."""
        own = self._tree.spelling(name)
        if own is not None and own not in self._tree.modules:
            own = as_loaded(own) if self._factors.children(as_loaded(own)) & MOE_PARTS else None
        is_another = own != name and self._base and {own, name} <= self._base.modules
        return None if is_another else own

    def _experts(self, name: str) -> ExpertAdapters:
        own = self._own_name(name)
        if not own or not self._factors.children(own) & MOE_PARTS:
            raise CheckpointError(f"{self._model.source} adapts no experts called {name!r}.")
        return ExpertAdapters(self._factors, own, BaseLayer(self._checkpoint, name))

    def _mlp(
        self, name: str, pairs: Mapping[str, Pair], specs: MlpSpecs | None, fused: bool | None
    ) -> dict[str, dict[str, Array]]:
        widths = {
            (b.shape[1], len(a)) if ours == "wo" else (len(a), b.shape[1])
            for ours, (a, b) in pairs.items()
        }
        if len(widths) > 1:
            raise CheckpointError(f"The adapters of {name} disagree on D and F: {sorted(widths)}.")
        ((d, f),) = widths
        fused = fused_in(specs, self._loader.mesh) if fused is None else fused
        pairs = _fused(name, pairs) if fused else pairs
        wi = self._loader.spec(specs, MlpSpecs, "wi", (d, 2, f) if fused else (d, f))
        wo = self._loader.spec(specs, MlpSpecs, "wo", (f, d))
        return {k: self._placed(pair, wo if k == "wo" else wi, 1) for k, pair in pairs.items()}

    def _expect_left_alone(self, name: str) -> None:
        source, base = self._model.source, self._base
        if base is None:
            if not is_left_alone(name, self._tree):
                example = min(self._factors.tensors, default=None)
                raise CheckpointError(
                    f"{name!r} matches nothing in {source}, which has names such as {example!r}. "
                    "Use its name for the module. If the module has no adapter, pass the model as "
                    "base=, so that this can be checked."
                )
        elif name not in base and not name.endswith("lm_head"):  # A tied head is not stored.
            raise CheckpointError(
                f"{name!r} matches nothing in {source}, or in its base model. Check the name."
            )
        elif stray := self._strays.get(split_at_layer(name)[1]):
            raise CheckpointError(
                f"{source} adapts {stray!r}, which its base model does not have, and which may "
                f"be {name!r}. Check that it is this model's adapter, or use its own names."
            )

    @functools.cached_property
    def _strays(self) -> dict[int | None, str]:
        """By layer, an adapted module that the base model lacks."""
        base = self._base
        return {
            split_at_layer(module)[1]: module
            for module in self.modules
            if base and module not in base and not module.endswith("lm_head")
            # transformers renames and stacks what is in a layer of experts.
            if not base.has_experts_at(holder_of(module) or "")
        }

    def _placed(self, pair: Pair, kernel: P, contract: int) -> dict[str, Array]:
        (a, b), axes = pair, kernel.partitions
        return {
            LORA_A: self._loader.place(a.shape, P(*axes[:contract]), a.__getitem__),
            LORA_B: self._loader.place(b.shape, P(None, *axes[contract:]), b.__getitem__),
        }


def _fused(name: str, pairs: Mapping[str, Pair]) -> dict[str, Pair]:
    """With gate and up as one `wi`."""
    found = dict(pairs)
    if len(halves := found.keys() & {"wi_0", "wi_1"}) == 1:
        raise CheckpointError(
            f"Of gate and up, only {name}'s {halves.pop()} is adapted. Pass fused=False."
        )
    if halves:
        a, b = (np.stack(x, -2) for x in zip(found.pop("wi_0"), found.pop("wi_1"), strict=True))
        found["wi"] = a, b
    return found
