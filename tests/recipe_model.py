"""Each 8-bit recipe in NumPy float64: operands are rounded as it says, and multiplied exactly."""

import ml_dtypes
import numpy as np
import reference
from reference import f64

# The relative error from float64 that each must stay within, on normal data.
LIMITS = {"fp8": 0.12, "fp8_row": 0.09, "fp8_block": 0.09, "int8": 0.035}
_TYPES = {
    "e4m3": (ml_dtypes.float8_e4m3fn, 448),
    "e5m2": (ml_dtypes.float8_e5m2, 57344),
    "int8": (np.int8, 127),
}


def rounded(x, recipe, role, contracted):
    """A matrix as it is multiplied. `role` is "weight", "activation" or "cotangent"."""
    x = f64(x) if contracted else f64(x).T
    kind = "e5m2" if (recipe, role) == ("fp8", "cotangent") else "e4m3"
    (qtype, top), out = _TYPES["int8" if recipe == "int8" else kind], np.zeros(x.shape)
    height = len(x) if recipe == "fp8" else 128 if (recipe, role) == ("fp8_block", "weight") else 1
    width = 128 if recipe == "fp8_block" else x.shape[1]
    for i in range(0, len(x), height):
        for j in range(0, x.shape[1], width):
            block = x[i : i + height, j : j + width]
            scale = np.abs(block).max() / top or 1
            values = np.rint(block / scale) if recipe == "int8" else block / scale
            out[i : i + height, j : j + width] = f64(values.clip(-top, top).astype(qtype)) * scale
    return out if contracted else out.T


def y(x, w, recipe):
    return rounded(x, recipe, "activation", 1) @ rounded(w, recipe, "weight", 0)


def dx(dy, w, recipe):
    return rounded(dy, recipe, "cotangent", 1) @ rounded(w, recipe, "weight", 1).T


def dw(x, dy, recipe):
    return rounded(x, recipe, "activation", 0).T @ rounded(dy, recipe, "cotangent", 0)


def mlp(args, dy, recipe):
    """As `reference.mlp`, for `[T, D]` tokens and a (gate, up) pair."""
    x, wi, wo = args["x"], args["wi"], args["wo"]
    preact = np.stack([y(x, w, recipe) for w in wi], 1) + np.stack(args.get("bi", (0, 0))).reshape(
        2, -1
    )
    hidden, dpreact = reference.gate(preact, dx(dy, wo, recipe), "silu")
    parts = dpreact[:, 0], dpreact[:, 1]
    grads = {
        "x": sum(dx(part, w, recipe) for part, w in zip(parts, wi, strict=True)),
        "wi": tuple(dw(x, part, recipe) for part in parts),
        "wo": dw(hidden, dy, recipe),
        "bi": tuple(part.sum(0) for part in parts),
        "bo": f64(dy).sum(0),
    }
    return y(hidden, wo, recipe) + f64(args.get("bo", 0)), {name: grads[name] for name in args}
