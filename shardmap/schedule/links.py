"""Times collectives on a cluster, whose links inside a node are faster than those between nodes."""

import dataclasses
import functools
import math

import numpy as np

from ..comm.recording import Level
from ..kernels.hardware import Chip
from ..sharding.layouts import Axes
from ..sharding.traffic import bytes_sent
from .cost_model import HOP_SECONDS, collective_seconds


@dataclasses.dataclass(frozen=True)
class Links:
    """Devices fill the nodes in the mesh's order, with its last axis running fastest.

    Attributes:
        chip: which has the rate inside a node.
        mesh: the size of each axis.
        node: the devices in a node, or in a TPU's slice.
        network: bytes a second from one device to other nodes.
    """

    chip: Chip
    mesh: dict[str, int]
    node: int
    network: float

    @classmethod
    def of(cls, chip: Chip, mesh: dict[str, int]) -> "Links":
        return cls(chip, mesh, chip.largest_node, chip.network)

    def count(self, axes: Axes) -> int:
        return math.prod(self.mesh[axis] for axis in axes)

    def inside(self, axes: Axes) -> int:
        """How many devices of a group share a node."""
        return _inside(tuple(self.mesh.items()), frozenset(axes), self.node)

    @property
    def crossing(self) -> list[str]:
        """The axes that leave a node."""
        return [axis for axis, size in self.mesh.items() if self.inside((axis,)) < size]

    def seconds(
        self, kind: str, operand_bytes: float, axes: Axes, level: Level | None = None
    ) -> float:
        """A node's devices share out what crosses the network, while they pass the rest around."""
        devices, inside, size = self.count(axes), self.inside(axes), int(operand_bytes)
        if level == "inside a node":
            devices = inside = math.gcd(inside, devices)
        elif level == "between nodes":
            devices, inside = devices // math.gcd(inside, devices), 1
        if inside == devices:
            return collective_seconds(self.chip, kind, size, devices) if devices > 1 else 0.0
        nodes = -(-devices // inside)
        if kind == "collective-permute":
            return size / self.network + HOP_SECONDS
        if kind.endswith("all-to-all"):  # No other device needs the same bytes.
            near, far = size * (inside - 1) // devices, size * (devices - inside) // devices
        elif kind == "all-gather":
            near, far = bytes_sent(kind, size * nodes, inside), bytes_sent(kind, size, nodes)
        else:
            near, far = bytes_sent(kind, size, inside), bytes_sent(kind, size // inside, nodes)
        hops = (inside + nodes - 2) * (2 if kind == "all-reduce" else 1)
        link = self.chip.link * self.chip.directions(inside)
        return max(near / link, far / self.network) + hops * HOP_SECONDS


@functools.lru_cache(4096)
def _inside(mesh: tuple[tuple[str, int], ...], axes: frozenset[str], node: int) -> int:
    """In the group that is most spread out, where the node's size divides no axis evenly."""
    sizes = [size for _, size in mesh]
    order = sorted(range(len(mesh)), key=lambda i: mesh[i][0] in axes)
    group = math.prod(size for axis, size in mesh if axis in axes)
    nodes = (np.arange(math.prod(sizes)) // node).reshape(sizes).transpose(order).reshape(-1, group)
    return group // int(1 + (np.diff(nodes) != 0).sum(1).max())
