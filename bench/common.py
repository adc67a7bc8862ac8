"""What the benchmark commands share."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence

import jax

from shardmap.kernels.hardware import Chip, chip_of
from shardmap.kernels.problem import UnsupportedError


def only_known(flag: str, given: Sequence[str], known: Sequence[str]) -> list[str]:
    """`given`, or all that is known if it is empty."""
    for name in given:
        if name not in known:
            raise ValueError(f"--{flag} has {name!r}, which is unknown. Use {', '.join(known)}.")
    return list(given or known)


@contextlib.contextmanager
def importing(peer: str) -> Iterator[None]:
    """Raises `UnsupportedError` if that package is not installed, or if the block fails."""
    if not importlib.util.find_spec(peer):
        raise UnsupportedError("it is not installed.")
    try:
        yield
    except Exception as error:  # A peer built for another JAX fails in any way it likes.
        raise UnsupportedError(f"it does not import: {error!r}") from error


def flags_for(chip: Chip) -> dict[str, str | bool]:
    """XLA's options that let a collective run beside a matmul."""
    if chip.platform == "gpu":
        return {
            "xla_gpu_enable_latency_hiding_scheduler": True,
            "xla_gpu_enable_highest_priority_async_stream": True,
        }
    if chip.name == "v6e":
        return {"xla_tpu_enable_sparse_core_collective_offload_all_gather": True}
    return {}


def overlap_flags(device: jax.Device) -> dict[str, str | bool]:
    """The XLA options that every program on several devices is compiled with, plain JAX too."""
    chip = chip_of(device.device_kind)
    return flags_for(chip) if chip else {}
