"""The local operations of one MLP step at given sizes, for tuning, timing and offline compiles."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..kernels import auto
from ..kernels.activations import Activation
from ..kernels.base import Backend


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
class Workload:
    """One call, on a backend and in plain JAX.

    Attributes:
        name: its part in the step.
        operation: its name in a tuning file, where it has one.
        sizes: M, K and the N of one part.
        inputs: each input's shape and standard deviation.
        run: takes a backend, then the inputs.
        plain: takes the inputs. In f32 at the highest precision, it is the reference.
        flops: of its products.
    """

    name: str
    operation: str
    sizes: tuple[int, int, int]
    inputs: Sequence[tuple[tuple[int, ...], float]]
    run: Callable[..., Any]
    plain: Callable[..., Any]
    flops: int

    def on(self, backend: Backend) -> Callable[..., Any]:
        return functools.partial(self.run, backend)

    def abstract_inputs(self, dtype: Any, sharding: Any = None) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, _ in self.inputs]

    def random_inputs(self, dtype: Any) -> list[Array]:
        return [
            (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)
            for seed, (shape, scale) in enumerate(self.inputs)
        ]

    def reference(self, inputs: Sequence[Array]) -> Any:
        with jax.default_matmul_precision("highest"):
            return jax.jit(lambda *a: self.plain(*(x.astype(jnp.float32) for x in a)))(*inputs)


def swiglu(preact: Array) -> Array:
    gate, up = jnp.split(preact, 2, axis=-1)
    return jax.nn.silu(gate) * up


def _plain_gate_up_grad(dy: Array, wo: Array, preact: Array) -> tuple[Array, Array]:
    hidden, pull_back = jax.vjp(swiglu, preact)
    return pull_back(dy @ wo.T)[0], hidden


def _matmul(name: str, m: int, k: int, n: int, ta: bool = False, tb: bool = False) -> Workload:
    return Workload(
        name,
        auto.matmul_name(ta, tb),
        (m, k, n),
        [((k, m) if ta else (m, k), 1), ((n, k) if tb else (k, n), k**-0.5)],
        lambda backend, a, b: backend.matmul(a, b, transpose_a=ta, transpose_b=tb),
        lambda a, b: (a.T if ta else a) @ (b.T if tb else b),
        2 * m * k * n,
    )


def operations(shape: Shape) -> list[Workload]:
    """The two products of inference, then the five more of training."""
    t, d, f = shape
    silu, flops = Activation.parse("silu"), 2 * math.prod(shape)
    first = [((t, d), 1.0), ((d, 2 * f), d**-0.5)]
    return [
        Workload(
            "gate_up",
            auto.gate_up_name(silu, keep_preact=False),
            shape,
            first,
            lambda backend, x, wi: backend.gate_up(x, wi, silu)[0],
            lambda x, wi: swiglu(x @ wi),
            2 * flops,
        ),
        _matmul("matmul_y", t, f, d),
        Workload(
            "gate_up_train",
            auto.gate_up_name(silu, keep_preact=True),
            shape,
            first,
            lambda backend, x, wi: backend.gate_up(x, wi, silu, keep_preact=True),
            lambda x, wi: (swiglu(preact := x @ wi), preact),
            2 * flops,
        ),
        Workload(
            "gate_up_grad",
            auto.gate_up_grad_name(silu),
            shape,
            [((t, d), 1), ((f, d), d**-0.5), ((t, 2 * f), 1)],
            lambda backend, dy, wo, preact: backend.gate_up_grad(dy, wo, preact, silu),
            _plain_gate_up_grad,
            flops,
        ),
        _matmul("matmul_dx", t, 2 * f, d, tb=True),
        _matmul("matmul_dwi", d, t, 2 * f, ta=True),
        _matmul("matmul_dwo", f, t, d, ta=True),
    ]


@jax.jit
def worst_error(got: Any, want: Any) -> Array:
    """The largest relative error (Frobenius) among the results. NaN if any holds a NaN."""

    def error(a: Array, b: Array) -> Array:
        return jnp.linalg.norm((a.astype(jnp.float32) - b).ravel()) / jnp.linalg.norm(b.ravel())

    return jnp.stack(jax.tree.leaves(jax.tree.map(error, got, want))).max()


def precision_for(dtype: Any) -> str | None:
    """f32 is checked and timed at the highest precision, which its tolerance assumes."""
    return "highest" if jnp.dtype(dtype) == jnp.float32 else None
