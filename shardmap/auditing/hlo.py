"""Reads the collectives of a compiled program from its HLO, for CPU, GPU and TPU."""

import dataclasses
import graphlib
import hashlib
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from .hlo_groups import first_group
from .hlo_text import ArrayType, HloError, Instruction, Module, array_types, closing

KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
RAGGED = "ragged-all-to-all"
_COUNTED = (*KINDS, RAGGED)
_OTHER_TRAFFIC = re.compile(r"collective-(?!permute).*|send|recv")
_COPIES = ("copy", "copy-start", "copy-done", "bitcast", "convert")
_MAX_COPIES = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One collective instruction, with its operands on one device and the size of its groups.

    `members` is equal for two sites that join the same devices.
    """

    computation: str
    instruction: Instruction
    kind: str
    operands: tuple[ArrayType, ...]
    devices: int
    members: bytes
    runs: int


def find_sites(module: Module, runs: dict[str, int], unread: list[str]) -> Iterator[Site]:
    """Whatever cannot be counted exactly is described in `unread`."""
    chains = set()
    for name, times in runs.items():
        for instruction in module.computations[name].values():
            kind = instruction.opcode.removesuffix("-start")
            if kind not in _COUNTED:
                if _OTHER_TRAFFIC.fullmatch(kind) and not kind.endswith(("-done", "-update")):
                    unread.append(f"{instruction.name} is a {kind}, which is not counted.")
                continue
            if chain := chain_of(instruction):
                if chain in chains:
                    continue
                chains.add(chain)
            group = (
                np.arange(2) if kind == "collective-permute" else first_group(instruction, module)
            )
            devices, members = len(group), hashlib.sha256(np.sort(group).tobytes()).digest()
            # A TPU writes a reduce-scatter as a fusion of an all-reduce and a slice.
            scatters = kind == "all-reduce" and name.startswith("all-reduce-scatter")
            operands = _operands(instruction, module.computations[name], kind, devices)
            kind = "reduce-scatter" if scatters else kind
            yield Site(name, instruction, kind, operands, devices, members, times)


def chain_of(instruction: Instruction) -> str | None:
    """A TPU repeats an asynchronous collective in each fusion that it spans, under one number."""
    return instruction.find(r'\bchain_id="(\d+)"', quoted=True)


def count_runs(module: Module, unread: list[str]) -> dict[str, int]:
    """How often each computation runs, callers first."""
    calls = {
        name: [(i, callee) for i in body.values() for callee in i.callees]
        for name, body in module.computations.items()
    }
    for _, callee in (call for listed in calls.values() for call in listed):
        if callee not in calls:
            raise HloError(f"The HLO calls {callee[:60]!r} but lacks it. Dump the module again.")
    try:
        graph = {name: [callee for _, callee in listed] for name, listed in calls.items()}
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError:
        raise HloError("The HLO's computations call each other in a cycle.") from None

    talks: set[str] = set()
    for name in order:
        opcodes = (i.opcode.removesuffix("-start") for i in module.computations[name].values())
        if any(opcode in _COUNTED for opcode in opcodes) or talks.intersection(graph[name]):
            talks.add(name)
    runs = Counter({module.entry: 1})
    for name in reversed(order):
        for caller, callee in calls[name] if runs[name] else ():
            times: int | None = 1
            if caller.opcode == "while":
                times = trip_count(caller, module.computations[name], module)
                if times is None and callee in talks:
                    unread.append(f"Loop {caller.name} has no known length, and counts once.")
            elif callee in talks and caller.opcode == "conditional":
                unread.append(f"Branch {callee} of {caller.name} counts as if it were taken.")
            runs[callee] = min(runs[callee] + runs[name] * (1 if times is None else times), 2**63)
    return {name: runs[name] for name in reversed(order) if runs[name]}


def trip_count(loop: Instruction, around: dict[str, Instruction], module: Module) -> int | None:
    if known := loop.find(r'"known_trip_count":\{"n":"?(\d{1,18})', quoted=True):
        return int(known)
    # A TPU's HLO does not say. Recognise `for (i = a; i < b; i += c)`, which `scan` becomes.
    condition = module.computations.get(loop.find(r"\bcondition=%?([\w.\-]+)") or "", {})
    body = module.computations.get(loop.find(r"\bbody=%?([\w.\-]+)") or "", {})

    def operand(
        scope: dict[str, Instruction], of: Instruction | None, index: int
    ) -> Instruction | None:
        found = scope[of.operands[index]] if of and index < len(of.operands) else None
        for _ in range(_MAX_COPIES):
            if found and found.opcode in _COPIES and found.operands:
                found = scope[found.operands[0]]
        return found

    def element(read: Instruction | None) -> int | None:
        is_read = read and read.opcode == "get-tuple-element"
        index = read.find(r"\), index=(\d{1,9})") if read and is_read else None
        return None if index is None else int(index)

    def integer(constant: Instruction | None) -> int | None:
        digits = (
            constant.find(r"^(\d{1,18})\)") if constant and constant.opcode == "constant" else None
        )
        return None if digits is None else int(digits)

    test, result = (next((i for i in s.values() if i.is_root), None) for s in (condition, body))
    start, index = operand(around, loop, 0), element(operand(condition, test, 0))
    if not test or not test.find(r"\bdirection=(LT)") or index is None:
        return None

    def fixed(value: Instruction | None) -> int | None:
        """A constant, or one that the loop carries unchanged."""
        if (place := element(value)) is not None and element(operand(body, result, place)) == place:
            value = operand(around, start, place)
        return integer(value)

    step = operand(body, result, index)
    first, limit = integer(operand(around, start, index)), fixed(operand(condition, test, 1))
    counts = step and step.opcode == "add" and element(operand(body, step, 0)) == index
    stride = fixed(operand(body, step, 1)) if counts else None
    if not stride or first is None or limit is None:
        return None
    return len(range(first, limit, stride))


def _operands(
    instruction: Instruction, around: dict[str, Instruction], kind: str, devices: int
) -> tuple[ArrayType, ...]:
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
