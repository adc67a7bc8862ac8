"""The matmuls of one MLP step, and the whole step, for checking, timing and offline compiles."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ..kernels import epilogues
from ..kernels.activations import Activation
from ..kernels.groups import Groups
from ..kernels.problem import Parts, Problem, Results
from ..kernels.quantized import Format, Quantized, is_quantized
from ..kernels.tiles import Tiles
from . import float64

type Wi = Array | tuple[Array, ...]
type Mlp = Callable[[Array, Wi, Array], Array]

FORMS = ("fused", "pair", "ungated")  # Of wi: `[D, 2, F]`, two `[D, F]`, or one.


class Shape(NamedTuple):
    """One device's tokens, model width and hidden width."""

    t: int
    d: int
    f: int


SHAPES = {
    "llama3-8b": Shape(8192, 4096, 14336),
    "llama3-70b": Shape(8192, 8192, 28672),
    "first-fault": Shape(32768, 8192, 7168),
    "small": Shape(8192, 1024, 4096),
    **{f"decode-{t}": Shape(t, 4096, 14336) for t in (1, 16, 128)},
    "tiny": Shape(512, 256, 1024),
}


def parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    if not re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8}){2}", text):
        raise ValueError(
            f"The shape {text!r} is unknown. Use TxDxF, such as 8192x4096x14336, or one of "
            f"{', '.join(SHAPES)}."
        )
    return Shape(*map(int, text.split("x")))


@dataclasses.dataclass(frozen=True)
class Normal:
    """A random input, which is `Quantized` if it has a format."""

    shape: tuple[int, ...]
    scale: float = 1.0
    format: Format | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    """Some work, and the same in plain JAX, which in f32 at the highest precision checks it.

    Each of its inputs is a `Normal`, or an array of integers that is used as it is.
    """

    name: str
    inputs: Sequence[object]
    plain: Callable[..., object]
    flops: int

    def abstract_inputs(
        self, dtype: DTypeLike, sharding: jax.sharding.Sharding | None = None
    ) -> Sequence[object]:
        types = jax.eval_shape(functools.partial(self.random_inputs, dtype))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), types
        )

    def random_inputs(self, dtype: DTypeLike) -> Sequence[Any]:
        leaves, structure = jax.tree.flatten(self.inputs)
        drawn = (
            _draw(x, dtype, seed) if isinstance(x, Normal) else jnp.asarray(x)
            for seed, x in enumerate(leaves)
        )
        return jax.tree.unflatten(structure, drawn)

    def reference(self, inputs: Sequence[object]) -> object:
        def widen(x: Array | Quantized) -> Array:
            if isinstance(x, Quantized):
                return x.dequantize()
            return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

        def in_f32(inputs: Sequence[object]) -> object:
            return self.plain(*jax.tree.map(widen, inputs, is_leaf=is_quantized))

        with jax.default_matmul_precision("highest"):
            return jax.jit(in_f32)(inputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(normal: Normal, dtype: DTypeLike, seed: int) -> Array | Quantized:
    x = normal.scale * jax.random.normal(jax.random.key(seed), normal.shape)
    return normal.format.quantize(x) if normal.format else x.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Matmul(Workload):
    """One local matmul.

    Attributes:
        describe: from the inputs to a `Problem`.
        exact: from the inputs, and a slice of the outputs' rows, to those rows in float64.
    """

    plain: Callable[..., Results]
    describe: Callable[..., Problem]
    exact: Callable[..., float64.Results]

    def problem(self, dtype: DTypeLike) -> Problem:
        problem: Problem = jax.eval_shape(self.describe, *self.abstract_inputs(dtype))
        return problem.abstract().with_spec(precision=precision_for(dtype))

    @property
    def groups(self) -> Groups | None:
        return self.inputs[-1] if isinstance(self.inputs[-1], Groups) else None

    def on(
        self, run: Callable[..., Results], *tiles: Tiles | None, in_place: bool = False
    ) -> Callable[..., Results]:
        """As a function of the inputs. In place, XLA first copies an input that is not donated."""

        def function(*inputs: object) -> Results:
            problem = self.describe(*inputs)
            problem = problem.with_spec(precision=precision_for(problem.dtype))
            return run(problem if in_place else problem.out_of_place(), *tiles)

        return function


@dataclasses.dataclass(frozen=True)
class WholeMlp(Workload):
    """`run` takes an MLP function, then the inputs."""

    run: Callable[..., object]


def _preact(x: Array, wi: Parts) -> Parts:
    return tuple(jnp.tensordot(x, w, 1) for w in wi)


def _hidden(preact: Parts) -> Array:
    gate, *up = (preact[0][:, 0], preact[0][:, 1]) if preact[0].ndim == 3 else preact
    return jax.nn.silu(gate) * up[0] if up else jax.nn.silu(gate)


def plain_mlp(x: Array, wi: Wi, wo: Array) -> Array:
    return _hidden(_preact(x, wi if isinstance(wi, tuple) else (wi,))) @ wo


def _plain_gate_up(x: Array, wi: Parts) -> Results:
    preact = _preact(x, wi)
    return {"hidden": (_hidden(preact),), "preact": preact}


def _plain_gate_up_grad(dy: Array, wo: Array, preact: Parts) -> Results:
    hidden, pull_back = jax.vjp(_hidden, preact)
    return {"dpreact": pull_back(dy @ wo.T)[0], "hidden": (hidden,)}


def _parts(form: str, rows: int, f: int, scale: float = 1.0) -> tuple[Normal, ...]:
    if form == "fused":
        return (Normal((rows, 2, f), scale),)
    return (Normal((rows, f), scale),) * (2 if form == "pair" else 1)


def _matmul(name: str, a: tuple[int, ...], b: tuple[int, ...], **spec: Any) -> Matmul:
    count = spec.get("contract", 1)
    first, last = tuple(range(count)), tuple(range(-count, 0))
    axes = first if spec.get("transpose_a") else last, last if spec.get("transpose_b") else first
    k = math.prod(a[axis] for axis in axes[0])
    return Matmul(
        name,
        [Normal(a), Normal(b, k**-0.5)],
        lambda a, b: {"out": (jnp.tensordot(a, b, axes),)},
        2 * math.prod(a) * math.prod(b) // k,
        functools.partial(epilogues.matmul, **spec),
        functools.partial(float64.matmul, axes),
    )


def operations(shape: Shape, form: str = "fused") -> list[Matmul]:
    """The two matmuls of inference, then the five more of training."""
    t, d, f = shape
    silu, flops = Activation.parse("silu", gated=form != "ungated"), 2 * math.prod(shape)
    first = [Normal((t, d)), _parts(form, d, f, d**-0.5)]
    columns, paired = (2, f) if form == "fused" else (f,), form == "pair"
    dpreact, wi = (t, *columns), (d, *columns)
    return [
        Matmul(
            "gate_up",
            first,
            lambda x, wi: {"hidden": (_hidden(_preact(x, wi)),)},
            silu.parts * flops,
            lambda x, wi: epilogues.gate_up(x, wi, silu),
            lambda *inputs: {"hidden": float64.gate_up(*inputs)["hidden"]},
        ),
        _matmul("matmul_y", (t, f), (f, d)),
        Matmul(
            "gate_up_train",
            first,
            _plain_gate_up,
            silu.parts * flops,
            lambda x, wi: epilogues.gate_up(x, wi, silu, keep_preact=True),
            float64.gate_up,
        ),
        Matmul(
            "gate_up_grad",
            [Normal((t, d)), Normal((f, d), d**-0.5), _parts(form, t, f)],
            _plain_gate_up_grad,
            flops,
            lambda dy, wo, preact: epilogues.gate_up_grad(dy, wo, preact, silu),
            float64.gate_up_grad,
        ),
        _matmul("matmul_dx", dpreact, wi, transpose_b=True, contract=len(columns), paired=paired),
        _matmul("matmul_dwi", (t, d), dpreact, transpose_a=True, paired=paired),
        _matmul("matmul_dwo", (t, f), (t, d), transpose_a=True),
    ]


def training_step(mlp: Mlp, x: Array, wi: Wi, wo: Array, target: Array) -> tuple[Array, ...]:
    """The output, and the gradients of a squared error. So the backward pass must wait for `y`."""
    y, pull_back = jax.vjp(mlp, x, wi, wo)
    return y, *pull_back(y - target)


def whole_mlps(shape: Shape, form: str = "fused") -> list[WholeMlp]:
    """Forward, and forward with backward."""
    t, d, f = shape
    wi = _parts(form, d, f, d**-0.5)
    inputs = [Normal((t, d)), wi if form == "pair" else wi[0], Normal((f, d), f**-0.5)]
    flops = (4 if form == "ungated" else 6) * math.prod(shape)
    plain_step = functools.partial(training_step, plain_mlp)
    return [
        WholeMlp("mlp", inputs, plain_mlp, flops, lambda mlp, *inputs: mlp(*inputs)),
        WholeMlp("mlp_train", [*inputs, inputs[0]], plain_step, 3 * flops, training_step),
    ]


def precision_for(dtype: DTypeLike) -> str | None:
    """f32 is checked and timed at the highest precision, which its tolerance assumes."""
    return "highest" if jnp.dtype(dtype) == jnp.float32 else None
