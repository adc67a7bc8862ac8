"""What `audit` returns."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any, Literal

from ..tables import format_bytes, format_table, printable, wrap


@dataclasses.dataclass(frozen=True)
class CompiledCollective:
    """One array in one collective. Where the compiler combined several, each is listed.

    Attributes:
        kind: as in a plan, or `"all-to-all"`.
        axes: the mesh axes that it runs along, or none if the mesh is unknown.
        dtype: the type in which it travels, by NumPy's name.
        shape: one device's operand.
        bytes: what one device sends on a ring, over all runs.
        runs: how often it runs, with loops counted.
        devices: how many take part in each group; 2 for a permute.
        source: `file:line` in the user's program, if the HLO says.
        name: the HLO instruction.
    """

    kind: str
    axes: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    runs: int
    devices: int
    source: str | None
    name: str

    @property
    def operand(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def over(self) -> str:
        return ", ".join(self.axes) or f"{self.devices} devices"


@dataclasses.dataclass(frozen=True)
class Finding:
    """A costly collective: what is wrong with it, and what to change."""

    kind: Literal["all-to-all", "activation-gather"]
    collective: CompiledCollective
    problem: str
    fix: str

    def __str__(self) -> str:
        place = self.collective.source or self.collective.name
        return f"{self.kind} at {place}: {self.problem} {self.fix}"


@dataclasses.dataclass(frozen=True)
class Audit:
    """The collectives of a compiled program. Prints as a table.

    Attributes:
        collectives: all that were found.
        findings: empty if the program is clean.
        unread: what could not be read or judged, so that the two above may be incomplete.
        notes: what is worth knowing but is no fault.
    """

    collectives: tuple[CompiledCollective, ...]
    findings: tuple[Finding, ...]
    unread: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def bytes(self) -> int:
        """What one device sends in all."""
        return sum(collective.bytes for collective in self.collectives)

    def assert_clean(self, allow: str | Iterable[str] = (), *, strict: bool = False) -> None:
        """Raises `AssertionError`, with the report, if there are findings.

        Args:
            allow: findings to let pass. Each is a kind, a mesh axis that is the only one the
                collective runs along, or the end of a source, such as `"moe.py"` or `"moe.py:80"`.
            strict: whether anything `unread` fails too. Otherwise it is a warning.
        """
        allowed = [allow] if isinstance(allow, str) else list(allow)
        left = tuple(f for f in self.findings if not any(_matches(f, word) for word in allowed))
        if left or (strict and self.unread):
            raise AssertionError(f"The audit failed.\n{dataclasses.replace(self, findings=left)}")
        if self.unread:
            warnings.warn(f"The audit is incomplete. {' '.join(self.unread)}", stacklevel=2)

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        head = {"format": "shardmap-audit", "version": 1, "bytes": self.bytes}
        return head | dataclasses.asdict(self)

    def __str__(self) -> str:
        rows = [
            [c.kind, c.over, c.operand, _short(c.source), str(c.runs), format_bytes(c.bytes)]
            for c in self.collectives
        ]
        header = ["collective", "over", "operand", "source", "runs", "sent per device"]
        total = ["total", *[""] * 4, format_bytes(self.bytes)]
        parts = [format_table([header, *rows, total], right=2) if rows else "No collectives."]
        sections = {"Findings": self.findings, "Not read": self.unread, "Notes": self.notes}
        for title, items in sections.items():
            if items:
                parts.append("\n".join([f"{title}:", *(wrap(printable(str(i))) for i in items)]))
            elif title == "Findings":
                parts.append("No findings in what was read." if self.unread else "No findings.")
        return "\n\n".join(parts)


def _short(source: str | None) -> str:
    return (source or "").replace("\\", "/").rpartition("/")[2]


def _matches(finding: Finding, word: str) -> bool:
    source = "/" + (finding.collective.source or "").replace("\\", "/")
    at_source = any(s.endswith("/" + word.lstrip("/")) for s in (source, source.rpartition(":")[0]))
    return word == finding.kind or finding.collective.axes == (word,) or (bool(word) and at_source)
