"""`shardmap explain`: one layer's plan, memory, modelled time and blocks."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from ..kernels.hardware import Chip
from ..ops.arguments import Shaped
from ..ops.call import Arrays, prepare
from ..ops.cost_model import collective_seconds, matmul_seconds
from ..ops.gemm_arrays import GemmArrays
from ..ops.mlp_arrays import MlpArrays
from ..ops.options import Options
from ..sharding.layouts import read_spec
from ..specs import GemmSpecs, MlpSpecs
from ..tables import format_bytes, format_table, printable
from .blocks import Blocks
from .footprint import Footprint, footprint
from .plans import Plan, abstract_mesh
from .tracing import Phase, Trace, trace


@dataclasses.dataclass(frozen=True)
class Seconds:
    """Modelled time: in matmuls, and in traffic that nothing runs beside."""

    compute: float
    exposed: float

    @classmethod
    def of(cls, traced: Trace, phase: Phase, chip: Chip) -> "Seconds":
        compute = whole = on_rings = 0.0
        for (_, problem), runs in traced.multiplied(phase):
            m, k, n = problem.sizes
            # The model counts one `[M, N]` result already.
            arrays = problem.bytes_per_element(problem.aux_inputs + problem.out_types)
            more = m * n * (arrays - problem.accumulators * problem.dtype.itemsize)
            sizes = m, k, n * problem.accumulators
            compute += runs * matmul_seconds(chip, sizes, problem.dtype, more)
        for sent, runs in traced.sent(phase):
            devices = traced.call.mesh_sizes.count(sent.axes)
            seconds = runs * collective_seconds(chip, sent.kind, sent.operand_bytes, devices)
            on_rings += seconds * sent.on_ring
            whole += seconds * (not sent.on_ring)
        return cls(compute, whole + max(on_rings - compute, 0))

    @property
    def total(self) -> float:
        return self.compute + self.exposed


@dataclasses.dataclass(frozen=True)
class ModelSizes:
    width: int
    hidden: int
    layers: int = 1
    gated: bool = True


@dataclasses.dataclass(frozen=True)
class Explanation:
    specs: MlpSpecs | GemmSpecs
    mesh: dict[str, int]
    model: ModelSizes
    chip: Chip
    dtype: str
    plan: Plan
    memory: Footprint
    seconds: dict[str, Seconds]
    blocks: list[Blocks]

    @property
    def notes(self) -> list[str]:
        chip, notes = self.chip, []
        if self.memory.total(self.model.layers) > chip.memory:
            notes.append(
                f"That is over the {format_bytes(chip.memory)} of one {chip.name}. Try --save "
                "nothing, --chunks, fewer tokens or more FSDP."
            )
        if chip.node and math.prod(self.mesh.values()) > chip.node:
            notes.append(
                f"Links are modelled as within a node of {chip.node}. Axes that cross nodes are "
                "slower."
            )
        return notes

    def to_dict(self) -> dict[str, Any]:
        memory = dataclasses.asdict(self.memory) | {"total": self.memory.total(self.model.layers)}
        return {
            "format": "shardmap-explain",
            "version": 1,
            "specs": str(self.specs),
            "mesh": self.mesh,
            "model": dataclasses.asdict(self.model),
            "chip": self.chip.name,
            "dtype": self.dtype,
            **dataclasses.asdict(self.plan),
            "bytes": self.plan.bytes,
            "modelled_memory": memory,
            "modelled_seconds": {k: dataclasses.asdict(v) for k, v in self.seconds.items()},
            "blocks": {blocks.name: blocks.to_dict() for blocks in self.blocks},
            "notes": self.notes,
        }

    def __str__(self) -> str:
        layer = "A gated MLP" if self.model.gated else "An ungated MLP"
        mesh = ", ".join(f"{axis}={size}" for axis, size in self.mesh.items())
        title = (
            f"{layer if isinstance(self.specs, MlpSpecs) else 'A GEMM'} in {self.dtype} on {mesh}"
        )
        return "\n\n".join(
            [
                f"{printable(title)}\n{printable(str(self.specs))}",
                f"The plan of one layer:\n{self.plan}",
                f"Time for one layer, modelled at {self.chip.name}'s peak rates:\n{self._times()}",
                "\n".join(["Memory on each device, modelled:", self._memory(), *self.notes]),
                "The devices that hold each block, numbered in the mesh's order:",
                *map(str, self.blocks),
            ]
        )

    def _times(self) -> str:
        both = Seconds(
            *map(sum, zip(*map(dataclasses.astuple, self.seconds.values()), strict=True))
        )
        rows = [
            [name, *(f"{time * 1e3:.3f} ms" for time in (s.compute, s.exposed, s.total))]
            for name, s in (self.seconds | {"both": both}).items()
        ]
        return format_table([["pass", "compute", "exposed traffic", "total"], *rows], right=3)

    def _memory(self) -> str:
        memory, layers = self.memory, self.model.layers
        sizes = {
            "weights": (memory.weights, layers * memory.weights),
            "their gradients": (memory.weights, layers * memory.weights),
            "kept for the backward pass": (memory.kept, layers * memory.kept),
            "working": (memory.working, memory.working),
            "total": (memory.total(1), memory.total(layers)),
        }
        rows = [[name, *map(format_bytes, pair)] for name, pair in sizes.items()]
        table = [["for", "one layer", f"{layers} layers"], *rows]
        return format_table(table, 2) if layers > 1 else format_table([r[:2] for r in table], 1)


def explain(
    specs: MlpSpecs | GemmSpecs,
    mesh: dict[str, int],
    model: ModelSizes,
    tokens: tuple[int, int],
    chip: Chip,
    options: Options,
) -> Explanation:
    """`tokens` is the batch and the sequence. A GEMM is `[B, S, D] @ [D, F]`."""
    lengths = {"B": tokens[0], "S": tokens[1], "D": model.width, "F": model.hidden, "2": 2}

    def array(dims: str) -> Any:
        return Shaped(tuple(lengths[dim] for dim in dims), jnp.dtype(options.dtype))

    arrays: Arrays
    if isinstance(specs, MlpSpecs):
        fused = model.gated and len(specs.wi) != 2
        dims = {"x": "BSD", "wi": "D2F" if fused else "DF", "hidden": "BSF", "wo": "FD"}
        wi = (array("DF"),) * 2 if model.gated and not fused else array(dims["wi"])
        arrays = MlpArrays.parse(array("BSD"), wi, array("FD"), None, None, None)
    else:
        dims = {"x": "BSD", "w": "DF", "out": "BSF"}
        arrays = GemmArrays.parse(array("BSD"), array("DF"), None, 1)
    call = prepare(arrays, specs, abstract_mesh(mesh, chip.name), options)
    traced = trace(call, arrays)

    blocks = []
    for name, letters in dims.items():
        shape = array(letters).shape
        layout = read_spec(name, getattr(specs, name), shape, call.mesh_sizes, [])
        blocks.append(Blocks(name, tuple(letters), shape, layout, mesh))
    times = {str(phase): Seconds.of(traced, phase, chip) for phase in traced.events}
    plan, memory = Plan.of(traced), footprint(traced)
    return Explanation(specs, mesh, model, chip, call.dtype.name, plan, memory, times, blocks)
