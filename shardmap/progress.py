"""Progress for long steps, on standard error."""

import sys

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn


def progress(label: str) -> Progress:
    """A context manager that shows `label` and the time so far."""
    sys.stdout.flush()
    shown = Progress(
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,  # Seldom, since benchmarks run under it.
        redirect_stdout=False,
    )
    shown.add_task(label)
    return shown
