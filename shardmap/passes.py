"""Runs a forward and a backward pass, each in its own `shard_map`, under one `custom_vjp`."""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec as P

from .comm.meshes import AnyMesh, manual_axes_for, sizes_of
from .comm.qwix_private import shielded_now
from .kernels.problem import Parts
from .kernels.quantized import Quantized, is_quantized
from .kernels.varying import vary, varying_axes
from .sharding.layouts import Layout
from .specs import make_spec

type Preacts = tuple[Parts, ...]  # For each block of tokens.
type Gradients = Mapping[str, object]  # By the names of the arrays. One that is left out has none.
type _Results = tuple[Array, Counts | None, Preacts | None]  # The fields of `Forward`.


class ArrayFields(Protocol):
    """A dataclass that is a pytree of arrays."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]


class Counts(NamedTuple):
    """For `MoeStats`. `choices` is `[2, E]`: how often each expert was chosen, and not dropped."""

    choices: Array
    rounds: Array


class Forward(NamedTuple):
    """What a forward pass gives."""

    y: Array
    counts: Counts | None = None
    preacts: Preacts | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Passes[Arrays: ArrayFields]:
    """A function of some arrays, as one device computes it and its gradients.

    Attributes:
        forward: takes one device's arrays, and whether to keep the pre-activations.
        backward: takes one device's arrays, any pre-activations, `dy`, and the frozen names.
        specs: the arrays, with a PartitionSpec in the place of each.
        y_spec: of the output.
        preact_spec: of each pre-activation.
        preact_names: what remat policies know those by. With none, they are not kept.
        may_freeze: the arrays whose gradients cost a matmul, which is skipped if none is asked for.
    """

    forward: Callable[[Arrays, bool], Forward]
    backward: Callable[[Arrays, Preacts | None, Array, Container[str]], Gradients]
    specs: Arrays
    y_spec: P
    preact_spec: P = dataclasses.field(default_factory=P)
    preact_names: tuple[str, ...] = ()
    may_freeze: tuple[str, ...] = ()

    def on(self, mesh: AnyMesh) -> Callable[[Arrays], Forward]:
        """The function of whole arrays, which JAX differentiates with `backward`."""
        region = Region(mesh, manual_axes_for(mesh))
        # JAX traces the function and then its forward rule. If that keeps nothing, they are one.
        plain = self._forward(region, keep_preact=False)
        keeping = self._forward(region, keep_preact=True) if self.preact_names else plain
        function = jax.custom_vjp(lambda arrays: Forward(*plain(arrays)))
        function.defvjp(
            functools.partial(self._forward_rule, keeping),
            functools.partial(self._backward_rule, region),
            symbolic_zeros=True,
        )
        return function

    def _forward(self, region: "Region", keep_preact: bool) -> Callable[[Arrays], _Results]:
        def body(local: Arrays) -> _Results:
            y, counts, preacts = self.forward(local, keep_preact)
            return y, counts, preacts

        return region.on_each_device(body, (self.specs,), (self.y_spec, P(), self.preact_spec))

    def _forward_rule(
        self, forward: Callable[[Arrays], _Results], primals: Arrays
    ) -> tuple[Forward, object]:
        arrays = custom_vjp_primal_tree_values(primals)
        y, counts, preacts = forward(arrays)
        for name in self.preact_names:
            preacts = checkpoint_name(preacts, name)
        # Residuals are pytrees of arrays, so names are passed as the keys of a dict with none.
        frozen = {name: () for name in self.may_freeze if _is_frozen(getattr(primals, name))}
        return Forward(y, counts), (arrays, preacts, frozen)

    def _backward_rule(
        self,
        region: "Region",
        residuals: tuple[Arrays, Preacts | None, Mapping[str, tuple[()]]],
        cotangent: Forward,
    ) -> tuple[Arrays | None]:
        arrays, preacts, frozen = residuals
        if isinstance(cotangent.y, SymbolicZero):
            return (None,)

        def body(local: Arrays, preacts: Preacts | None, dy: Array) -> Arrays:
            none = jax.tree.map(lambda _: None, local)
            gradients = {**self.backward(local, preacts, dy, frozen), **dict.fromkeys(frozen)}
            return dataclasses.replace(none, **gradients)

        # The gradient of a `reduced` argument is left unreduced.
        out_specs = jax.tree.map(
            lambda spec: spec.update(reduced=frozenset(), unreduced=spec.reduced),
            dataclasses.replace(self.specs, **dict.fromkeys(frozen)),
        )
        in_specs = self.specs, self.preact_spec, self.y_spec
        return (region.on_each_device(body, in_specs, out_specs)(arrays, preacts, cotangent.y),)


def _is_frozen(primal: object) -> bool:
    parts = jax.tree.leaves(primal, is_leaf=is_quantized)
    return not any(not isinstance(part, Quantized) and part.perturbed for part in parts)


class Region(NamedTuple):
    """A mesh, and the axes over which a call's passes go manual."""

    mesh: AnyMesh
    axes: frozenset[str]

    def on_each_device[R](
        self, body: Callable[..., R], in_specs: object, out_specs: object
    ) -> Callable[..., R]:
        """`body` inside `shard_map`.

        An argument's `reduced` axes vary inside, and a result's `unreduced` ones are not summed.
        """

        def with_partial_sums(*args: object) -> R:
            results = shielded_now(body)(*jax.tree.map(_entering, args))
            return jax.tree.map(_leaving, out_specs, results)

        if not self.axes:
            return with_partial_sums
        # Nested in a caller's shard_map with check_vma on, JAX 0.11 and 0.12 give invalid specs to
        # values that `grad` or `scan` lifts out of ours. So there, the caller's axes are put back.
        nested = bool(self.mesh.manual_axes)
        mapped = jax.shard_map(
            with_partial_sums,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=self.axes,
            check_vma=not nested,
        )
        if nested:
            return lambda *args: vary(mapped(*args), varying_axes(args))
        # Under jit, `body` is traced before a `vmap` with `spmd_axis_name` changes its types.
        return jax.jit(mapped)


def _entering(x: Array) -> Array:
    axes = jax.typeof(x).manual_axis_type.reduced
    return lax.pcast(x, tuple(sorted(axes)), to="varying") if axes else x


def _leaving[T](spec: P, results: T) -> T:
    if not spec.unreduced:
        return results
    return lax.pcast(vary(results, spec.unreduced), tuple(sorted(spec.unreduced)), to="unreduced")


def no_tokens(
    shape: tuple[int, ...], dtype: jnp.dtype, layout: Layout, mesh: AnyMesh, args: object
) -> Array:
    """An empty result, since collectives do not take empty arrays. Its gradients are zero."""
    region, local = Region(mesh, manual_axes_for(mesh)), sizes_of(mesh).block(shape, layout)
    zeros = region.on_each_device(lambda: jnp.zeros(local, dtype), (), make_spec(layout))()
    return vary(zeros, varying_axes(args))
