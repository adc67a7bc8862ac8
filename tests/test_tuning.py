"""Timing, `shardmap tune`, and how `auto` reads its file."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from helpers import abstract, equations, with_gradients
from jax.sharding import AbstractDevice, AbstractMesh

import shardmap
from shardmap.cli.commands import main
from shardmap.kernels import backends, tuning_file
from shardmap.kernels.files import FileError
from shardmap.kernels.tiles_gpu import GpuTiles
from shardmap.kernels.tuning_file import Choice, Key
from shardmap.tuning import timing, tune
from shardmap.tuning.workloads import Shape, operations

V1 = Path(__file__).parent / "data" / "tuning-v1.json"
H100 = "NVIDIA H100 80GB HBM3"


def traced_step(t=1024, kind=H100, **options):
    mesh = AbstractMesh((1,), ("a",), abstract_device=AbstractDevice(kind, 132, "gpu"))
    shapes = {"x": (t, 256), "wi": (256, 2, 512), "wo": (512, 256)}
    args = {name: abstract(shape, mesh, jax.P()) for name, shape in shapes.items()}
    return with_gradients(lambda a: shardmap.mlp(**a, mesh=mesh, **options)).trace(args, args["x"])


def products(**options):
    """Each product in order: "xla", or a kernel's name and how many blocks it launches."""
    return [
        "xla"
        if e.primitive.name == "dot_general"
        else (e.params["name"], *e.params["meshes"][0].grid)
        for e in equations(traced_step(**options).jaxpr)
        if e.primitive.name in ("dot_general", "mpmd_map")
    ]


UNTUNED = [("shardmap_gate_up", 64), "xla", ("shardmap_gate_up_grad", 64), "xla", "xla", "xla"]
TUNED = ["xla", "xla", ("shardmap_gate_up_grad", 64), "xla", "xla", ("shardmap_matmul", 16)]


def install(source=V1):
    tuning_file.path().parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, tuning_file.path()))


def test_version_1_opens_whole():
    entries = tuning_file.read(V1)
    assert [choice.backend for choice in entries.values()] == [
        "xla",
        "pallas_gpu",
        "triton",
        "pallas_tpu",
    ]
    key = Key(H100, "matmul_nt", (1024, 1024, 256), "bfloat16")
    assert entries[key].tiles == GpuTiles(m=256, n=64, stages=3, band=2)


def test_auto_follows_the_file_for_its_device_shape_and_type_alone():
    assert products() == UNTUNED
    install()
    assert products() == TUNED
    assert products(kind="NVIDIA H200") == UNTUNED
    assert products(t=2048).count("xla") == 4
    assert "xla" not in products(backend="pallas_gpu")


def test_tiles_that_do_not_fit_give_way_to_the_heuristic():
    key = Key(H100, "gate_up_train", (1024, 256, 512), "bfloat16")
    tuning_file.update(tuning_file.path(), key, Choice("pallas_gpu", GpuTiles(n=256)), {})
    assert products() == UNTUNED


def test_hosts_whose_timers_disagree_lower_the_same_program(tmp_path, monkeypatch):
    def on_host(name, tiles):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        key = Key(H100, "gate_up_train", (1024, 256, 512), "bfloat16")
        tuning_file.update(tuning_file.path(), key, Choice("pallas_gpu", tiles), {})
        return hashlib.sha256(str(traced_step().jaxpr).encode()).digest()

    def both():
        return {on_host("first", GpuTiles(n=64, band=2)), on_host("second", GpuTiles(n=128))}

    assert len(both()) == 2
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert len(both()) == 1
    monkeypatch.setenv("SHARDMAP_TUNING_FILE", str(V1))
    assert products() == TUNED


def test_a_named_file_must_exist(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDMAP_TUNING_FILE", str(tmp_path / "gone.json"))
    with pytest.raises(FileError, match=r"SHARDMAP_TUNING_FILE names.*gone.json.*unset"):
        products()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "not valid JSON"),
        (lambda text: "{}", "not a tuning file"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (lambda text: text.replace('"xla"', '"cublas"'), "damaged entry.*cublas"),
        (lambda text: text.replace('"m": 256', '"m": 100'), "damaged entry.*GpuTiles.m is 100"),
        (lambda text: text.replace('"m": 256', '"m": 256.0'), "damaged entry.*whole numbers"),
        (lambda text: text.replace("[1024, 256, 512]", "[[1]]"), "damaged entry"),
    ],
)
def test_a_damaged_file_is_reported_and_left_alone(damage, message, capsys):
    file, text = install(), damage(V1.read_text())
    file.write_text(text)
    with pytest.raises(FileError, match=message):
        products()
    assert main(["tune"]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert file.read_text() == text


def test_tune_adds_its_entries_and_keeps_the_others(monkeypatch):
    file = install()
    monkeypatch.setattr(tune, "_SECONDS_EACH", 0)
    for _ in range(2):
        assert main(["tune", "--shape", "8x16x32"]) == 0
    entries = json.loads(file.read_text())["entries"]
    assert entries[:4] == json.loads(V1.read_text())["entries"]
    assert [(e["device_kind"], e["backend"]) for e in entries[4:]] == [("cpu", "xla")] * 7
    assert all(e["seconds"]["xla"] > 0 for e in entries[4:])
    assert [p.name for p in file.parent.iterdir()] == [file.name]


def test_tune_writes_the_keys_that_auto_reads(monkeypatch):
    file = tuning_file.path()
    for workload in operations(Shape(1024, 256, 512)):
        key = Key(H100, workload.operation, tuple(workload.sizes), "bfloat16")
        tuning_file.update(
            file, key, Choice("xla" if "gate" in workload.name else "pallas_gpu"), {}
        )
    assert [p == "xla" for p in products()] == [True, False, True, False, False, False]


def test_tune_takes_the_fastest_that_is_right(monkeypatch, capsys):
    fast, wrong = Choice("pallas_gpu", GpuTiles(n=64)), Choice("triton")
    xla = backends.select("xla", backends.Request(device=None, dtype=jnp.dtype("bfloat16")))
    monkeypatch.setattr(
        tune, "available", lambda *_: dict.fromkeys([Choice("xla"), fast, wrong], xla)
    )
    results = [
        timing.Result(samples=[2.0]),
        timing.Result(samples=[1.0]),
        timing.Result(failure="wrong"),
    ]
    monkeypatch.setattr(
        tune, "race", lambda programs, *_: dict(zip(programs, results, strict=True))
    )
    assert main(["tune", "--shape", "8x16x32"]) == 1
    assert set(tuning_file.read(tuning_file.path()).values()) == {fast}
    assert "left out triton: wrong" in capsys.readouterr().out


def test_a_failed_write_keeps_the_old_file(monkeypatch):
    file = install()

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(FileError, match="No space left"):
        tuning_file.update(file, Key("cpu", "matmul_nn", (1, 1, 1), "float32"), Choice("xla"), {})
    assert file.read_text() == V1.read_text()
    assert [p.name for p in file.parent.iterdir()] == [file.name]


def test_race_times_only_what_is_right():
    x = jnp.arange(1.0, 9.0)
    functions = {
        "right": lambda x: 2 * x,
        "off": lambda x: 2.1 * x,
        "nan": lambda x: x * jnp.nan,
        "broken": lambda x: x.no,
    }
    results = timing.race({name: jax.jit(f) for name, f in functions.items()}, [x], 2 * x, 1e-3, 0)
    assert {name: len(result.samples) for name, result in results.items()} == {
        "right": 5,
        "off": 0,
        "nan": 0,
        "broken": 0,
    }
    assert [str(result.failure).split(":")[0] for result in results.values()] == [
        "None",
        "wrong",
        "wrong",
        "AttributeError",
    ]
    assert results["right"].memory_bytes == 64


def test_bad_shape(capsys):
    assert main(["tune", "--shape", "8x0x4"]) == 2
    assert "Use TxDxF" in capsys.readouterr().err
