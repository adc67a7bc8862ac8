"""Reads the collectives of a compiled program from its HLO, for CPU, GPU and TPU."""

import dataclasses
import graphlib
import re
from collections import Counter
from collections.abc import Iterator

from .hlo_groups import first_group
from .hlo_text import ArrayType, HloError, Instruction, Module, array_types, closing

KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
_OTHER_TRAFFIC = re.compile(r"ragged-all-to-all.*|collective-(?!permute).*|send|recv")


@dataclasses.dataclass(frozen=True)
class Site:
    """One collective instruction, with its operands on one device and the size of its groups."""

    computation: str
    instruction: Instruction
    kind: str
    operands: tuple[ArrayType, ...]
    devices: int
    runs: int


def find_sites(module: Module, runs: dict[str, int], unread: list[str]) -> Iterator[Site]:
    """Whatever cannot be counted exactly is described in `unread`."""
    chains = set()
    for name, times in runs.items():
        for instruction in module.computations[name].values():
            kind = instruction.opcode.removesuffix("-start")
            if kind not in KINDS:
                if _OTHER_TRAFFIC.fullmatch(kind) and not kind.endswith(("-done", "-update")):
                    unread.append(f"{instruction.name} is a {kind}, which is not counted.")
                continue
            if chain := chain_of(instruction):
                if chain in chains:
                    continue
                chains.add(chain)
            permutes = kind == "collective-permute"
            devices = 2 if permutes else len(first_group(instruction, module.devices))
            # A TPU writes a reduce-scatter as a fusion of an all-reduce and a slice.
            scatters = kind == "all-reduce" and name.startswith("all-reduce-scatter")
            operands = _operands(instruction, kind, devices)
            yield Site(
                name, instruction, "reduce-scatter" if scatters else kind, operands, devices, times
            )


def chain_of(instruction: Instruction) -> str | None:
    """A TPU repeats an asynchronous collective in each fusion that it spans, under one number."""
    return instruction.find(r'\bchain_id="(\d+)"')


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
        if any(opcode in KINDS for opcode in opcodes) or talks.intersection(graph[name]):
            talks.add(name)
    runs = Counter({module.entry: 1})
    for name in reversed(order):
        for caller, callee in calls[name] if runs[name] else ():
            times: int | None = 1
            if caller.opcode == "while":
                times = _trip_count(caller, module.computations[name], module)
                if times is None and callee in talks:
                    unread.append(f"Loop {caller.name} has no known length, and counts once.")
            elif callee in talks and caller.opcode == "conditional":
                unread.append(f"Branch {callee} of {caller.name} counts as if it were taken.")
            runs[callee] = min(runs[callee] + runs[name] * (1 if times is None else times), 2**63)
    return {name: runs[name] for name in reversed(order) if runs[name]}


def _trip_count(loop: Instruction, around: dict[str, Instruction], module: Module) -> int | None:
    if known := loop.find(r'"known_trip_count":\{"n":"?(\d{1,18})'):
        return int(known)
    # A TPU's HLO does not say. Recognise `for (i = a; i < b; i += c)`, which `scan` becomes.
    condition = module.computations.get(loop.find(r"\bcondition=%?([\w.\-]+)") or "", {})
    body = module.computations.get(loop.find(r"\bbody=%?([\w.\-]+)") or "", {})

    def operand(
        scope: dict[str, Instruction], of: Instruction | None, index: int
    ) -> Instruction | None:
        names = of.operands if of else []
        found = scope.get(names[index]) if index < len(names) else None
        if found and found.opcode == "copy":
            return scope.get(next(iter(found.operands), ""))
        return found

    def integer(constant: Instruction | None) -> int | None:
        digits = (
            constant.find(r"^(\d{1,18})\)") if constant and constant.opcode == "constant" else None
        )
        return None if digits is None else int(digits)

    test, result = (next((i for i in s.values() if i.is_root), None) for s in (condition, body))
    counter = operand(condition, test, 0)
    index = counter.find(r"\), index=(\d{1,9})") if counter else None
    if not test or not test.find(r"\bdirection=(LT)") or index is None:
        return None
    step = operand(body, result, int(index))
    first = integer(operand(around, operand(around, loop, 0), int(index)))
    limit = integer(operand(condition, test, 1))
    stride = integer(operand(body, step, 1)) if step and step.opcode == "add" else None
    if not stride or first is None or limit is None:
        return None
    return len(range(first, limit, stride))


def _operands(instruction: Instruction, kind: str, devices: int) -> tuple[ArrayType, ...]:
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
