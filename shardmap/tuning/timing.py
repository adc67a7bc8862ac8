"""Checks, then times, several programs that compute the same thing."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from .workloads import worst_error

_BATCH_SECONDS = 0.01  # Calls are queued in batches this long, which hides the cost of waiting.
_FEWEST_ROUNDS = 5


@dataclasses.dataclass
class Result:
    """One program's figures. If `failure` is set, it was not timed.

    `memory_bytes` is the compiler's count of one device's arguments, results and temporaries.
    """

    failure: str | None = None
    error: float | None = None
    compile_seconds: float | None = None
    memory_bytes: int | None = None
    samples: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, _, high = statistics.quantiles(self.samples, n=4)
        return (high - low) / self.median


def race(
    programs: Mapping[str, Any],
    inputs: Sequence[Any],
    want: Any,
    tolerance: float,
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Result]:
    """Times each jitted program that compiles and is right, for about `seconds` each.

    They take turns, so that a chip that slows as it warms slows them all alike.
    """
    results = {name: Result() for name in programs}
    runners: dict[str, tuple[Any, int]] = {}

    def batch(compiled: Any, calls: int) -> float:
        start = clock()
        for _ in range(calls - 1):
            compiled(*inputs)
        jax.block_until_ready(compiled(*inputs))
        return (clock() - start) / calls

    for name, program in programs.items():
        result = results[name]
        try:
            start = clock()
            compiled = program.lower(*inputs).compile()
            result.compile_seconds = clock() - start
            error = float(worst_error(compiled(*inputs), want))
        except Exception as failure:  # One contender's failure must not end the others' race.
            result.failure = f"{type(failure).__name__}: {str(failure).partition(chr(10))[0][:200]}"
            continue
        if not error <= tolerance:
            result.failure = f"wrong: relative error {error:.1e}, over {tolerance:.1e}"
            continue
        result.error = error
        if memory := compiled.memory_analysis():
            sizes = ("argument", "output", "temp")
            result.memory_bytes = sum(getattr(memory, f"{size}_size_in_bytes") for size in sizes)
        runners[name] = compiled, max(1, min(200, int(_BATCH_SECONDS / batch(compiled, 1))))

    end, rounds = clock() + seconds * len(runners), 0
    while runners and (rounds < _FEWEST_ROUNDS or clock() < end):
        for name in list(runners)[:: -1 if rounds % 2 else 1]:
            results[name].samples.append(batch(*runners[name]))
        rounds += 1
    return results
