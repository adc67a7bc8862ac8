"""Runs MaxText's dense and routed MLPs on shardmap. MaxText is imported when `patch` is called."""

from .patching import Block, LeftAloneWarning, Patch, patch

__all__ = ["Block", "LeftAloneWarning", "Patch", "patch"]
