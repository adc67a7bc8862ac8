"""Checkpoints in other projects' layouts, both ways and bit for bit.

Parameters are nested dicts in the layers' tree, as `nnx.to_pure_dict` gives and `nnx.update` takes.
"""

from .hf_export import save_hf, to_hf
from .hf_import import HfCheckpoint
from .hub import CheckpointError
from .packing import fuse, pack, split, unpack
from .peft import PeftAdapter, save_peft, to_peft

__all__ = [
    "CheckpointError",
    "HfCheckpoint",
    "PeftAdapter",
    "fuse",
    "pack",
    "save_hf",
    "save_peft",
    "split",
    "to_hf",
    "to_peft",
    "unpack",
]
