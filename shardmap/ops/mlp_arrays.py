"""The arrays of an MLP: the forms that they come in, and checks that they fit each other."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..kernels.quantized import Quantized
from ..kernels.spec import Parts
from ..sharding.layouts import MeshSizes
from ..sharding.planner import MlpPlan, plan_mlp
from ..specs import MlpSpecs, make_spec
from .arguments import as_array, as_float_array, as_weight, expect_shape, expect_widths
from .lora import Adapters
from .weights import spec_of


class MlpArrays(NamedTuple):
    """Without biases, `bi` is empty. `mask` has the rank of `x`. A weight may be `Quantized`."""

    x: Array
    wi: Any
    wo: Any
    bi: Parts
    bo: Array | None
    mask: Array | None
    lora: Adapters = Adapters()

    @classmethod
    def parse(
        cls, x: Any, wi: Any, wo: Any, bi: Any, bo: Any, mask: Any, lora: Any = None, scale: Any = 1
    ) -> "MlpArrays":
        x, wi, wo = as_float_array("x", x), one_or_pair("wi", wi, as_weight), as_weight("wo", wo)
        if x.ndim < 1:
            raise ValueError("x is a scalar. Give it the shape [..., D].")
        shape = wi[0].shape
        fused = len(wi) == 1 and len(shape) == 3
        if len(shape) != 2 and not (fused and shape[1] == 2):
            raise ValueError(
                f"wi has shape {shape}. Pass [D, 2, F], a (gate, up) pair of [D, F], or one "
                "[D, F] for an ungated MLP."
            )
        expect_widths("wi", shape)
        d, f = x.shape[-1], shape[-1]
        form = "[D, 2, F]" if fused else "[D, F]"
        expect_shape("wi", shape, (d, *shape[1:]), form, f"x has shape {x.shape}")
        because = f"wi has shape {shape}"
        if len(wi) == 1 and not fused and wo.shape == (f / 2, d):
            because += " (if that is gate and up side by side, reshape it to [D, 2, F])"
        expect_shape("wo", wo.shape, (f, d), "[F, D]", because)

        bi = first_bias(bi, wi, shape[1:], "[2, F]" if fused else "[F]")
        if bo is not None:
            bo = as_float_array("bo", bo)
            expect_shape("bo", bo.shape, (d,), "[D]", f"x has shape {x.shape}")
        mask = None if mask is None else _mask(mask, (*x.shape[:-1], f))
        return cls(
            x, wi, wo, bi, bo, mask, Adapters.parse(lora, scale, d, f, fused or len(wi) == 2)
        )

    @property
    def gated(self) -> bool:
        return len(self.wi) == 2 or self.wi[0].ndim == 3

    @property
    def specs_type(self) -> type[MlpSpecs]:
        return MlpSpecs

    def plan(self, specs: MlpSpecs, mesh: MeshSizes) -> MlpPlan:
        mask_shape = None if self.mask is None else self.mask.shape
        return plan_mlp(specs, mesh, self.x.shape, self.wi[0].shape, mask_shape)

    @property
    def parameters(self) -> dict[str, Any]:
        """By their names in the plan."""
        return {"wi": self.wi, "wo": self.wo, "bi": self.bi, "bo": self.bo} | self.lora._asdict()

    def partition_specs(self, plan: MlpPlan) -> Any:
        """A PartitionSpec in place of each array."""
        own = [spec_of(getattr(plan, name), arrays) for name, arrays in self.parameters.items()]
        mask: Any = None if self.mask is None else make_spec(plan.mask.source)
        x: Any = make_spec(plan.x.stored)
        return MlpArrays._make([x, *own[:4], mask, Adapters(*own[4:])])


def as_pairs[A](arrays: A) -> A:
    """With the gate/up axis of `wi` and `bi` taken apart."""
    given: Any = arrays
    wi, bi = (
        tuple(
            x.part(i) if isinstance(x, Quantized) else x[..., i, :] for x in parts for i in (0, 1)
        )
        for parts in (given.wi, given.bi)
    )
    return given._replace(wi=wi, bi=bi)


def stacked[A](arrays: A) -> A:
    """The inverse of `as_pairs`, for gradients."""
    given: Any = arrays
    wi, bi = (parts and (jnp.stack(parts, -2),) for parts in (given.wi, given.bi))
    return given._replace(wi=wi, bi=bi)


def one_or_pair(name: str, value: Any, parse: Callable[[str, Any], Any] = as_float_array) -> Parts:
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


def first_bias(value: Any, wi: Parts, shape: tuple[int, ...], form: str) -> Parts:
    """`bi`, with parts as `wi` has them, or with none."""
    if value is None:
        return ()
    bi = one_or_pair("bi", value)
    if len(bi) != len(wi):
        forms = ("one array", "a (gate, up) pair")
        raise ValueError(f"bi is {forms[len(bi) - 1]}. Like wi, make it {forms[len(wi) - 1]}.")
    expect_shape("bi", bi[0].shape, shape, form, f"wi has shape {wi[0].shape}")
    return bi


def _mask(value: Any, hidden: tuple[int, ...]) -> Array:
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
