"""Compiles a stack of MLPs for a chip that need not be here, and prints the memory it needs."""

from absl import flags

from shardmap.cli.startup import run_with_flags
from shardmap.kernels.dispatch import NAMES
from shardmap.progress import progress
from shardmap.tables import format_table
from shardmap.tuning import offline
from shardmap.tuning.workloads import parse_shape

from . import stacks

_CHIP = flags.DEFINE_enum("chip", "v5p", offline.CHIPS, "What to compile for.")
_SHAPE = flags.DEFINE_string("shape", "32768x4096x14336", "One device's tokens, D and F.")
_LAYERS = flags.DEFINE_integer("layers", 8, "How many MLPs.", lower_bound=1)
_BACKEND = flags.DEFINE_enum("backend", "auto", NAMES, "shardmap's backend.")


def main() -> bool:
    stack = stacks.Stack.on(offline.devices(_CHIP.value), parse_shape(_SHAPE.value), _LAYERS.value)
    layers, rows = stack.contenders(_BACKEND.value), []
    for number, (name, layer) in enumerate(layers.items(), start=1):
        with progress(f"[{number}/{len(layers)}] {name}"):
            needs = (stack.temporary_bytes(layer, unrolled) for unrolled in (False, True))
            rows.append([name, *(f"{need / 2**30:.2f}" for need in needs)])
    print(
        f"Compiled offline for {_CHIP.value}: GiB of temporary memory on each of 8 chips, for the "
        f"gradient of {_LAYERS.value} layers at {_SHAPE.value} in bfloat16, under FSDP."
    )
    print(format_table([["layer", "scan", "unrolled"], *rows], right=2))
    return True


if __name__ == "__main__":
    run_with_flags(main)
