"""Names for a matmul, and for the software that runs it, that hold from one process to the next."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import re
from pathlib import Path

import jax
import jax.numpy as jnp

from .. import kernels
from ..kernels.activations import NAMED, Elementwise
from ..kernels.problem import MatmulSpec, Problem
from ..version import __version__

_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu")
_COMPILERS = ("jax", "jaxlib", *_PLUGINS, "triton", "jax-triton")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def versions() -> dict[str, str]:
    """Of each package that makes a kernel. A clone's kernels change between numbered releases."""
    sources = sorted(Path(kernels.__file__).parent.rglob("*.py"))
    found = {"shardmap": f"{__version__}+{digest(*map(Path.read_bytes, sources))[:8]}"}
    for name in _COMPILERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


@functools.lru_cache(maxsize=1024)
def of_matmul(problem: Problem, device_kind: str, overlapped: bool) -> str:
    """Of all that its kernel depends on: shapes, types, the epilogue and the options."""
    operands = jax.tree.map(lambda x: (x.shape, x.dtype.name), problem)
    described = dataclasses.replace(operands, spec=portable(problem.spec))
    return digest(described, device_kind, overlapped)


def portable(spec: MatmulSpec) -> MatmulSpec:
    """For printing: with names in the place of functions, whose addresses differ in each run."""
    activation = spec.epilogue.activation
    parts = () if activation is None else (activation.gate, activation.up)
    names: dict[str, object] = {
        "function": spec.epilogue.function.__name__,
        "activation": tuple(_name(part) for part in parts if part),
    }
    return dataclasses.replace(spec, epilogue=dataclasses.replace(spec.epilogue, **names))  # type: ignore[arg-type]


def _name(function: Elementwise) -> str:
    """A function of the user's is known by what it and its derivative compute."""
    for name, named in NAMED.items():
        if function is named:
            return name
    tile = jax.ShapeDtypeStruct((8, 8), jnp.float32)
    traced = jax.make_jaxpr(lambda x: jax.vjp(function, x)[1](function(x)))(tile)
    return "custom " + digest(re.sub(r" at 0x[0-9a-f]+", "", str(traced)), traced.consts)
