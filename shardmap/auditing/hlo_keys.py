"""Hashes what decides a loop's length or a conditional's branch, to know it in another program.

The hash covers every operation between the program's arguments and the decision. It leaves out
what a recompile or an unrelated edit changes: names, source lines, layouts, copies and fusions.
"""

import functools
import hashlib
import re
from collections import Counter
from typing import NamedTuple

from .hlo_graph import CALLS, Graph, Value, number_of
from .hlo_module import CALLED, Instruction, Module, closing

_INCIDENTAL = re.compile(
    r', metadata=\{(?:[^{}"]++|"(?:[^"\\]++|\\.)*+")*+\}|, channel_id=\d+'
    r"|, control-predecessors=\{[^{}]*\}"
)


class _Node(NamedTuple):
    """`label` is None where the HLO does not say what a value is."""

    label: str | None
    inputs: tuple[Value, ...] = ()


class Keys:
    def __init__(self, module: Module) -> None:
        self._module, self._graph = module, Graph(module, running=())
        every = module.instructions(module.computations)
        self._calls = Counter(callee for _, instruction in every for callee in instruction.callees)
        self._node = functools.cache(self._describe)
        self._source = functools.cache(self._follow)

    def of_loop(self, loop: Instruction) -> str | None:
        return self._hash("loop", self._graph.roots([loop.called("condition")]))

    def of_branch(self, computation: str, conditional: Instruction, branch: str) -> str | None:
        place = f"branch {conditional.callees.index(branch)} of {len(conditional.callees)}"
        return self._hash(place, [Value(computation, name) for name in conditional.operands[:1]])

    def of_operation(self, computation: str, instruction: Instruction) -> str:
        """Of its types and attributes alone."""
        around = self._module.computations[computation]
        types = [str(array) for name in instruction.operands for array in around[name].arrays]
        return _digest([_label(instruction), *types])

    def _hash(self, label: str, starts: list[Value]) -> str | None:
        """Numbers the values in the order in which they are met, since loops make cycles."""
        queue = [_Node(label, tuple(starts))]
        numbers: dict[Value, int] = {}
        lines = []
        for node in queue:
            if node.label is None:
                return None
            lines.append(node.label)
            for value in map(self._source, node.inputs):
                found = self._node(value)
                if found.label is not None and not found.inputs:
                    lines.append(f"<- {found.label}")  # XLA may or may not share a constant.
                    continue
                if value not in numbers:
                    numbers[value] = len(queue)
                    queue.append(found)
                lines.append(f"<- {numbers[value]}")
        return _digest(lines)

    def _describe(self, value: Value) -> _Node:
        instruction = self._graph.instruction(value)
        if instruction.opcode == "parameter":
            return self._describe_parameter(value)
        if instruction.opcode == "constant" and "..." in instruction.bare:
            return _Node(None)  # XLA does not print a large constant.
        if instruction.opcode == "conditional":
            branches = self._graph.roots(instruction.callees, value.path)
            return _Node("conditional", (*self._graph.operands(value)[:1], *branches))
        if instruction.opcode == "while":
            return _Node("last turn", tuple(self._graph.state(instruction, value.path)))
        if self._graph.routed(value) is not None:
            return _Node(None)  # It is handed on, but from no one place.
        inputs = (*self._graph.operands(value), *self._graph.roots(instruction.callees))
        return _Node(f"{_label(instruction)} {value.path}", inputs)

    def _describe_parameter(self, value: Value) -> _Node:
        parameter = self._graph.instruction(value)
        if value.computation == self._module.entry:
            # Its number changes when another argument comes or goes.
            name = parameter.op_name or number_of(parameter)
            return _Node(f"argument {name} {_types(parameter)} {value.path}")
        there, caller = self._module.callers[value.computation]
        if not _is_call(caller):  # As in the function of a reduction.
            return _Node(f"{_label(parameter)} {value.path}")
        if caller.opcode != "while" or self._calls[value.computation] > 1:
            return _Node(None)
        first = [Value(there, name, value.path) for name in caller.operands]
        update = self._graph.roots([caller.called("body")], value.path)
        condition = self._graph.roots([caller.called("condition")])
        return _Node("carried", (*first, *update, *condition))

    def _follow(self, value: Value) -> Value:
        """Back to where it is computed, also through loops that carry it unchanged."""
        seen = set()
        while value not in seen:
            seen.add(value)
            value = self._unwrap(value)
            there, loop = self._loop_of(value)
            if not loop or not loop.operands:
                break
            updates = self._graph.roots([loop.called("body")], value.path)
            if list(map(self._unwrap, updates)) != self._graph.state(loop, value.path):
                break
            value = Value(there, loop.operands[0], value.path)
        return value

    def _unwrap(self, value: Value) -> Value:
        """Back through tuples, copies, fusions and calls."""
        seen = set()
        while value not in seen:
            seen.add(value)
            opcode, sources = self._graph.instruction(value).opcode, self._graph.routed(value)
            if not sources or len(sources) > 1 or opcode in ("while", "conditional"):
                break
            if opcode == "parameter":
                _, caller = self._module.callers[value.computation]
                is_shared = self._calls[value.computation] > 1
                if is_shared or caller.opcode == "while" or not _is_call(caller):
                    break
            value = sources[0]
        return value

    def _loop_of(self, value: Value) -> tuple[str, Instruction | None]:
        """The loop whose state or result it is, and where that loop is."""
        there, found = value.computation, self._graph.instruction(value)
        if found.opcode == "parameter" and self._calls[there] == 1:
            there, found = self._module.callers[there]
        return there, found if found.opcode == "while" else None


def _is_call(instruction: Instruction) -> bool:
    return instruction.opcode.removesuffix("-start") in CALLS


def _types(instruction: Instruction) -> str:
    return " ".join(map(str, instruction.arrays))


def _label(instruction: Instruction) -> str:
    """All but its names, its operands and its layout."""
    start = closing(instruction.bare, depth=1) if instruction.operands else 0
    attributes = CALLED.sub("", _INCIDENTAL.sub("", instruction.rest[start:]))
    return f"{instruction.opcode} {_types(instruction)} {attributes}"


def _digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()[:16]
