"""Which values in HLO feed which, through tuples, fusions, calls and loops."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .hlo import Site
from .hlo_module import Instruction, Module

RESHAPES = ("bitcast", "reshape", "transpose", "convert")
_KEEP_TUPLES = ("copy", "copy-start", "opt-barrier", "add-dependency")
CALLS = ("fusion", "call", "while", "conditional", "async")
_MOVES = re.compile(
    r"bitcast|reshape|transpose|(dynamic-)?slice|dynamic-update-slice|concatenate|pad|broadcast"
    r"|all-gather|all-to-all|collective-permute"
)
_MAX_DEPTH = 8  # Of tuples in tuples.
_MAX_STEPS = 500


class Value(NamedTuple):
    """An instruction's result, or with `path`, an element of it."""

    computation: str
    name: str
    path: tuple[int, ...] = ()


def number_of(parameter: Instruction) -> int:
    return int(parameter.find(r"^(\d{1,9})") or 0)


class Graph:
    """A loop is followed as on its first turn, so the graph of a sound module has no cycle."""

    def __init__(self, module: Module, running: Iterable[str]) -> None:
        self.module = module
        self._loops = [(name, i) for name, i in module.instructions(running) if i.opcode == "while"]
        # A call to a TPU's SparseCore starts with no operands, and gets them in an update.
        self._late_operands = {
            (name, i.operands[0]): i.operands[1:]
            for name, i in module.instructions(module.computations)
            if i.opcode.endswith("-update") and i.operands
        }
        self.routed = functools.cache(self._routed)

    def instruction(self, value: Value) -> Instruction:
        return self.module.computations[value.computation][value.name]

    def operands(self, value: Value) -> list[Value]:
        return [Value(value.computation, name) for name in self.instruction(value).operands]

    def inputs(self, value: Value) -> list[Value]:
        """All that a value is made from, indices too."""
        if (routed := self.routed(value)) is not None:
            return routed
        instruction = self.instruction(value)
        if value.path and instruction.opcode.startswith(("all-", "reduce-scatter")):
            # Combined: each result has its own operand.
            names = instruction.operands[value.path[-1] : value.path[-1] + 1]
            return [Value(value.computation, name) for name in names]
        return self.operands(value)

    def data_inputs(self, value: Value) -> list[Value]:
        """Those whose elements end up in it."""
        inputs, opcode = self.inputs(value), self.instruction(value).opcode
        if opcode in ("dynamic-slice", "pad", "gather", "ragged-all-to-all"):
            return inputs[:1]
        return inputs[:2][::-1] if opcode == "dynamic-update-slice" else inputs

    def roots(self, computations: Iterable[str], path: tuple[int, ...] = ()) -> list[Value]:
        roots = self.module.roots
        return [Value(name, roots[name].name, path) for name in computations if name in roots]

    def state(self, loop: Instruction, path: tuple[int, ...]) -> list[Value]:
        """An element of a loop's state, as it enters the body. A sound module has just one."""
        body = loop.called("body")
        instructions = self.module.computations.get(body, {}).values()
        return [Value(body, i.name, path) for i in instructions if i.opcode == "parameter"]

    def users(self, value: Value) -> list[Value]:
        return self._users.get(value, [])

    def result_of(self, site: Site, operand: int) -> Value:
        """What a sum makes of one of its operands. Only a combined sum gives a tuple."""
        result = Value(site.computation, site.instruction.name)
        return result if self.users(result) else result._replace(path=(operand,))

    @functools.cached_property
    def outputs(self) -> set[Value]:
        return set(self._results(self.module.entry))

    @functools.cached_property
    def carries(self) -> dict[Value, tuple[Value, Value]]:
        """For each result of a loop's body: the same as it enters the body, and the loop."""
        found = {}
        for name, loop in self._loops:
            for state in self.state(loop, ())[:1]:
                for result in self._results(state.computation):
                    found[result] = state._replace(path=result.path), Value(name, loop.name)
        return found

    def narrow_type(self, site: Site, operand: int) -> str | None:
        """The type that an operand had before XLA's CPU compiler widened it to f32, if it did."""
        instruction = site.instruction
        if site.kind in ("all-reduce", "reduce-scatter"):
            return "bf16" if instruction.find(r"to_apply=%?[\w.\-]*(_promoted)") else None
        values = [Value(site.computation, name) for name in instruction.operands[operand:][:1]]
        for _ in range(_MAX_STEPS):
            if not values:
                break
            value = values.pop()
            found = self.instruction(value)
            if found.opcode == "convert":
                by_user = found.op_name.endswith("convert_element_type")
                types = [a for v in self.inputs(value) for a in self.instruction(v).arrays]
                is_narrow = types and not by_user and types[0].bytes < 4 * types[0].size
                return types[0].dtype if is_narrow else None
            if _MOVES.fullmatch(found.opcode) or self.routed(value) is not None:
                values.extend(reversed(self.data_inputs(value)))
        return None

    @functools.cached_property
    def _users(self) -> dict[Value, list[Value]]:
        users: dict[Value, list[Value]] = defaultdict(list)
        stack = [*sorted(self.outputs), *self.carries]
        seen = set(stack)
        while stack:
            value = stack.pop()
            for source in self.inputs(value):
                users[source].append(value)
                if source not in seen:
                    seen.add(source)
                    stack.append(source)
        return users

    def _results(self, computation: str) -> Iterator[Value]:
        root, path = self.module.roots[computation], []
        for mark in re.findall(r"[(),\[]", re.sub(r"\{[^{}]*\}|(?<=\[)[^\[\]]*", "", root.result)):
            if mark == "(":
                path.append(0)
            elif mark == "[" and len(path) <= _MAX_DEPTH:
                yield Value(computation, root.name, tuple(path))
            elif mark == "," and path:
                path[-1] += 1
            elif mark == ")" and path:
                path.pop()

    def _routed(self, value: Value) -> list[Value] | None:
        """Where a value is from, if its instruction only hands it on."""
        here, path, instruction = value.computation, value.path, self.instruction(value)
        opcode, names = instruction.opcode, instruction.operands
        if len(path) > _MAX_DEPTH:
            return []
        if opcode == "get-tuple-element":
            index = int(instruction.find(r"\), index=(\d{1,9})") or 0)
            return [Value(here, name, (index, *path)) for name in names[:1]]
        if opcode == "tuple" and path:
            return [Value(here, name, path[1:]) for name in names[path[0] : path[0] + 1]]
        if opcode in _KEEP_TUPLES or opcode.endswith(("-done", "-update")):
            return [Value(here, name, path) for name in names[:1]]
        if opcode == "parameter":
            if here not in self.module.callers:
                return []
            there, caller = self.module.callers[here]
            index = number_of(instruction)
            if caller.opcode == "conditional":
                index = 1 + caller.callees.index(here)
            given = caller.operands or self._late_operands.get((there, caller.name), [])
            return [Value(there, name, path) for name in given[index : index + 1]]
        if opcode.removesuffix("-start") in CALLS and instruction.callees:
            callees = [instruction.called("body")] if opcode == "while" else instruction.callees
            return self.roots(callees, path)
        return None
