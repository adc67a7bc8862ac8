"""Fine-tunes a Llama on a text file. Run it again with the same --out, and it resumes.

With --moe, it fine-tunes a mixture of experts with LoRA instead, and saves the adapter for PEFT.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import flags
from flax import nnx
from jax import Array
from matplotlib.figure import Figure
from tqdm import tqdm

from shardmap.checkpoints import HfCheckpoint
from shardmap.cli.faults import both_faults
from shardmap.cli.startup import run_with_flags
from shardmap.kernels.dispatch import NAMES
from shardmap.kernels.files import read_bytes
from shardmap.progress import progress
from shardmap.quant.recipes import RECIPES
from shardmap.tables import format_table

from . import experts, granite, llama, training
from .training import Parameters, State

_MOE = flags.DEFINE_bool("moe", False, "Trains LoRA adapters on a Granite MoE.")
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
_RATE = flags.DEFINE_float("learning_rate", 1e-4, "AdamW's. With --moe, 1e-3 by default.")
_DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "Of shardmap's matmuls.")
_BACKEND = flags.DEFINE_enum("backend", "auto", NAMES, "Interpreted on a CPU.")
_QUANT = flags.DEFINE_list(
    "quant",
    [],
    f"Of {', '.join(RECIPES)}, or all. Trains in each and in bf16, and plots the losses.",
)
_RANK = flags.DEFINE_integer("lora_rank", 8, "With --moe, the adapters' rank.", lower_bound=1)
_BALANCE = flags.DEFINE_float(
    "balance", 0.01, "With --moe, the balance loss's weight.", lower_bound=0
)
_MOE_DEFAULTS = {
    "model": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "layout": "tuple_fsdp",
    "out": "adapter",
    "learning_rate": 1e-3,
}


def make_step(
    definition: nnx.GraphDef[llama.Llama], optimiser: optax.GradientTransformation, state: State
) -> Callable[..., tuple[State, Array]]:
    """A jitted `(state, batch) -> (state, loss)`."""

    def loss(parameters: Parameters, batch: Array) -> Array:
        logits = nnx.merge(definition, parameters)(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    return training.make_step(loss, optimiser, state)


def _text() -> str:
    try:
        return read_bytes(Path(_TEXT.value), 64 * 2**20).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"--text is not UTF-8 ({error}). Save it as UTF-8.") from error


def _options(dtype: str, quant: str | None = None) -> llama.LayerOptions:
    interpret = jax.default_backend() == "cpu"
    return llama.LayerOptions(backend=_BACKEND.value, interpret=interpret, dtype=dtype, quant=quant)


def _tokens() -> np.ndarray:
    tokens = llama.tokenizer_of(_MODEL.value)(_text())
    if len(tokens) <= _SEQUENCE.value:
        raise ValueError(f"--text has {len(tokens)} tokens. Use more than --sequence of them.")
    return tokens


def _train(
    tokens: np.ndarray,
    saved: ocp.CheckpointManager | None,
    dtype: str,
    quant: str | None = None,
    name: str = "",
) -> list[float]:
    """The loss at each step. With `saved`, it goes on from the last checkpoint there."""
    options = _options(dtype, quant)
    with progress(f"Loading {_MODEL.value}"):
        definition, parameters = nnx.split(
            llama.load(_MODEL.value, llama.LAYOUTS[_LAYOUT.value], _LAYERS.value, **options)
        )
    optimiser = optax.adamw(_RATE.value)
    state = parameters, optimiser.init(parameters)
    first = (saved.latest_step() or 0) if saved else 0
    if saved and first:
        print(f"Resuming from step {first}")
        like = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
        del state, parameters
        state = saved.restore(first, args=ocp.args.StandardRestore(like))

    step, losses = make_step(definition, optimiser, state), []
    steps = range(first + 1, _STEPS.value + 1)
    for number in (bar := tqdm(steps, name, _STEPS.value, initial=first, unit="step")):
        # A batch depends on its step alone, so a resumed run sees the same data.
        starts = np.random.default_rng(number).integers(
            len(tokens) - _SEQUENCE.value, size=(_BATCH.value, 1)
        )
        state, loss = step(state, tokens[starts + np.arange(_SEQUENCE.value + 1)])
        losses.append(float(loss))
        bar.write(f"step {number}: loss {losses[-1]:.6f}")
        if saved and (number % _SAVE_EVERY.value == 0 or number == _STEPS.value):
            saved.save(number, args=ocp.args.StandardSave(state))
    if saved:
        print(f"Step {max(first, _STEPS.value)} is saved in {_OUT.value}")
    return losses


def _compare(tokens: np.ndarray, recipes: Sequence[str], out: Path) -> None:
    """Every run starts from the same weights and sees the same batches."""
    out.mkdir(parents=True, exist_ok=True)
    runs = {"bf16": None} | {recipe: recipe for recipe in recipes}
    losses = {name: _train(tokens, None, "bfloat16", quant, name) for name, quant in runs.items()}
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, own in losses.items():
        axes.plot(range(1, len(own) + 1), own, label=name, marker=".")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(out / "losses.png")
    # One batch's loss is noisy, so the mean of the last quarter of the steps comes first.
    count = max(_STEPS.value // 4, 1)
    rows = [["recipe", f"mean of the last {count}", "from bf16", "last step", "from bf16"]]
    for name, own in losses.items():
        row = [name]
        for steps in (count, 1):
            loss, baseline = np.mean(own[-steps:]), np.mean(losses["bf16"][-steps:])
            row += [f"{loss:.4f}", f"{loss / baseline - 1:+.2%}"]
        rows.append(row)
    print(format_table(rows, right=4))
    print(f"The losses are plotted in {out / 'losses.png'}")


def _tune_experts(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"--out is {out}, which is in use. Name a new or empty folder.")
    data = experts.paragraphs(_text(), llama.tokenizer_of(_MODEL.value), _SEQUENCE.value)
    held_out, rest = experts.hold_out(data, _BATCH.value)
    out.mkdir(parents=True, exist_ok=True)
    options = _options(_DTYPE.value) | llama.LayerOptions(lora_rank=_RANK.value)
    with progress(f"Loading {_MODEL.value}"):
        checkpoint = HfCheckpoint(_MODEL.value)
        model = granite.load(checkpoint, _LAYERS.value, **options)
    experts.train(model, rest, held_out, optax.adamw(_RATE.value), _STEPS.value, _BALANCE.value)
    granite.save_adapter(out, model, checkpoint, base_model_name_or_path=_MODEL.value)
    print(f"The adapter is saved in {_OUT.value}")


def main() -> bool:
    for flag in (_LAYOUT, _SAVE_EVERY, _QUANT) if _MOE.value else (_RANK, _BALANCE):
        if flag.present:
            way = "without" if _MOE.value else "with"
            raise ValueError(f"--{flag.name} applies only {way} --moe. Leave it out.")
    devices = jax.devices()
    if _MOE.value:
        # CPU devices share one memory, and each keeps its own copy of Granite's embedding.
        devices = devices[:2] if jax.default_backend() == "cpu" else devices
        for name, value in _MOE_DEFAULTS.items():
            flags.FLAGS.set_default(name, value)
    recipes = list(RECIPES) if _QUANT.value == ["all"] else [n.strip() for n in _QUANT.value]
    if unknown := [name for name in recipes if name not in RECIPES]:
        raise ValueError(f"--quant has {unknown[0]!r}. Use all, or any of {', '.join(RECIPES)}.")
    axes, out = llama.LAYOUTS[_LAYOUT.value].axes, Path(_OUT.value).resolve()
    mesh = next(fault.mesh for fault in both_faults(devices) if fault.mesh.axis_names == axes)
    with jax.set_mesh(mesh):
        if _MOE.value:
            _tune_experts(out)
            return True
        tokens = _tokens()
        if recipes:
            _compare(tokens, recipes, out)
            return True
        keep_two = ocp.CheckpointManagerOptions(max_to_keep=2)
        with ocp.CheckpointManager(out, options=keep_two) as saved:
            _train(tokens, saved, dtype=_DTYPE.value)
    return True


if __name__ == "__main__":
    run_with_flags(main)
