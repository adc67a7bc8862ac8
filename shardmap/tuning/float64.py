"""The gated MLP and its gradients in NumPy float64, to check results against.

It shares no code with the backends: activations are written again, and differentiated numerically.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Matrix = NDArray[np.float64]

# The relative error (Frobenius) that each type must stay within.
TOLERANCE = {"float32": 2e-5, "bfloat16": 1.5e-2, "float16": 3e-3}

_ACTIVATIONS: dict[str, Callable[[Matrix], Matrix]] = {
    "silu": lambda z: z * (1 + np.tanh(z / 2)) / 2,
    "gelu_exact": lambda z: z * (1 + np.vectorize(math.erf)(z / math.sqrt(2))) / 2,
    "gelu_tanh": lambda z: z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2,
    "relu": lambda z: np.maximum(z, 0),
    "relu2": lambda z: np.maximum(z, 0) ** 2,
    "sigmoid": lambda z: (1 + np.tanh(z / 2)) / 2,
    "linear": lambda z: z,
}


def mlp_and_gradients(activation: str, *arrays: ArrayLike) -> tuple[Matrix, ...]:
    """`(x, wi, wo, dy)` to `(y, dx, dwi, dwo)`, with `wi` as `[D, 2, F]`."""
    x, wi, wo, dy = (np.asarray(array, np.float64) for array in arrays)
    act, step, shape = _ACTIVATIONS[activation], 1e-6, x.shape
    x, dy = x.reshape(-1, shape[-1]), dy.reshape(-1, shape[-1])
    gate, up, dhidden = x @ wi[:, 0], x @ wi[:, 1], dy @ wo.T
    hidden = act(gate) * up
    dgate = dhidden * up * (act(gate + step) - act(gate - step)) / (2 * step)
    dup = dhidden * act(gate)
    dx = dgate @ wi[:, 0].T + dup @ wi[:, 1].T
    dwi = np.stack([x.T @ dgate, x.T @ dup], axis=1)
    return (hidden @ wo).reshape(shape), dx.reshape(shape), dwi, hidden.T @ dy


def relative_error(got: ArrayLike, want: ArrayLike) -> float:
    want = np.asarray(want, np.float64)
    difference = float(np.linalg.norm(np.asarray(got, np.float64) - want))
    return difference and difference / float(np.linalg.norm(want))
