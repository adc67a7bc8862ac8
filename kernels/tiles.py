"""Tile sizes, and the rules for them that backends share."""

import dataclasses
import math

from . import forms
from .problem import Problem, UnsupportedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    """Block sizes of a local `[M, K] @ [K, N]`. A tuning file stores the fields of a subclass."""

    m: int
    n: int
    k: int

    @property
    def piece_rows(self) -> int:
        """How many rows one piece of a reduction over rows covers."""
        return self.m

    @property
    def cover(self) -> int:
        """How many rows share one load of `b`. The rows that are launched are a multiple."""
        return self.m


def check_forms(problem: Problem, tiles: Tiles) -> None:
    """Refuses tiles that do not hold whole blocks of each output's format."""
    if problem.multiplies and not problem.spec.epilogue.quantized:
        return
    has_rows = tiles.m == forms.TILE or not forms.needs_square_tiles(problem)
    has_columns = tiles.n == forms.TILE and (problem.multiplies or tiles.k == forms.TILE)
    if not (has_rows and has_columns) or problem.sizes.m % tiles.cover:
        raise UnsupportedError(
            f"{tiles} cannot quantise in {problem}. Use sides of {forms.TILE}, and no cluster."
        )


def check_blocks(problem: Problem, tiles: Tiles) -> None:
    """Refuses tiles that would span two groups."""
    side, size = ("k", tiles.k) if problem.by_contraction else ("m", tiles.cover)
    if problem.block % size:
        raise UnsupportedError(
            f"{tiles} would span two groups in {problem}, which start at multiples of "
            f"{problem.block}. Use a smaller {side}."
        )


def narrowed(width: int, least: int, n: int, rows: int, cores: int) -> int:
    """The width for `rows` rows of tiles over `n` columns, from `width` down to `least`.

    Wide tiles reuse operands best, so it halves only while half the tile or the chip would idle.
    """
    while width > least and (2 * n <= width or 2 * rows * math.ceil(n / width) <= cores):
        width //= 2
    return width


def gains_from_pairs(problem: Problem, height: int, cores: int) -> bool:
    """Whether blocks should share `b` in pairs. In an odd count of rows, the last would idle."""
    rows = math.ceil(problem.rows_sharing_b / height)
    return cores > 1 and (rows % 2 == 0 or rows > 32)
