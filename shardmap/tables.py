"""Plain-text tables."""

import textwrap
from collections.abc import Sequence

from tabulate import tabulate


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def printable(text: str) -> str:
    """`text` with control characters escaped, so that users' names cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_table(rows: Sequence[Sequence[str]], right: int = 0) -> str:
    """The first row is the header. The last `right` columns are aligned to the right."""
    header, *cells = ([printable(cell) for cell in row] for row in rows)
    sides = ["left"] * (len(header) - right) + ["right"] * right
    return tabulate(cells, header, colalign=sides if cells else None, disable_numparse=True)


def wrap(item: str) -> str:
    """One item of a list. Paths stay whole, so that they can be clicked."""
    return textwrap.fill(
        item,
        100,
        initial_indent="- ",
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
