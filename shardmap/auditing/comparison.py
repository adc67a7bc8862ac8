"""Compares the audits of two programs, so that CI can fail on the one that sends more."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from ..tables import format_bytes, format_table
from .regressions import Regression, Regressions
from .report import Audit
from .report_text import listed
from .unknowns import totals


@dataclasses.dataclass(frozen=True)
class AuditComparison:
    """Traffic is matched by kind and axes, since a model's lines move. Prints as a table.

    Attributes:
        baseline: the earlier program.
        current: the later one.
        tolerance: the share of the baseline's bytes by which the total, or a fault, may grow.
        per_turn: takes it on trust that loops of unknown length all run equally long, and at
            least once, and that branches are all taken equally often, in both programs.
    """

    baseline: Audit
    current: Audit
    tolerance: float = 0.01
    per_turn: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("baseline", "current"):
            if not isinstance(audit := getattr(self, name), Audit):
                raise TypeError(f"{name} is a {type(audit).__name__}. Pass what audit returns.")
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise ValueError(
                f"tolerance is {self.tolerance!r}. Pass a share from 0 up, as in 0.05."
            )

    @functools.cached_property
    def reasons(self) -> tuple[Regression, ...]:
        """`regressions`, each with whether it is certain."""
        if self.baseline is self.current:
            return ()
        return tuple(Regressions(self.baseline, self.current, self.tolerance, self.per_turn))

    @property
    def regressions(self) -> tuple[str, ...]:
        """Empty if the program is known to send no more, and to have no new or grown fault."""
        return tuple(reason.text for reason in self.reasons)

    def assert_no_worse(self) -> None:
        """Raises `AssertionError`, with the comparison, if there are regressions."""
        if self.reasons:
            how = "is" if any(reason.certain for reason in self.reasons) else "may be"
            raise AssertionError(f"The program {how} worse than its baseline.\n{self}")

    def to_dict(self) -> dict[str, Any]:
        keys = "kind", "over", "baseline_bytes", "bytes"
        return {
            "baseline_bytes": self.baseline.bytes,
            "tolerance": self.tolerance,
            "regressions": self.regressions,
            "changes": [dict(zip(keys, change, strict=True)) for change in self._changes()],
        }

    def __str__(self) -> str:
        return f"{verdict(self.reasons)}\n\n{self.details()}"

    def details(self) -> str:
        """What changed, by collective and axis, and what that table leaves out."""
        changes = [*self._changes(), ("total", "", self.baseline.bytes, self.current.bytes)]
        rows = [
            [kind, over, format_bytes(old), format_bytes(new), _signed(new - old)]
            for kind, over, old, new in changes
        ]
        header = ["collective", "over", "baseline", "now", "change"]
        parts = [format_table([header, *rows], right=3)]
        if self.current.unread:
            parts.append(listed("Not read", self.current.unread))
        if self.baseline.unread and self.baseline.unread != self.current.unread:
            parts.append(listed("Not read in the baseline", self.baseline.unread))
        return "\n\n".join(parts)

    def _changes(self) -> list[tuple[str, str, int, int]]:
        """The largest first."""
        old = totals(((c.kind, c.over), c.bytes) for c in self.baseline.collectives)
        new = totals(((c.kind, c.over), c.bytes) for c in self.current.collectives)
        changed = [(*key, old[key], new[key]) for key in old | new if old[key] != new[key]]
        return sorted(changed, key=lambda change: -abs(change[3] - change[2]))


def verdict(reasons: Sequence[Regression]) -> str:
    if not reasons:
        return "No worse than the baseline."
    title = "Worse" if any(reason.certain for reason in reasons) else "May be worse"
    return listed(f"{title} than the baseline", [reason.text for reason in reasons])


def _signed(count: int) -> str:
    return f"{'-' if count < 0 else '+'}{format_bytes(abs(count))}"
