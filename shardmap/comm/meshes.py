"""Finds the mesh and its device, and enters `shard_map` with every argument in its layout."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..kernels.hardware import Device
from ..kernels.varying import vary, varying_axes
from ..sharding.layouts import Layout, MeshSizes, entry_axes, flat, only, read_spec
from ..specs import SpecError, make_spec
from .qwix_private import shielded

type AnyMesh = Mesh | AbstractMesh


def find_mesh(mesh: AnyMesh | None, arrays: object = ()) -> AnyMesh:
    """The `mesh` argument, else the context's, else that of the arrays. It may be empty."""
    context = jax.sharding.get_abstract_mesh()
    if mesh is None:
        found = map(_abstract_mesh_of, jax.tree.leaves(arrays))
        return next((m for m in (context, *found) if not m.empty), context)
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh is {mesh!r}. Pass a jax.sharding.Mesh, as jax.make_mesh returns.")
    if context.empty or context == mesh.abstract_mesh:
        return mesh
    if context.shape_tuple != mesh.shape_tuple:
        raise SpecError(
            f"mesh has axes {dict(mesh.shape)}, but the context's mesh has {dict(context.shape)}. "
            "Leave mesh out, or make the call under jax.set_mesh(mesh)."
        )
    return context  # The same mesh, with the axis types that hold here.


def sizes_of(mesh: AnyMesh) -> MeshSizes:
    return MeshSizes(tuple(mesh.shape.items()), frozenset(mesh.manual_axes))


def device_of(mesh: AnyMesh) -> Device | None:
    """The kind of chip that will run the program, or None if an abstract mesh does not say."""
    if chip := mesh.abstract_mesh.abstract_device:
        return Device(chip.platform, chip.device_kind, chip.num_cores)
    return Device.default() if mesh.empty else None


def resolve_specs[S](specs: S | None, kind: type[S], mesh: AnyMesh, arrays: object) -> S:
    """`specs`, or specs that split nothing if it was left out."""
    if specs is None:
        if spec := first_split(arrays):
            raise SpecError(
                f"specs is left out, but an argument is sharded as {spec}, and would be gathered "
                f"whole. Pass {kind.__name__}, as {kind.__name__}.from_axes makes."
            )
        return kind(*(P() for _ in dataclasses.fields(kind)))  # type: ignore[arg-type]
    if not isinstance(specs, kind):
        raise SpecError(f"specs is {specs!r}. Pass a shardmap.{kind.__name__}, or leave it out.")
    if mesh.empty and (axes := flat(map(_axes_of, vars(specs).values()))):
        raise SpecError(
            f"specs names axis {axes[0]!r}, but there is no mesh. Pass mesh=..., or make the "
            "call under jax.set_mesh(mesh)."
        )
    return specs


def first_split(arrays: object) -> P | None:
    """The spec of the first array whose type says that it is split."""
    shardings = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves(arrays))
    split = (s.spec for s in shardings if any(s.mesh.shape[a] > 1 for a in _axes_of(s.spec)))
    return next(split, None)


def stored_layout(
    specs: Any, kind: type, name: str, shape: tuple[int, ...], mesh: AnyMesh
) -> Layout:
    """The layout of one weight, checked without the rank of x that the other specs need."""
    faults: list[str] = []
    spec = getattr(resolve_specs(specs, kind, mesh, ()), name)
    layout = read_spec(name, spec, shape, sizes_of(mesh), faults)
    if faults:
        raise SpecError(faults[0])
    return layout


def _axes_of(spec: P) -> tuple[str, ...]:
    return flat(map(entry_axes, spec.partitions))


def place[T](args: T, in_specs: T, mesh: AnyMesh) -> T:
    """Brings over arrays that are committed to other devices, which `jit` would refuse."""

    def bring(x: Any, spec: P) -> Any:
        if isinstance(x, jax.core.Tracer) or not getattr(x, "committed", False):
            return x
        if isinstance(mesh, AbstractMesh):
            return x if _abstract_mesh_of(x) == mesh else jax.device_put(x, spec)
        if getattr(x.sharding, "mesh", None) == mesh:
            return x
        return jax.device_put(x, NamedSharding(mesh, spec))

    return args if mesh.empty or mesh.manual_axes else jax.tree.map(bring, args, in_specs)


def _abstract_mesh_of(x: Array) -> AbstractMesh:
    return jax.typeof(x).sharding.mesh


def pin(x: Array, spec: P, mesh: AnyMesh) -> Array:
    """Gives `x` this spec on the mesh's Explicit axes, where specs are part of its type."""
    if not mesh.explicit_axes:
        return x
    explicit = make_spec(only(entry_axes(entry), mesh.explicit_axes) for entry in spec.partitions)
    explicit = explicit.update(reduced=spec.reduced)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        pinned: Array = jax.sharding.reshard(x, NamedSharding(mesh, explicit))
    return pinned


def enter[T](args: T, in_specs: Any, mesh: AnyMesh, reduce_dtype: jnp.dtype) -> T:
    """Gives the arguments the types that `on_each_device` and their gradients will have."""
    axes = varying_axes(args)

    def one(x: Array, spec: P) -> Array:
        # Over a caller's manual axes all arguments must vary alike. Differentiating this cast is
        # what sums a weight's gradient over the caller's data axis.
        if varying_axes(x) != axes:
            # XLA's CPU compiler aborts on a bf16 sum where only some axes are manual.
            on_cpu = getattr(device_of(mesh), "platform", None) == "cpu"
            widen = x.dtype in (jnp.bfloat16, jnp.float16) and (
                on_cpu or reduce_dtype == jnp.float32
            )
            x = vary(x.astype(jnp.float32) if widen else x, axes).astype(x.dtype)
        return pin(x, spec, mesh)

    return jax.tree.map(one, args, in_specs)


@dataclasses.dataclass(frozen=True)
class Region:
    """A mesh, and the axes over which this call's passes go manual."""

    mesh: AnyMesh
    axes: frozenset[str]

    @classmethod
    def here(cls, mesh: AnyMesh) -> "Region":
        """Every axis that is not yet manual, less any Explicit one that a `vmap` has mapped away.

        Only `shard_map` knows those, and only now: the backward pass is traced outside the `vmap`.
        """
        axes = set(mesh.axis_names) - set(mesh.manual_axes)

        def note_manual_axes() -> None:
            axes.intersection_update(jax.sharding.get_abstract_mesh().manual_axes)

        if mesh.explicit_axes:
            jax.eval_shape(jax.shard_map(note_manual_axes, mesh=mesh, in_specs=(), out_specs=None))
        return cls(mesh, frozenset(axes))

    def on_each_device(
        self, body: Callable[..., Any], in_specs: Any, out_specs: Any
    ) -> Callable[..., Any]:
        """`body` inside `shard_map`. Call it under a `custom_vjp`.

        An argument's `reduced` axes vary inside, and a result's `unreduced` ones are not summed.
        """
        body = shielded(functools.partial(_with_partial_sums, body, out_specs))
        if not self.axes:
            return body
        # Nested in a caller's shard_map with check_vma on, JAX 0.11 and 0.12 give invalid specs to
        # values that `grad` or `scan` lifts out of ours. So there, the caller's axes are put back.
        nested = bool(self.mesh.manual_axes)
        mapped = jax.shard_map(
            body,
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


def _with_partial_sums(body: Callable[..., Any], out_specs: Any, *args: Any) -> Any:
    def entering(x: Array) -> Array:
        axes = jax.typeof(x).manual_axis_type.reduced
        return lax.pcast(x, tuple(sorted(axes)), to="varying") if axes else x

    def leaving(spec: P, results: Any) -> Any:
        if not spec.unreduced:
            return results
        return lax.pcast(
            vary(results, spec.unreduced), tuple(sorted(spec.unreduced)), to="unreduced"
        )

    return jax.tree.map(leaving, out_specs, body(*jax.tree.map(entering, args)))


def gradient_specs[T](specs: T) -> T:
    return jax.tree.map(lambda s: s.update(reduced=frozenset(), unreduced=s.reduced), specs)


def no_tokens(
    shape: tuple[int, ...], dtype: jnp.dtype, layout: Layout, mesh: AnyMesh, args: object
) -> Array:
    """An empty result, since collectives do not take empty arrays. Its gradients are zero."""
    local = [size // sizes_of(mesh).count(axes) for size, axes in zip(shape, layout, strict=True)]
    zeros = Region.here(mesh).on_each_device(
        lambda: jnp.zeros(local, dtype), (), make_spec(layout)
    )()
    return vary(zeros, varying_axes(args))
