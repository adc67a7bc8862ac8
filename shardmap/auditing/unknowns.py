"""What an audit cannot count, and the bounds on traffic that hold in spite of it."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Control:
    """A loop of unknown length, or a branch of a conditional. What is inside is counted once.

    Attributes:
        kind: a loop runs any number of times, and a branch once at most.
        name: in the HLO.
        key: a hash of all that decides how often it runs. Two with one key run equally often,
            given the same arguments. None if the HLO does not show all of that.
        source: `file:line` in the user's program, if the HLO says.
    """

    kind: Literal["loop", "branch"]
    name: str
    key: str | None
    source: str | None = None

    def __str__(self) -> str:
        return f"{self.name} at {self.source}" if self.source else self.name

    @property
    def text(self) -> str:
        """Its line in a report. Stored baselines are matched against these words."""
        if self.kind == "loop":
            return f"Loop {self} has no known length, and counts once."
        return f"Branch {self} counts as if it were taken."


type Scope = tuple[Control, ...]  # All that are around an instruction, the outermost first.


@dataclasses.dataclass(frozen=True)
class Gap:
    """Traffic that an audit does not count, or does not judge.

    Attributes:
        kind: `"uncounted"` is an operation, such as a send, that no finding is about.
            `"unreadable"` is a collective of an unknown kind or size, which could be a fault.
            `"unjudged"` is counted, but has no verdict.
        text: its line in a report.
        key: equal for the same thing in two programs. None if that cannot be told.
        amount: how often it runs, or if it is counted, its bytes.
        within: the loops of unknown length and the branches around it.
    """

    kind: Literal["uncounted", "unreadable", "unjudged"]
    text: str
    key: str | None
    amount: int
    within: Scope = ()


def totals[K](amounts: Iterable[tuple[K, int]]) -> Counter[K]:
    found: Counter[K] = Counter()
    for key, amount in amounts:
        found[key] += amount
    return found


def over_budget(
    sent: Mapping[Scope, float], budget: Mapping[Scope, float], *, loops_run: bool = False
) -> list[Scope]:
    """The loops whose turns may send more than their budget, and `()` if the rest may.

    Both give bytes for one pass through each scope. If none is returned, the total is within the
    total budget however long each loop runs, and whichever branches are taken. `loops_run` takes
    it that no loop has zero turns.
    """
    scopes = dict.fromkeys(
        scope[:depth] for scope in (*sent, *budget) for depth in range(len(scope) + 1)
    )
    excess = {scope: sent.get(scope, 0) - budget.get(scope, 0) for scope in scopes}
    over = []
    for scope in sorted(scopes, key=len, reverse=True):
        if scope and scope[-1].kind == "branch":
            # At worst it is taken if it is over its budget, and is not if it is under.
            excess[scope[:-1]] += max(excess[scope], 0)
        elif excess[scope] > 0:
            over.append(scope)
        elif scope and loops_run:
            excess[scope[:-1]] += excess[scope]
    return over
