"""Runs whole collectives on one device's arrays, inside `shard_map`."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..kernels.quantized import E4M3, E5M2, E8M0
from ..sharding.layouts import Axes, only
from ..sharding.resharding import Resharding, Step
from .recording import Sent, record


def reshard(name: str, resharding: Resharding, x: Array) -> Array:
    """Takes `x` through the steps. It then varies over just the axes that shard it.

    A GEMM's weight is sent as a matrix where it can: a TPU then re-tiles the shard instead of the
    whole, and does not turn a reduce-scatter into an all-reduce.
    """
    if x.ndim > len(resharding.source):
        resharding = resharding.stacked()
    split = resharding.columns_from
    for step in resharding.steps:
        if step.kind != "slice":
            record(Sent(name, step.kind, step.axes, x.dtype.name, x.shape))
        if split is None or step.dim not in (0, split):
            x = _run_step(step, x, resharding.row_major)
            continue
        matrix = x.reshape(math.prod(x.shape[:split]), math.prod(x.shape[split:]))
        moved = _run_step(dataclasses.replace(step, dim=int(step.dim > 0)), matrix)
        x = moved.reshape(step.result(x.shape, lax.axis_size(step.axes)))
    return x


def all_reduce_max(name: str, x: Array, axes: Axes) -> Array:
    if not axes:
        return x
    record(Sent(name, "all-reduce", axes, x.dtype.name, x.shape))
    largest: Array = lax.pmax(x, axes)
    return largest


def as_bytes(send: Callable[[Array], Array], x: Array) -> Array:
    """`send(x)`, with fp8 as plain bytes. XLA would widen it on some chips."""
    if x.dtype not in (E4M3, E5M2, E8M0):
        return send(x)
    return lax.bitcast_convert_type(send(lax.bitcast_convert_type(x, jnp.uint8)), x.dtype)


def widened_on_cpu(x: Array) -> Array:
    """XLA's CPU compiler aborts on a bf16 sum where only some axes are manual."""
    is_partial = not jax.sharding.get_abstract_mesh().are_all_axes_manual
    would_abort = _platform() == "cpu" and x.dtype == jnp.bfloat16 and is_partial
    return x.astype(jnp.float32) if would_abort else x


def _platform() -> str | None:
    return getattr(jax.sharding.get_abstract_mesh().abstract_device, "platform", None)


def _run_step(step: Step, x: Array, row_major: bool = False) -> Array:
    if x.dtype in (E4M3, E5M2, E8M0):
        return as_bytes(functools.partial(_run_step, step, row_major=row_major), x)
    if (wide := widened_on_cpu(x)) is not x:
        return _run_step(step, wide, row_major).astype(x.dtype)
    # XLA's CPU compiler would transpose element by element to reach an inner dimension. Stacking
    # the blocks on a leading axis copies whole rows instead. For a GPU it would move that dimension
    # first in the stored array, and so copy the weights of every layer of a `scan` at once.
    stacked = step.dim > 0 and (_platform() == "cpu" or (row_major and _platform() != "tpu"))
    match step.kind:
        case "all-gather" if stacked:
            blocks = lax.all_gather(x, step.axes, to="invarying")
            return lax.collapse(jnp.moveaxis(blocks, 0, step.dim), step.dim, step.dim + 2)
        case "reduce-scatter" if stacked:
            before, after = x.shape[: step.dim], x.shape[step.dim + 1 :]
            blocks = x.reshape(*before, lax.axis_size(step.axes), -1, *after)
            return lax.psum_scatter(jnp.moveaxis(blocks, step.dim, 0), step.axes)
        case "all-gather":
            return lax.all_gather(x, step.axes, axis=step.dim, tiled=True, to="invarying")
        case "reduce-scatter":
            return lax.psum_scatter(x, step.axes, scatter_dimension=step.dim, tiled=True)
        case "all-reduce":
            return lax.psum(x, step.axes)
        case "collective-permute":
            return _reorder(x, step)
        case "slice":
            return _slice(x, step)


def _slice(x: Array, step: Step) -> Array:
    order = step.order or step.axes
    before, after = x.shape[: step.dim], x.shape[step.dim + 1 :]
    sizes = [lax.axis_size(axis) for axis in order]
    x = x.reshape(*before, *sizes, x.shape[step.dim] // math.prod(sizes), *after)
    for axis in step.axes:
        x = lax.dynamic_slice_in_dim(x, lax.axis_index(axis), 1, step.dim + order.index(axis))
    return lax.collapse(x, step.dim, step.dim + len(order) + 1)


def _reorder(x: Array, step: Step) -> Array:
    """Sends each block from its device under `step.axes` to its device under `step.order`."""
    in_mesh_order, old = device_numbers(step.axes)
    _, new = device_numbers(step.order)
    moved: Array = lax.ppermute(x, in_mesh_order, list(zip(old, new, strict=True)))
    return moved


def device_numbers(axes: Axes) -> tuple[Axes, list[int]]:
    """`axes` in mesh order, which `ppermute` requires, and each block's device in that order."""
    in_mesh_order = only(jax.sharding.get_abstract_mesh().axis_names, axes)
    sizes = [lax.axis_size(axis) for axis in in_mesh_order]
    numbers = np.arange(math.prod(sizes)).reshape(sizes)
    return in_mesh_order, numbers.transpose([in_mesh_order.index(a) for a in axes]).ravel().tolist()
