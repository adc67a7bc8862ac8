"""What `audit` returns."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal

from ..tables import format_bytes, format_table, printable, wrap

type FindingKind = Literal[
    "all-to-all", "activation-gather", "expert-gather", "microbatch-sum", "sliced-all-reduce"
]

# What a report prints before it says how many more there are.
_MAX_FINDINGS, _MAX_ROWS, _MAX_LINES = 4, 6, 4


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
    """A costly collective: what is wrong with it, and what to change.

    `cost` is how many fewer bytes each device would send after that.
    """

    kind: FindingKind
    collective: CompiledCollective
    problem: str
    fix: str
    cost: int = 0

    def __str__(self) -> str:
        place = self.collective.source or self.collective.name
        return f"{self.kind} at {place}: {self.problem} {self.fix}"


@dataclasses.dataclass(frozen=True)
class Audit:
    """The collectives of a compiled program. Prints as a summary that fits a screen.

    Attributes:
        collectives: all that were found.
        findings: empty if the program is clean. The costliest place comes first.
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

    def allowing(self, allow: str | Iterable[str]) -> "Audit":
        """Without the findings that `allow` names, as for `assert_clean`."""
        words = [allow] if isinstance(allow, str) else list(allow)
        left = tuple(f for f in self.findings if not any(_matches(f, word) for word in words))
        count = len(self.findings) - len(left)
        notes = (*self.notes, f"Findings that were allowed: {count}.") if count else self.notes
        return dataclasses.replace(self, findings=left, notes=notes)

    def assert_clean(self, allow: str | Iterable[str] = (), *, strict: bool = False) -> None:
        """Raises `AssertionError`, with the report, if there are findings.

        Args:
            allow: findings to let pass. Each is a kind, a mesh axis that is the only one the
                collective runs along, or the end of a source, such as `"moe.py"` or `"moe.py:80"`.
            strict: whether anything `unread` fails too. Otherwise it is a warning.
        """
        left = self.allowing(allow)
        if left.findings or (strict and self.unread):
            raise AssertionError(f"The audit failed.\n{left}")
        if self.unread:
            warnings.warn(f"The audit is incomplete. {' '.join(self.unread)}", stacklevel=2)

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        head = {"format": "shardmap-audit", "version": 1, "bytes": self.bytes}
        return head | dataclasses.asdict(self)

    def __str__(self) -> str:
        return self.format()

    def format(self, *, full: bool = False) -> str:
        """Findings by cost, then totals by axis and source. `full` lists every one of each."""
        parts = [self._findings(full)]
        if self.bytes:
            parts += [self._by_axes(full), self._by_source(full)]
        else:
            parts.insert(
                0, "No collective sends anything." if self.collectives else "No collectives."
            )
        for title, items in {"Not read": self.unread, "Notes": self.notes}.items():
            shown = items if full else items[:_MAX_LINES]
            if items:
                parts.append(_listed(title, [*shown, *_more(len(items) - len(shown))]))
        return "\n\n".join(parts)

    def _share(self, sent: int) -> str:
        return f"{sent / max(self.bytes, 1):.1%}"

    def _findings(self, full: bool) -> str:
        if not self.findings:
            return "No findings in what was read." if self.unread else "No findings."
        groups = [[finding] for finding in self.findings] if full else by_place(self.findings)
        items, fixes = [], set()
        for first, *alike in groups if full else groups[:_MAX_FINDINGS]:
            cost = first.cost + sum(finding.cost for finding in alike)
            them, one = (f", in {len(alike) + 1} arrays", " The largest:") if alike else ("", "")
            place = first.collective.source or first.collective.name
            fix = "" if first.fix in fixes else f" {first.fix}"
            items.append(
                f"{first.kind} at {place} wastes {format_bytes(cost)}, {self._share(cost)} of the "
                f"traffic{them}.{one} {first.problem}{fix}"
            )
            fixes.add(first.fix)
        return _listed("Findings", [*items, *_more(len(groups) - len(items))])

    def _by_axes(self, full: bool) -> str:
        def row(group: list[CompiledCollective]) -> list[str]:
            kinds = grouped(group, lambda c: c.kind, _sent)
            return [group[0].over, ", ".join(alike[0].kind for alike in kinds)]

        groups = grouped(filter(_sent, self.collectives), lambda c: c.over, _sent)
        table = self._rows(groups, row, full)
        total = ["total", "", format_bytes(self.bytes), ""]
        return format_table([["over", "by", "sent per device", "share"], *table, total], right=2)

    def _by_source(self, full: bool) -> str:
        def row(group: list[CompiledCollective]) -> list[str]:
            first, runs = group[0], str(sum(c.runs for c in group))
            return [first.kind, first.over, first.operand, short(first.source), runs]

        groups = grouped(filter(_sent, self.collectives), id if full else _place, _sent)
        header = ["collective", "over", "largest operand", "source", "runs", "sent", "share"]
        return format_table([header, *self._rows(groups, row, full)], right=3)

    def _rows(
        self,
        groups: list[list[CompiledCollective]],
        row: Callable[[list[CompiledCollective]], list[str]],
        full: bool,
    ) -> list[list[str]]:
        shown = groups if full or len(groups) == _MAX_ROWS + 1 else groups[:_MAX_ROWS]
        rows = [(row(group), group) for group in shown]
        if rest := groups[len(shown) :]:
            label = [f"{len(rest)} more", *[""] * (len(rows[0][0]) - 1)]
            rows.append((label, [c for group in rest for c in group]))
        sizes = ((cells, sum(map(_sent, group))) for cells, group in rows)
        return [[*cells, format_bytes(sent), self._share(sent)] for cells, sent in sizes]


def grouped[T](
    items: Iterable[T], key: Callable[[T], Hashable], size: Callable[[T], int]
) -> list[list[T]]:
    """The largest group first, and in each the largest item first."""
    groups = defaultdict(list)
    for item in sorted(items, key=size, reverse=True):
        groups[key(item)].append(item)
    return sorted(groups.values(), key=lambda group: sum(map(size, group)), reverse=True)


def by_place(findings: Iterable[Finding]) -> list[list[Finding]]:
    """One line of a model makes many collectives: in each layer, and in each pass."""
    return grouped(findings, lambda f: (f.kind, _place(f.collective)), lambda f: f.cost)


def short(source: str | None) -> str:
    return (source or "").replace("\\", "/").rpartition("/")[2]


def _place(collective: CompiledCollective) -> Hashable:
    return collective.kind, collective.over, collective.source


def _sent(collective: CompiledCollective) -> int:
    return collective.bytes


def _more(count: int) -> list[str]:
    return [f"And {count} more, which --all or format(full=True) lists."] * (count > 0)


def _listed(title: str, items: Iterable[str]) -> str:
    return "\n".join([f"{title}:", *(wrap(printable(item)) for item in items)])


def _matches(finding: Finding, word: str) -> bool:
    source = "/" + (finding.collective.source or "").replace("\\", "/")
    at_source = any(s.endswith("/" + word.lstrip("/")) for s in (source, source.rpartition(":")[0]))
    return word == finding.kind or finding.collective.axes == (word,) or (bool(word) and at_source)
