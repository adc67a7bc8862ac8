"""Compiles MaxText's own training step, on abstract arrays."""

import os
from pathlib import Path

os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # Before MaxText loads: none of its cloud features.
os.environ["HF_HUB_OFFLINE"] = "1"

import jax
import maxtext
from flax.core.spmd import logical_axis_rules
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train, train_compile
from maxtext.utils import maxtext_utils, sharding

CONFIGS = Path(maxtext.__file__).parent / "configs"
DENSE = {
    "base_emb_dim": 2048,
    "base_mlp_dim": 7168,
    "base_num_decoder_layers": 16,
    "per_device_batch_size": 8,
    "max_target_length": 2048,
}
MOE = DENSE | {
    "decoder_block": "mixtral",
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "base_moe_mlp_dim": 7168,
    "per_device_batch_size": 2,
    "megablox": False,
    "sparse_matmul": False,
    "capacity_factor": 1.25,
}


def configure(rules=None, **settings):
    """`rules` replaces the logical axis rules of those names."""
    if rules:
        settings["logical_axis_rules"] = [[name, axes] for name, axes in rules.items()]
    return pyconfig.initialize(
        ["", str(CONFIGS / "decoupled_base_test.yml")],
        skip_jax_distributed_system=True,
        dataset_type="synthetic",
        enable_tensorboard=False,
        sharding_tolerance=1.0,
        **settings,
    )


def compile_step(config):
    mesh = maxtext_utils.get_mesh_from_config(config, jax.devices())
    args, kwargs, state, _, model = train_compile.get_shaped_inputs(mesh, config)
    params, state = sharding.maybe_update_params_sharding_with_opt(config, state)
    state = sharding.build_zero1_input_state_mesh_shardings(config, state, params)
    data = sharding.get_input_data_sharding(config, mesh)
    step, *how = maxtext_utils.get_functional_train_with_signature(
        train.train_step, data, state, model, config, params
    )
    rules = logical_axis_rules(config.logical_axis_rules)
    return train_compile.jit_and_compile(step, args, kwargs, mesh, *how, config, rules)
