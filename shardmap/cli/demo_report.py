"""What both demos print: a verdict, and then the evidence for it."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence

import jax
import numpy as np

from ..auto import clocks
from ..auto.accuracy import TOLERANCE
from ..auto.timing import benchmark
from ..kernels.hardware import Device
from ..planning.plans import Plan
from ..tables import format_table, printable
from ..tuning.float64 import relative_error

LIMIT = TOLERANCE["bfloat16"]
SECONDS_EACH = 0.5


def is_interpreted() -> bool:
    return Device.default().platform == "cpu"


@dataclasses.dataclass
class Report:
    """Gathers results, since the verdict on them comes first."""

    heading: list[str] = dataclasses.field(default_factory=list)
    sections: list[str] = dataclasses.field(default_factory=list)
    errors: list[float] = dataclasses.field(default_factory=list)
    speeds: list[float] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)

    def table(self, title: str, rows: Sequence[Sequence[str]], right: int) -> None:
        self.sections.append(f"{title}\n{format_table(rows, right)}")

    def error_cells(self, got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> list[str]:
        errors = list(map(relative_error, got, want))
        self.errors += errors
        return [f"{error:.1e}" for error in errors]

    def speed_cells(
        self,
        plain: jax.stages.Wrapped,
        ours: jax.stages.Wrapped,
        inputs: Sequence[object],
        want: object,
        plan: Callable[[], Plan],
    ) -> list[str]:
        """The backends that ran, both steps' times and their ratio. A wrong step is not timed."""
        programs = {"plain JAX": plain, "shardmap": ours}
        # The worst of many tiles is over the error of a whole array.
        timed = benchmark(programs, inputs, want, 2 * LIMIT, SECONDS_EACH, clocks.HOST)
        if failure := timed["shardmap"].failure:
            self.failures.append(f"at a training size, shardmap's step {failure}")
        if failure := timed["plain JAX"].failure:
            self.heading.append(f"Plain JAX was not timed: {printable(failure)}")
        times = [result.median for result in timed.values() if not result.failure]
        if len(times) == 2:
            self.speeds.append(times[0] / times[1])
        counts = Counter(matmul.backend for matmul in plan().products)
        return [
            ", ".join(f"{count} {backend}" for backend, count in counts.items()),
            *("-" if result.failure else f"{result.median * 1e3:.2f}" for result in timed.values()),
            f"{self.speeds[-1]:.2f}" if len(times) == 2 else "-",
        ]

    def show(self) -> bool:
        """Prints it, and returns whether every result was right."""
        failures = list(self.failures)
        if not all(error <= LIMIT for error in self.errors):
            failures.append(f"an error against float64 is over the limit of {LIMIT:.1e}")
        if failures:
            print(printable(f"FAILED: {'; '.join(failures)}."))
        else:
            print(f"PASSED: outputs and gradients are within {max(self.errors):.1e} of float64.")
        if self.speeds:
            print(
                f"A training step runs at {min(self.speeds):.2f} times plain JAX's speed or more."
            )
        elif is_interpreted():
            print("A CPU interprets the kernels, so nothing is timed.")
        print("\n".join(["", *self.heading]), *self.sections, sep="\n\n")
        return not failures
