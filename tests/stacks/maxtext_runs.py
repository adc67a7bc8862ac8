"""Small MaxText models on 8 CPU devices, with every cloud feature off."""

import contextlib
import dataclasses
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import jax
from flax import linen

os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText reads it when it is imported.

SMALL = {
    "run_name": "test",
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "enable_tensorboard": False,
    "dataset_type": "synthetic",
    "override_model_config": True,
    "base_emb_dim": 64,
    "base_mlp_dim": 256,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "head_dim": 16,
    "base_num_decoder_layers": 2,
    "vocab_size": 128,
    "max_target_length": 32,
    "max_prefill_predict_length": 16,
    "dtype": "float32",
    "matmul_precision": "highest",
    "steps": 4,
    "learning_rate": 1e-2,
    "learning_rate_schedule_steps": 4,
    "warmup_steps_fraction": 0,
    "sharding_tolerance": 1,
}
LLAMA = {"model_name": "llama2-7b"}
MIXTRAL = {
    "model_name": "mixtral-8x7b",
    "base_mlp_dim": 32,
    "base_moe_mlp_dim": 32,
    "megablox": False,
    "load_balance_loss_weight": 0.01,
}


def arguments(settings):
    import maxtext

    base = Path(maxtext.__file__).parent / "configs" / "decoupled_base_test.yml"
    return [str(base), *(f"{key}={value}" for key, value in (SMALL | settings).items())]


def configure(**settings):
    from maxtext.configs import pyconfig

    return pyconfig.initialize(["test", *arguments(settings)])


@contextlib.contextmanager
def inside(config):
    """The mesh and the logical axis rules, as MaxText's trainer sets them."""
    from maxtext.utils import maxtext_utils

    mesh = maxtext_utils.get_mesh_from_config(config)
    with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
        yield mesh


@dataclasses.dataclass
class Run:
    losses: dict[int, float]  # By step.
    step: jax.stages.Compiled


def losses_in(metrics):
    rows = map(json.loads, Path(metrics).read_text().splitlines())
    return {int(row["step"]): row["learning/loss"] for row in rows}


def train(**settings):
    """Runs MaxText's own training loop."""
    from maxtext.trainers.pre_train import train as trainer

    compiled, compile_step = [], trainer.aot_compile_step

    def keep(*args, **kwargs):
        compiled.append(compile_step(*args, **kwargs))
        return compiled[-1]

    with tempfile.TemporaryDirectory() as folder:
        places = {"base_output_directory": folder, "metrics_file": f"{folder}/metrics.txt"}
        with mock.patch.object(trainer, "aot_compile_step", keep):
            trainer.train_loop(configure(**places | settings), None)
        return Run(losses_in(places["metrics_file"]), compiled[0])
