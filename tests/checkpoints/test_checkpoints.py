"""Checkpoints in other projects' layouts, bit for bit."""

import json

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import reference
from flax import linen, nnx
from helpers import BACKENDS, TP, make_mesh, normal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from models import FAMILIES, D, F, weights, write_model
from stored import assert_same_bits, tensors_in

import shardmap
from shardmap import GemmSpecs, MlpSpecs
from shardmap.checkpoints import (
    CheckpointError,
    HfCheckpoint,
    fuse,
    hub,
    pack,
    save_hf,
    sources,
    split,
    to_hf,
    unpack,
    writing,
)

CONFIG = {"hidden_act": "relu"}


def layer_on(mesh, specs=TP, seed=0):
    """With NumPy's random numbers, since JAX would compile a program to draw each parameter."""
    options = {"specs": specs, "mesh": mesh, "use_bias": True}
    layer = nnx.eval_shape(lambda: shardmap.nnx.Mlp(D, 128, rngs=nnx.Rngs(0), **options))
    return jax.tree.map(lambda x: jax.device_put(normal(x.shape, seed=seed), x.sharding), layer)


def tree(layer):
    return nnx.to_pure_dict(nnx.state(layer))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("sharded", "dtype"), [(False, "float32"), (True, "bfloat16")])
@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_face_both_ways(tmp_path, family, sharded, dtype, fused):
    mesh, specs = make_mesh(dp=2, tp=4), MlpSpecs.from_axes(fsdp="dp", tensor="tp", fused=fused)
    checkpoint = HfCheckpoint(write_model(tmp_path, family, sharded, dtype), mesh=mesh)
    assert checkpoint.activation == ("gelu_tanh" if family == "t5" else "silu")
    tensors = {}
    for number, name in enumerate(checkpoint.mlps):
        loaded, (gate, up, down) = checkpoint.mlp(name, specs, fused=fused), weights(number, dtype)
        want = {"wi": np.stack([gate, up], 1)} if fused else {"wi_0": gate, "wi_1": up}
        assert_same_bits(loaded, {k: {"kernel": v} for k, v in (want | {"wo": down}).items()})
        assert loaded["wi" if fused else "wi_1"]["kernel"].sharding == NamedSharding(mesh, specs.wi)
        tensors |= to_hf(loaded, name, family)
    save_hf(tmp_path / "again", tensors, checkpoint.config, shard_bytes=3000 if sharded else 10**9)
    assert_same_bits(tensors_in(tmp_path / "again"), tensors_in(tmp_path))
    assert (tmp_path / "again" / "model.safetensors.index.json").exists() == sharded
    assert HfCheckpoint(tmp_path / "again").mlps == checkpoint.mlps


@pytest.mark.parametrize(
    ("family", "interleave"),
    [("llama", None), ("phi3", None), ("phi3", 1), ("phi3", 32), ("phi3", 64)],
)
def test_saved_at_tp_2_and_loaded_at_tp_4(tmp_path, family, interleave):
    saved, loaded = layer_on(make_mesh(dp=1, tp=2)), layer_on(make_mesh(dp=1, tp=4), seed=1)
    save_hf(tmp_path, to_hf(tree(saved), "mlp", family, interleave=interleave), CONFIG)
    nnx.update(
        loaded, HfCheckpoint(tmp_path, mesh=loaded.config.mesh).mlp(0, TP, interleave=interleave)
    )
    assert_same_bits(tree(loaded), tree(saved))
    if interleave:
        rows, wi = tensors_in(tmp_path)["mlp.gate_up_proj.weight"], np.asarray(saved.wi.kernel[...])
        assert_same_bits(rows[interleave : 2 * interleave].T, wi[:, 1, :interleave])
        assert_same_bits(
            rows[2 * interleave : 3 * interleave].T, wi[:, 0, interleave : 2 * interleave]
        )


@pytest.mark.parametrize("tp", [1, 2, 4])
@pytest.mark.parametrize("backend", BACKENDS)
def test_gate_meets_up_in_a_concatenated_checkpoint(tmp_path, backend, tp):
    both = np.concatenate([np.full((D, D), 1, "f2"), np.full((D, D), 2, "f2")])
    save_hf(
        tmp_path,
        {"m.gate_up_proj.weight": both, "m.down_proj.weight": np.eye(D, dtype="f2")},
        CONFIG,
    )
    with jax.set_mesh(make_mesh(dp=1, tp=tp)):
        checkpoint = HfCheckpoint(tmp_path)
        layer = shardmap.linen.Mlp(
            D, specs=TP, activation=checkpoint.activation, backend=backend, interpret=True
        )
        hidden = layer.apply({"params": checkpoint.mlp(0, TP)}, np.full((8, D), 1 / D, "f2"))
    np.testing.assert_array_equal(hidden, 2)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_each_device_reads_only_its_slice(tmp_path, family, monkeypatch):
    reads, tensor = [], hub.Model.tensor

    class Counting:
        def __init__(self, model, name):
            self.view = tensor(model, name)
            self.shape, self.dtype = self.view.shape, self.view.dtype

        def __getitem__(self, index):
            reads.append((block := self.view[index]).size)
            return block

    monkeypatch.setattr(hub.Model, "tensor", lambda model, name: Counting(model, name))
    checkpoint = HfCheckpoint(write_model(tmp_path, family), mesh=make_mesh(dp=2, tp=4))
    checkpoint.mlp(1, MlpSpecs.from_axes(fsdp="dp", tensor="tp"))
    assert reads == [D * F // 8] * 3 * 8


@pytest.mark.parametrize(
    ("ins", "outs", "w"),
    [
        ((8,), (4, 6), P("dp", "tp")),
        ((4, 6), (8,), P("tp", None, "dp")),
        ((8,), (3, 4, 2), P(None, None, "tp", "dp")),
    ],
)
def test_linear_both_ways(tmp_path, ins, outs, w):
    parameters = {"kernel": normal(ins + outs), "bias": normal(outs)}
    save_hf(tmp_path, to_hf(parameters, "proj", contract=len(ins)), CONFIG)
    assert_same_bits(
        tensors_in(tmp_path)["proj.weight"], parameters["kernel"].reshape(np.prod(ins), -1).T
    )
    checkpoint = HfCheckpoint(tmp_path, mesh=make_mesh(dp=2, tp=4))
    assert_same_bits(checkpoint.linear("proj", ins, outs, GemmSpecs(P(), w, P())), parameters)


def test_maxtexts_fused_and_split_trees():
    """Scanned, MaxText stacks layers on axis 1. Optimiser state has the same tree."""
    gate, up, down = (normal((D, 3, F), "bfloat16", seed=seed) for seed in range(3))
    gate[0, 0, :2] = np.nan, -0.0
    apart = {
        "decoder": {
            "mlp": {"wi_0": {"kernel": gate}, "wi_1": {"kernel": up}, "wo": {"kernel": down}}
        }
    }
    together = {
        "decoder": {"mlp": {"wi": {"kernel": np.stack([gate, up], 2)}, "wo": {"kernel": down}}}
    }
    assert_same_bits(fuse(apart), together)
    assert_same_bits(split(together), apart)
    adam = optax.adam(1e-3)
    assert_same_bits(fuse(adam.init(apart)), adam.init(together))


def test_a_split_layer_computes_what_the_fused_one_does():
    """In eighths, so that every sum is exact: XLA's order depends on the shape and the CPU."""
    options = {"activation": "relu", "use_bias": True}
    fused = shardmap.linen.Mlp(F, specs=TP, mesh=make_mesh(dp=2, tp=4), **options)
    apart = fused.clone(fused=False, specs=MlpSpecs(TP.x, P(None, "tp"), TP.wo, TP.hidden))
    x = jax.ShapeDtypeStruct((8, D), "float32")
    shapes = x, jax.eval_shape(fused.init, jax.random.key(0), x)
    x, variables = jax.tree.map(lambda a: (8 * normal(a.shape, scale=0.5)).round() / 8, shapes)
    wi, wo = (linen.unbox(variables)["params"][name] for name in ("wi", "wo"))
    args = {"x": x, "wi": wi["kernel"], "bi": wi["bias"], "wo": wo["kernel"], "bo": wo["bias"]}
    want, _ = reference.mlp(args, x, "relu")
    np.testing.assert_array_equal(fused.apply(variables, x), want)
    np.testing.assert_array_equal(apart.apply(split(variables), x), want)
    assert linen.get_partition_spec(split(variables))["params"]["wi_1"]["kernel"] == P(None, "tp")
    assert linen.get_partition_spec(fuse(split(variables))) == linen.get_partition_spec(variables)


def test_pack_and_unpack():
    wi = np.array([[[0, 1, 2, 3], [10, 11, 12, 13]]])
    layouts = {
        None: [0, 1, 2, 3, 10, 11, 12, 13],
        1: [0, 10, 1, 11, 2, 12, 3, 13],
        2: [0, 1, 10, 11, 2, 3, 12, 13],
    }
    for interleave, columns in layouts.items():
        assert pack(wi, interleave).tolist() == [columns]
        assert_same_bits(unpack(np.array([columns]), interleave), wi)


def test_orbax_saves_on_one_mesh_and_restores_on_another(tmp_path):
    saved, mesh = layer_on(make_mesh(dp=1, tp=2)), make_mesh(a=2, b=4)
    specs = MlpSpecs.from_axes(fsdp=("b", "a"))
    target = nnx.state(layer_on(mesh, specs, seed=1))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", nnx.state(saved))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", target)
    assert_same_bits(nnx.to_pure_dict(restored), tree(saved))
    assert restored["wi"]["kernel"][...].sharding.is_equivalent_to(NamedSharding(mesh, specs.wi), 3)


def test_an_export_never_leaves_half_a_file(tmp_path, monkeypatch):
    tensors, save_file = {"a": normal((8,)), "b": normal((8,))}, writing.save_file

    def full_on_the_second(on_host, path, metadata):
        save_file(on_host, path, metadata)
        if "b" in on_host:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "save_file", full_on_the_second)
    with pytest.raises(CheckpointError, match="No space left"):
        save_hf(tmp_path / "out", tensors, CONFIG, shard_bytes=32)
    assert not list(tmp_path.iterdir())


def test_an_export_overwrites_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match="not an empty folder"):
        save_hf(tmp_path, {"a": normal((8,))}, CONFIG)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


UP = "model.layers.0.mlp.up_proj"


def edit_index(folder, change):
    index = folder / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | change})
    )


@pytest.mark.parametrize(
    ("edit", "damage", "message"),
    [
        (lambda t: {n: v for n, v in t.items() if UP not in n}, str, rf"no tensor '{UP}.weight'"),
        (
            lambda t: t | {f"{UP}.weight": normal((D, F))},
            str,
            rf"'{UP}.weight' has shape \(16, 32\)",
        ),
        (lambda t: t | {f"{UP}.bias": normal((F,))}, str, r"no tensor '.*gate_proj.bias'"),
        (
            lambda t: t | {f"{UP}.weight": normal((F, D), "float16")},
            str,
            r"differ in type. Pass dtype",
        ),
        (
            dict,
            lambda p: (p / "part1.safetensors").write_bytes(b"\x08"),
            r"part1.safetensors.*cut off",
        ),
        (dict, lambda p: (p / "part1.safetensors").unlink(), r"has no part1.safetensors"),
        (
            dict,
            lambda p: edit_index(p, {f"{UP}.weight": "part0.safetensors"}),
            rf"lacks '{UP}.weight'",
        ),
        (dict, lambda p: edit_index(p, {"x": "../elsewhere"}), r"files in its own folder"),
        (dict, lambda p: (p / "config.json").write_text("{"), r"config.json is not valid JSON"),
    ],
)
def test_a_bad_checkpoint_is_named(tmp_path, edit, damage, message):
    damage(write_model(tmp_path, sharded=True, edit=edit))
    with pytest.raises(CheckpointError, match=message):
        HfCheckpoint(tmp_path).mlp(0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.mlp(2), r"layer is 2. Use 0 to 1"),
        (lambda c: c.mlp(0, interleave=2), r"keeps gate and up apart"),
        (lambda c: c.linear(UP, D, (4, 4)), rf"'{UP}.weight' has shape \(32, 16\).*\(16, 16\)"),
        (lambda c: fuse({"m": {"wi_0": {}}}), r"m/wi_1 is missing"),
        (lambda c: fuse({"wi_0": normal((2, 3)), "wi_1": normal((2, 4))}), r"wi_1 holds.*\[2, 4\]"),
        (lambda c: split({"wi": {"kernel": normal((D, F))}}), r"Only a gated MLP"),
        (lambda c: unpack(normal((D, F)), 5), r"interleave is 5. Use a divisor of F=16"),
        (lambda c: to_hf(c.mlp(0), "m", "gpt2"), r"family='gpt2' is unknown"),
        (
            lambda c: to_hf(c.mlp(0) | {"mlp_layer_norm": {}}, "m"),
            r"a norm goes under its own name",
        ),
    ],
)
def test_bad_arguments(tmp_path, call, message):
    with pytest.raises(CheckpointError, match=message):
        call(HfCheckpoint(write_model(tmp_path)))


def test_the_hub_is_asked_once_for_each_file(tmp_path, monkeypatch):
    folder, asked = write_model(tmp_path, sharded=True), []

    def download(_, name):
        asked.append(name)
        return folder / name if (folder / name).exists() else None

    monkeypatch.setattr(sources, "_download", download)
    checkpoint = HfCheckpoint("someone/model")
    for layer in range(2):
        checkpoint.mlp(f"model.layers.{layer}.mlp")
    assert sorted(asked) == sorted(["model.safetensors", *(file.name for file in folder.iterdir())])
