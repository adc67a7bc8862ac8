"""Splits the text of an HLO module into computations and instructions."""

import dataclasses
import functools
import math
import re
from pathlib import Path

from ..kernels.files import read_bytes

MAX_CHARACTERS = 256 * 2**20
MAX_DEVICES = 2**17

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) [({]")
_ASSIGNMENT = re.compile(r"\s*(ROOT )?%?([\w.\-]+) = ")
_OPCODE = re.compile(r" ([a-z][\w\-]*)\(")
_ARRAY = re.compile(r"(?<!\w)([a-z]\w{0,15})\[([\d,<= ]{0,400})\]")
_CALLED = re.compile(
    r"\b(?:calls|body|condition|to_apply|true_computation|false_computation)=%?([\w.\-]+)"
    r"|\b(?:branch|called)_computations=\{([^{}]*)\}"
)
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")


class HloError(ValueError):
    """The text is not an HLO module that can be read."""


@dataclasses.dataclass(frozen=True)
class ArrayType:
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.match(r"[a-z]+(\d+)", self.dtype)
        return -(-self.size * (int(bits[1]) if bits else 8) // 8)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True)
class Instruction:
    """`name = result opcode(rest`, where `rest` is the operands and then the attributes."""

    name: str
    result: str
    opcode: str
    rest: str
    is_root: bool

    @functools.cached_property
    def operands(self) -> list[str]:
        if self.opcode in ("constant", "parameter"):
            return []
        inside = re.sub(r"/\*index=\d+\*/", "", self.rest[: closing(self.rest, depth=1)])
        return re.findall(r"%([\w.\-]+)", inside) or re.findall(r"[A-Za-z_][\w.\-]*", inside)

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.rest)
        return match[1] if match else None

    @functools.cached_property
    def callees(self) -> list[str]:
        if self.opcode.endswith(("-done", "-update")):
            return []  # These may repeat the callee of their start.
        found = _CALLED.findall(self.rest)
        return [name for one, several in found for name in re.findall(r"[\w.\-]+", one or several)]

    @property
    def dim(self) -> int:
        """The dimension that a gather joins or a scatter splits."""
        return int(self.find(r"\bdimensions=\{(\d{1,9})") or 0)

    @property
    def op_name(self) -> str:
        """JAX's name for the operation, with its scopes, or for a parameter."""
        return self.find(r'\bop_name="((?:[^"\\]|\\.){0,2000})') or ""


@dataclasses.dataclass
class Module:
    entry: str
    devices: int
    computations: dict[str, dict[str, Instruction]]
    tables: dict[str, dict[str, str]]
    scheduled: bool

    @functools.cached_property
    def roots(self) -> dict[str, Instruction]:
        return {
            name: next((i for i in body.values() if i.is_root), next(reversed(body.values())))
            for name, body in self.computations.items()
            if body
        }

    @functools.cached_property
    def callers(self) -> dict[str, tuple[str, Instruction]]:
        """The first instruction that calls each computation, and where that is."""
        found: dict[str, tuple[str, Instruction]] = {}
        for name, body in self.computations.items():
            for instruction in body.values():
                for callee in instruction.callees:
                    found.setdefault(callee, (name, instruction))
        return found


def closing(text: str, depth: int = 0) -> int:
    """The index of the parenthesis that closes the outermost one."""
    for match in re.finditer(r"[()]", text):
        depth += 1 if match[0] == "(" else -1
        if depth == 0:
            return match.start()
    return len(text)


def array_types(text: str) -> list[ArrayType]:
    """Every array in a type. A dynamic dimension counts at its bound."""
    found = [
        ArrayType(dtype, tuple(map(int, re.findall(r"\d{1,18}", dims))))
        for dtype, dims in _ARRAY.findall(text)
    ]
    if any(array.size >= 2**63 for array in found):
        raise HloError(f"The type {text[:60]!r} is too large to be real. Dump the module again.")
    return [array for array in found if array.dtype != "token"]


def read_dump(path: Path) -> str:
    try:
        return read_bytes(path, MAX_CHARACTERS).decode("utf-8")
    except UnicodeDecodeError as error:
        raise HloError(
            f"{path} is not UTF-8 text (see byte {error.start}). PowerShell's > writes UTF-16, and "
            "a .pb or .gz is binary. Save the HLO's text as UTF-8."
        ) from error


def parse_module(text: str) -> Module:
    if len(text) > MAX_CHARACTERS:
        raise HloError(f"The HLO is over {MAX_CHARACTERS >> 20} MiB. Pass a smaller program.")
    text = text.lstrip("\ufeff \t\r\n")
    if not text.startswith("HloModule"):
        raise HloError(
            "The text does not start with 'HloModule'. Pass compiled HLO, from "
            "jax.jit(f).lower(...).compile().as_text() or an XLA dump's *after_optimizations.txt."
        )
    lines = text.splitlines()
    counts = re.findall(r"\b(?:num_partitions|replica_count)=(\d{1,9})", lines[0])
    devices, scheduled = math.prod(map(int, counts[:2])), "is_scheduled=true" in lines[0]
    if not 0 < devices <= MAX_DEVICES:
        raise HloError(f"The HLO is for {devices} devices. The limit is {MAX_DEVICES}.")
    module = Module("", devices, {}, {name: {} for name in _TABLES}, scheduled)
    body: dict[str, Instruction] | None = None
    table: dict[str, str] | None = None
    for number, line in enumerate(map(str.rstrip, lines[1:]), start=2):
        if not line or line.lstrip().startswith("//"):
            continue
        if body is not None:
            if line.startswith("}"):
                body = None
            else:
                instruction = _instruction(line, number)
                if instruction:
                    body[instruction.name] = instruction
        elif line in _TABLES:
            table = module.tables[line]
        elif line.endswith("{") and (header := _HEADER.match(line)):
            body = module.computations.setdefault(header[2], {})
            module.entry = header[2] if header[1] else module.entry
        elif table is not None and line[0].isdigit():
            key, _, value = line.partition(" ")
            table[key] = value
        else:
            raise HloError(f"Line {number} is not HLO: {line[:60]!r}. Dump the module again.")
    if body is not None or not module.entry:
        raise HloError("The HLO ends before its ENTRY computation does. Dump the module again.")
    return module


def _instruction(line: str, number: int) -> Instruction | None:
    assignment = _ASSIGNMENT.match(line)
    if not assignment:
        return None  # The rest of a long literal or of a quoted string.
    opcode = _OPCODE.search(line, assignment.end())
    if not opcode:
        raise HloError(f"Line {number} has no operation: {line[:60]!r}. Dump the module again.")
    result, rest = line[assignment.end() : opcode.start()], line[opcode.end() :]
    return Instruction(assignment[2], result, opcode[1], rest, bool(assignment[1]))
