"""Checkpoints in other projects' layouts, both ways and bit for bit.

Parameters are nested dicts in the layers' tree, as `nnx.to_pure_dict` gives and `nnx.update` takes.
"""

from .hf_export import save_hf, to_hf
from .hf_import import HfCheckpoint
from .hub import CheckpointError
from .packing import fuse, pack, split, unpack

__all__ = ["CheckpointError", "HfCheckpoint", "fuse", "pack", "save_hf", "split", "to_hf", "unpack"]
