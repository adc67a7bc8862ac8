"""Follows a value in HLO back through tuples, fusions and loops to where it came from."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from .hlo import Site, chain_of
from .hlo_text import ArrayType, Instruction, Module, array_types

_PRODUCTS = ("dot", "convolution", "ragged-dot", "scaled-dot")
_KERNEL = re.compile(r'custom_call_target="[^"]*(gemm|matmul|mosaic|triton|tpu_custom_call)', re.I)
_KEEP_TUPLES = ("copy", "opt-barrier", "add-dependency")
_CALLS = ("fusion", "call", "while", "conditional", "async", "custom-call")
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


class Gather(NamedTuple):
    """One operand of an all-gather."""

    site: Site
    shard: ArrayType
    operand: int

    @property
    def size(self) -> int:
        return self.shard.size * self.site.devices

    @property
    def dim(self) -> int:
        return self.site.instruction.dim


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a value is made of.

    Attributes:
        computed: whether a product or an embedding lookup went into it.
        argument: the largest of the program's arguments that reached it through neither.
        name: that argument's name.
        number: its place among the program's parameters.
        gathers: the largest gather that did, and then those that fed that one.
    """

    computed: bool = False
    argument: ArrayType | None = None
    name: str = ""
    number: int | None = None
    gathers: tuple[Gather, ...] = ()


def is_product(instruction: Instruction) -> bool:
    if instruction.opcode == "custom-call":
        return bool(_KERNEL.search(instruction.rest))
    return instruction.opcode in _PRODUCTS


def _number(parameter: Instruction) -> int:
    return int(parameter.find(r"^(\d{1,9})") or 0)


class Flow:
    """Loops are followed as on their first turn, so weights that one updates stay arguments."""

    def __init__(self, module: Module, sites: list[Site]) -> None:
        self._module = module
        self._gathers = {
            chain_of(site.instruction) or (site.computation, site.instruction.name): site
            for site in sites
            if site.kind == "all-gather"
        }
        # A call to a TPU's SparseCore starts with no operands, and gets them in an update.
        self._late_operands = {
            (name, i.operands[0]): i.operands[1:]
            for name, body in module.computations.items()
            for i in body.values()
            if i.opcode.endswith("-update") and i.operands
        }
        self._origins: dict[Value, Origin] = {}

    def origin(self, value: Value) -> Origin:
        stack, opened = [value], set()
        while stack:
            top = stack[-1]
            if top in self._origins:
                stack.pop()
            elif top in opened:
                self._origins[top] = self._merge(top)
            else:
                opened.add(top)
                stack.extend(v for v in self._inputs(top) if v not in opened)
        return self._origins[value]

    def narrow_type(self, site: Site, operand: int) -> str | None:
        """The type that an operand had before XLA's CPU compiler widened it to f32, if it did."""
        instruction = site.instruction
        if site.kind in ("all-reduce", "reduce-scatter"):
            return "bf16" if instruction.find(r"to_apply=%?[\w.\-]*(_promoted)") else None
        values = [Value(site.computation, name) for name in instruction.operands[operand:][:1]]
        for _ in range(_MAX_STEPS):
            if not values or not (found := self.instruction(value := values.pop())):
                break
            if found.opcode == "convert":
                source = next(map(self.instruction, self._inputs(value)), None)
                by_user = found.op_name.endswith("convert_element_type")
                types = array_types(source.result) if source and not by_user else []
                return types[0].dtype if types and types[0].bytes < 4 * types[0].size else None
            if _MOVES.fullmatch(found.opcode) or self._routed(value, found) is not None:
                values.extend(reversed(list(self._inputs(value))))
        return None

    def instruction(self, value: Value) -> Instruction | None:
        return self._module.computations[value.computation].get(value.name)

    def _merge(self, value: Value) -> Origin:
        if not (instruction := self.instruction(value)):
            return Origin()
        if is_product(instruction) or instruction.opcode == "gather":
            return Origin(computed=True)
        if instruction.opcode == "parameter" and value.computation == self._module.entry:
            argument = next(iter(array_types(instruction.result)), None)
            return Origin(False, argument, instruction.op_name, _number(instruction))
        parts = [self._origins[v] for v in self._inputs(value) if v in self._origins] or [Origin()]
        largest = max(parts, key=lambda part: part.argument.size if part.argument else -1)
        gathers = max((part.gathers for part in parts), key=lambda g: g[0].size if g else -1)
        if instruction.opcode.removesuffix("-start") == "all-gather":
            site = self._gathers.get(chain_of(instruction) or value[:2])
            if site and (index := value.path[-1] if value.path else 0) < len(site.operands):
                shard = site.operands[index]
                inner = gathers[:3] if gathers and gathers[0].size == shard.size else ()
                gathers = (Gather(site, shard, index), *inner)
        computed = any(part.computed for part in parts)
        return dataclasses.replace(largest, computed=computed, gathers=gathers)

    def _inputs(self, value: Value) -> Iterator[Value]:
        instruction = self.instruction(value)
        if not instruction or is_product(instruction) or len(value.path) > _MAX_DEPTH:
            return
        if (routed := self._routed(value, instruction)) is not None:
            yield from routed
            return
        names = instruction.operands
        if value.path and instruction.opcode.startswith(("all-", "reduce-scatter")):
            names = names[value.path[-1] :][:1]  # Combined: each result has its own operand.
        elif instruction.opcode in ("dynamic-slice", "dynamic-update-slice", "pad"):
            names = names[: 1 + ("update" in instruction.opcode)][::-1]
        yield from (Value(value.computation, name) for name in names)

    def _routed(self, value: Value, instruction: Instruction) -> list[Value] | None:
        """Where a value is from, if this instruction only hands it on."""
        (here, _, path), opcode, names = value, instruction.opcode, instruction.operands
        if opcode == "get-tuple-element":
            index = int(instruction.find(r"\), index=(\d{1,9})") or 0)
            return [Value(here, name, (index, *path)) for name in names[:1]]
        if opcode == "tuple" and path:
            return [Value(here, name, path[1:]) for name in names[path[0] :][:1]]
        if opcode in _KEEP_TUPLES or opcode.endswith(("-done", "-update")):
            return [Value(here, name, path) for name in names[:1]]
        if opcode == "parameter":
            if here not in self._module.callers:
                return []
            there, caller = self._module.callers[here]
            index = _number(instruction)
            if caller.opcode == "conditional":
                index = 1 + caller.callees.index(here)
            given = caller.operands or self._late_operands.get((there, caller.name), [])
            return [Value(there, name, path) for name in given[index:][:1]]
        if opcode.removesuffix("-start") in _CALLS and instruction.callees:
            roots, callees = self._module.roots, instruction.callees
            if opcode == "while":
                callees = [instruction.find(r"\bbody=%?([\w.\-]+)") or ""]
            return [Value(name, roots[name].name, path) for name in callees if name in roots]
        return None
