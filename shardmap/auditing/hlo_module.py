"""An HLO module's computations, instructions and types."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Iterator

_ARRAY = re.compile(r"(?<!\w)([a-z]\w{0,15})\[([\d,<= ]{0,400})\]")
CALLED = re.compile(
    r"\b(?:calls|body|condition|to_apply|true_computation|false_computation)=%?([\w.\-]+)"
    r"|\b(?:branch|called)_computations=\{([^{}]*)\}"
)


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
    """`name = result opcode(rest`, where `rest` is the operands and then the attributes.

    `bare` is `rest` with its strings emptied.
    """

    name: str
    result: str
    opcode: str
    rest: str
    bare: str
    is_root: bool

    @functools.cached_property
    def operands(self) -> list[str]:
        if self.opcode in ("constant", "parameter"):
            return []
        inside = re.sub(r"/\*index=\d+\*/", "", self.bare[: closing(self.bare, depth=1)])
        if "%" in inside:
            return re.findall(r"%([\w.\-]+)", inside)
        return re.findall(r"(?<![\w.\-])([A-Za-z_][\w.\-]*+) *+(?:,|$)", inside)

    @functools.cached_property
    def arrays(self) -> list[ArrayType]:
        return array_types(self.result)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result, or of the first array in it."""
        return self.arrays[0].shape if self.arrays else ()

    def find(self, pattern: str, *, quoted: bool = False) -> str | None:
        """Strings hold users' names, so they are searched only if `quoted`."""
        match = re.search(pattern, self.rest if quoted else self.bare)
        return match[1] if match else None

    def numbers(self, attribute: str) -> list[int]:
        return integers(self.find(rf"\b{attribute}=\{{([\d, ]{{0,400}})\}}") or "")

    @functools.cached_property
    def callees(self) -> list[str]:
        if self.opcode.endswith(("-done", "-update")):
            return []  # These may repeat the callee of their start.
        found = CALLED.findall(self.bare)
        return [name for one, several in found for name in re.findall(r"[\w.\-]+", one or several)]

    def called(self, role: str) -> str:
        """The name of a loop's `"body"` or `"condition"`."""
        return self.find(rf"\b{role}=%?([\w.\-]+)") or ""

    @property
    def dim(self) -> int:
        """The dimension that a gather joins or a scatter splits."""
        return int(self.find(r"\bdimensions=\{(\d{1,9})") or 0)

    @property
    def op_name(self) -> str:
        """JAX's name for the operation, with its scopes, or for a parameter."""
        return self.find(r'\bop_name="((?:[^"\\]|\\.){0,2000})', quoted=True) or ""


@dataclasses.dataclass
class Module:
    entry: str
    replicas: int
    partitions: int
    computations: dict[str, dict[str, Instruction]]
    tables: dict[str, dict[str, str]]

    @property
    def devices(self) -> int:
        return self.replicas * self.partitions

    def instructions(self, computations: Iterable[str]) -> Iterator[tuple[str, Instruction]]:
        """Each instruction of these computations, after the name of its own."""
        return ((name, i) for name in computations for i in self.computations[name].values())

    @functools.cached_property
    def roots(self) -> dict[str, Instruction]:
        return {
            name: next(i for i in body.values() if i.is_root)
            for name, body in self.computations.items()
        }

    @functools.cached_property
    def callers(self) -> dict[str, tuple[str, Instruction]]:
        """The first instruction that calls each computation, and where that is."""
        found: dict[str, tuple[str, Instruction]] = {}
        for name, instruction in self.instructions(self.computations):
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


def integers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d{1,9}", text)))


def array_types(text: str) -> list[ArrayType]:
    """Every array in a type. A dynamic dimension counts at its bound."""
    found = [
        ArrayType(dtype, tuple(map(int, re.findall(r"\d{1,18}", dims))))
        for dtype, dims in _ARRAY.findall(text)
    ]
    if any(array.size >= 2**63 for array in found):
        raise HloError(f"The type {text[:60]!r} is too large to be real. Dump the module again.")
    return [array for array in found if array.dtype != "token"]


def is_readable(text: str) -> bool:
    """Whether `array_types` misses none of a type's arrays."""
    return len(_ARRAY.findall(text)) == text.count("[")
