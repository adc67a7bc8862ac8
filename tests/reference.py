"""The float64 reference, in NumPy and SciPy. It shares no code with shardmap."""

import numpy as np
from scipy import special

TOLERANCE = {"float32": 2e-5, "bfloat16": 1.5e-2, "float16": 3e-3}

ACTIVATIONS = {
    "silu": lambda z: z * special.expit(z),
    "gelu_exact": lambda z: z * special.ndtr(z),
    "gelu_tanh": lambda z: 0.5 * z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))),
    "relu": lambda z: z * (z > 0),
    "relu2": lambda z: z * z * (z > 0),
    "sigmoid": special.expit,
    "linear": lambda z: z,
}


def f64(array):
    return np.asarray(array, np.float64)


def slope(function, z):
    return (function(z + 1e-7) - function(z - 1e-7)) / 2e-7


def sum_to(array, shape):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def gate(preact, dhidden, activation, mask=1.0):
    """From `[..., P, F]` pre-activations: the hidden value, and their gradient."""
    pair = activation if isinstance(activation, tuple) else (activation, "linear")
    act, up_act = (ACTIVATIONS.get(a, a) for a in pair)
    g, dhidden = preact[..., 0, :], dhidden * mask
    if preact.shape[-2] == 1:
        return act(g) * mask, (dhidden * slope(act, g))[..., None, :]
    u = preact[..., 1, :]
    grads = dhidden * slope(act, g) * up_act(u), dhidden * act(g) * slope(up_act, u)
    return act(g) * up_act(u) * mask, np.stack(grads, -2)


def mlp(args, dy, activation="silu"):
    """The output, and the gradient of each entry of `args`, which holds `mlp`'s arrays by name."""
    x, wo, dy = f64(args["x"]), f64(args["wo"]), f64(dy)
    (f, d), paired = wo.shape, isinstance(args["wi"], tuple)

    def joined(value):
        return np.stack([f64(v) for v in value], -2) if paired else f64(value)

    def like(gradient, value):
        return tuple(np.moveaxis(gradient, -2, 0)) if paired else gradient.reshape(value.shape)

    wi, mask = joined(args["wi"]).reshape(d, -1, f), f64(args.get("hidden_mask", 1.0))
    preact = np.tensordot(x, wi, 1) + (joined(args["bi"]) if "bi" in args else 0)
    dhidden = dy @ wo.T
    hidden, dpreact = gate(preact, dhidden, activation, mask)
    tokens = tuple(range(x.ndim - 1))
    grads = {
        "x": np.tensordot(dpreact, wi, ((-2, -1), (1, 2))),
        "wi": like(np.tensordot(x, dpreact, (tokens, tokens)), args["wi"]),
        "wo": np.tensordot(hidden, dy, (tokens, tokens)),
        "bo": dy.sum(tokens),
        "hidden_mask": sum_to(dhidden * gate(preact, dhidden, activation)[0], mask.shape),
    }
    if "bi" in args:
        grads["bi"] = like(dpreact.sum(tokens), args["bi"])
    return hidden @ wo + f64(args.get("bo", 0)), {name: grads[name] for name in args}


def gemm(args, dy, contract=1):
    x, w, dy = f64(args["x"]), f64(args["w"]), f64(dy)
    tokens, features = tuple(range(x.ndim - contract)), tuple(range(contract - w.ndim, 0))
    grads = {
        "x": np.tensordot(dy, w, (features, features)),
        "w": np.tensordot(x, dy, (tokens, tokens)),
        "bias": dy.sum(tokens),
    }
    y = np.tensordot(x, w, contract) + f64(args.get("bias", 0))
    return y, {name: grads[name] for name in args}


def error(got, want):
    assert np.shape(got) == np.shape(want)
    difference = np.linalg.norm(f64(got) - f64(want))
    return difference and difference / np.linalg.norm(f64(want))


def worst_tile(got, want, tile=(16, 32)):
    """The largest error of any tile, against its own size or, if that is larger, a usual tile's."""
    assert np.shape(got) == np.shape(want)
    got, want = (f64(x).reshape(len(x), -1) for x in (got, want))
    usual = np.sqrt(np.mean(want**2) * min(np.prod(tile), want.size))
    errors = [
        np.linalg.norm(got[at] - want[at]) / max(np.linalg.norm(want[at]), usual)
        for i in range(0, want.shape[0], tile[0])
        for j in range(0, want.shape[1], tile[1])
        for at in [np.s_[i : i + tile[0], j : j + tile[1]]]
    ]
    return np.max(errors)


def moe(args, dy, activation="silu", weight_inputs=False, kept=True):
    """As `mlp`, for `moe`'s arrays, by one dense MLP for each expert. `kept` marks the choices."""
    x, ids, dy = f64(args["x"]), np.asarray(args["expert_ids"]), f64(dy)
    weights, names = f64(args["expert_weights"]), {"wi", "wo", "bi", "bo"} & args.keys()

    def each(function, *values):
        return tuple(map(function, *values)) if isinstance(values[0], tuple) else function(*values)

    y, grads = np.zeros(x.shape), {n: each(lambda a: np.zeros(a.shape), args[n]) for n in names}
    grads |= {"x": np.zeros(x.shape), "expert_weights": np.zeros(ids.shape)}
    for e, j in np.ndindex(len(args["wo"]), ids.shape[-1]):
        rows = ((ids == e) & kept)[..., j]
        w, own = weights[..., j][rows, None], {n: each(lambda a, e=e: a[e], args[n]) for n in names}
        before, after = (w, 1) if weight_inputs else (1, w)
        out, found = mlp(own | {"x": x[rows] * before}, dy[rows] * after, activation)
        y[rows] += out * after
        grads["x"][rows] += found["x"] * before
        through = found["x"] * x[rows] if weight_inputs else out * dy[rows]
        grads["expert_weights"][..., j][rows] = through.sum(-1)
        for n in names:
            each(lambda total, term, e=e: np.add.at(total, e, term), grads[n], found[n])
    return y, grads
