"""Runs kernels on a CPU. Every private import of JAX and Triton is in this package."""
