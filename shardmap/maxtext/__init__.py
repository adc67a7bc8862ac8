"""Runs MaxText's dense and routed MLPs on shardmap. MaxText is imported when `patch` is called."""

from ..adoption.record import LeftAloneWarning
from .patching import Patch, patch
from .record import Block

__all__ = ["Block", "LeftAloneWarning", "Patch", "patch"]
