"""Writes the experts-* files with Hugging Face transformers. It needs torch, which no test does.

Each folder is the layer of experts of a tiny random model, as transformers saves it, with that
layer's output. granite-moe.npz has the output of layer 3 of
ibm-granite/granite-3.1-1b-a400m-instruct (Apache 2.0), on its own input for a sentence.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

HERE = Path(__file__).parent
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "Each token of this sentence goes to eight of thirty-two experts, and their answers are summed."
)
COMMON = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 1, "num_experts_per_tok": 3}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 8}
TINY = {
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "norm_topk_prob": False},
    "deepseek_v3": {
        "n_routed_experts": 12,
        "moe_intermediate_size": 8,
        "n_shared_experts": 2,
        "first_k_dense_replace": 0,
        "n_group": 4,
        "topk_group": 2,
    },
}


def experts_of(model, layer):
    block = model.model.layers[layer]
    return getattr(block, "block_sparse_moe", None) or block.mlp


torch.set_grad_enabled(False)
for family, sizes in TINY.items():
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for tensor in experts_of(model, 0).state_dict().values():
        tensor.normal_(0, 0.3)
    x, folder = torch.randn(2, 12, 16), HERE / f"experts-{family}"
    folder.mkdir(exist_ok=True)
    np.savez(folder / "output.npz", x=x.numpy(), y=experts_of(model, 0)(x).numpy())
    with tempfile.TemporaryDirectory() as whole:
        model.save_pretrained(whole)
        tensors = load_file(Path(whole, "model.safetensors"))
        settings = json.loads(Path(whole, "config.json").read_text())
    own = {name: t for name, t in tensors.items() if ".mlp." in name or "_moe." in name}
    save_file(own, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings) + "\n")

model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
seen = {}
experts_of(model, 3).register_forward_hook(lambda _, inputs, y: seen.update(x=inputs[0], y=y))
model(
    transformers.AutoTokenizer.from_pretrained(GRANITE)(TEXT, return_tensors="pt").input_ids[:, :16]
)
np.savez_compressed(
    HERE / "granite-moe.npz", x=seen["x"][0].numpy(), y=seen["y"][0, :, ::7].numpy()
)
