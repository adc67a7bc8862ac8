"""The ways in which a program is worse than its baseline, or cannot be shown not to be.

Traffic is compared scope by scope, so that the verdict holds for loops of any length and for any
branch. Scopes of the two programs are the same scope if their keys are equal.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..tables import format_bytes
from .hlo import RAGGED
from .report import Audit, CompiledCollective, Finding
from .unknowns import Control, Gap, Scope, over_budget, totals

# It sends anything from nothing to its full buffer, as a branch does.
_FILLED = Control("branch", RAGGED, key=RAGGED)
_MAX_DOUBTS = 3
_SIZE = re.compile(r"\b(?P<number>\d{1,18}(\.(?P<decimals>\d{1,2}))?) (?P<unit>B|Bytes|[KMGT]iB)\b")


class Regression(NamedTuple):
    """It is not `certain` if it rests on something that could not be counted."""

    text: str
    certain: bool


class _Side:
    """One program, with scopes that are equal to the other's where they are known to run alike."""

    def __init__(self, audit: Audit, label: str, per_turn: bool) -> None:
        self.audit, self._label, self._per_turn = audit, label, per_turn
        self.controls: dict[Scope, Control] = {}  # The innermost of each scope, as it was named.
        self.sent = totals((self._scope_of(c), c.bytes) for c in audit.collectives)

    def costs(self, fault: tuple[str, str]) -> Counter[Scope]:
        alike = (finding for finding in self.audit.findings if _fault(finding) == fault)
        return totals((self._scope_of(finding.collective), finding.cost) for finding in alike)

    def gaps(self, key: str | None) -> Counter[Scope]:
        alike = (gap for gap in self.audit.gaps if gap.key == key)
        return totals((self._shared(gap.within), gap.amount) for gap in alike)

    def directly_inside(self, scope: Scope) -> list[Scope]:
        """The loops and branches in `scope` that have no other loop around them there."""
        return [
            inner
            for inner in self.controls
            if inner != scope
            and inner[: len(scope)] == scope
            and not _has_loop(inner[len(scope) : -1])
        ]

    def in_one_turn(self, scope: Scope) -> int:
        """The bytes of `scope` and its branches, without the loops inside it."""
        return sum(
            sent
            for inner, sent in self.sent.items()
            if inner[: len(scope)] == scope and not _has_loop(inner[len(scope) :])
        )

    def _scope_of(self, collective: CompiledCollective) -> Scope:
        scope = self._shared(collective.within)
        if collective.kind == RAGGED:
            scope += (_FILLED,)
            self.controls[scope] = _FILLED
        return scope

    def _shared(self, within: Scope) -> Scope:
        scope: Scope = ()
        for control in within:
            key = control.kind if self._per_turn else control.key
            # With no key, it gets a name that no scope of the other program has.
            name = "" if key else f"{self._label} {control.name}"
            scope += (Control(control.kind, name, key),)
            self.controls.setdefault(scope, control)
        return scope


class Regressions:
    def __init__(self, baseline: Audit, current: Audit, tolerance: float, per_turn: bool) -> None:
        self._old = _Side(baseline, "baseline", per_turn)
        self._new = _Side(current, "current", per_turn)
        self._tolerance, self._per_turn = tolerance, per_turn

    def __iter__(self) -> Iterator[Regression]:
        yield from self._unplaced()
        for scope in self._over(self._new.sent, self._old.sent):
            yield self._more_traffic(scope)
        yield from self._faults()
        yield from self._gaps()

    def _over(self, now: Counter[Scope], before: Counter[Scope]) -> list[Scope]:
        budget = {
            scope: before[scope] + self._tolerance * self._old.sent[scope]
            for scope in (*before, *self._old.sent)
        }
        return over_budget(now, budget, loops_run=self._per_turn)

    def _unplaced(self) -> Iterator[Regression]:
        """A report may say that a count is incomplete, and not say which one."""
        for line in _unexplained(self._new.audit):
            text = f"The report does not say what this leaves out, so audit it again: {line}"
            yield Regression(text, certain=False)
        for line in _unexplained(self._old.audit):
            if self._new.audit.bytes and line.startswith(("Loop ", "Branch ")):
                text = f"The baseline does not say what is inside this, so write it again: {line}"
                yield Regression(text, certain=False)

    def _more_traffic(self, scope: Scope) -> Regression:
        now, before = self._new.in_one_turn(scope), self._old.in_one_turn(scope)
        if scope and scope not in self._old.controls:
            return Regression(
                f"Loop {self._new.controls[scope]} has no known length, and sends "
                f"{format_bytes(now)} in each turn. No loop of the baseline is known to run as "
                f"long. {self._remedy()}",
                certain=False,
            )
        if scope:
            where = f"In each turn of loop {self._new.controls[scope]}, of unknown length, each"
        elif any(map(_has_loop, self._new.sent)):
            where = "Outside loops of unknown length, each"
        else:
            where = "Each"
        doubts = self._doubts(scope, shared=False)
        if not doubts and now > before * (1 + self._tolerance):
            text = f"{where} device sends {format_bytes(now)}, up from {format_bytes(before)}."
            return Regression(text, certain=True)
        doubts = doubts or self._doubts(scope, shared=True)
        return Regression(
            f"{where} device sends up to {format_bytes(now)}, and the baseline may send less. "
            f"That depends on {' and on '.join(doubts[:_MAX_DOUBTS])}. {self._remedy()}",
            certain=False,
        )

    def _remedy(self) -> str:
        remedy = "If the change is meant, write the baseline again."
        if self._per_turn or not any(c.within for c in self._old.audit.collectives):
            return remedy
        return f"{remedy} If loops and branches run as before, pass per_turn=True or --per-turn."

    def _doubts(self, scope: Scope, *, shared: bool) -> list[str]:
        """What directly inside `scope` was not counted, in both programs or in only one."""
        doubts = []
        new, old = self._new, self._old
        for side, other, where in ((new, old, ""), (old, new, " in the baseline")):
            for inner in side.directly_inside(scope):
                if (inner in other.controls) == shared:
                    doubts.append(_question(side.controls[inner]) + where)
        return doubts

    def _faults(self) -> Iterator[Regression]:
        known = set(map(_fault, self._old.audit.findings))
        findings = self._new.audit.findings
        for fault in dict.fromkeys(map(_fault, findings)):
            first = next(finding for finding in findings if _fault(finding) == fault)
            costs, before = self._new.costs(fault), self._old.costs(fault)
            if fault not in known:
                yield Regression(f"New: {first}", certain=True)
            elif self._over(costs, before):
                certain = costs.keys() == before.keys()
                yield Regression(f"{'Grown' if certain else 'May have grown'}: {first}", certain)

    def _gaps(self) -> Iterator[Regression]:
        """What is not counted or judged passes only if the baseline has as much of the same."""
        lines = _unexplained(self._old.audit)
        for key, gap in {gap.key: gap for gap in self._new.audit.gaps}.items():
            now, before = self._new.gaps(key), self._old.gaps(key)
            if gap.kind == "unjudged" and before:  # It is counted, and may grow as a fault may.
                is_known = not self._over(now, before)
            elif gap.kind == "unjudged":
                alike = (one for one in self._new.audit.gaps if one.key == key)
                is_known = all(any(_covers(line, one) for line in lines) for one in alike)
            else:
                is_known = key is not None and not over_budget(now, before)
            if not is_known:
                text = f"{gap.text} The baseline is not known to have as much of it."
                yield Regression(text, certain=False)


def _unexplained(audit: Audit) -> list[str]:
    scopes = [item.within for item in audit.collectives] + [gap.within for gap in audit.gaps]
    explained = {gap.text for gap in audit.gaps} | {c.text for scope in scopes for c in scope}
    return [line for line in audit.unread if line not in explained]


def _covers(line: str, gap: Gap) -> bool:
    """Whether a stored line tells of as much of `gap`, to the digits that it gives its size in."""
    if _SIZE.sub("", line) != _SIZE.sub("", gap.text):
        return False
    if not (size := _SIZE.search(line)):
        return True
    rounding = 0.5 / 10 ** len(size["decimals"] or "")
    unit = 1024 ** "BKMGT".index(size["unit"][0])
    return gap.amount <= (float(size["number"]) + rounding) * unit


def _has_loop(scope: Scope) -> bool:
    return any(control.kind == "loop" for control in scope)


def _question(control: Control) -> str:
    if control == _FILLED:
        return f"how much a {RAGGED} sends"
    if control.kind == "loop":
        return f"the unknown length of loop {control}"
    return f"whether branch {control} is taken"


def _fault(finding: Finding) -> tuple[str, str]:
    return finding.kind, finding.collective.over
