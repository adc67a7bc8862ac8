"""The Llama in examples/, against plain Flax and against Hugging Face transformers."""

import functools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import plain_llama
import pytest
import reference
from flax import nnx
from helpers import abstract, compiled_collectives, make_mesh

from examples import finetune, llama

ROOT = Path(__file__).parent.parent
LAYOUTS = pytest.mark.parametrize("layout", llama.LAYOUTS.values(), ids=llama.LAYOUTS)
OPTIMISER = optax.adamw(3e-3)
BATCHES = np.random.default_rng(0).integers(plain_llama.V, size=(2, 8, 9))


def mesh_for(layout, sizes=(2, 4)):
    return make_mesh(**dict(zip(layout.axes, sizes, strict=True)))


@functools.cache
def plain_losses(layers, steps):
    with tempfile.TemporaryDirectory() as folder:
        tensors = plain_llama.write_checkpoint(Path(folder), layers)

    def loss(tensors, batch):
        logits = plain_llama.logits(tensors, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit
    def step(tensors, moments, batch):
        value, gradients = jax.value_and_grad(loss)(tensors, batch)
        updates, moments = OPTIMISER.update(gradients, moments, tensors)
        return optax.apply_updates(tensors, updates), moments, value

    moments, losses = jax.jit(OPTIMISER.init)(tensors), []
    for number in range(steps):
        tensors, moments, value = step(tensors, moments, BATCHES[number % 2])
        losses.append(float(value))
    return losses


def our_losses(folder, layout, steps, sizes=(2, 4), **options):
    with jax.set_mesh(mesh_for(layout, sizes)):
        definition, parameters = nnx.split(llama.load(str(folder), layout, **options))
        state, losses = (parameters, OPTIMISER.init(parameters)), []
        step = finetune.make_step(definition, OPTIMISER, state)
        for number in range(steps):
            state, value = step(state, BATCHES[number % 2])
            losses.append(float(value))
    return losses


@pytest.mark.parametrize(
    "name", ["tensor_sequence", pytest.param("tuple_fsdp", marks=pytest.mark.slow)]
)
def test_twenty_steps_match_plain_flax(tmp_path, name):
    plain_llama.write_checkpoint(tmp_path)
    layout, want = llama.LAYOUTS[name], plain_losses(plain_llama.LAYERS, 20)
    assert want[-1] < 0.7 * want[0]
    np.testing.assert_allclose(our_losses(tmp_path, layout, 20), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("backend", "layout", "dtype", "limit"),
    [
        ("pallas_tpu", "tensor_sequence", "float32", 1e-4),
        ("triton", "tuple_fsdp", "float32", 1e-4),
        ("pallas_gpu", "tensor_sequence", "float16", 3e-3),  # It has no f32.
    ],
)
@pytest.mark.slow
def test_a_few_steps_on_the_kernels(tmp_path, backend, layout, dtype, limit):
    plain_llama.write_checkpoint(tmp_path, layers=1)
    want = plain_losses(1, 3)
    got = our_losses(
        tmp_path, llama.LAYOUTS[layout], 3, (1, 2), backend=backend, interpret=True, dtype=dtype
    )
    np.testing.assert_allclose(got, want, rtol=0, atol=limit)


@LAYOUTS
@pytest.mark.slow
def test_a_blocks_step_holds_no_all_to_all(layout):
    config, mesh = llama.Config(128256, 4096, 14336, 1, 32, 8, 128), mesh_for(layout)
    with jax.set_mesh(mesh):
        definition, shapes = nnx.split(
            nnx.eval_shape(lambda: llama.Block(config, layout, nnx.Rngs(0)))
        )
        specs = nnx.get_partition_spec(shapes)
        parameters = jax.tree.map(
            lambda s, spec: abstract(s.shape, mesh, spec, s.dtype), shapes, specs
        )
        inputs = parameters, abstract((8, 2048, 4096), mesh, layout.mlp.x, "float32")
        gradients = jax.grad(lambda p, x: (nnx.merge(definition, p)(x) ** 2).sum(), (0, 1))
        lowered = jax.jit(
            gradients, out_shardings=jax.tree.map(lambda a: a.sharding, inputs)
        ).lower(*inputs)
    kinds = {site.kind for site in compiled_collectives(lowered)}
    assert "all-gather" in kinds
    assert "all-to-all" not in kinds


def run_example(folder, *flags):
    """On a one-layer model in `folder`. Returns what it printed."""
    if not (folder / "config.json").exists():
        plain_llama.write_checkpoint(folder, layers=1)
        vocabulary = {chr(code): code - 64 for code in range(64, 128)}
        model = {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "@"}
        tokenizer = {"version": "1.0", "added_tokens": [], "model": model}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    command = [sys.executable, "-m", "examples.finetune", f"--model={folder}", "--sequence=8"]
    command += [f"--out={folder / 'run'}", f"--text={ROOT / 'LICENSE'}", "--learning_rate=0.01"]
    done = subprocess.run([*command, *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr
    return done.stdout


@pytest.mark.slow
def test_each_recipe_ends_within_2_percent_of_bf16(tmp_path):
    printed = run_example(tmp_path, "--quant=all", "--steps=40", "--layout=tuple_fsdp")
    final = {name: float(loss) for name, loss in re.findall(r"(?m)^(\w+) +(\d\.\d{4}) ", printed)}
    assert final.pop("bf16") < 0.7 * float(re.search(r"step 1: loss (\S+)", printed)[1])
    (want,) = map(float, re.findall(r"(?m)^bf16 +(\S+)", printed))
    assert final == pytest.approx(
        dict.fromkeys(["fp8", "fp8_row", "fp8_block", "int8", "mxfp8"], want), rel=0.02
    )
    assert len({want, *final.values()}) == 6
    assert (tmp_path / "run" / "losses.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_resumed_run_goes_on_as_an_unbroken_one_on_another_layout(tmp_path):
    def losses(*flags):
        found = re.findall(r"step (\d+): loss (\S+)", run_example(tmp_path, *flags))
        return {int(step): float(loss) for step, loss in found}

    whole = losses("--steps=4", "--save_every=2")
    shutil.rmtree(tmp_path / "run" / "4")
    resumed = losses("--steps=4", "--layout=tuple_fsdp")
    assert resumed == pytest.approx({3: whole[3], 4: whole[4]}, abs=1e-5)


@pytest.mark.hub
@LAYOUTS
def test_smollm2_matches_transformers(layout):
    """tests/data/write_logits.py wrote the expected values."""
    name, want = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        np.load(ROOT / "tests/data/smollm2-logits.npz"),
    )
    tokens = llama.tokenizer_of(name)(str(want["text"]))[:32]
    np.testing.assert_array_equal(tokens, want["tokens"])
    with jax.set_mesh(mesh_for(layout)):
        logits = np.asarray(
            nnx.jit(lambda model, t: model(t))(llama.load(name, layout), np.tile(tokens, (8, 1)))
        )
    assert np.max([reference.error(row[:, ::97], want["logits"]) for row in logits]) < 1e-4
    np.testing.assert_array_equal(logits[0].argmax(-1), want["best"])
