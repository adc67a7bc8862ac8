"""Compiles every kernel for each chip, with no accelerator, and prints its resources."""

from absl import flags

from shardmap.cli.startup import run_with_flags
from shardmap.kernels.backend import lacks_type
from shardmap.kernels.dispatch import describe
from shardmap.kernels.hardware import CHIPS
from shardmap.progress import progress
from shardmap.quant.recipes import RECIPES
from shardmap.tables import format_bytes, format_table
from shardmap.tuning.expert_workloads import operations, parse_shape

from . import common, compilers

_TARGETS = flags.DEFINE_list("targets", [], f"Of {', '.join(compilers.TARGETS)}. Default: all.")
_SHAPES = flags.DEFINE_list("shapes", ["llama3-8b"], "Names, TxDxF or TxDxFxExK.")
_QUANT = flags.DEFINE_enum("quant", None, list(RECIPES), "Compiles the kernels of this recipe.")


def _cells(compiled: compilers.Compiled) -> list[str]:
    gpu = compiled.gpu
    return [
        describe(compiled.tiles),
        f"{compiled.instructions} {compiled.instruction}",
        ", ".join(compiled.faults) or "ok",
        str(gpu.registers) if gpu else "",
        format_bytes(gpu.spilled_bytes) if gpu else "",
        format_bytes(compiled.memory),
    ]


def main() -> bool:
    targets = common.only_known("targets", _TARGETS.value, list(compilers.TARGETS))
    shapes = {name: parse_shape(name) for name in _SHAPES.value}
    rows, notes, clean = [], [], True
    if {"sm_90a", "sm_100a"} <= set(targets):
        why_not = "Mosaic GPU compiles for one generation in a process. Use --targets=sm_100a."
        if _TARGETS.value:
            raise ValueError(f"--targets has sm_90a and sm_100a, but {why_not}")
        targets = [target for target in targets if target != "sm_100a"]
        notes.append(f"Skipped sm_100a: {why_not}")
    if _QUANT.value == "mxfp8" and targets != ["sm_100a"]:
        raise ValueError("--quant=mxfp8 has kernels only on Blackwell. Pass --targets=sm_100a.")
    probe = operations(parse_shape("tiny"), quant=_QUANT.value)[0].problem("bfloat16")
    for target in targets:
        backend, chip_name = compilers.TARGETS[target]
        chip = CHIPS[chip_name]
        if why := compilers.missing(target) or lacks_type(chip.device, probe):
            if _TARGETS.value:
                raise ValueError(f"--targets has {target}, but {why}")
            notes.append(f"Skipped {target}: {why}")
            continue
        for name, shape in shapes.items():
            t, d, f, *experts = shape
            suits_theirs = not (experts or _QUANT.value or t % 128 or f % 64 or d % 256)
            with progress(f"{target} {name}"):
                for workload in operations(shape, platform=chip.platform, quant=_QUANT.value):
                    compiled = compilers.compile_for(target, workload.problem("bfloat16"))
                    rows.append([target, backend, name, workload.name, *_cells(compiled)])
                    clean &= not compiled.faults
                if target == "sm_90a" and suits_theirs:
                    theirs = compilers.jax_hopper_matmul(t, f, d)
                    rows.append([target, "JAX's own", name, "matmul_y", *_cells(theirs)])
    header = ["target", "backend", "shape", "work", "tiles", "tensor cores", "verdict"]
    header += ["registers", "spills", "memory"]
    print(f"Compiled offline, in {_QUANT.value or 'bfloat16'}.")
    print("Memory is shared memory on a GPU and VMEM on a TPU.")
    print(format_table([header, *rows], right=3), *notes, sep="\n")
    return clean


if __name__ == "__main__":
    run_with_flags(main)
