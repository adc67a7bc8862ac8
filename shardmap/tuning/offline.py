"""Chips to compile for on a machine that has none."""

import contextlib
import dataclasses
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax.experimental import topologies

from ..kernels import hardware

CHIPS = ("h100", *(name for name, chip in hardware.CHIPS.items() if chip.topology))
_CHIP = hardware.CHIPS["h100"]

# The limits of an H100 SXM, as an XLA GpuTargetConfigProto.
_H100 = f"""
platform_name: "CUDA"
device_description_str: "{_CHIP.kind}"
dnn_version_info {{ major: 9 minor: 10 }}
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


def devices(chip: str) -> list[Any]:
    """Eight devices that programs can be compiled for, but not run on.

    `"h100"` needs the `cuda` extra, and the TPUs the `tpu` extra. Set `JAX_PLATFORMS=cpu` first.
    """
    if chip not in CHIPS:
        raise ValueError(f"chip={chip!r} is unknown. Use one of {', '.join(CHIPS)}.")
    try:
        if chip == "h100":
            return topologies.get_topology_desc(
                "h100", "cuda", target_config=_H100, topology="1x1x8"
            ).devices
        # Without these, libtpu asks a cloud metadata address about its chips, and takes a lock.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
        return topologies.get_topology_desc(hardware.CHIPS[chip].topology or "", "tpu").devices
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


@contextlib.contextmanager
def mosaic_gpu_kernels() -> Iterator[list[GpuKernel]]:
    """Fills the list, on exit, with the Mosaic GPU kernels that were compiled inside the block."""
    kernels: list[GpuKernel] = []
    with tempfile.TemporaryDirectory() as folder:
        settings = {"TO": folder, "PTX": "1", "PTXAS": "1"}
        settings = {f"MOSAIC_GPU_DUMP_{key}": value for key, value in settings.items()}
        before = {key: os.environ[key] for key in settings if key in os.environ}
        os.environ.update(settings)
        try:
            yield kernels
        finally:
            for key in settings:
                del os.environ[key]
            os.environ.update(before)
        for log in sorted(Path(folder).glob("*.ptxas")):
            name = re.sub(r"_\d+$", "", log.stem)
            passes = log.with_suffix(".mlir-passes.log").read_text()
            shared = re.search(r"dynamic_shared_memory_size (%\w+)", passes)
            size = shared and re.search(rf"{shared[1]} = arith.constant (\d+)", passes)
            ptx = log.with_suffix(".ptx").read_text()
            kernels.append(GpuKernel(name, ptx, log.read_text(), int(size[1]) if size else 0))
