"""What the benchmark commands share."""

from collections.abc import Sequence
from typing import Any

from shardmap.kernels.hardware import chip_of


def only_known(flag: str, given: Sequence[str], known: Sequence[str]) -> list[str]:
    """`given`, or all that is known if it is empty."""
    for name in given:
        if name not in known:
            raise ValueError(f"--{flag} has {name!r}, which is unknown. Use {', '.join(known)}.")
    return list(given or known)


def overlap_flags(device: Any) -> dict[str, Any]:
    """The XLA options that every program on several devices is compiled with, plain JAX too."""
    chip = chip_of(device.device_kind)
    return chip.overlap_flags if chip else {}
