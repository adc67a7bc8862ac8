"""Tile sizes for the Triton kernel."""

import dataclasses
import math

from .. import forms
from ..capabilities import ASYNC_MMA
from ..hardware import Device
from ..problem import Problem, UnsupportedError
from ..tiles import Tiles, check_blocks, check_forms, narrowed

# Left alone, Triton writes the newest PTX that it knows, and the ptxas that JAX runs may be older.
# These are the oldest versions that serve each compute capability. No other is compiled for, since
# LLVM ends the process on a target that it, or the version, does not have.
PTX_VERSIONS = {80: 80, 86: 80, 87: 80, 89: 84, 90: 80, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TritonTiles(Tiles):
    """Block sizes of a local `[M, K] @ [K, N]`.

    Attributes:
        m: rows of a tile.
        n: columns of a tile, in each of gate and up where there are both.
        k: the depth of one step.
        stages: the depth of the load pipeline.
        warps: warps in a program.
        group: how many rows of tiles are walked together.
        persistent: launch one program for each multiprocessor, not one for each tile.
    """

    m: int = 128
    n: int = 128
    k: int = 64
    stages: int = 3
    warps: int = 8
    group: int = 8
    persistent: bool = False

    def __post_init__(self) -> None:
        limits = {"m": (16, 256), "n": (16, 256), "k": (16, 256), "warps": (1, 16)}
        for name, (low, high) in limits.items():
            if not low <= (size := getattr(self, name)) <= high or size.bit_count() != 1:
                raise ValueError(
                    f"TritonTiles.{name} is {size}. Use a power of two from {low} to {high}."
                )
        for name in ("stages", "group"):
            if getattr(self, name) < 1:
                raise ValueError(f"TritonTiles.{name} is {getattr(self, name)}. Use 1 or more.")

    def options(self, device: Device) -> dict[str, int]:
        """For Triton's compiler."""
        # On Blackwell, ptxas spills to fit in one more program unless it is given a limit.
        limit = {"maxnreg": min(255, 2048 // self.warps)} if (device.sm or 0) >= 100 else {}
        return limit | {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "enable_fp_fusion": True,
            "ptx_version": PTX_VERSIONS[device.sm or 0],
        }

    def stage_bytes(self, problem: Problem) -> int:
        if not problem.multiplies:
            return 0
        of_b = problem.accumulators * self.n * problem.b[0].dtype.itemsize
        return (self.m * problem.dtype.itemsize + of_b) * self.k


def fit(tiles: TritonTiles, problem: Problem, device: Device, overlapped: bool) -> TritonTiles:
    """Persistent programs would hold every multiprocessor, and keep a collective from starting."""
    check_blocks(problem, tiles)
    check_forms(problem, tiles)
    spans_scales = problem.scale_k % tiles.k and not problem.dequantizes
    if problem.is_scaled and (tiles.k < 32 or spans_scales):
        raise UnsupportedError(
            f"{tiles} does not suit {problem}, whose k must be 32 or more within one scale."
        )
    if (needed := tiles.stages * tiles.stage_bytes(problem)) > device.scratch:
        raise UnsupportedError(
            f"{tiles} needs {needed} bytes of shared memory in {problem}, and a {device.kind} has "
            f"{device.scratch}. Use fewer stages or smaller tiles."
        )
    return dataclasses.replace(tiles, persistent=tiles.persistent and not overlapped)


def candidates(problem: Problem, device: Device, cores: int) -> list[TritonTiles]:
    """The default tiles, then others that are worth timing."""
    (m, k, n), parts = problem.sizes, problem.accumulators
    if not problem.multiplies:
        return [TritonTiles(k=forms.TILE, stages=1)]
    if problem.spec.epilogue.quantized:
        return _quantizing(problem, device)
    if problem.dequantizes:
        return _dequantizing(problem, device, cores)
    is_16_bit = problem.dtype.itemsize == 2 and not problem.widens
    # The epilogue holds a whole tile of each array that it reads, which leaves fewer registers.
    read = problem.bytes_per_element(problem.aux_inputs)
    read *= 2 if problem.is_scaled else 1  # Scales and maxima take as many again.
    columns = 64 if read > 4 else 256 if is_16_bit and not read and device.sm in ASYNC_MMA else 128
    depth = _shrink(128 // problem.dtype.itemsize, k)
    if problem.is_scaled:
        depth = math.gcd(max(depth, 32), problem.scale_k)
    height = _shrink(128, problem.rows_sharing_b)
    rows = math.ceil(m / height) * problem.out_count
    width = narrowed(_shrink(max(columns // parts, 32), n), 32, n, rows, cores)
    tiles = TritonTiles(
        m=height,
        n=width,
        k=depth,
        warps=8 if height == 128 else 4,
        persistent=device.sm == 90 and rows * math.ceil(n / width) > cores,
    )
    other = depth if problem.is_scaled else 64
    return [
        _with_stages(tiles, problem, device),
        TritonTiles(n=256 // parts, k=other, stages=3),
        TritonTiles(n=128 // parts, k=other, stages=4, warps=4),
        TritonTiles(n=128 // parts, k=other, stages=4, persistent=True),
    ]


def _quantizing(problem: Problem, device: Device) -> list[TritonTiles]:
    """A tile holds whole blocks. Gate and up leave no registers for anything beside them."""
    has_more = problem.bias or problem.aux_inputs or problem.groups or device.sm != 90
    is_crowded = problem.accumulators == 2 and has_more
    height = 64 if is_crowded and not forms.needs_square_tiles(problem) else forms.TILE
    tiles = TritonTiles(m=height, n=forms.TILE, k=math.gcd(128, problem.scale_k), warps=8)
    return [_with_stages(tiles, problem, device), dataclasses.replace(tiles, stages=2)]


def _dequantizing(problem: Problem, device: Device, cores: int) -> list[TritonTiles]:
    """Each weight passes through registers in f32, so tiles are small, and the steps deep."""
    (m, k, n), parts = problem.sizes, problem.accumulators
    height = _shrink(64, problem.rows_sharing_b)
    is_idle = 2 * math.ceil(m / height) * math.ceil(n / 64) <= cores
    width = 32 if is_idle or parts == 2 else 64
    depth = 64 if height == 64 and device.sm not in ASYNC_MMA else 128
    depth = max(_shrink(depth if problem.dtype.itemsize == 2 else 32, k), 32)
    tiles = _with_stages(TritonTiles(m=height, n=width, k=depth, warps=4), problem, device)
    deeper = dataclasses.replace(tiles, k=2 * depth, warps=8)
    return [tiles, deeper, dataclasses.replace(tiles, n=2 * width, warps=8)]


def _with_stages(tiles: TritonTiles, problem: Problem, device: Device) -> TritonTiles:
    """Two to four, as shared memory has room."""
    most = (device.scratch - 33 * 1024) // tiles.stage_bytes(problem)
    return dataclasses.replace(tiles, stages=max(2, min(4, most)))


def _shrink(tile: int, size: int) -> int:
    """`tile`, or the power of two from 16 up that already covers `size`."""
    return max(16, min(tile, 1 << (size - 1).bit_length()))
