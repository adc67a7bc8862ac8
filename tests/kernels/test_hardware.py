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
