"""Entering `shard_map`, and the collectives and rings that run inside it."""
