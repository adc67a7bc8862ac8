"""Sends each device a different number of rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..kernels.varying import vary, varying_axes
from ..sharding.layouts import Axes
from .recording import Sent, record


class Slices(NamedTuple):
    """The arguments of `jax.lax.ragged_all_to_all`, each `[devices, slices for each]`.

    `output_offsets` says where the slices that this device sends are written on their receivers.
    """

    input_offsets: Array
    send_sizes: Array
    output_offsets: Array
    recv_sizes: Array


def ragged_all_to_all(
    name: str, rows: Array, output: Array, slices: Slices, axes: Axes, usual: int
) -> Array:
    """`output`, with the rows that arrive. A plan counts `usual` rows, as under an even routing."""
    record(Sent(name, "ragged-all-to-all", axes, rows.dtype.name, (usual, *rows.shape[1:])))
    operands = vary((rows, output, slices), varying_axes((rows, output, slices)))
    result: Array = lax.platform_dependent(
        *operands,
        cpu=lambda *operands: _emulated(*operands, axes=axes),
        default=lambda rows, output, slices: lax.ragged_all_to_all(
            rows, output, *map(jnp.ravel, slices), axis_name=axes
        ),
    )
    return result


def _emulated(rows: Array, output: Array, slices: Slices, *, axes: Axes) -> Array:
    """XLA has no such collective for a CPU. Each device gathers every row, and picks its own."""
    sources, targets = (
        lax.all_gather(offsets, axes)[:, lax.axis_index(axes)].ravel()
        for offsets in (slices.input_offsets, slices.output_offsets)
    )
    inside = jnp.arange(len(output), dtype=jnp.int32)[:, None] - targets[None]
    covers = (inside >= 0) & (inside < slices.recv_sizes.ravel()[None])
    which = covers.argmax(1)
    source = sources[which] + jnp.take_along_axis(inside, which[:, None], 1)[:, 0]
    arrived = lax.all_gather(rows, axes)[which // slices.recv_sizes.shape[1], source]
    return jnp.where(lax.expand_dims(covers.any(1), range(1, rows.ndim)), arrived, output)
