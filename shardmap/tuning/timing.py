"""Checks, then times, several programs that compute the same thing."""

import dataclasses
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from .accuracy import spoil, worst_error
from .clocks import HOST, Clock

_BATCH_SECONDS = 0.01  # Calls are queued in batches this long, which hides the cost of waiting.
_FEWEST_ROUNDS = 5


@dataclasses.dataclass
class Result:
    """One program's figures. If `failure` is set, it was not timed.

    `error` is that of its worst tile. `memory_bytes` is the compiler's count of one device's
    arguments, results and temporaries.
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


def benchmark(
    programs: Mapping[str, Any],
    inputs: Sequence[Any],
    want: Any,
    tolerance: float,
    seconds: float,
    clock: Clock = HOST,
    compiler_options: Mapping[str, Any] | None = None,
) -> dict[str, Result]:
    """Times each jitted program that compiles and is right, for about `seconds` each.

    They take turns, so that a chip that slows as it warms slows them all alike. `want` may be a
    dict, with one result for each program.
    """
    results, right = {name: Result() for name in programs}, {}
    for name, program in programs.items():
        result = results[name]
        try:
            start = time.perf_counter()
            compiled = program.lower(*inputs).compile(compiler_options or None)
            result.compile_seconds = time.perf_counter() - start
            got = compiled(*inputs)
            error = float(worst_error(got, want[name] if isinstance(want, dict) else want))
            spoil(got)
        except Exception as failure:  # One program's failure must not keep the others untimed.
            result.failure = first_line(failure)
            continue
        if not error <= tolerance:
            result.failure = f"wrong: a tile's relative error is {error:.1e}, over {tolerance:.1e}"
            continue
        result.error, right[name] = error, compiled
        if memory := compiled.memory_analysis():
            sizes = ("argument", "output", "temp")
            result.memory_bytes = sum(getattr(memory, f"{size}_size_in_bytes") for size in sizes)

    calls = {
        name: max(1, min(200, int(_BATCH_SECONDS / HOST.seconds(compiled, inputs, 1))))
        for name, compiled in right.items()
    }
    end, rounds = time.perf_counter() + seconds * len(right), 0
    while right and (rounds < _FEWEST_ROUNDS or time.perf_counter() < end):
        for name in list(right)[:: -1 if rounds % 2 else 1]:
            results[name].samples.append(clock.seconds(right[name], inputs, calls[name]))
        rounds += 1
    return results


def first_line(failure: Exception) -> str:
    return f"{type(failure).__name__}: {str(failure).partition(chr(10))[0][:200]}"
