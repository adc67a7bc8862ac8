"""`audit` and `explain` on MaxText's own steps and configs. `.ci/maxtext` runs these."""

import importlib
import json

import jax
import pytest
from jax.sharding import PartitionSpec as P

import shardmap
from shardmap import cli
from shardmap.cli.model_sizes import FLAGS, choose_model

pytestmark = pytest.mark.maxtext


@pytest.fixture(scope="module")
def steps():
    return importlib.import_module("maxtext_steps")


def audit(steps, model, **settings):
    report = shardmap.audit(steps.compile_step(steps.configure(**getattr(steps, model) | settings)))
    assert report.unread == ()
    assert len(str(report).splitlines()) <= 50
    return report


ROUTED = {"ici_expert_parallelism": 8, "moe_dispatch_no_expert_sharding": True}
RING = {"sparse_matmul": True, "capacity_factor": -1.0, "use_ring_of_experts": True}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("DENSE", {}),
        ("DENSE", {"ici_data_parallelism": 2, "ici_tensor_parallelism": 2}),
        ("DENSE", {"ici_tensor_parallelism": 2, "shard_mode": "explicit"}),
        ("DENSE", {"ici_fsdp_transpose_parallelism": 2, "gradient_accumulation_steps": 6}),
        ("MOE", {}),
        ("MOE", ROUTED),
        ("MOE", RING | {"ici_expert_parallelism": 4}),
    ],
    ids=["fsdp", "data_fsdp_tensor", "explicit", "microbatches", "moe_fsdp", "routed", "ring"],
)
def test_a_healthy_layout_is_clean(steps, model, settings):
    report = audit(steps, model, **settings)
    report.assert_clean(strict=True)
    if settings is ROUTED:
        assert sum(c.bytes for c in report.collectives if c.kind == "all-to-all") > report.bytes / 4


@pytest.mark.parametrize(
    ("kind", "file", "model", "settings"),
    [
        ("expert-gather", "moe.py", "MOE", {"ici_expert_parallelism": 8}),
        (
            "microbatch-sum",
            "linears.py",
            "DENSE",
            {"ici_data_parallelism": 8, "gradient_accumulation_steps": 6},
        ),
        (
            "sliced-all-reduce",
            "linears.py",
            "DENSE",
            {
                "ici_data_parallelism": 8,
                "shard_optimizer_over_data": True,
                "shard_mode": "explicit",
            },
        ),
    ],
)
def test_a_fault_in_the_settings_is_the_first_finding(steps, kind, file, model, settings):
    first = audit(steps, model, **settings).findings[0]
    assert (first.kind, f"/maxtext/layers/{file}:" in first.collective.source) == (kind, True)


@pytest.mark.parametrize(
    ("kind", "hidden", "settings"),
    [
        ("all-to-all", P("fsdp", "tensor"), {"ici_tensor_parallelism": 4}),
        (
            "activation-gather",
            P(None, None, ("fsdp", "fsdp_transpose")),
            {"ici_fsdp_transpose_parallelism": 4},
        ),
    ],
)
def test_a_wrong_constraint_is_the_first_finding(steps, monkeypatch, kind, hidden, settings):
    linears = importlib.import_module("maxtext.layers.linears")
    if kind == "all-to-all":
        convert = linears._convert_to_activation_function
        monkeypatch.setattr(
            linears,
            "_convert_to_activation_function",
            lambda name: lambda x: convert(name)(jax.lax.with_sharding_constraint(x, hidden)),
        )
    else:
        settings = settings | {"rules": {"mlp": list(hidden[2]), "embed": []}}
        create = linears.MlpBlock.__init__

        def with_wrong_constraint(block, *args, **kwargs):
            create(block, *args, **kwargs)
            block._maybe_shard_with_logical = lambda x, _: jax.lax.with_sharding_constraint(
                x, hidden
            )

        monkeypatch.setattr(linears.MlpBlock, "__init__", with_wrong_constraint)
    assert audit(steps, "DENSE", **settings).findings[0].kind == kind


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama3.1-405b", 405.9),
        ("deepseek3-671b", 671),
        ("llama4-17b-128e", 400),
        ("qwen3-235b-a22b", 235),
        ("gpt-oss-120b", 116.8),
        ("deprecated/gemma2-27b", 27.2),
        ("deprecated/mixtral-8x7b", 46.7),
    ],
)
def test_explain_reads_its_models(steps, name, billions):
    model = choose_model(steps.CONFIGS / f"models/{name}.yml", dict.fromkeys(FLAGS), False)
    assert model.parameters / 1e9 == pytest.approx(billions, rel=0.005)


def test_it_takes_the_flags_of_a_search(steps, capsys):
    model = str(steps.CONFIGS / "models/llama3.1-8b.yml")
    assert cli.main(["explain", "--search", "--devices=8", "--json", "--config", model]) == 0
    found = json.loads(capsys.readouterr().out)["candidates"]
    split = next(c for c in found if "tensor" in c["mesh"] and "fsdp" in c["mesh"])
    for candidate in (found[0], split):
        config = steps.configure(**candidate["maxtext"])
        mesh = steps.maxtext_utils.get_mesh_from_config(config, jax.devices())
        assert [(a, n) for a, n in mesh.shape.items() if n > 1] == list(candidate["mesh"].items())
        assert config.global_batch_size_to_train_on == candidate["batch"]
