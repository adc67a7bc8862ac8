"""Chips to compile for on a machine that has none."""

import math
import os
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from ..kernels import hardware
from ..kernels.interpret.mosaic_private import lower_for_named_chips

# Each GPU's clock in GHz and L2 cache in MiB, for XLA's cost model.
_GPUS = {"h100": (1.98, 50), "b200": (1.965, 126)}
CHIPS = (*_GPUS, *(name for name, chip in hardware.CHIPS.items() if chip.topology))
_MOST_GPUS = 2**17


def _target_config(name: str) -> str:
    """A GPU's limits, as an XLA GpuTargetConfigProto."""
    chip, (clock, cache) = hardware.CHIPS[name], _GPUS[name]
    assert chip.sm
    # With CUB's version, XLA sorts as on a real GPU. An older XLA would then look for a device.
    cub = 'cub_version: "3.1.2"' if jax.__version_info__ >= (0, 12, 1) else ""
    return f"""
platform_name: "CUDA"
device_description_str: "{chip.kind}"
dnn_version_info {{ major: 9 minor: 10 }}
runtime_version {{ major: 13 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {chip.sm // 10} feature_extension: ACCELERATED_FEATURES }}
  core_count: {chip.cores} fpus_per_core: 128 clock_rate_ghz: {clock}
  device_memory_size: {chip.memory:.0f} memory_bandwidth: {chip.bandwidth:.0f}
  l2_cache_size: {cache * 2**20} shared_memory_per_core: 233472
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {chip.scratch}
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  {cub}
}}
"""


def offline_mesh(
    axes: Mapping[str, int], chip: str = "h100", *, axis_types: Sequence[AxisType] | None = None
) -> Mesh:
    """A mesh that programs can be compiled for and audited on, but not run on.

    Give it to the shardings of `jax.ShapeDtypeStruct`s. Set `JAX_PLATFORMS=cpu` first.

    Args:
        axes: each axis's size, from major to minor.
        chip: `"h100"` or `"b200"`, in nodes of 8 on a network, which needs the `cuda` extra and no
            GPU. Or up to eight of a TPU, such as `"v5p"`, which needs the `tpu` extra.
        axis_types: as for `jax.sharding.Mesh`. The default is Auto.
    """
    if not isinstance(axes, Mapping) or not all(
        isinstance(size, int | np.integer) and size > 0 for size in axes.values()
    ):
        raise ValueError(f"axes is {axes!r}. Give each axis a size from 1 up, as in {{'fsdp': 8}}.")
    grid = np.array(devices(chip, math.prod(axes.values()))).reshape(tuple(axes.values()))
    return Mesh(grid, tuple(axes), tuple(axis_types or [AxisType.Auto] * len(axes)))


def devices(chip: str, count: int = 8) -> list[jax.Device]:
    """The devices of an `offline_mesh`."""
    if chip not in CHIPS:
        raise ValueError(f"chip={chip!r} is unknown. Use one of {', '.join(CHIPS)}.")
    if count > (most := _MOST_GPUS if chip in _GPUS else 8):
        raise ValueError(f"The mesh has {count} devices. For chip={chip!r}, use {most} at most.")
    try:
        if chip in _GPUS:
            lower_for_named_chips()
            return topologies.get_topology_desc(
                chip, "cuda", target_config=_target_config(chip), topology=f"{-(-count // 8)}x1x8"
            ).devices[:count]
        # Without these, libtpu asks a cloud metadata address about its chips, and takes a lock.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
        topology = hardware.CHIPS[chip].topology or ""
        return topologies.get_topology_desc(topology, "tpu").devices[:count]
    except (RuntimeError, NotImplementedError) as error:
        extra = "cuda" if chip in _GPUS else "tpu"
        raise ValueError(
            f"chip={chip!r} has no compiler here ({error}). Install shardmap's {extra} extra."
        ) from error
