"""Times an MLP in each 8-bit recipe, beside bf16 and plain JAX's fp8, training and decoding."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from absl import flags
from jax import Array

import shardmap
from shardmap.auto.accuracy import tile_tolerance
from shardmap.auto.clocks import device_clock
from shardmap.auto.timing import benchmark
from shardmap.cli.startup import run_with_flags
from shardmap.kernels.hardware import Device
from shardmap.progress import progress
from shardmap.quant.recipes import RECIPES
from shardmap.tuning.workloads import Mlp, WholeMlp, parse_shape, whole_mlps

from . import common, plain_fp8, results

_SHAPES = flags.DEFINE_list("shapes", [], "Names or TxDxF. Default: llama3-8b, or tiny on a CPU.")
_QUANT = flags.DEFINE_list("quant", [], f"Of {', '.join(RECIPES)}. Default: all that the chip has.")
_DECODED = flags.DEFINE_integer("decoded", 8, "The tokens of a decoding call.", lower_bound=1)
_SECONDS = flags.DEFINE_float("seconds", 1, "How long to time each row.", lower_bound=0)
_DEADLINE = flags.DEFINE_float("deadline", None, "Starts no row after this many seconds.")
_OUT = flags.DEFINE_string("out", "bench-results", "The folder for the JSON and the plot.")

BASELINE, PLAIN_FP8 = "bf16", "plain_jax_fp8"

type Timed = tuple[Mapping[str, Callable[..., object]], Sequence[object]]  # And their inputs.


def _training(work: WholeMlp, inputs: Sequence[Array], mlps: Mapping[str, Mlp]) -> Timed:
    return {name: functools.partial(work.run, mlp) for name, mlp in mlps.items()}, inputs


def _decoding(_: WholeMlp, inputs: Sequence[Array], mlps: Mapping[str, Mlp]) -> Timed:
    """Each contender has its weights stored ahead."""
    x, *weights = inputs
    stored = {
        name: shardmap.quantize(tuple(weights), "fp8" if name == PLAIN_FP8 else name)
        for name in mlps
        if name != BASELINE
    }

    def program(name: str, x: Array, each: Mapping[str, Sequence[Array]]) -> Array:
        return mlps[name](x, *each[name])

    programs = {name: functools.partial(program, name) for name in mlps}
    return programs, (x, stored | {BASELINE: weights})


def main() -> bool:
    device, clock = Device.default(), device_clock()
    usual = [name for name, each in RECIPES.items() if not device.lacks(each.weight_qtype or "")]
    if not device.has_tmem:  # Elsewhere XLA only emulates it.
        usual = [name for name in usual if not RECIPES[name].microscaled]
    recipes = common.only_known("quant", _QUANT.value or usual, list(RECIPES))
    mlps: dict[str, Mlp] = {BASELINE: shardmap.mlp}
    mlps |= {} if device.lacks(jnp.float8_e4m3fn) else {PLAIN_FP8: plain_fp8.mlp}
    mlps |= {name: functools.partial(shardmap.mlp, quant=name) for name in recipes}
    run = results.Run(_OUT.value, "eight_bits", "bfloat16", clock.name)
    if device.platform == "cpu":
        print("This is a CPU, which emulates 8 bits. Its times say nothing of an accelerator's.")
    for name in _SHAPES.value or ["tiny" if device.platform == "cpu" else "llama3-8b"]:
        shape = parse_shape(name)
        few = whole_mlps(shape._replace(t=_DECODED.value), "pair")[0]
        rows = ("mlp_train", whole_mlps(shape, "pair")[1], _training), ("decode", few, _decoding)
        for label, work, prepare in rows:
            if run.is_too_late(f"{name} {label}", _DEADLINE.value):
                continue
            with progress(f"{name} {label}"):
                inputs = work.random_inputs(jnp.bfloat16)
                functions, arguments = prepare(work, inputs, mlps)
                programs = {each: jax.jit(function) for each, function in functions.items()}
                want, limit = work.reference(inputs), tile_tolerance(jnp.bfloat16, "fp8")
                timed = benchmark(programs, arguments, want, limit, _SECONDS.value, clock)
            run.add(name, label, work.flops, timed, BASELINE)
    return run.finish(mlps.keys() - {PLAIN_FP8})


if __name__ == "__main__":
    run_with_flags(main)
