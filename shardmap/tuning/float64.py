"""The MLP, its matmuls and their gradients in NumPy float64, to check results against.

It shares no code with the backends: activations are written again, and differentiated numerically.
"""

import math
from collections.abc import Callable, Sequence
from types import EllipsisType

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Matrix = NDArray[np.float64]
type Results = dict[str, tuple[Matrix, ...]]  # Each output's parts, by the kernels' name for it.
type Axes = tuple[tuple[int, ...], tuple[int, ...]]

_ALL = slice(None)

_ACTIVATIONS: dict[str, Callable[[Matrix], Matrix]] = {
    "silu": lambda z: z * (1 + np.tanh(z / 2)) / 2,
    "gelu_exact": lambda z: z * (1 + np.vectorize(math.erf, otypes="d")(z / math.sqrt(2))) / 2,
    "gelu_tanh": lambda z: z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2,
    "relu": lambda z: np.maximum(z, 0),
    "relu2": lambda z: np.maximum(z, 0) ** 2,
    "sigmoid": lambda z: (1 + np.tanh(z / 2)) / 2,
    "linear": lambda z: z,
}


def mlp_and_gradients(activation: str, *arrays: ArrayLike) -> tuple[Matrix, ...]:
    """`(x, wi, wo, target)` to `(y, dx, dwi, dwo)`, for the loss `sum((y - target)**2) / 2`."""
    x, wi, wo, target = map(_wide, arrays)
    shape, x = x.shape, x.reshape(-1, x.shape[-1])
    y, pull_back = _mlp(activation, x, wi, wo)
    dx, dwi, dwo = pull_back(y - target.reshape(y.shape))
    return y.reshape(shape), dx.reshape(shape), dwi, dwo


def moe_and_gradients(activation: str, k: int, *arrays: ArrayLike) -> tuple[Matrix, ...]:
    """`(x, wi, wo, router, target)` to `(y, dx, dwi, dwo, drouter)`, for the same loss.

    `wi` is `[E, D, 2, F]`. A token's weights are the softmax of its k largest logits.
    """
    x, wi, wo, router, target = map(_wide, arrays)
    shape, x = x.shape, x.reshape(-1, x.shape[-1])
    logits = x @ router
    chosen = logits >= np.sort(logits)[:, -k, None]
    weights = np.exp(logits - logits.max(1, keepdims=True)) * chosen
    weights /= weights.sum(1, keepdims=True)
    y, dx, dwi, dwo, dweights = (np.zeros(a.shape) for a in (x, x, wi, wo, weights))
    experts = [
        (e, rows, *_mlp(activation, x[rows], wi[e], wo[e])) for e, rows in enumerate(chosen.T)
    ]
    for e, rows, out, _ in experts:
        y[rows] += weights[rows, e, None] * out
    dy = y - target.reshape(y.shape)
    for e, rows, out, pull_back in experts:
        dweights[rows, e] = (dy[rows] * out).sum(1)
        own_dx, dwi[e], dwo[e] = pull_back(dy[rows] * weights[rows, e, None])
        dx[rows] += own_dx
    dlogits = weights * (dweights - (weights * dweights).sum(1, keepdims=True))
    return y.reshape(shape), (dx + dlogits @ router.T).reshape(shape), dwi, dwo, x.T @ dlogits


def _mlp(
    activation: str, x: Matrix, wi: Matrix, wo: Matrix
) -> tuple[Matrix, Callable[[Matrix], tuple[Matrix, ...]]]:
    """`y`, and the function from its gradient to `(dx, dwi, dwo)`."""
    (hidden,), preact = gate_up(x, [wi], activation=activation).values()

    def pull_back(dy: Matrix) -> tuple[Matrix, ...]:
        (dpreact,) = gate_up_grad(dy, wo, preact, activation=activation)["dpreact"]
        dx = np.tensordot(dpreact, wi, ((1, 2), (1, 2)))
        return dx, np.tensordot(x, dpreact, (0, 0)), hidden.T @ dy

    return hidden @ wo, pull_back


def gate_up(
    x: ArrayLike, wi: Sequence[ArrayLike], rows: slice = _ALL, activation: str = "silu"
) -> Results:
    """These rows of the hidden value and of the pre-activations."""
    preact = tuple(np.tensordot(_wide(x, rows), _wide(w), 1) for w in wi)
    gate, up = _gate_and_up(preact)
    return {"hidden": (_ACTIVATIONS[activation](gate) * up,), "preact": preact}


def gate_up_grad(
    dy: ArrayLike,
    wo: ArrayLike,
    preact: Sequence[ArrayLike],
    rows: slice = _ALL,
    activation: str = "silu",
) -> Results:
    """These rows of the pre-activations' gradient and of the hidden value."""
    act, step, parts = _ACTIVATIONS[activation], 1e-6, [_wide(part, rows) for part in preact]
    (gate, up), dhidden = _gate_and_up(parts), _wide(dy, rows) @ _wide(wo).T
    grads = dhidden * up * (act(gate + step) - act(gate - step)) / (2 * step), dhidden * act(gate)
    dpreact = (np.stack(grads, 1),) if parts[0].ndim == 3 else grads[: len(parts)]
    return {"dpreact": dpreact, "hidden": (act(gate) * up,)}


def matmul(axes: Axes, a: ArrayLike, b: ArrayLike, rows: slice = _ALL) -> Results:
    """These rows of `tensordot(a, b, axes)`."""
    left = _wide(a, (_ALL, rows) if 0 in axes[0] else rows)
    return {"out": (np.tensordot(left, _wide(b), axes),)}


def dequantize(qvalue: ArrayLike, scale: ArrayLike, blocks: Sequence[int]) -> Matrix:
    """`blocks` has how many values share a scale along each dimension, or 0 for all."""
    pairs = zip(np.shape(qvalue), blocks, strict=True)
    return _wide(qvalue) * _wide(scale)[np.ix_(*(np.arange(n) // (side or n) for n, side in pairs))]


def _wide(array: ArrayLike, index: slice | tuple[slice, ...] | EllipsisType = ...) -> Matrix:
    return np.asarray(array)[index].astype(np.float64)


def _gate_and_up(parts: Sequence[Matrix]) -> tuple[Matrix, Matrix | int]:
    if parts[0].ndim == 3:
        return parts[0][:, 0], parts[0][:, 1]
    return parts[0], parts[1] if len(parts) == 2 else 1


def relative_error(got: ArrayLike, want: ArrayLike) -> float:
    want = np.asarray(want, np.float64)
    difference = float(np.linalg.norm(np.asarray(got, np.float64) - want))
    return difference and difference / float(np.linalg.norm(want))
