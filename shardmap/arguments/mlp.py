"""The arrays of an MLP: the forms that they come in, and checks that they fit each other."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..kernels.problem import Parts
from ..kernels.quantized import Quantized
from ..sharding.layouts import MeshSizes
from ..sharding.planner import MlpPlan, plan_mlp
from ..specs import MlpSpecs, make_spec
from .adapters import Adapters
from .checks import Weight, as_array, as_float_array, as_weight, expect_shape, expect_widths
from .parameters import specs_of

_FORMS = {1: "one array", 2: "a (gate, up) pair"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerArrays:
    """Those of a dense layer or of a mixture, whose parameters have E first.

    `wi` has one part, or the gate's and the up's. So has `bi`, or without biases, none. `mask` has
    the rank of `x`.
    """

    x: Array
    wi: tuple[Weight, ...]
    wo: Weight
    bi: Parts
    bo: Array | None
    mask: Array | None = None
    lora: Adapters = Adapters()  # noqa: RUF009

    @property
    def stacked(self) -> bool:
        """Whether `wi` is one array, with an axis for gate and up."""
        return self.wi[0].ndim > self.wo.ndim

    @property
    def gated(self) -> bool:
        return len(self.wi) == 2 or self.stacked

    @property
    def parts(self) -> int:
        """The matrices in `wi`."""
        return 2 if self.gated else 1

    @property
    def parameters(self) -> dict[str, object]:
        """By their names in the plan."""
        return {"wi": self.wi, "wo": self.wo, "bi": self.bi, "bo": self.bo} | self.lora._asdict()

    def parameter_specs(self, plan: object) -> dict[str, Any]:
        """The fields that are parameters, with a PartitionSpec in the place of each array."""
        specs = specs_of(plan, self.parameters)
        specs["lora"] = Adapters(*map(specs.pop, Adapters._fields))
        return specs

    @property
    def beside_weights(self) -> dict[str, object]:
        """What a backward pass reads beside the weights, by name."""
        return {"x": self.x, "bi": self.bi, "mask": self.mask}

    def as_pairs(self) -> Self:
        """With the gate/up axis of `wi` and `bi` taken apart."""
        (wi,) = self.wi
        if isinstance(wi, Quantized):
            pair: tuple[Weight, ...] = wi.part(0), wi.part(1)
        else:
            pair = wi[..., 0, :], wi[..., 1, :]
        bi = tuple(bias[..., i, :] for bias in self.bi for i in (0, 1))
        return dataclasses.replace(self, wi=pair, bi=bi)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MlpArrays(LayerArrays):
    specs_type: ClassVar = MlpSpecs

    @classmethod
    def parse(
        cls,
        x: object,
        wi: object,
        wo: object,
        bi: object,
        bo: object,
        mask: object,
        lora: object = None,
        scale: object = 1,
    ) -> Self:
        own = parse_layer(x, wi, wo, bi, bo, has_experts=False)
        return dataclasses.replace(
            cls(**vars(own)),
            mask=None if mask is None else _mask(mask, (*own.x.shape[:-1], own.wo.shape[0])),
            lora=Adapters.parse(lora, scale, own.wo.shape, own.gated),
        )

    @property
    def preact_names(self) -> tuple[str, ...]:
        """For remat policies. The backward pass needs gate and up, so any one name saves both."""
        return ("mlpwi_0", "mlpwi_1", "mlpwi") if len(self.wi) == 2 else ("mlpwi",)

    def plan(self, specs: MlpSpecs, mesh: MeshSizes) -> MlpPlan:
        mask_shape = None if self.mask is None else self.mask.shape
        return plan_mlp(specs, mesh, self.x.shape, self.wi[0].shape, mask_shape)

    def partition_specs(self, plan: MlpPlan) -> Self:
        """With a PartitionSpec in the place of each array."""
        specs = self.parameter_specs(plan)
        specs["x"] = make_spec(plan.x.stored)
        specs["mask"] = None if self.mask is None else make_spec(plan.mask.source)
        return dataclasses.replace(self, **specs)


def parse_layer(
    x: object, wi: object, wo: object, bi: object, bo: object, has_experts: bool
) -> LayerArrays:
    """The arrays that both kinds of layer have."""
    tokens, first = as_float_array("x", x), one_or_pair("wi", wi, as_weight)
    second, shape = as_weight("wo", wo), first[0].shape
    if tokens.ndim < 1:
        raise ValueError("x is a scalar. Give it the shape [..., D].")
    # What comes before D, as sizes and in words.
    lead, e = (shape[:1], "E, ") if has_experts else ((), "")
    matrix = shape[len(lead) :]
    fused = len(first) == 1 and len(matrix) == 3
    if len(matrix) != 2 and not (fused and matrix[1] == 2):
        ungated = "ungated experts" if has_experts else "an ungated MLP"
        raise ValueError(
            f"wi has shape {shape}. Pass [{e}D, 2, F], a (gate, up) pair of [{e}D, F], or one "
            f"[{e}D, F] for {ungated}."
        )
    expect_widths("wi", shape)
    d, f, columns = tokens.shape[-1], shape[-1], "2, F" if fused else "F"
    of_x, of_wi = f"x has shape {tokens.shape}", f"wi has shape {shape}"
    expect_shape("wi", shape, (*lead, d, *matrix[1:]), f"[{e}D, {columns}]", of_x)
    hint = ""
    if len(first) == 1 and not fused and second.shape == (*lead, f / 2, d):
        hint = f" (if that is gate and up side by side, reshape it to [{e}D, 2, F])"
    expect_shape("wo", second.shape, (*lead, f, d), f"[{e}F, D]", of_wi + hint)

    first_bias = () if bi is None else one_or_pair("bi", bi, as_float_array)
    if first_bias and len(first_bias) != len(first):
        given, wanted = (_FORMS[len(parts)] for parts in (first_bias, first))
        raise ValueError(f"bi is {given}. Like wi, make it {wanted}.")
    for part in first_bias:
        expect_shape("bi", part.shape, (*lead, *matrix[1:]), f"[{e}{columns}]", of_wi)
    second_bias = None if bo is None else as_float_array("bo", bo)
    if second_bias is not None:
        because = f"wo has shape {second.shape}" if has_experts else of_x
        expect_shape("bo", second_bias.shape, (*lead, d), f"[{e}D]", because)
    return LayerArrays(x=tokens, wi=first, wo=second, bi=first_bias, bo=second_bias)


def one_or_pair[T](name: str, value: object, parse: Callable[[str, object], T]) -> tuple[T, ...]:
    if not isinstance(value, tuple | list) or hasattr(value, "qvalue"):
        return (parse(name, value),)
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} entries. Pass one array, or a (gate, up) pair.")
    gate, up = (parse(f"{name}[{i}]", array) for i, array in enumerate(value))
    forms = [
        " scaled by ".join(f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(part))
        for part in (gate, up)
    ]
    if forms[0] != forms[1] or getattr(gate, "block", ()) != getattr(up, "block", ()):
        raise ValueError(
            f"{name} pairs a gate of {forms[0]} with an up of {forms[1]}. Give both one shape and "
            "one type."
        )
    return gate, up


def _mask(value: object, hidden: tuple[int, ...]) -> Array:
    scalar = isinstance(value, int | float | np.generic)
    mask = as_array("hidden_mask", np.asarray(value) if scalar else value)
    if jnp.issubdtype(mask.dtype, jnp.complexfloating) or not (
        mask.dtype == bool or jnp.issubdtype(mask.dtype, jnp.number)
    ):
        raise TypeError(f"hidden_mask has type {mask.dtype}. Pass booleans or real numbers.")
    shape = (1,) * (len(hidden) - mask.ndim) + mask.shape
    if len(shape) > len(hidden) or any(s not in (1, h) for s, h in zip(shape, hidden, strict=True)):
        raise ValueError(
            f"hidden_mask has shape {mask.shape}, which does not broadcast to the hidden value's "
            f"{hidden}. Give each dimension that size, or 1."
        )
    return mask.reshape(shape)
