"""`plan` and `shardmap explain`: what a call will send, compute and hold."""
