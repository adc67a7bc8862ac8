"""The sizes of a model's MLPs, from flags or from a Hugging Face config.json."""

from pathlib import Path
from typing import Any

from ..checkpoints.hub import text_config
from ..kernels.files import FileError, read_json
from ..planning.explain import ModelSizes

_WIDTH = ("hidden_size", "d_model", "n_embd", "dim")
_HIDDEN = ("intermediate_size", "d_ff", "ffn_dim", "n_inner", "ffn_hidden_size")
_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_UNGATED = ("bert", "roberta", "gpt2", "gptj", "gpt_neox", "opt", "phi", "starcoder2", "nemotron")


def choose_sizes(
    path: Path | None,
    width: int | None,
    hidden: int | None,
    layers: int | None,
    ungated: bool,
) -> ModelSizes:
    """Sizes that are given win over those in the config at `path`."""
    if path is None:
        if width is None or hidden is None:
            raise ValueError("The sizes are missing. Pass --width and --hidden, or --config.")
        return ModelSizes(width, hidden, layers or 1, not ungated)
    path = path / "config.json" if path.is_dir() else path
    config = text_config(read_json(path))

    def size(keys: tuple[str, ...], flag: str, default: int | None = None) -> int:
        key = next((key for key in keys if config.get(key) is not None), None)
        value: Any = default if key is None else config[key]
        if value is None:
            raise FileError(f"{path} has none of {', '.join(keys)}. Pass {flag}.")
        if type(value) not in (int, float) or not 0 < value < 2**40 or value % 1:
            raise FileError(
                f"{path} has {key}={value!r:.60}, not a whole number from 1 up. Pass {flag}."
            )
        return int(value)

    width = width or size(_WIDTH, "--width")
    hidden = hidden or size(_HIDDEN, "--hidden", 4 * width if "n_embd" in config else None)
    if layers is None:
        layers = size(_LAYERS, "--layers", 1)
        if config.get("is_encoder_decoder"):
            layers += size(("num_decoder_layers",), "--layers", layers)
    gated = config.get("model_type") not in _UNGATED
    if "d_ff" in config:  # T5 has both forms.
        gated = str(config.get("feed_forward_proj")).startswith("gated")
    return ModelSizes(width, hidden, layers, gated and not ungated)
