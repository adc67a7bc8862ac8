"""What dense layers and layers of experts share: options, and the parameters of a projection."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..arguments.adapters import Pair
from ..arguments.options import Options
from ..comm import meshes
from ..kernels.activations import Activation, ActivationLike, hashable
from ..kernels.quantized import E2M1, Quantized
from ..sharding.layouts import Layout
from ..specs import AnySpecs
from . import initializers
from .draws import Parameter
from .initializers import Initializer
from .scales import ScalePer, has_scales, mxfp4_side, scale_side

type Features = int | Sequence[int]
type Shape = tuple[int, ...]
type Modules = Mapping[str, Mapping[str, Array]]  # Parameters by submodule, then by name.

SCALE, LORA_A, LORA_B = "kernel_scale", "kernel_lora_a", "kernel_lora_b"  # MaxText's names.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LayerConfig(Options):
    """The options that every layer has, beside those that it passes to its function."""

    use_bias: bool = False
    param_dtype: DTypeLike = jnp.float32
    scale_per: ScalePer = "block"
    kernel_init: Initializer = initializers.LECUN_NORMAL
    bias_init: Initializer = initializers.ZEROS
    mesh: meshes.AnyMesh | None = None
    lora_rank: int = 0
    lora_alpha: float | None = None

    def __post_init__(self) -> None:
        if self.scale_per not in ("block", "channel"):
            raise ValueError(f"scale_per={self.scale_per!r} is unknown. Use 'block' or 'channel'.")
        rank, alpha = self.lora_rank, self.lora_alpha
        if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 0:
            raise ValueError(f"lora_rank is {rank!r}. Pass a whole number, or 0 for no adapters.")
        is_positive = isinstance(alpha, numbers.Real) and 0 < alpha < math.inf
        if alpha is not None and not (rank and is_positive):
            raise ValueError(
                f"lora_alpha is {alpha!r} and lora_rank is {rank}. Pass a number over 0 beside a "
                "rank, or leave it out."
            )

    @classmethod
    def of(cls, layer: str, options: Mapping[str, Any]) -> Self:
        """From a layer's keywords, none of which may be unknown."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(
                f"{layer} has no option {unknown[0]!r}. Its options are {', '.join(known)}."
            )
        return cls(**options)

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

    def _layout(
        self, specs: AnySpecs | None, kind: type[AnySpecs], name: str, shape: Shape
    ) -> Layout:
        return meshes.stored_layout(specs, kind, name, shape, meshes.find_mesh(self.mesh))

    @property
    def wide_dtype(self) -> DTypeLike:
        """The type of all parameters but the kernels."""
        return jnp.float32 if has_scales(self.param_dtype) else self.param_dtype

    def _projection(
        self,
        ins: Shape,
        outs: Shape,
        layout: Layout,
        bias: Layout,
        copies: int = 1,
        adapted: bool = True,
    ) -> dict[str, Parameter]:
        """With `copies`, `outs` is `(2, F)`, and gate and up each have an adapter and scales."""
        # Initialisers see a plain matrix, so fan-in and fan-out are those of one matmul.
        height, width = math.prod(ins), math.prod(outs) // copies
        pair = outs[:1] if copies > 1 else ()

        def create(shape: Shape, layout: Layout, init: Initializer, *drawn: int) -> Parameter:
            return Parameter(shape, layout, init, self.wide_dtype, drawn, copies)

        kernel = create(ins + outs, layout, self.kernel_init, height, width)
        found = {"kernel": dataclasses.replace(kernel, dtype=self.param_dtype)}
        if self.use_bias:
            found["bias"] = create(outs, bias, self.bias_init, width)
        if has_scales(self.param_dtype):
            rows, columns = self._scale_sides(ins, outs[len(pair) :])
            found[SCALE] = self._scale(rows + pair + columns, kernel)
        if adapted and (rank := int(self.lora_rank)):
            of_a, of_b = (*layout[: len(ins) + len(pair)], ()), ((), *layout[len(ins) :])
            found[LORA_A] = create((*ins, *pair, rank), of_a, initializers.LORA_A, height, rank)
            found[LORA_B] = create((rank, *outs), of_b, initializers.ZEROS, rank, width)
        return found

    @property
    def _is_mxfp4(self) -> bool:
        return jnp.dtype(self.param_dtype) == E2M1

    def _scale_sides(self, ins: Shape, outs: Shape) -> tuple[Shape, Shape]:
        """The shape of a kernel's scale along its inputs, and along its outputs."""
        if self._is_mxfp4:
            return mxfp4_side(ins), outs
        if self.scale_per == "channel":
            return (1,) * len(ins), outs
        return scale_side(ins), scale_side(outs)

    def _scale(self, shape: Shape, kernel: Parameter) -> Parameter:
        """MXFP4's are many, so they are sharded as the kernel is, but along its blocks."""
        if not self._is_mxfp4:
            return Parameter(shape, ((),) * len(shape), initializers.SCALE, jnp.float32, shape)
        sides = zip(kernel.layout, kernel.shape, shape, strict=True)
        layout = tuple(axes if size == own else () for axes, size, own in sides)
        return Parameter(shape, layout, initializers.SCALE, jnp.bfloat16, shape)

    def _frozen(self, parameters: Mapping[str, Array]) -> dict[str, Array]:
        """With a rank, only the adapters are differentiated."""
        return {
            name: lax.stop_gradient(x) if self.lora_rank and not is_adapter(name) else x
            for name, x in parameters.items()
        }

    @property
    def _lora_scale(self) -> float:
        return 1.0 if self.lora_alpha is None else self.lora_alpha / self.lora_rank


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GatedConfig(LayerConfig):
    """A layer that may have a gate and an up projection."""

    activation: ActivationLike = "silu"
    gated: bool = True
    fused: bool | None = None
    lora_targets: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        Activation.parse(self.activation, gated=self.gated)
        object.__setattr__(self, "activation", hashable(self.activation))

    @property
    def wi_names(self) -> tuple[str, ...]:
        return ("wi_0", "wi_1") if self.gated and not self.fused else ("wi",)

    @property
    def projections(self) -> tuple[str, ...]:
        return (*self.wi_names, "wo")

    @property
    def _has_pair_axis(self) -> bool:
        """Whether gate and up are one weight, used as `[..., D, 2, F]`."""
        return self.gated and bool(self.fused)

    def _targets(self, given: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
        """`lora_targets` by the layer's own names. `"wi"` and both of its halves mean the same."""
        names = {given} if isinstance(given, str) else set(given)
        for wi in (name.removesuffix("wo") + "wi" for name in known if name.endswith("wo")):
            halves = {f"{wi}_0", f"{wi}_1"}
            if self.gated and (wi in names or halves <= names):
                names = (names - halves - {wi}) | ({wi} if self.fused else halves)
        if not (self.lora_rank and names <= set(known)):
            raise ValueError(
                f"lora_targets is {given!r} and lora_rank is {self.lora_rank}. Pass a rank, and "
                f"some of {', '.join(known)}. For gate or up alone, pass fused=False."
            )
        return tuple(sorted(names))

    def _is_adapted(self, name: str) -> bool:
        """Whether a projection has an adapter, if there is a rank."""
        return self.lora_targets is None or name in self.lora_targets

    def _wi_outputs(self, f: int) -> Shape:
        return (2, f) if self._has_pair_axis else (f,)

    def _mlp_parameters(
        self, d: int, f: int, wi: Layout, wo: Layout
    ) -> dict[str, dict[str, Parameter]]:
        """Those of an MLP, or of one expert, by projection."""
        outs = self._wi_outputs(f)
        found = {
            name: self._projection((d,), outs, wi, wi[1:], len(outs), self._is_adapted(name))
            for name in self.wi_names
        }
        found["wo"] = self._projection((f,), (d,), wo, ((),), adapted=self._is_adapted("wo"))
        return found

    def _arguments(self, modules: Modules) -> dict[str, Any]:
        """The keywords that `mlp` and `moe` both take, beside the `Options`."""
        first = [modules[name] for name in self.wi_names]
        lora = {name: pair for name in self.projections if (pair := adapter_of(modules[name]))}
        if self.gated and "wi" in lora:
            a, b = lora.pop("wi")
            lora |= {f"wi_{i}": (a[..., i, :], b[..., i, :]) for i in (0, 1)}
        return {
            "wi": _one_or_pair([kernel_of(module) for module in first]),
            "wo": kernel_of(modules["wo"]),
            "bi": _one_or_pair([module["bias"] for module in first]) if self.use_bias else None,
            "bo": modules["wo"].get("bias"),
            "lora": lora or None,
            "lora_scale": self._lora_scale,
            "activation": self.activation,
            "mesh": self.mesh,
        }


def kernel_of(module: Mapping[str, Array]) -> Array | Quantized:
    """A stored kernel as the functions take it."""
    return Quantized(module["kernel"], module[SCALE]) if SCALE in module else module["kernel"]


def adapter_of(module: Mapping[str, Array]) -> Pair | None:
    return (module[LORA_A], module[LORA_B]) if LORA_A in module else None


def adapter_names(weight: str) -> tuple[str, str]:
    """Those of the A and the B beside a weight."""
    return f"{weight}_lora_a", f"{weight}_lora_b"


def is_adapter(name: str) -> bool:
    return name.endswith(adapter_names(""))


def options_of(kind: type[Options], holder: object, **given: object) -> dict[str, Any]:
    """The fields of `kind` as keywords. Those that are not `given` are attributes of `holder`."""
    names = (field.name for field in dataclasses.fields(kind))
    return {name: getattr(holder, name) for name in names if name not in given} | given


def _one_or_pair[T](found: Sequence[T]) -> T | tuple[T, ...]:
    return found[0] if len(found) == 1 else tuple(found)


def sizes(name: str, features: Features) -> tuple[int, ...]:
    found = tuple(features) if isinstance(features, Sequence) else (features,)
    if not found or not all(hasattr(each, "__index__") and each > 0 for each in found):
        raise ValueError(f"{name} is {found}. Use whole numbers from 1 up.")
    return tuple(map(int, found))


def size(name: str, features: int) -> int:
    return sizes(name, [features])[0]
