"""Tests run on 8 CPU devices. SHARDMAP_TEST_DEVICE=cuda or tpu compiles test_kernels.py instead."""

import gc
import importlib.util
import os
import re
import sys

os.environ["JAX_PLATFORMS"] = os.environ.get("SHARDMAP_TEST_DEVICE", "cpu")
if os.environ["JAX_PLATFORMS"] != "tpu":
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Most tests compile for longer than they run. A GPU's compiler would read this flag too.
if not importlib.util.find_spec("jax_plugins"):
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import hypothesis
import jax
import pytest

from shardmap.kernels import dispatch
from shardmap.kernels.hardware import Device
from shardmap.tuning.workloads import SHAPES, operations

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000)  # Tracing makes many objects, and few of them are garbage.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.function_scoped_fixture,
    ],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_tuning_file(tmp_path, monkeypatch):
    monkeypatch.delenv("SHARDMAP_TUNING_FILE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Skips, by name, a backend that is not installed or that the accelerator cannot run.

    The Pallas interpreters are slow, and so is every test of a whole layer that names one.
    """
    absent = {}
    if not importlib.util.find_spec("triton"):
        absent["triton"] = "triton is not installed (it is published for Linux only)"
    if os.environ["JAX_PLATFORMS"] != "cpu":
        problem = operations(SHAPES["tiny"])[0].problem("bfloat16")
        for name in dispatch.KERNELS:
            if why := dispatch.backend_type(name)(device=Device.default()).unsupported(problem):
                absent[name] = f"{name} {why}"
    for item in items:
        if item.path.parent.name != "kernels" and re.search(r"\[.*pallas_[gt]pu", item.name):
            item.add_marker(pytest.mark.slow)
        for name in absent.keys() & set(re.findall("pallas_gpu|pallas_tpu|triton", item.name)):
            item.add_marker(pytest.mark.skip(reason=absent[name]))


def pytest_runtest_logreport(report):
    """On an accelerator a run may be cut short, so each failure is shown as it happens."""
    if report.failed and "SHARDMAP_TEST_DEVICE" in os.environ:
        print(f"\n{report.longreprtext}", file=sys.__stdout__, flush=True)
