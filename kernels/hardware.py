"""The one table of chips. Its rates are the makers' published ceilings, not measurements."""

import dataclasses
import re

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from . import capabilities

_MIB, _GIB = 2**20, 2**30
# The chips on which int8 is not twice as fast as 16 bits. Blackwell Ultra gave up most of its int8.
_INT8_RATES = {"v4": 275e12, "7x": None, "b300": 125e12, "gb300": 165e12}
# In GB/s, where it is not one InfiniBand port of that GPU's generation.
_NETWORKS = {
    "b300": 100,
    "gb300": 100,
    "v4": 6.25,
    "v5e": 3.125,
    "v5p": 6.25,
    "v6e": 12.5,
    "7x": 6.25,
}
_PODS = {"v4": 4096, "v5e": 256, "v5p": 8960, "v6e": 256, "7x": 18432}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chip:
    """One kind of accelerator, as one JAX device sees it.

    Attributes:
        name: what users call it.
        kind: JAX's `device_kind` for it.
        pattern: matches every such `device_kind`, among the chips that come after it in `CHIPS`.
        platform: `"gpu"` or `"tpu"`.
        flops: the dense 16-bit rate.
        memory: bytes of HBM.
        bandwidth: bytes a second to and from HBM.
        link: bytes a second to one neighbour. A card's optional NVLink bridge is not counted.
        cores: a GPU's multiprocessors, or a TPU's TensorCores.
        scratch: bytes of shared memory that a GPU's block may have, or of VMEM in a TPU's core.
        node: how many chips those links join, or None if they join a whole slice.
        sm: a GPU's compute capability. 80 is Ampere, 90 Hopper and 100 Blackwell.
        mxu: the side of a TPU's matrix unit.
        wrap: a TPU's axis wraps around if its length is a multiple of this.
        topology: libtpu's name for eight of these devices.
    """

    name: str
    kind: str
    pattern: str
    platform: str
    flops: float
    memory: float
    bandwidth: float
    link: float
    cores: int
    scratch: int
    node: int | None = None
    sm: int | None = None
    mxu: int | None = None
    wrap: int | None = None
    topology: str | None = None

    @property
    def device(self) -> "Device":
        return Device(self.platform, self.kind, self.cores, self.sm)

    @property
    def network(self) -> float:
        """Bytes a second from one device to other nodes or slices, in the maker's own systems."""
        return _NETWORKS.get(self.name, 25 if self.sm == 80 else 50) * 1e9

    @property
    def largest_node(self) -> int:
        """The most devices that its links can join: a node, or a TPU's pod."""
        return self.node or _PODS[self.name]

    def rate(self, dtype: DTypeLike) -> float | None:
        """Dense operations a second on `dtype`, or None if the matrix unit lacks the type.

        Other types than bfloat16, float16, int8, float8_e4m3fn and float8_e5m2 have no rate.
        """
        name = jnp.dtype(dtype).name
        if name in ("bfloat16", "float16"):
            return self.flops
        if name == "int8":
            return _INT8_RATES.get(self.name, 2 * self.flops)
        has_fp8 = self.name == "7x" or (self.sm or 0) >= capabilities.FIRST_WITH_FP8
        return 2 * self.flops if has_fp8 and name in ("float8_e4m3fn", "float8_e5m2") else None

    def directions(self, devices: int) -> int:
        """How many ways a ring of `devices` can send at once. A switch gains nothing from two."""
        return 2 if self.wrap and devices % self.wrap == 0 else 1


# fmt: off
_GPUS = (
    # name, kind, pattern, then TFLOP/s, GiB, TB/s of HBM, GB/s of a link, cores, sm and node
    ("h100-pcie",      "H100 PCIe",        r"H100 PCIe",      756,  80, 2.00,  64, 114,  90, 8),
    ("h100-nvl",       "H100 NVL",         r"H[18]00 NVL",    835,  94, 3.90,  64, 132,  90, 8),
    ("h100",           "H100 80GB HBM3",   r"\bH100",         989,  80, 3.35, 450, 132,  90, 8),
    ("h200-nvl",       "H200 NVL",         r"H200 NVL",       835, 140, 4.80,  64, 132,  90, 8),
    ("h200",           "H200",             r"\bH200",         989, 140, 4.80, 450, 132,  90, 8),
    ("gh200-144gb",    "GH200 144G HBM3e", r"GH200 144",      989, 144, 4.90, 450, 132,  90, 2),
    ("gh200",          "GH200 480GB",      r"GH200",          989,  96, 4.00, 450, 132,  90, 4),
    ("h800-pcie",      "H800 PCIe",        r"H800 PCIe",      756,  80, 2.00,  64, 114,  90, 8),
    ("h800",           "H800",             r"\bH800",         989,  80, 3.35, 200, 132,  90, 8),
    ("h20-141gb",      "H20-3e",           r"\bH20-3e",       148, 140, 4.80, 450,  78,  90, 8),
    ("h20",            "H20",              r"\bH20\b",        148,  96, 4.00, 450,  78,  90, 8),
    ("a100-pcie-40gb", "A100-PCIE-40GB",   r"A100-PCIE-40",   312,  40, 1.56,  32, 108,  80, 8),
    ("a100-pcie",      "A100 80GB PCIe",   r"A.00 80GB PCIe", 312,  80, 1.94,  32, 108,  80, 8),
    ("a100-40gb",      "A100-SXM4-40GB",   r"A100.*\b40GB",   312,  40, 1.56, 300, 108,  80, 8),
    ("a100",           "A100-SXM4-80GB",   r"\bA100\b",       312,  80, 2.04, 300, 108,  80, 8),
    ("a800",           "A800-SXM4-80GB",   r"\bA800\b",       312,  80, 2.04, 200, 108,  80, 8),
    ("a30",            "A30",              r"\bA30\b",        165,  24, 0.93,  32,  56,  80, 8),
    ("b200",           "B200",             r"\bB200",        2250, 180, 7.70, 900, 148, 100, 8),
    ("gb200",          "GB200",            r"\bGB200",       2500, 186, 8.00, 900, 152, 100, 72),
    ("b300",           "B300 SXM6 AC",     r"\bB300",        2250, 270, 7.70, 900, 148, 103, 8),
    ("gb300",          "GB300",            r"\bGB300",       2500, 279, 8.00, 900, 152, 103, 72),
)
_TPUS = (  # A 7x chip is two devices.
    # As above up to cores, then MiB of VMEM, mxu, wrap and topology
    ("v4",  "TPU v4",      r"TPU v4$",          275, 32, 1.23, 45, 2,  16, 128,  4, None),
    ("v5e", "TPU v5 lite", r"TPU v5( lite|e)",  197, 16, 0.82, 45, 1, 128, 128, 16, "v5e:2x4"),
    ("v5p", "TPU v5",      r"TPU v5",           459, 95, 2.77, 90, 2,  64, 128,  4, "v5p:2x2x2"),
    ("v6e", "TPU v6 lite", r"TPU v6",           918, 32, 1.64, 90, 1, 128, 256, 16, "v6e:2x4"),
    ("7x",  "TPU7x",       r"TPU ?7",          1154, 96, 3.69, 90, 1,  64, 256,  4, "tpu7x:2x2x1"),
)
CHIPS: dict[str, Chip] = {
    name: Chip(
        name=name, kind=f"NVIDIA {kind}", pattern=pattern, platform="gpu", flops=flops * 1e12,
        memory=memory * _GIB, bandwidth=bandwidth * 1e12, link=link * 1e9, cores=cores,
        scratch=capabilities.shared_bytes(sm), sm=sm, node=node,
    )
    for name, kind, pattern, flops, memory, bandwidth, link, cores, sm, node in _GPUS
} | {
    name: Chip(
        name=name, kind=kind, pattern=pattern, platform="tpu", flops=flops * 1e12,
        memory=memory * _GIB, bandwidth=bandwidth * 1e12, link=link * 1e9, cores=cores,
        scratch=vmem * _MIB, mxu=mxu, wrap=wrap, topology=topology,
    )
    for name, kind, pattern, flops, memory, bandwidth, link, cores, vmem, mxu, wrap, topology
    in _TPUS
}
# fmt: on


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.search(chip.pattern, device_kind)), None)


def chip_named(name: object) -> Chip:
    if not isinstance(name, str) or name.lower() not in CHIPS:
        raise ValueError(f"chip={name!r} is unknown. Use one of {', '.join(CHIPS)}.")
    return CHIPS[name.lower()]


@dataclasses.dataclass(frozen=True)
class Device:
    """A device as JAX describes it. One that is not in `CHIPS` gets the least of its family.

    Attributes:
        sm: an NVIDIA GPU's compute capability, which decides what kernels it gets. Left out, it is
            that of the local GPUs of this kind, or else the one that the kind's name implies.
    """

    platform: str
    kind: str
    cores: int | None = None
    sm: int | None = None

    def __post_init__(self) -> None:
        if self.sm is None and self.platform in ("gpu", "cuda"):
            chip = chip_of(self.kind)
            named = chip.sm if chip else capabilities.implied_by_name(self.kind)
            object.__setattr__(self, "sm", capabilities.of_local_gpu(self.kind) or named)

    @classmethod
    def of(cls, device: jax.Device) -> "Device":
        cores = getattr(device, "core_count", None)
        return cls(device.platform, device.device_kind, cores, capabilities.reported_by(device))

    @classmethod
    def default(cls) -> "Device":
        named = jax.config.jax_default_device
        device = named if isinstance(named, jax.Device) else jax.local_devices(backend=named)[0]
        return cls.of(device)

    @property
    def abstract(self) -> jax.sharding.AbstractDevice:
        return jax.sharding.AbstractDevice(self.kind, self.cores, self.platform)

    @property
    def chip(self) -> Chip | None:
        """None also where the name only resembles that of a chip of another generation."""
        chip = chip_of(self.kind)
        return chip if chip and chip.sm == self.sm else None

    @property
    def label(self) -> str:
        """For messages."""
        if self.sm:
            return f"{self.kind!r}, of compute capability {capabilities.dotted(self.sm)}"
        if self.kind.startswith("NVIDIA"):
            return f"{self.kind!r}, whose compute capability is known only where it is installed"
        return repr(self.kind)

    @property
    def has_tmem(self) -> bool:
        """Whether it is a B200 or its kin, which sum in tensor memory."""
        return self.sm in capabilities.WITH_TMEM

    def lacks(self, dtype: DTypeLike) -> bool:
        """Whether its matrix unit is known not to take this 8-bit type."""
        if self.sm:
            return jnp.dtype(dtype) != jnp.int8 and self.sm < capabilities.FIRST_WITH_FP8
        return self.chip is not None and not self.chip.rate(dtype)

    @property
    def scratch(self) -> int:
        if self.platform != "tpu":
            return capabilities.shared_bytes(self.sm)
        return self.chip.scratch if self.chip else 16 * _MIB

    @property
    def mxu(self) -> int:
        return (self.chip and self.chip.mxu) or 128
