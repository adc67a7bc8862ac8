"""The one implementation behind `shardmap.nnx` and `shardmap.linen`."""
