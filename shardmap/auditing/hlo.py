"""Reads the collectives of a compiled program from its HLO, for CPU, GPU and TPU."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator

import numpy as np

from .hlo_groups import largest_group
from .hlo_module import ArrayType, Instruction, Module, array_types, closing, is_readable
from .unknowns import Scope

KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
RAGGED = "ragged-all-to-all"
COUNTED = (*KINDS, RAGGED)
UNCOUNTED = ("collective-broadcast", "send", "recv", "custom-call")
_NAMES_DEVICES = re.compile(r", (replica_groups|source_target_pairs)=")
# How JAX marks a Pallas kernel that reaches other devices, for a TPU and for a GPU.
_KERNEL_SENDS = re.compile(r'has_communication\\?": ?true|xla_replica_ids')


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One collective instruction, with its operands on one device and the size of its groups.

    `members` is equal for two sites that join the same devices. `operands` is empty if their
    types cannot be read.
    """

    computation: str
    instruction: Instruction
    kind: str
    operands: tuple[ArrayType, ...]
    devices: int
    members: bytes
    runs: int
    within: Scope


def communicates(instruction: Instruction) -> bool:
    """Whether it starts any traffic, even of a kind that is newer than this reader."""
    opcode = instruction.opcode.removesuffix("-start")
    if opcode.endswith(("-done", "-update")):
        return False
    if opcode == "custom-call" and _KERNEL_SENDS.search(instruction.rest):
        return True
    return (
        opcode in (*COUNTED, "send", "recv")
        or opcode.startswith(("all-", "collective-"))
        or bool(_NAMES_DEVICES.search(instruction.bare))
    )


def find_sites(module: Module, runs: dict[str, int], scopes: dict[str, Scope]) -> Iterator[Site]:
    chains = set()
    for name, instruction in module.instructions(runs):
        kind = instruction.opcode.removesuffix("-start")
        if kind not in COUNTED:
            continue
        if chain := chain_of(instruction):
            if chain in chains:
                continue
            chains.add(chain)
        group = np.arange(2) if kind == "collective-permute" else largest_group(instruction, module)
        devices, members = len(group), hashlib.sha256(np.sort(group).tobytes()).digest()
        operands = _operands(instruction, module.computations[name], kind, devices)
        # A TPU writes a reduce-scatter as a fusion of an all-reduce and a slice.
        if kind == "all-reduce" and name.startswith("all-reduce-scatter"):
            kind = "reduce-scatter"
        yield Site(name, instruction, kind, operands, devices, members, runs[name], scopes[name])


def chain_of(instruction: Instruction) -> str | None:
    """A TPU repeats an asynchronous collective in each fusion that it spans, under one number."""
    return instruction.find(r'\bchain_id="(\d+)"', quoted=True)


def _operands(
    instruction: Instruction, around: dict[str, Instruction], kind: str, devices: int
) -> tuple[ArrayType, ...]:
    if not is_readable(instruction.result):
        return ()
    if kind == RAGGED:
        # How much is sent is known only at run time. On average, at most the smaller buffer.
        buffers = [array for name in instruction.operands[:2] for array in around[name].arrays]
        return tuple(sorted(buffers, key=lambda array: array.size)[:1])
    result = instruction.result
    if instruction.opcode.endswith("-start"):
        # The result starts with the operands, or for an all-reduce with arrays of their types.
        if result.startswith("(("):
            return tuple(array_types(result[: closing(result[1:]) + 1]))
        return tuple(array_types(result)[: len(instruction.operands)])
    dim = instruction.dim

    def before(array: ArrayType) -> ArrayType:
        shape = list(array.shape)
        if dim < len(shape) and kind == "all-gather":
            shape[dim] //= devices
        elif dim < len(shape) and kind == "reduce-scatter":
            shape[dim] *= devices
        return ArrayType(array.dtype, tuple(shape))

    return tuple(map(before, array_types(result)))
