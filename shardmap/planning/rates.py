"""The rates that real training attains, as shares of a chip's peaks.

The layers choose their schedules at peak rates, with `schedule.cost_model`. These predict a run.
docs/explain.md names the source of each.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from ..schedule.cost_model import MATMUL_SECONDS
from ..schedule.experts import MoeSchedule
from ..schedule.links import Links
from ..schedule.trips import THERE, Phase, Trips
from ..sharding.layouts import Axes
from ..sharding.traffic import bytes_sent


class Kernels(NamedTuple):
    """The shares that the best kernels reach when they are timed alone.

    Attributes:
        matmul: in 16 bits, at the best shape.
        matmul_8_bits: likewise.
        attention: causal, on long sequences and heads of 128.
        bandwidth: of HBM.
        hides_stores: whether a matmul writes one tile while it multiplies the next.
    """

    matmul: float
    matmul_8_bits: float
    attention: float
    bandwidth: float
    hides_stores: bool


# Matmuls: Stas Bekman's ml-engineering, and Google's tpu-recipes. Attention: the charts in
# flash-attention, for FlashAttention-2 on an A100 and cuDNN on an H100. HBM: QuACK, and
# tpu-recipes. Where those have no figure, the H100's or the 16-bit one stands in.
KERNELS = {
    "a100": Kernels(0.869, 0.869, 0.62, 0.9, hides_stores=False),
    "h100": Kernels(0.803, 0.709, 0.56, 0.9, hides_stores=False),
    "b200": Kernels(0.776, 0.763, 0.56, 0.9, hides_stores=True),
    "gb200": Kernels(0.729, 0.723, 0.56, 0.9, hides_stores=True),
    "b300": Kernels(0.786, 0.745, 0.56, 0.9, hides_stores=True),
    "v6e": Kernels(0.901, 0.901, 0.56, 0.83, hides_stores=True),
}
_BY_CAPABILITY = {80: "a100", 90: "h100", 100: "b200", 103: "b300", None: "v6e"}
LINK = 0.8  # NCCL's all-gather on 8 H200s, in ml-engineering.
NETWORK = 0.86  # DeepEP's exchange between two nodes.
RINGS_HIDE = 1 / 3  # Of tensor axes' traffic, as torchtitan's did for Llama-3 8B.
# cuDNN's causal rate falls on short sequences as if each query met this many more keys, and on
# heads of 64 it is this share of that on heads of 128.
_WASTED_KEYS = 190
_NARROW_HEADS = 0.72


class Fitted(NamedTuple):
    """What no benchmark of a kernel gives. These are fitted to `published_runs.CALIBRATION`.

    Attributes:
        sustained: the share of `Kernels`' arithmetic that a whole run keeps up.
        contention: the share of overlapped work that is paid for all the same.
        routing: the share of HBM's rate at which tokens go into experts' rows and come out. It
            stands for all the work on each choice of an expert: top-k, sorting and small kernels.
    """

    sustained: float
    contention: float
    routing: float


FITTED = {"gpu": Fitted(0.71, 0.13, 0.12), "tpu": Fitted(0.83, 0.0, 0.037)}


@dataclasses.dataclass(frozen=True)
class Rates:
    """Times work on one device, in seconds. `links` has the attainable rates of the cluster."""

    links: Links
    kernels: Kernels
    fitted: Fitted

    @classmethod
    def of(cls, peak: Links) -> "Rates":
        chip = dataclasses.replace(peak.chip, link=LINK * peak.chip.link)
        links = dataclasses.replace(peak, chip=chip, network=NETWORK * peak.network)
        kernels = KERNELS.get(chip.name) or KERNELS[_BY_CAPABILITY[chip.sm]]
        return cls(links, kernels, FITTED[chip.platform])

    @functools.cached_property
    def collective(self) -> Callable[[str, int, Axes], tuple[int, float]]:
        """The bytes that one sends, and its seconds. A search asks for the same ones many times."""
        links = self.links

        @functools.cache
        def cost(kind: str, operand_bytes: int, axes: Axes) -> tuple[int, float]:
            sent = bytes_sent(kind, operand_bytes, links.count(axes))
            return sent, links.seconds(kind, operand_bytes, axes)

        return cost

    def memory(self, moved: float) -> float:
        """A pass that reads and writes this many bytes."""
        return moved / (self.kernels.bandwidth * self.links.chip.bandwidth)

    def matmul(
        self, sizes: tuple[int, int, int], operand: jnp.dtype, stored: float, matrices: int = 1
    ) -> float:
        """`[M, K] @ [K, N]`, whose rows may share out several `matrices`.

        `stored` is the bytes of its results, and of whatever its epilogue reads.
        """
        (m, k, n), chip, kernels = sizes, self.links.chip, self.kernels
        peak = chip.rate(operand) or 2 * chip.flops / operand.itemsize
        share = kernels.matmul_8_bits if operand.itemsize == 1 else kernels.matmul
        arithmetic = 2 * m * k * n / (peak * share * self.fitted.sustained)
        loads, stores = self.memory((m + matrices * n) * k * operand.itemsize), self.memory(stored)
        if kernels.hides_stores:
            return max(arithmetic, loads + stores) + MATMUL_SECONDS
        return max(arithmetic, loads) + stores + MATMUL_SECONDS

    def attention(self, queries: int, keys: float, head: int, value: int, itemsize: int) -> float:
        """The forward pass, for `queries` in all heads together, each of which meets `keys`."""
        chip, share = self.links.chip, self.kernels.attention * self.fitted.sustained
        if chip.mxu:  # A narrower head leaves the rest of the matrix unit idle.
            head, value = (-(-size // chip.mxu) * chip.mxu for size in (head, value))
        elif head < 128:
            share *= _NARROW_HEADS
        return queries * (keys + _WASTED_KEYS) * (head + value) * itemsize / (chip.flops * share)

    def quantize(self, values: float, itemsize: int, in_blocks: bool) -> float:
        """A scale for more than a block takes one more pass, which finds the maxima."""
        return self.memory(values * ((1 if in_blocks else 2) * itemsize + 1))

    def exposed(self, traffic: float, work: float) -> float:
        """What traffic adds to the time of the work that it runs beside."""
        return traffic - (1 - self.fitted.contention) * min(traffic, work)

    def exposed_on_rings(self, traffic: float, matmuls: float) -> float:
        """The same for tokens on a ring, which also cuts the matmuls into less efficient ones."""
        return traffic - RINGS_HIDE * min(traffic, matmuls)

    def exposed_by_experts(self, schedule: MoeSchedule, phase: Phase, matmuls: float) -> float:
        """The same for tokens on their way to their experts and back."""
        alone, beside = schedule.trips.seconds(self.links, phase)
        return alone + self.exposed(beside, matmuls if schedule.overlap else 0)

    def copies(self, trips: Trips, phase: Phase) -> float:
        """Those of experts' tokens into each buffer, and their sums out of it."""
        transport, each_row = trips.transport, 2 * THERE[phase] * trips.row_there + trips.row_back
        routed, moved = transport.load.even_rows * each_row, transport.tokens[-1] * trips.row_back
        for hop, sent in zip(transport.hops, transport.tokens, strict=False):
            if hop.room:
                moved += hop.arriving(sent) * each_row + sent * trips.row_back
        return trips.pieces * self.memory(routed / self.fitted.routing + moved)
