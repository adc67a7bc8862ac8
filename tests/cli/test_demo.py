"""`shardmap demo`, on models in folders. `.ci/run` runs it on the hub's model too."""

import functools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from helpers import mlp_args, moe_args, normal
from models import D, F, weights, write_model
from pretend import Accelerator
from scipy import special

from shardmap.auto import trial
from shardmap.checkpoints import HfCheckpoint
from shardmap.checkpoints.activations import activation_of
from shardmap.cli import demo, demo_report, moe_demo
from shardmap.cli.commands import main
from shardmap.tuning import float64

GRANITE = Path(__file__).parents[1] / "data" / "experts-granitemoe"


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_the_demos_float64_agrees_with_the_tests(activation):
    args, target = mlp_args((2, 3), 8, 12), normal((2, 3, 8), seed=1)
    y, grads = reference.mlp(args, reference.mlp(args, target, activation)[0] - target, activation)
    got = float64.mlp_and_gradients(activation, *args.values(), target)
    assert np.max(list(map(reference.error, got, [y, *grads.values()]))) < 1e-7


@pytest.mark.slow
def test_demo_runs_both_faults_on_kernels(tmp_path, capsys):
    assert (
        main(["demo", "--model", str(write_model(tmp_path, "t5")), "--backend", "pallas_tpu"]) == 0
    )
    out, err = capsys.readouterr()
    assert f"D={D}, F={F}, gelu_tanh, bfloat16, on 8 x cpu" in out
    errors = [float(e) for row in re.findall(r"(?m)^\d +pallas_tpu (.*)", out) for e in row.split()]
    assert len(errors) == 8
    assert 1e-4 < min(errors) <= max(errors) < 1.5e-2
    assert out.startswith(f"PASSED: outputs and gradients are within {max(errors):.1e} of float64")
    assert len(out.splitlines()) < 30
    assert max(map(len, out.replace(str(tmp_path), "").splitlines())) <= 100
    assert len(re.findall(r"(?m)^\d +plain JAX, faulty +[1-9] ", out)) == 2
    assert len(re.findall(r"(?m)^\d +(plain JAX, fixed|shardmap) +0 +0 ", out)) == 4
    assert re.search(r"(?m)^1 +plain JAX, faulty +\d +[1-9]", out)
    assert "Running pallas_tpu" in err


def test_demo_fails_when_a_result_is_wrong(tmp_path, capsys, monkeypatch):
    right = demo.mlp
    monkeypatch.setattr(demo, "_compare_traffic", lambda *_: None)  # Six compiles, and no verdict.
    monkeypatch.setattr(demo, "mlp", lambda *args, **options: right(*args, **options) * 1.05)
    assert main(["demo", "--model", str(write_model(tmp_path)), "--backend", "xla"]) == 1
    assert capsys.readouterr().out.startswith("FAILED")


@pytest.mark.slow
@pytest.mark.parametrize("experts", [False, True])
def test_on_an_accelerator_it_runs_auto_and_times_it(tmp_path, capsys, monkeypatch, experts):
    pytest.importorskip("triton")
    chip = Accelerator(monkeypatch, "a100")
    monkeypatch.setattr(trial, "RUNS", 1)
    monkeypatch.setattr(jax, "devices", functools.partial(list, jax.devices()[:1]))
    monkeypatch.setattr(demo_report, "SECONDS_EACH", 0)
    monkeypatch.setattr(demo, "_TRAINING_TOKENS", 128)
    monkeypatch.setattr(moe_demo, "_TIMED_TOKENS", 128)
    for module in demo, moe_demo, demo_report:
        monkeypatch.setattr(module, "is_interpreted", lambda: False)
    chip.seconds["step"] = 0.004
    flags = (
        ["--moe", "--model", str(GRANITE)] if experts else ["--model", str(write_model(tmp_path))]
    )
    assert main(["demo", *flags, "--verbose"]) == 0
    out = capsys.readouterr().out
    assert re.match(r"PASSED.*\nA training step runs at 1.00 times plain JAX's speed", out)
    assert re.search(r"(?m)6 triton +4.00 +4.00 +1.00$", out)
    assert "M x K x N" in out


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("family", ["llama", "t5", "phi3"])
def test_reads_the_layer_that_is_asked_for(tmp_path, family, sharded):
    write_model(tmp_path, family, sharded, "bfloat16", layers=11)
    got, (gate, up, down) = demo._load(str(tmp_path), 10, (8, 20), 8), weights(10, "bfloat16")
    np.testing.assert_array_equal(got.wi, np.stack([gate, up], 1)[:8, :, :16])
    np.testing.assert_array_equal(got.wo, down[:16, :8])
    assert f"cut down from D={D}, F={F}" in got.origin


@pytest.mark.slow
def test_with_no_network_it_says_so_and_uses_seeded_weights(tmp_path):
    with socket.socket() as closed:  # Bound but not listening, so it refuses every connection.
        closed.bind(("127.0.0.1", 0))
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
        }
        command = [sys.executable, "-m", "shardmap", "demo", "--backend", "xla"]
        done = subprocess.run(
            command, env=os.environ | env, capture_output=True, text=True, timeout=120
        )
    assert done.returncode == 0, done.stderr
    assert re.search(r"No network.*seeded weights", done.stderr)
    assert re.match(r"(?s)PASSED.*seeded random numbers, not a real", done.stdout)


GATE = "model.layers.0.mlp.gate_proj.weight"


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("edit", "damage", "message"),
    [
        (dict, lambda p: (p / "config.json").unlink(), r"has no config.json"),
        (dict, lambda p: (p / "config.json").write_text("{"), r"config.json is not valid JSON"),
        (dict, lambda p: (p / "config.json").write_text("[]"), r"does not hold a JSON object"),
        (dict, lambda p: (p / "config.json").write_text("{}"), r"names no activation"),
        (
            dict,
            lambda p: (p / "config.json").write_text('{"hidden_act": "mish"}'),
            r"'mish'.*unknown",
        ),
        (dict, lambda p: os.truncate(p / "config.json", 2**26 + 1), r"over the limit of 64 MiB"),
        (dict, lambda p: (p / "model.safetensors").unlink(), r"has no model.safetensors"),
        (dict, lambda p: truncate(p / "model.safetensors"), r"damaged or cut off"),
        (lambda t: {"other": t[GATE]}, str, r"has no gated MLP"),
        (lambda t: {n: v for n, v in t.items() if n != GATE}, str, rf"has no tensor '{GATE}'"),
        (lambda t: t | {GATE: t[GATE][:5]}, str, rf"'{GATE}' has shape \(5, 16\).*\(32, 16\)"),
        (lambda t: t | {GATE: t[GATE].astype("int8")}, str, r"has type I8"),
    ],
)
def test_bad_models_get_one_clear_line(tmp_path, capsys, edit, damage, message):
    damage(write_model(tmp_path, edit=edit))
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert re.search(f"shardmap: error: .*{message}", capsys.readouterr().err)


def test_bad_flags(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path / "missing")]) == 2
    assert main(["demo", "--model", str(write_model(tmp_path)), "--layer", "2"]) == 2
    assert re.search(r"(?s)neither a folder nor.*--layer is 2. Use 0 to 1", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("config", "want"),
    [
        ({"feed_forward_proj": "gated-gelu"}, "gelu_tanh"),
        ({"feed_forward_proj": "gated-silu"}, "silu"),
        ({"hidden_act": "gelu"}, "gelu_exact"),
        ({"hidden_act": "gelu", "model_type": "gemma", "hidden_activation": None}, "gelu_tanh"),
        ({"text_config": {"hidden_activation": "gelu_pytorch_tanh"}}, "gelu_tanh"),
    ],
)
def test_activation_of_a_config(config, want):
    assert activation_of(config) == want


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows(tmp_path, encoding):
    (write_model(tmp_path) / "config.json").write_text('{\r\n"hidden_act": "relu"}\r\n', encoding)
    assert HfCheckpoint(tmp_path).activation == "relu"


def test_the_demos_float64_experts_agree_with_the_tests():
    args, router, target = (
        moe_args((9,), 8, 12, 4, 2, form="fused"),
        normal((8, 4)),
        normal((9, 8), seed=1),
    )

    def outputs(x, router):
        logits = reference.f64(x) @ router
        ids = np.argsort(-logits)[:, :2]
        weights = special.softmax(np.take_along_axis(logits, ids, 1), 1)
        routed = args | {"x": x, "expert_ids": ids, "expert_weights": weights}
        y = reference.moe(routed, target)[0]
        return y, reference.moe(routed, y - target)[1], ((y - target) ** 2).sum() / 2

    y, dx, dwi, dwo, drouter = float64.moe_and_gradients(
        "silu", 2, args["x"], args["wi"], args["wo"], router, target
    )
    want, grads, _ = outputs(args["x"], router)
    assert (
        np.max(list(map(reference.error, (y, dwi, dwo), (want, grads["wi"], grads["wo"])))) < 1e-7
    )
    a, b = reference.f64(normal((9, 8), seed=2)), reference.f64(normal((8, 4), seed=3))
    slope = reference.slope(lambda t: outputs(args["x"] + t * a, router + t * b)[2], 0.0)
    assert (dx * a).sum() + (drouter * b).sum() == pytest.approx(slope, rel=1e-5)


@pytest.mark.slow
def test_demo_of_experts(capsys, monkeypatch):
    flags = ["demo", "--moe", "--model", str(GRANITE)]
    assert main([*flags, "--sequence", "2"]) == 0
    out = capsys.readouterr().out
    assert "4 experts, 3 a token, D=16, F=8, bfloat16, on 4 x cpu" in out
    assert sum(map(int, re.findall(r"(?m)^\d +(\d+)$", out))) == 8 * 2 * 3
    assert len(re.findall(r"(?m)^pallas_tpu +(ragged|gather)( +\S+e-0[34]){5}$", out)) == 2
    right = moe_demo.moe
    monkeypatch.setattr(
        moe_demo, "moe", lambda x, *args, **options: right(x * 1.05, *args, **options)
    )
    assert main([*flags, "--backend", "xla"]) == 1
