"""Compares what is stored, bit for bit."""

import jax
import numpy as np
from safetensors.numpy import load_file


def assert_same_bits(got, want):
    def bits(array):
        return np.asarray(array).dtype, np.shape(array), np.asarray(array).tobytes()

    assert jax.tree.map(bits, got) == jax.tree.map(bits, want)


def tensors_in(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
