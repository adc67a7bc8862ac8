"""Fine-tunes a Llama on a text file. Run it again with the same --out, and it resumes."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import flags
from flax import nnx
from jax import Array
from tqdm import tqdm

from shardmap.cli.faults import both_faults
from shardmap.cli.startup import run_with_flags
from shardmap.kernels.dispatch import NAMES
from shardmap.kernels.files import read_bytes
from shardmap.progress import progress

from . import llama

_MODEL = flags.DEFINE_string(
    "model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub name or a folder."
)
_TEXT = flags.DEFINE_string(
    "text", str(Path(__file__).parent.parent / "LICENSE"), "UTF-8, up to 64 MiB."
)
_LAYOUT = flags.DEFINE_enum("layout", "tensor_sequence", list(llama.LAYOUTS), "How it is sharded.")
_OUT = flags.DEFINE_string("out", "finetuned", "The folder for checkpoints.")
_STEPS = flags.DEFINE_integer("steps", 10, "The step to stop at.", lower_bound=1)
_SAVE_EVERY = flags.DEFINE_integer("save_every", 100, "It saves at the end too.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch", 8, "Sequences in a step.", lower_bound=1)
_SEQUENCE = flags.DEFINE_integer("sequence", 32, "Tokens in a sequence.", lower_bound=1)
_LAYERS = flags.DEFINE_integer("layers", None, "Keeps only the first layers.", lower_bound=1)
_RATE = flags.DEFINE_float("learning_rate", 1e-4, "AdamW's.")
_DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "Of shardmap's products.")
_BACKEND = flags.DEFINE_enum("backend", "auto", NAMES, "Interpreted on a CPU.")


def make_step(definition: Any, optimiser: optax.GradientTransformation, state: Any) -> Any:
    """A jitted `(state, batch) -> (state, loss)`. A state is the parameters and the moments."""

    def loss(parameters: Any, batch: Array) -> Array:
        logits = nnx.merge(definition, parameters)(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def step(state: Any, batch: Array) -> tuple[Any, Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(loss)(parameters, batch)
        updates, moments = optimiser.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    shardings = jax.tree.map(lambda array: array.sharding, state)
    return jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))


def _tokens() -> np.ndarray:
    try:
        text = read_bytes(Path(_TEXT.value), 64 * 2**20).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"--text is not UTF-8 ({error}). Save it as UTF-8.") from error
    tokens = llama.tokenize(_MODEL.value, text)
    if len(tokens) <= _SEQUENCE.value:
        raise ValueError(f"--text has {len(tokens)} tokens. Use more than --sequence of them.")
    return tokens


def main() -> bool:
    layout, tokens = llama.LAYOUTS[_LAYOUT.value], _tokens()
    mesh = next(f.mesh for f in both_faults(jax.devices()) if f.mesh.axis_names == layout.axes)
    options = {
        "dtype": _DTYPE.value,
        "backend": _BACKEND.value,
        "interpret": jax.default_backend() == "cpu",
    }
    keep = ocp.CheckpointManagerOptions(max_to_keep=2)
    with (
        jax.set_mesh(mesh),
        ocp.CheckpointManager(Path(_OUT.value).resolve(), options=keep) as saved,
    ):
        with progress(f"Loading {_MODEL.value}"):
            definition, parameters = nnx.split(
                llama.load(_MODEL.value, layout, _LAYERS.value, **options)
            )
        optimiser = optax.adamw(_RATE.value)
        state = parameters, optimiser.init(parameters)
        if first := saved.latest_step() or 0:
            print(f"Resuming from step {first}")
            like = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
            del state, parameters
            state = saved.restore(first, args=ocp.args.StandardRestore(like))

        step = make_step(definition, optimiser, state)
        steps = range(first + 1, _STEPS.value + 1)
        for number in (bar := tqdm(steps, initial=first, total=_STEPS.value, unit="step")):
            # A batch depends on its step alone, so a resumed run sees the same data.
            starts = np.random.default_rng(number).integers(
                len(tokens) - _SEQUENCE.value, size=(_BATCH.value, 1)
            )
            state, loss = step(state, tokens[starts + np.arange(_SEQUENCE.value + 1)])
            bar.write(f"step {number}: loss {float(loss):.6f}")
            if number % _SAVE_EVERY.value == 0 or number == _STEPS.value:
                saved.save(number, args=ocp.args.StandardSave(state))
    print(f"Step {max(first, _STEPS.value)} is saved in {_OUT.value}")
    return True


if __name__ == "__main__":
    run_with_flags(main)
