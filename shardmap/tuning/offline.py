"""Chips to compile for on a machine that has none."""

import dataclasses
import hashlib
import math
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.experimental import topologies
from jax.extend.mlir import ir
from jax.sharding import AxisType, Mesh
from jax.stages import Compiled, Lowered

from ..kernels import hardware

CHIPS = ("h100", *(name for name, chip in hardware.CHIPS.items() if chip.topology))
_CHIP = hardware.CHIPS["h100"]
_MOST_GPUS = 2**17

# The limits of an H100 SXM, as an XLA GpuTargetConfigProto.
_H100 = f"""
platform_name: "CUDA"
device_description_str: "{_CHIP.kind}"
dnn_version_info {{ major: 9 minor: 10 }}
runtime_version {{ major: 13 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: {_CHIP.cores} fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: {_CHIP.memory:.0f} memory_bandwidth: {_CHIP.bandwidth:.0f}
  l2_cache_size: 52428800 shared_memory_per_core: 233472
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {_CHIP.scratch}
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
"""


def offline_mesh(
    axes: Mapping[str, int], chip: str = "h100", *, axis_types: Sequence[AxisType] | None = None
) -> Mesh:
    """A mesh that programs can be compiled for and audited on, but not run on.

    Give it to the shardings of `jax.ShapeDtypeStruct`s. Set `JAX_PLATFORMS=cpu` first.

    Args:
        axes: each axis's size, from major to minor.
        chip: `"h100"`, in nodes of eight, which needs the `cuda` extra and no GPU. Or up to eight
            of a TPU, such as `"v5p"`, which needs the `tpu` extra.
        axis_types: as for `jax.sharding.Mesh`. The default is Auto.
    """
    if not isinstance(axes, Mapping) or not all(
        isinstance(size, int | np.integer) and size > 0 for size in axes.values()
    ):
        raise ValueError(f"axes is {axes!r}. Give each axis a size from 1 up, as in {{'fsdp': 8}}.")
    grid = np.array(devices(chip, math.prod(axes.values()))).reshape(tuple(axes.values()))
    return Mesh(grid, tuple(axes), tuple(axis_types or [AxisType.Auto] * len(axes)))


def devices(chip: str, count: int = 8) -> list[Any]:
    """The devices of an `offline_mesh`."""
    if chip not in CHIPS:
        raise ValueError(f"chip={chip!r} is unknown. Use one of {', '.join(CHIPS)}.")
    if count > (most := _MOST_GPUS if chip == "h100" else 8):
        raise ValueError(f"The mesh has {count} devices. For chip={chip!r}, use {most} at most.")
    try:
        if chip == "h100":
            return topologies.get_topology_desc(
                "h100", "cuda", target_config=_H100, topology=f"1x{-(-count // 8)}x8"
            ).devices[:count]
        # Without these, libtpu asks a cloud metadata address about its chips, and takes a lock.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
        topology = hardware.CHIPS[chip].topology or ""
        return topologies.get_topology_desc(topology, "tpu").devices[:count]
    except (RuntimeError, NotImplementedError) as error:
        extra = "cuda" if chip == "h100" else "tpu"
        raise ValueError(
            f"chip={chip!r} has no compiler here ({error}). Install shardmap's {extra} extra."
        ) from error


@dataclasses.dataclass(frozen=True)
class GpuKernel:
    """What the compiler made of one GPU kernel."""

    name: str
    ptx: str
    ptxas_log: str
    shared_bytes: int = 0

    @property
    def registers(self) -> int:
        """The most that a thread may hold. Warp-specialised kernels raise it after launch."""
        raised = re.findall(r"setmaxnreg\.inc\S* (\d+)", self.ptx)
        return max(map(int, raised or re.findall(r"Used (\d+) registers", self.ptxas_log)))

    @property
    def spilled_bytes(self) -> int:
        return max(map(int, re.findall(r"(\d+) bytes spill stores", self.ptxas_log)))

    @property
    def serialised(self) -> bool:
        """Whether ptxas made each wgmma wait for the one before."""
        return "serialized" in self.ptxas_log


def compile_with_kernels(lowered: Lowered) -> tuple[Compiled, list[GpuKernel]]:
    """Compiles a newly lowered program, and reports every Mosaic GPU kernel in it."""
    from unittest import mock  # It loads asyncio, which `import shardmap` has no use for.

    _renew_kernel_hashes(lowered.compiler_ir())
    kernels = []
    with tempfile.TemporaryDirectory() as folder:
        settings = {"TO": folder, "PTX": "1", "PTXAS": "1"}
        settings = {f"MOSAIC_GPU_DUMP_{key}": value for key, value in settings.items()}
        with mock.patch.dict(os.environ, settings):
            compiled = lowered.compile()
        for log in sorted(Path(folder).glob("*.ptxas")):
            name = re.sub(r"_\d+$", "", log.stem)
            passes = log.with_suffix(".mlir-passes.log").read_text()
            shared = re.search(r"dynamic_shared_memory_size (%\w+)", passes)
            size = shared and re.search(rf"{shared[1]} = arith.constant (\d+)", passes)
            ptx = log.with_suffix(".ptx").read_text()
            kernels.append(GpuKernel(name, ptx, log.read_text(), int(size[1]) if size else 0))
    return compiled, kernels


def _renew_kernel_hashes(module: Any) -> None:
    """The compiler keeps kernels by their hash, and reports only those that it has not seen."""
    salt = os.urandom(16)

    def renew(op: Any) -> ir.WalkResult:
        config = op.attributes.get("mhlo.backend_config")
        if config and "kernel_hash" in config:
            entries = {entry.name: entry.attr for entry in config}
            digest = hashlib.sha256(salt + entries["kernel_hash"].value_bytes).digest()
            entries["kernel_hash"] = ir.StringAttr.get(digest)
            op.attributes["mhlo.backend_config"] = ir.DictAttr.get(entries)
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(renew)
