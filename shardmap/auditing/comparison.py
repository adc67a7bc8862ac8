"""Compares the audits of two programs, so that CI can fail on the one that sends more."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..tables import format_bytes, format_table, printable, wrap
from .report import Audit, CompiledCollective, Finding


@dataclasses.dataclass(frozen=True)
class AuditComparison:
    """Traffic is matched by kind and axes, since a model's lines move. Prints as a table.

    Attributes:
        baseline: the earlier program.
        current: the later one.
        tolerance: the share of the baseline's bytes by which the total, or a fault, may grow.
    """

    baseline: Audit
    current: Audit
    tolerance: float = 0.01

    def __post_init__(self) -> None:
        for name in ("baseline", "current"):
            if not isinstance(audit := getattr(self, name), Audit):
                raise TypeError(f"{name} is a {type(audit).__name__}. Pass what audit returns.")
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise ValueError(
                f"tolerance is {self.tolerance!r}. Pass a share from 0 up, as in 0.05."
            )

    @property
    def regressions(self) -> tuple[str, ...]:
        """Empty unless the program sends more, or has a fault that is new or has grown."""
        before, after = self.baseline.bytes, self.current.bytes
        slack, found = self.tolerance * before, []
        if after > before + slack:
            found.append(
                f"Each device sends {format_bytes(after)}, up from {format_bytes(before)}."
            )
        known = _costs(self.baseline)
        for fault, cost in _costs(self.current).items():
            if fault not in known or cost > known[fault] + slack:
                first = next(f for f in self.current.findings if _fault(f) == fault)
                found.append(f"{'Grown' if fault in known else 'New'}: {first}")
        return tuple(found)

    def assert_no_worse(self) -> None:
        """Raises `AssertionError`, with the comparison, if there are regressions."""
        if self.regressions:
            raise AssertionError(f"The program is worse than its baseline.\n{self}")

    def to_dict(self) -> dict[str, Any]:
        keys = "kind", "over", "baseline_bytes", "bytes"
        return {
            "baseline_bytes": self.baseline.bytes,
            "tolerance": self.tolerance,
            "regressions": self.regressions,
            "changes": [dict(zip(keys, change, strict=True)) for change in self._changes()],
        }

    def __str__(self) -> str:
        changes = [*self._changes(), ("total", "", self.baseline.bytes, self.current.bytes)]
        rows = [
            [kind, over, format_bytes(old), format_bytes(new), _signed(new - old)]
            for kind, over, old, new in changes
        ]
        verdict = ["Worse than the baseline:", *(wrap(printable(r)) for r in self.regressions)]
        parts = [
            "\n".join(verdict) if self.regressions else "No worse than the baseline.",
            format_table([["collective", "over", "baseline", "now", "change"], *rows], right=3),
        ]
        if unread := self.current.unread:
            parts.append("\n".join(["Not read:", *(wrap(printable(line)) for line in unread)]))
        return "\n\n".join(parts)

    def _changes(self) -> list[tuple[str, str, int, int]]:
        """The largest first."""
        old, new = _totals(self.baseline), _totals(self.current)
        changed = [(*key, old[key], new[key]) for key in old | new if old[key] != new[key]]
        return sorted(changed, key=lambda change: -abs(change[3] - change[2]))


def audit_from_dict(saved: Mapping[str, Any]) -> Audit:
    """The inverse of `Audit.to_dict`."""

    def build(cls: Any, values: Any, **read: Any) -> Any:
        names = [field.name for field in dataclasses.fields(cls) if field.name not in read]
        return cls(**{name: values[name] for name in names}, **read)

    def collective(c: Any) -> CompiledCollective:
        axes, sizes = (
            tuple(map(str, c["axes"])),
            {"shape": tuple(c["shape"]), "bytes": int(c["bytes"])},
        )
        return build(CompiledCollective, c, kind=str(c["kind"]), axes=axes, **sizes)

    def finding(f: Any) -> Finding:
        sent = collective(f["collective"])
        cost = int(f.get("cost", sent.bytes))  # Which the first release did not write.
        return build(Finding, f, kind=str(f["kind"]), collective=sent, cost=cost)

    try:
        if (saved["format"], saved["version"]) != ("shardmap-audit", 1):
            raise ValueError("it has another format")
        return Audit(
            tuple(map(collective, saved["collectives"])),
            tuple(map(finding, saved["findings"])),
            *(tuple(map(str, saved[key])) for key in ("unread", "notes")),
        )
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"The JSON is not a shardmap-audit of version 1 ({error!r:.80}). Write it with "
            "shardmap audit --json."
        ) from error


def _fault(finding: Finding) -> tuple[str, str]:
    return finding.kind, finding.collective.over


def _costs(audit: Audit) -> Counter[tuple[str, str]]:
    costs: Counter[tuple[str, str]] = Counter()
    for finding in audit.findings:
        costs[_fault(finding)] += finding.cost
    return costs


def _totals(audit: Audit) -> Counter[tuple[str, str]]:
    totals: Counter[tuple[str, str]] = Counter()
    for collective in audit.collectives:
        totals[collective.kind, collective.over] += collective.bytes
    return totals


def _signed(count: int) -> str:
    return f"{'-' if count < 0 else '+'}{format_bytes(abs(count))}"
