"""PEFT's adapters for experts. tests/data/write_peft.py made the stored one, with PEFT itself."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from flax import nnx
from helpers import assert_close, make_mesh, normal
from peft_python import peft_oracle
from safetensors.numpy import save_file
from stored import assert_same_bits, tensors_in

import shardmap
from shardmap import MoeSpecs
from shardmap.checkpoints import (
    CheckpointError,
    HfCheckpoint,
    PeftAdapter,
    save_hf,
    save_peft,
    to_hf,
    to_peft,
)

QWEN = Path(__file__).parents[1] / "data" / "peft-qwen3_moe"
MOE, QUERY = "model.layers.0.mlp", "model.layers.0.self_attn.q_proj"
E, D, F = 4, 16, 8
OUTER = f"base_model.model.{MOE}.experts"
INNER = f"{OUTER}.base_layer"


@pytest.fixture
def base():
    return HfCheckpoint(QWEN / "base")


def changed(folder, config, tensors):
    """A copy of the stored adapter. A tensor of None is removed."""
    shutil.copytree(QWEN, folder, dirs_exist_ok=True)
    kept = {
        k: np.ascontiguousarray(v) for k, v in (tensors_in(QWEN) | tensors).items() if v is not None
    }
    save_file(kept, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(PeftAdapter(QWEN).config | config))
    return folder


def deltas(tree, options):
    """What a layer with these adapters adds to each routed weight."""
    scale = options["lora_alpha"] / options["lora_rank"]
    names = [name.removesuffix("_lora_a") for name in tree if name.endswith("_lora_a")]
    return {n: scale * reference.f64(tree[f"{n}_lora_a"]) @ tree[f"{n}_lora_b"] for n in names}


def deltas_in(folder, base):
    adapter = PeftAdapter(folder, base=base)
    return deltas(jax.device_get(adapter.moe(MOE)), adapter.options(MOE))


def random_adapters(*names, rank=3):
    sizes = {name: (F, D) if name == "wo" else (D, F) for name in names}
    return {
        f"{name}_lora_{factor}": normal(shape, seed=seed)
        for seed, (name, (ins, outs)) in enumerate(sizes.items())
        for factor, shape in {"a": (E, ins, rank), "b": (E, rank, outs)}.items()
    }


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_usual_targets_of_qwen3_moe_compute_what_peft_does(base, fused):
    want, specs = (
        np.load(QWEN / "output.npz"),
        MoeSpecs.from_axes(fsdp="f", expert="e", ndim=2, fused=fused),
    )
    with jax.set_mesh(make_mesh(f=2, e=2)):
        adapter = PeftAdapter(QWEN, base=base)
        options = base.moe_options(MOE) | adapter.options(MOE) | {"specs": specs}
        moe = nnx.eval_shape(lambda: shardmap.nnx.Moe(**options, rngs=nnx.Rngs(0)))
        drawn = [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(moe)]
        for source in (base, adapter):
            nnx.update(moe, source.moe(MOE, specs))
        got = nnx.jit(lambda moe, x: moe(x))(moe, want["x"])
    assert_close(got, want["mlp"], "float32")
    assert [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(moe)] == drawn
    query = {"params": base.linear(QUERY, D, D) | adapter.linear(QUERY, D, D)}
    got = jax.jit(shardmap.linen.Dense(D, **adapter.options(QUERY)).apply)(query, want["x"])
    assert_close(got, want["q_proj"], "float32")
    assert adapter.options(QUERY.replace("q_proj", "k_proj")) == {}


def test_a_stack_that_peft_saved_is_written_back_bit_for_bit(tmp_path, base):
    """The down projection's has half the layer's rank, and comes back padded."""
    plain = PeftAdapter(changed(tmp_path / "plain", {"alpha_pattern": {}}, {}), base=base)
    save_peft(tmp_path / "again", to_peft(plain.moe(MOE), MOE), lora_alpha=6, base=base)
    got, want = (
        {k: v for k, v in tensors_in(f).items() if INNER in k} for f in (tmp_path / "again", QWEN)
    )
    assert len(want) == 2
    assert_same_bits(got, want)
    config = PeftAdapter(tmp_path / "again").config
    assert config["target_parameters"] == [f"{MOE}.experts.{p}_proj" for p in ("down", "gate_up")]


@pytest.mark.parametrize(
    ("names", "stack"),
    [
        (("wi_0", "wi_1", "wo"), True),
        (("wi_0", "wi_1", "wo"), False),
        (("wi_1",), True),
        (("wo",), True),
    ],
)
def test_a_trained_adapter_is_the_same_function_when_read_back(tmp_path, base, names, stack):
    tree = random_adapters(*names)
    save_peft(tmp_path, to_peft(tree, MOE), lora_alpha=5, base=base, stack_experts=stack)
    got = {name: delta for name, delta in deltas_in(tmp_path, base).items() if delta.any()}
    assert_close(got, deltas(tree, {"lora_rank": 3, "lora_alpha": 5}), "float32")


def test_only_some_experts_may_be_adapted(tmp_path, base):
    a, b = normal((2, F)), normal((D, 2))
    tensors = dict.fromkeys(tensors_in(QWEN))
    tensors |= {f"{OUTER}.2.down_proj.lora_{x}.weight": t for x, t in {"A": a, "B": b}.items()}
    want = np.zeros((E, F, D))
    want[2] = 3 * (b @ a).T
    got = deltas_in(changed(tmp_path, {"target_parameters": None}, tensors), base)
    assert_close(got, {"wo": want}, "float32")


def test_fused_changes_nothing_for_ungated_experts(tmp_path):
    """As for the base model's weights, and for the layer."""
    tree = {"gate": {"kernel": normal((D, E)), "bias": normal((E,))}}
    tree |= {"wi": normal((E, D, F)), "wo": normal((E, F, D))}
    tree["shared_experts"] = {"wi": {"kernel": normal((D, F))}, "wo": {"kernel": normal((F, D))}}
    config = {"model_type": "nemotron_h", "num_experts_per_tok": 2, "norm_topk_prob": True}
    config |= dict.fromkeys(("n_group", "topk_group", "routed_scaling_factor"), 1)
    save_hf(tmp_path / "base", to_hf(tree, MOE, "nemotron_h"), config)
    up = {"kernel_lora_a": normal((D, 2)), "kernel_lora_b": normal((2, F))}
    save_peft(tmp_path / "up", to_peft(up, f"{MOE}.shared_experts.up_proj"), lora_alpha=2)

    base = HfCheckpoint(tmp_path / "base")
    adapter = PeftAdapter(tmp_path / "up", base=base, mesh=make_mesh(e=2))
    found = adapter.moe(MOE, MoeSpecs.from_axes(expert="e"), fused=True)
    assert_same_bits(found, {"shared_experts": {"wi": up}})


def test_a_stack_whose_a_is_on_the_outputs(tmp_path, base):
    """PEFT once took every stack for `[E, in, out]`. As D is 2F, only the down's shape tells."""
    stored, tensors = tensors_in(QWEN), {}
    for module in (INNER, OUTER):
        a, b = (stored[f"{module}.lora_{x}.weight"] for x in "AB")
        tensors[f"{module}.lora_A.weight"] = b.reshape(len(b), -1, E).T.reshape(-1, len(b))
        tensors[f"{module}.lora_B.weight"] = a.reshape(E, -1, a.shape[1]).T.reshape(a.shape[1], -1)
    assert_close(deltas_in(changed(tmp_path, {}, tensors), base), deltas_in(QWEN, base), "float32")


NO_INNER = {f"{INNER}.lora_{x}.weight": None for x in "AB"}
ONLY_SQUARE = NO_INNER | {
    f"{OUTER}.lora_A.weight": normal((16, D)),
    f"{OUTER}.lora_B.weight": normal((D, 16)),
}


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"target_parameters": None}, {}, "names neither its gate_up_proj nor its down_proj"),
        ({"target_parameters": "down_proj"}, {}, "It needs a list"),
        ({"target_parameters": ["down_proj"]}, {}, "base_layer.lora_A.weight' has no place"),
        ({}, NO_INNER, "no tensor .*base_layer.lora_A"),
        ({"rank_pattern": {}}, {}, r"has shape \(16, 16\), but the layer needs \(8, 16\)"),
        ({}, {f"{OUTER}.lora_B.weight": normal((20, 8))}, "Check that it is this model's adapter"),
        ({}, {f"{OUTER}.0.up_proj.lora_A.weight": normal((2, D))}, "has no place"),
        ({"target_parameters": ["gate_up_proj"], "peft_version": "0.18.1"}, ONLY_SQUARE, "square"),
    ],
)
def test_an_adapter_is_never_read_in_part(tmp_path, base, config, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        deltas_in(changed(tmp_path, config, tensors), base)


def test_bad_arguments(tmp_path, base):
    def save(tree, name=MOE, **options):
        save_peft(tmp_path, to_peft(tree, name), lora_alpha=1, **{"base": base} | options)

    tree, renamed = random_adapters("wi_0", "wo"), HfCheckpoint(QWEN / "base")
    renamed.config["model_type"] = "step3p5"
    for call, message in [
        (lambda: PeftAdapter(QWEN).options(MOE), "Pass that model as base="),
        (lambda: PeftAdapter(QWEN, base=base).moe(QUERY), "adapts no experts"),
        (lambda: save(tree, base=None), "Pass that model as base="),
        (lambda: save(tree, "model.layers.1.mlp"), "not among the base model's moes"),
        (lambda: save(tree, base=renamed), "PEFT would not find"),
        (lambda: save(tree, stack_experts=False), "Leave stack_experts on"),
        (lambda: save(tree, target_parameters=[]), "follows from the tensors"),
        (lambda: save({k: v[:2] for k, v in tree.items()}), r"base model has \(4, 16, 8\)"),
        (lambda: save({k: np.stack([v] * 2) for k, v in tree.items()}), "pass layer_axis"),
        (lambda: save({"gate": {"kernel": normal((D, E))}}), "Give it a lora_rank"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()
    assert not any(tmp_path.iterdir())


def joined(weights, adapters):
    return weights | {
        k: joined(weights[k], v) if isinstance(v, dict) else v for k, v in adapters.items()
    }


@pytest.mark.transformers
def test_both_ways_against_peft(tmp_path):
    """Each has another layout of its stacks, or other names for its router or shared expert."""
    types, wanted = ("mixtral", "qwen2_moe", "gpt_oss", "llama4_text"), {}
    peft_oracle("adapt", tmp_path, *types)
    for folder in map(tmp_path.joinpath, types):
        base, theirs = HfCheckpoint(folder / "model"), np.load(folder / "layer.npz")
        name, adapter = base.moes[-1], PeftAdapter(folder / "adapter", base=base)
        options = base.moe_options(name) | adapter.options(name)
        del options["in_features"]
        apply = jax.jit(shardmap.linen.Moe(**options, precision="highest").apply)
        weights, adapters = base.moe(name), adapter.moe(name)
        got = apply({"params": joined(weights, adapters)}, theirs["x"])
        assert reference.error(got, theirs["y"]) < 1e-5, folder.name

        leaves, tree = jax.tree.flatten(adapters)
        trained = tree.unflatten(normal(x.shape, scale=0.2, seed=i) for i, x in enumerate(leaves))
        want = apply({"params": joined(weights, jax.device_put(trained))}, theirs["x"])
        for stack in (True, False) if folder.name in ("mixtral", "qwen2_moe") else (True,):
            export, alpha = folder / f"export-{stack}", options["lora_alpha"]
            save_peft(
                export, to_peft(trained, name), lora_alpha=alpha, base=base, stack_experts=stack
            )
            wanted[export] = want
    peft_oracle("read", tmp_path)
    for export, want in wanted.items():
        assert reference.error(np.load(export.with_suffix(".npy")), want) < 1e-5, export
