"""Other projects' grouped matmuls, each with the arguments of `jax.lax.ragged_dot`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from shardmap.kernels.hardware import Device
from shardmap.kernels.problem import UnsupportedError

from .common import importing

type RaggedDot = Callable[[Array, Array, Array], Array]

NAMES = ("ragged_dot", "jax_kernels", "tokamax")


def load(name: str, device: Device) -> RaggedDot:
    """Raises `UnsupportedError`, with the reason, for one that cannot run here."""
    if name == "ragged_dot":
        return jax.lax.ragged_dot
    if name == "jax_kernels" and device.platform == "tpu":
        from jax.experimental.pallas.ops.tpu import megablox

        return lambda x, w, sizes: megablox.gmm(x, w, sizes, x.dtype, (512, 1024, 1024))
    if name == "jax_kernels":
        if device.sm != 90:
            raise UnsupportedError("they need a Hopper GPU or a TPU.")
        return _hopper()
    with importing(name):
        import tokamax
    return tokamax.ragged_dot


def _hopper() -> RaggedDot:
    """JAX's two Mosaic GPU kernels, joined as each other's gradients."""
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    tiles: dict[str, Any] = {"block_m": 128, "block_n": 128, "block_k": 64}
    tiles |= {"max_concurrent_steps": 4, "grid_block_n": 2}

    def backward(saved: tuple[Array, Array, Array], dy: Array) -> tuple[Array, Array, None]:
        x, w, sizes = saved
        dx = ragged_dot(dy, w, group_sizes=sizes, transpose_rhs=True, **tiles)
        return dx, transposed_ragged_dot(x, dy, group_sizes=sizes, **tiles), None

    dot = jax.custom_vjp(lambda x, w, sizes: ragged_dot(x, w, group_sizes=sizes, **tiles))
    dot.defvjp(lambda *arrays: (dot(*arrays), arrays), backward)
    return dot
