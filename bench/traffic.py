"""The bytes that a compiled GPU program reads and writes in memory, instruction by instruction.

Caches are ignored. A custom call touches all of its buffers. A fusion reads each operand once at
most, and a slice or a gather only as much as it returns. A kernel that only quantises is no matmul.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jax.stages import Compiled

from shardmap.auditing.hlo_module import Instruction, Module
from shardmap.auditing.hlo_text import parse_module

type Body = Mapping[str, Instruction]

_MOVES_NOTHING = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_MOVES_NOTHING |= {"after-all", "add-dependency", "partition-id", "replica-id"}
_READS_ITS_RESULT = {"slice", "dynamic-slice", "gather"}
_UPDATE_OF = {"dynamic-update-slice": 1, "scatter": 2}  # The operand that it writes in place.
_MATMUL_CALL = re.compile(r"cublas|shardmap_(grouped_)?(matmul|gate_up)")


class Launch(NamedTuple):
    """One instruction, and the bytes of all its `runs`."""

    name: str
    is_matmul: bool
    runs: int
    bytes: int


def launches(compiled: Compiled) -> list[Launch]:
    """Of a program for one device. A loop whose length is not known counts as one turn."""
    module = parse_module(compiled.as_text() or "")
    return list(_walk(module, module.computations[module.entry], 1))


def outside_matmuls(compiled: Compiled) -> int:
    return sum(each.bytes for each in launches(compiled) if not each.is_matmul)


def _walk(module: Module, body: Body, runs: int) -> Iterator[Launch]:
    for op in body.values():
        moves_nothing = op.opcode in _MOVES_NOTHING or op.opcode.endswith("-done")
        if moves_nothing or "AllocateBuffer" in op.rest:
            continue
        if op.opcode == "while":
            turns = int(op.find(r'"known_trip_count":\{"n":"(\d+)"', quoted=True) or 1)
            yield from _walk(module, module.computations[op.called("body")], runs * turns)
        elif op.opcode in ("call", "conditional", "async-start"):
            for callee in op.callees:
                yield from _walk(module, module.computations[callee], runs)
        elif op.opcode.startswith("fusion"):
            inside, root = module.computations[op.callees[0]], module.roots[op.callees[0]]
            sources = (each for each in inside.values() if each.opcode == "parameter")
            moved = sum(_read_inside(inside, each) for each in sources) + _written(inside, root)
            yield Launch(op.name, any(map(_multiplies, inside.values())), runs, runs * moved)
        else:
            moved = sum(_read(body, op, body[name]) for name in set(op.operands))
            yield Launch(op.name, _multiplies(op), runs, runs * (moved + _written(body, op)))


def _multiplies(op: Instruction) -> bool:
    return op.opcode == "dot" or (op.opcode == "custom-call" and bool(_MATMUL_CALL.search(op.rest)))


def _size(op: Instruction) -> int:
    return sum(array.bytes for array in op.arrays)


def _written(body: Body, op: Instruction) -> int:
    if op.opcode in ("tuple", "bitcast"):
        return sum(_written(body, body[name]) for name in op.operands)
    return _size(body[op.operands[_UPDATE_OF[op.opcode]]] if op.opcode in _UPDATE_OF else op)


def _read(body: Body, op: Instruction, source: Instruction) -> int:
    if op.opcode == "bitcast":
        return _read_inside(body, op)
    if op.operands[0] != source.name or op.opcode not in (*_READS_ITS_RESULT, *_UPDATE_OF):
        return _size(source)
    return 0 if op.opcode == "dynamic-update-slice" else _written(body, op)


def _read_inside(body: Body, source: Instruction) -> int:
    users = [op for op in body.values() if source.name in op.operands]
    read = sum(_read(body, op, source) for op in users)
    return min(read, _size(source)) if users else _size(source)
