"""Block sizes for the TPU kernel, chosen to fit each chip's VMEM."""

import dataclasses
import itertools

from jax.experimental import pallas as pl

from ..hardware import Device
from ..problem import Parts, PartTypes, Problem, Sizes, UnsupportedError, round_up
from ..quantized import INT8, Format
from ..tiles import Tiles, check_blocks

LANES = 128
_DEEPEST_SCALED_STEP = Format(INT8, ()).longest_sum or 0

# Rows, columns and sub-tile rows, by the MXU's side and whether there are two accumulators. With
# more sub-tiles than four, the compiler takes much longer.
_WHOLE_K = {
    (128, True): (1024, 256, 256),
    (256, True): (1024, 512, 256),
    (128, False): (1024, 512, 256),
    (256, False): (2048, 512, 512),
}
_FEWEST_ROWS = 512  # With fewer, loading the weights takes longer than multiplying by them.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuTiles(Tiles):
    """Block sizes of a local `[M, K] @ [K, N]`, in each of gate and up where there are both.

    Attributes:
        m: rows of a block.
        n: columns of a block.
        k: the depth of one step. If that is all of K, the kernel needs no accumulator.
        sub_m: rows of a sub-tile, whose epilogue runs beside the next one's matmul. 0 is all.
    """

    sub_m: int = 0

    def __post_init__(self) -> None:
        for name, unit in {"m": 16, "n": LANES, "k": LANES}.items():
            if (size := getattr(self, name)) < unit or size % unit:
                raise ValueError(f"TpuTiles.{name} is {size}. Use a multiple of {unit}.")
        if self.sub_m < 0 or self.sub_m % 16:
            raise ValueError(f"TpuTiles.sub_m is {self.sub_m}. Use 0, or a multiple of 16.")


def is_stacked(problem: Problem) -> bool:
    """Whether `b` is `[rows, 2, columns]`, and every other axis stands alone."""
    m, k, n = problem.dims
    rows, columns = (n, k) if problem.spec.transpose_b else (k, n)
    plain_a = len(m) == 1 and not (problem.spec.transpose_a and problem.spec.transpose_b)
    return plain_a and len(rows) == 1 and len(columns) == 2 and columns[0] == 2


def parts(problem: Problem) -> tuple[int, int]:
    """How many parts K has, and how many N has."""
    count = 2 if is_stacked(problem) else len(problem.b)
    return (count, 1) if problem.spec.transpose_b else (1, count)


def part_sizes(problem: Problem) -> Sizes:
    (m, k, n), (k_parts, n_parts) = problem.sizes, parts(problem)
    return Sizes(m, max(k // k_parts, 1), n if problem.is_fused else n // n_parts)


def vmem_limit(device: Device) -> int:
    """The bytes of VMEM that a kernel may use. The rest is left to XLA."""
    return device.scratch * 3 // 4


def vmem_bytes(tiles: TpuTiles, problem: Problem) -> int:
    """An estimate of the most that the kernel holds at once."""
    (k_parts, n_parts), size = parts(problem), max(problem.dtype.itemsize, 2)
    k_parts *= len(problem.terms) if problem.by_rows else 1
    arrays: list[Parts | PartTypes] = [*problem.aux_inputs, *problem.out_types]
    repeats = 1 if problem.is_fused else n_parts
    sub_m = min(tiles.sub_m or tiles.m, tiles.m)
    row, b = k_parts * tiles.k * size, k_parts * n_parts * tiles.k * tiles.n * size
    blocks = tiles.m * row + b + repeats * problem.bytes_per_element(arrays) * tiles.m * tiles.n
    # Transposing, masking or splitting an operand copies it. True f32 is split in three.
    copies = (1 if size == 2 else 3) * (sub_m * row + b)
    values = 4 * (n_parts + repeats * sum(map(problem.count, arrays))) * sub_m * tiles.n
    vectors = len(problem.row_inputs) + (1 if problem.is_scaled else 0)
    blocks += 2 * vectors * 4 * LANES * tiles.m  # With sums.
    in_steps = tiles.k < part_sizes(problem).k or problem.by_contraction
    accumulators = 4 * n_parts * tiles.m * tiles.n if in_steps else 0
    return 2 * blocks + copies + values + accumulators  # Blocks are double-buffered.


def fit(tiles: TpuTiles, problem: Problem, device: Device) -> TpuTiles:
    check_blocks(problem, tiles)
    needed, limit = vmem_bytes(tiles, problem), vmem_limit(device)
    if needed > limit:
        raise UnsupportedError(
            f"{tiles} needs {needed} bytes of VMEM in {problem}, and a {device.kind} has {limit}. "
            "Use smaller sizes."
        )
    if problem.spec.transpose_a and (tiles.m % LANES or tiles.sub_m % LANES):
        raise UnsupportedError(
            f"{tiles} cannot transpose `a` in {problem}. Make m and sub_m multiples of {LANES}."
        )
    if problem.is_scaled and (tiles.m % 32 or tiles.sub_m % 32 or tiles.k > _DEEPEST_SCALED_STEP):
        raise UnsupportedError(
            f"{tiles} does not suit the 8 bits of {problem}. Make m and sub_m multiples of 32."
        )
    return tiles


def candidates(problem: Problem, device: Device) -> list[TpuTiles]:
    """All of K in one block, largest first. Then K in steps, at the least modelled cost."""
    (m, k, n), (k_parts, n_parts) = part_sizes(problem), parts(problem)
    row_unit = LANES if problem.spec.transpose_a else 32 if problem.is_scaled else 16

    def even(size: int, most: int, unit: int) -> int:
        """The side that covers `size` in as few blocks as `most` does, with the least waste."""
        return round_up(pl.cdiv(max(size, 1), pl.cdiv(max(size, 1), most)), unit)

    def clipped(rows: int, columns: int, depth: int, sub_m: int) -> TpuTiles:
        rows = min(rows, problem.block) if problem.by_rows else even(m, rows, row_unit)
        depth = min(depth, problem.block) if problem.by_contraction else even(k, depth, LANES)
        columns = even(n, columns, device.mxu if n > device.mxu else LANES)
        return TpuTiles(m=rows, n=columns, k=depth, sub_m=min(sub_m, rows))

    def cost(tiles: TpuTiles) -> float:
        """In multiply-adds: the MXU's with padding, plus traffic and a fixed cost a step."""
        steps = pl.cdiv(m, tiles.m) * pl.cdiv(n, tiles.n) * pl.cdiv(k, tiles.k)
        columns, depth = n_parts * round_up(tiles.n, device.mxu), round_up(tiles.k, device.mxu)
        moved = 128 * (tiles.m + columns) * k_parts * tiles.k + 32 * tiles.m * columns
        return steps * (tiles.m * columns * k_parts * depth + moved + 2**24)

    def fitting(shapes: list[TpuTiles]) -> list[TpuTiles]:
        return [t for t in dict.fromkeys(shapes) if vmem_bytes(t, problem) <= vmem_limit(device)]

    rows, columns, sub_m = _WHOLE_K[device.mxu, n_parts == 2]
    heights = [height for height in (rows, rows // 2, rows // 4) if height >= _FEWEST_ROWS]
    # Grouped rows are read again for each column of blocks, so those are wide.
    widths = [2048, 1024, 512, 256] if problem.by_rows else [columns, 256]
    whole = [clipped(h, w, k, sub_m) for h in heights for w in widths if not problem.by_contraction]
    sides = itertools.product((1024, 512, 256), (1024, 512, 256, 128), (2048, 1024, 512, 128))
    stepped = sorted(fitting([clipped(*side, 256) for side in sides]), key=cost)
    return [*fitting(whole)[:3], *stepped[:2]]
