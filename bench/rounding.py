"""Compiles an MLP step for an H100, and prints the bytes that rounding to 8 bits moves."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags

import shardmap
from shardmap.auditing.hlo_text import parse_module
from shardmap.cli.startup import run_with_flags
from shardmap.kernels.hardware import CHIPS
from shardmap.ops.recipes import RECIPES
from shardmap.progress import progress
from shardmap.tables import format_bytes, format_table
from shardmap.tuning.workloads import Shape, parse_shape, whole_mlps

from . import common

_SHAPE = flags.DEFINE_string("shape", "llama3-8b", "A name or TxDxF.")
_QUANT = flags.DEFINE_list("quant", [], f"Of {', '.join(RECIPES)}. Default: all.")


def moved_outside_kernels(shape: Shape, quant: str) -> int:
    """What XLA's own fusions read and write in a forward and backward pass."""
    mesh = shardmap.offline_mesh({"chip": 1})
    x, wi, wo, dy = whole_mlps(shape, "pair")[1].abstract_inputs(
        jnp.bfloat16, jax.NamedSharding(mesh, jax.P())
    )

    def step(dy: Any, *arrays: Any) -> Any:
        y, pull_back = jax.vjp(functools.partial(shardmap.mlp, mesh=mesh, quant=quant), *arrays)
        return y, pull_back(dy)

    module = parse_module(jax.jit(step).lower(dy, x, wi, wo).compile().as_text() or "")
    entry = module.computations[module.entry]
    return sum(
        array.bytes
        for instruction in entry.values()
        if instruction.opcode in ("fusion", "copy")
        for each in (instruction, *map(entry.__getitem__, instruction.operands))
        for array in each.arrays
    )


def least(shape: Shape) -> int:
    """If every maximum were free, and each epilogue wrote 8 bits in place of 16.

    x is read and written in each pass. dy and each weight are read once, and written in two forms.
    """
    t, d, f = shape
    return 2 * 3 * t * d + 4 * (t * d + 3 * d * f)


def main() -> bool:
    shape, bandwidth = parse_shape(_SHAPE.value), CHIPS["h100"].bandwidth
    found = {"the least possible": least(shape)}
    for recipe in common.only_known("quant", _QUANT.value, list(RECIPES)):
        with progress(recipe):
            found[recipe] = moved_outside_kernels(shape, recipe)
    rows = [[name, format_bytes(n), f"{n / bandwidth * 1e3:.2f}"] for name, n in found.items()]
    print("Compiled offline for an H100. The time is modelled, at the peak rate of its memory.")
    print(format_table([["recipe", "moved", "ms"], *rows], right=2))
    return True


if __name__ == "__main__":
    run_with_flags(main)
