"""Which rows of a matrix belong to which expert, as run-time values."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Groups(NamedTuple):
    """Consecutive groups of rows, each padded with rows of zeros to whole blocks.

    So no tile spans two groups. Rows past the last group are neither read nor written.

    Attributes:
        offsets: `[G + 1]`. The row at which each group starts, and the one at which the last ends.
        of_block: the group of each block of rows. Past the last group it is `G - 1`.
    """

    offsets: Array
    of_block: Array

    @classmethod
    def of(cls, sizes: Array, rows: int, block: int) -> "Groups":
        """For groups of these sizes, in a matrix of `padded_rows` rows."""
        ends = jnp.cumsum((sizes + block - 1) // block, dtype=jnp.int32)
        return cls(jnp.pad(ends, (1, 0)) * block, _owners(ends, rows // block))

    @property
    def number(self) -> int:
        return self.offsets.shape[0] - 1

    def steps(self, rows: int, size: int, least: int = 0) -> "Steps":
        """Walks each group, among `rows` rows, `size` at a time and in `least` steps or more."""
        counts = jnp.maximum((jnp.diff(self.offsets) + size - 1) // size, least)
        ends, most = jnp.cumsum(counts, dtype=jnp.int32), rows // size + self.number
        group = _owners(ends, most)
        taken = jnp.arange(most, dtype=jnp.int32) - (ends - counts)[group]
        return Steps(ends[-1], group, self.offsets[group] + taken * size)


class Steps(NamedTuple):
    """How many steps there are, and each one's group and first row."""

    number: Array
    group: Array
    row: Array


def _owners(ends: Array, length: int) -> Array:
    """For each index, the run that holds it, or else the last run."""
    return (jnp.arange(length, dtype=jnp.int32)[:, None] >= ends[None, :-1]).sum(1, dtype=jnp.int32)


def block_rows(platform: str, rows_each: float) -> int:
    """The block for groups of about this many rows. Taller tiles are faster, and pad more."""
    if platform == "tpu":
        return 128 if rows_each < 1024 else 256 if rows_each < 2048 else 512
    return 64 if rows_each <= 48 else 128 if rows_each < 2048 else 256


def padded_rows(rows: int, groups: int, block: int) -> int:
    """The most that `rows` rows can take, however they are shared among the groups."""
    return max((rows + min(groups, rows) * (block - 1)) // block, 1) * block
