"""The Triton backend: its tiles, its launchers, and epilogues translated from JAX."""
