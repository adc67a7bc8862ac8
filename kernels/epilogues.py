"""The three matmuls of an MLP, each as a `Problem` with its epilogue.

T counts tokens, D is the model width and F the hidden width. Pre-activations, their gradient and
the bias have parts that are stored as those of `wi` are.

With `groups`, each group of tokens has its own expert. Weights, biases and the weights' gradients
then have a leading axis for the experts.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .activations import Activation
from .groups import Groups
from .quantized import Quantized
from .spec import FLOATS, Epilogue, MatmulSpec, Output, Parts, Problem, Reduction, unstack

type Tiles = Sequence[Array]


def _plus(tiles: Tiles, addends: Tiles) -> Tiles:
    return [x + y for x, y in zip(tiles, addends, strict=True)] if addends else tiles


def _activate(
    activation: Activation, product: Tiles, mask: Tiles = (), addend: Tiles = ()
) -> dict[str, Tiles]:
    preact = _plus(product, addend)
    return {"hidden": [activation.hidden(preact, *mask)], "preact": preact}


def gate_up(
    x: Array,
    wi: Parts,
    activation: Activation,
    *,
    bias: Parts = (),
    mask: Array | None = None,
    addend: Parts = (),
    keep_preact: bool = False,
    groups: Groups | None = None,
) -> Problem:
    """Its outputs are the hidden value `[T, F]`, and the pre-activations if asked for.

    Args:
        x: `[T, D]`.
        wi: `[D, 2, F]`, a pair of `[D, F]`, or one `[D, F]` for an ungated MLP.
        activation: applied to `x @ wi + bias` in f32.
        bias: `wi` without D.
        mask: `[T, F]`, multiplies the hidden value.
        addend: is added to the pre-activations, and is stored as they are.
        keep_preact: whether to write `x @ wi + bias + addend` too.
        groups: of the tokens.
    """
    aux = _present(mask=mask, addend=addend)
    outputs = (Output("hidden"), Output("preact", like="b"))[: 1 + keep_preact]
    spec = MatmulSpec(
        name="shardmap_gate_up",
        operation=_gate(activation) + "_train" * keep_preact,
        epilogue=Epilogue(
            function=_activate, activation=activation, inputs=tuple(aux), outputs=outputs
        ),
        out_dtype=x.dtype,
    )
    return _checked(Problem(spec, x, wi, bias, tuple(aux.values())).in_groups(groups))


def hidden(preact: Parts, activation: Activation, mask: Array | None = None) -> Array:
    """`gate_up`'s epilogue alone, in f32, on whole arrays."""
    parts = [part.astype(jnp.float32) for part in unstack(preact)]
    return activation.hidden(parts, None if mask is None else mask.astype(jnp.float32))


def _differentiate(
    activation: Activation,
    product: Tiles,
    preact: Tiles,
    mask: Tiles = (),
    addend: Tiles = (),
    weights: Tiles = (),
) -> dict[str, Tiles]:
    dhidden = _plus(product, addend)
    if not weights:
        dpreact, hidden = activation.backward(dhidden[0], preact, *mask)
        return {"dpreact": dpreact, "hidden": [hidden]}
    dpreact, hidden = activation.backward(dhidden[0] * weights[0], preact, *mask)
    return {"dpreact": dpreact, "hidden": [hidden * weights[0]], "dweights": [dhidden[0] * hidden]}


def gate_up_grad(
    dy: Array,
    wo: Array,
    preact: Parts,
    activation: Activation,
    *,
    mask: Array | None = None,
    addend: Array | None = None,
    with_hidden: bool = True,
    groups: Groups | None = None,
    weights: Array | None = None,
) -> Problem:
    """Its outputs are the pre-activations' gradient, in their place, and the hidden value again.

    Args:
        dy: `[T, D]`, the gradient of `hidden @ wo`.
        wo: `[F, D]`.
        preact: from `gate_up`.
        activation: as given to `gate_up`.
        mask: as given to `gate_up`.
        addend: `[T, F]`, is added to `dy @ wo.T`.
        with_hidden: whether to write the hidden value.
        groups: as given to `gate_up`.
        weights: `[T]` in f32, by which grouped rows of `hidden @ wo` were multiplied. The hidden
            value is written times these, and their gradient is a last output.
    """
    aux = _present(preact=preact, mask=mask, addend=addend)
    outputs = (Output("dpreact", like="preact", in_place=True), Output("hidden"))[: 1 + with_hidden]
    rows = {} if weights is None else {"weights": weights}
    epilogue = Epilogue(
        function=_differentiate,
        activation=activation,
        inputs=tuple(aux),
        row_inputs=tuple(rows),
        outputs=outputs + (Output("dweights", reduction=Reduction("sum")),) * len(rows),
    )
    spec = MatmulSpec(
        name="shardmap_gate_up_grad",
        operation=f"{_gate(activation)}_grad",
        epilogue=epilogue,
        out_dtype=dy.dtype,
        transpose_b=True,
    )
    problem = Problem(spec, dy, (wo,), (), tuple(aux.values()), tuple(rows.values()))
    return _checked(problem.in_groups(groups))


def _accumulate(_: None, product: Tiles, accumulator: Tiles = ()) -> dict[str, Tiles]:
    return {"out": _plus(product, accumulator)}


def matmul(
    a: Array,
    b: Array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    contract: int = 1,
    bias: Array | None = None,
    accumulator: Array | None = None,
    out_dtype: DTypeLike | None = None,
    paired: bool = False,
    groups: Groups | None = None,
) -> Problem:
    """Its output is `a @ b + bias + accumulator`, in `out_dtype` or else in the type of `a`.

    `bias` has the shape of N, and `accumulator` that of the output, which may take its place.
    `groups` divides the first axis of `a`. The other arguments are as in `MatmulSpec`.
    """
    aux = _present(accumulator=accumulator)
    output = Output("out", like="accumulator", in_place=True) if aux else Output("out", like="b")
    spec = MatmulSpec(
        name="shardmap_matmul",
        operation=f"matmul_{'nt'[transpose_a]}{'nt'[transpose_b]}",
        epilogue=Epilogue(function=_accumulate, inputs=tuple(aux), outputs=(output,)),
        out_dtype=jnp.dtype(a.dtype if out_dtype is None else out_dtype),
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        contract=contract,
        paired=paired,
    )
    problem = Problem(spec, a, (b,), () if bias is None else (bias,), tuple(aux.values()))
    return _checked(problem.in_groups(groups))


def _present(**inputs: Parts | Array | None) -> dict[str, Parts]:
    parts = {name: tuple(jax.tree.leaves(value)) for name, value in inputs.items()}
    return {name: arrays for name, arrays in parts.items() if arrays}


def _gate(activation: Activation) -> str:
    return "gate_up" if activation.parts == 2 else "up"


def _checked(problem: Problem) -> Problem:
    """A kernel would read past the end of an operand that does not fit the others."""
    spec, (m, k, n), b = problem.spec, problem.dims, problem.b[0]
    both = f"a is {problem.dtype}{list(problem.a.shape)} and b is {b.dtype}{list(b.shape)}"
    floats = {x.dtype for x in (problem.a, b) if not isinstance(x, Quantized)}
    if len(floats) > 1 or not floats | {spec.out_dtype} <= set(FLOATS):
        raise TypeError(f"{both}. Use one of bfloat16, float16 and float32 for both.")
    count: tuple[int, ...] = (problem.groups.number,) if problem.groups else ()
    of_b, of_out = count * problem.by_rows, count * problem.by_contraction
    if b.shape[: len(of_b)] != of_b:
        raise ValueError(f"{both}, but there are {of_b[0]} groups. Give b one matrix for each.")
    depth = b.shape[-spec.contract :] if spec.transpose_b else b.shape[len(of_b) :][: spec.contract]
    if k != depth:
        raise ValueError(f"{both}, which contracts {k} with {depth}. Make these sizes equal.")
    if any(not problem.by_rows or x.shape != m for x in problem.row_inputs):
        raise ValueError(f"{both}. Only grouped rows take weights, which need the shape {m}.")
    shapes = [(m + n[-1:], (*m, 2, n[-1])) if problem.is_fused else (of_out + m + n,)]
    allowed = [(of_b + n,), *shapes * len(problem.aux_inputs)]
    inputs = zip(("bias", *spec.epilogue.inputs), (problem.bias, *problem.aux_inputs), strict=True)
    for (name, parts), options in zip(inputs, allowed, strict=True):
        if wrong := [part.shape for part in parts if part.shape not in options]:
            raise ValueError(f"{name} has shape {wrong[0]}. These operands need {options[0]}.")
    return problem
