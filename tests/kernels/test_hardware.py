"""The table of chips."""

import pytest
from jax.experimental.pallas import tpu as pltpu

from shardmap.kernels.hardware import CHIPS, Device, chip_of


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_a_chip_is_known_by_its_own_kind(chip):
    assert chip_of(chip.kind) is chip


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA H100", "h100"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA H20", "h20"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A800 80GB PCIe", "a100-pcie"),
        ("NVIDIA GB200", "gb200"),
        ("TPU v5p", "v5p"),
        ("TPU v5e", "v5e"),
        ("TPU v6e", "v6e"),
        ("TPU7x", "7x"),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA L40S", None),
        ("cpu", None),
    ],
)
def test_device_kinds(kind, name):
    assert chip_of(kind) is CHIPS.get(name)


@pytest.mark.parametrize("name", ["v4", "v5e", "v5p", "v6e", "7x"])
def test_tpus_agree_with_pallas(name):
    chip = CHIPS[name]
    theirs = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(name), chip.cores)
    assert (chip.scratch, chip.mxu) == (theirs.vmem_capacity_bytes, theirs.mxu_column_size)


def test_an_unknown_chip_gets_the_least_of_its_family():
    assert Device("tpu", "TPU v9").scratch == min(c.scratch for c in CHIPS.values() if c.mxu)
    assert Device("gpu", "NVIDIA L40S").scratch < min(c.scratch for c in CHIPS.values())


@pytest.mark.parametrize(
    ("name", "int8", "fp8"),
    [
        ("a100", 624, None),
        ("h100", 1979, 1979),
        ("b200", 4500, 4500),
        ("b300", 125, 4500),
        ("v4", 275, None),
        ("v5e", 394, None),
        ("v5p", 918, None),
        ("v6e", 1836, None),
        ("7x", None, 2307),
    ],
)
def test_rates_by_type(name, int8, fp8):
    chip = CHIPS[name]
    for dtype, tera in (("int8", int8), ("float8_e4m3fn", fp8), ("float8_e5m2", fp8)):
        assert chip.rate(dtype) == (tera and pytest.approx(tera * 1e12, rel=1e-3))
    assert chip.rate("bfloat16") == chip.rate("float16") == chip.flops
    assert chip.rate("float32") is None
