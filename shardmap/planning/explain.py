"""One layer's plan, memory, modelled time and blocks, as `shardmap explain` shows them."""

import dataclasses

from ..arguments.options import Options
from ..call import AnyCall
from ..kernels.hardware import Chip
from ..kernels.problem import Problem
from ..schedule.experts import MoeSchedule
from ..schedule.links import Links
from ..schedule.trips import Phase
from ..sharding.layouts import read_spec
from ..specs import AnySpecs, GemmSpecs, MoeSpecs
from ..tables import format_bytes, format_table, printable
from .abstract_layers import abstract_layer, dimensions
from .blocks import Blocks
from .footprint import Footprint, footprint
from .models import ModelSizes
from .plans import Plan
from .rates import Rates
from .tracing import Trace, trace

# How the names of what is sent with the tokens begin.
_OF_TOKENS = ("x", "y", "dx", "dy", "hidden_mask", "counts", "expert", "dexpert", "taken")


@dataclasses.dataclass(frozen=True)
class Seconds:
    """Modelled time: in matmuls, quantising and copies, and what traffic adds to that."""

    compute: float
    exposed: float

    @classmethod
    def of(cls, traced: Trace, phase: Phase, rates: Rates) -> "Seconds":
        """Weights and their gradients are sent during other layers' matmuls."""
        call = traced.call
        experts = traced.schedule if isinstance(traced.schedule, MoeSchedule) else None
        filled = experts.buffers.usual_rows / experts.buffers.rows if experts else 1
        compute = sum(
            runs * _matmul_seconds(call, problem, filled, rates)
            for (_, problem), runs in traced.multiplied(phase)
        )
        whole = on_rings = weights = 0.0
        for sent, runs in traced.sent(phase):
            seconds = runs * rates.links.seconds(sent.kind, sent.operand_bytes, sent.axes)
            if not sent.array.startswith(_OF_TOKENS):
                weights += seconds
            elif sent.on_ring:
                on_rings += seconds
            else:
                whole += seconds
        exposed = rates.exposed(weights, compute)
        if experts:
            exposed += rates.exposed_by_experts(experts, phase, compute)
            return cls(compute + rates.copies(experts.trips, phase), exposed)
        return cls(compute, exposed + whole + rates.exposed_on_rings(on_rings, compute))

    @property
    def total(self) -> float:
        return self.compute + self.exposed


def _matmul_seconds(call: AnyCall, problem: Problem, filled: float, rates: Rates) -> float:
    """With its quantising. Experts multiply only the share of their rows that is `filled`."""
    m, k, n = problem.sizes
    k, groups = k * len(problem.terms), problem.groups.number if problem.groups else 1
    if problem.by_rows:
        m = round(m * filled)
    elif problem.by_contraction:
        k = round(k * filled)
    stored = m * n * problem.bytes_per_element(problem.aux_inputs + problem.out_types)
    n *= problem.accumulators
    matrices, results = (groups, 1) if problem.by_rows else (1, groups)
    seconds = rates.matmul((m, k, n), problem.dtype, results * stored, matrices)
    if problem.is_scaled:  # Both operands of a weight's gradient are tokens.
        values = (m + n if problem.spec.transpose_a else m) * k
        seconds += rates.quantize(values, call.dtype.itemsize, bool(call.quant.tile_size))
    return seconds


@dataclasses.dataclass(frozen=True)
class Explanation:
    specs: AnySpecs
    mesh: dict[str, int]
    model: ModelSizes
    chip: Chip
    dtype: str
    plan: Plan
    memory: Footprint
    seconds: dict[str, Seconds]
    blocks: list[Blocks]

    def to_dict(self) -> dict[str, object]:
        memory = dataclasses.asdict(self.memory) | {"total": self.memory.total(self.model.layers)}
        return {
            "specs": str(self.specs),
            "model": dataclasses.asdict(self.model),
            "dtype": self.dtype,
            **dataclasses.asdict(self.plan),
            "bytes": self.plan.bytes,
            "modelled_memory": memory,
            "modelled_seconds": {k: dataclasses.asdict(v) for k, v in self.seconds.items()},
            "blocks": {blocks.name: blocks.to_dict() for blocks in self.blocks},
        }

    def __str__(self) -> str:
        layer = "A gated MLP" if self.model.gated else "An ungated MLP"
        layer = {GemmSpecs: "A GEMM", MoeSpecs: "A layer of experts"}.get(type(self.specs), layer)
        mesh = ", ".join(f"{axis}={size}" for axis, size in self.mesh.items())
        return "\n\n".join(
            [
                f"{printable(f'{layer} in {self.dtype} on {mesh}')}\n{printable(str(self.specs))}",
                f"The plan of one layer:\n{self.plan}",
                f"Time for one layer on one {self.chip.name}, modelled:\n{self._times()}",
                f"Memory on each device for these layers alone, modelled:\n{self._memory()}",
                "The devices that hold each block, numbered in the mesh's order:",
                *map(str, self.blocks),
            ]
        )

    def _times(self) -> str:
        passes = self.seconds.values()
        both = Seconds(sum(s.compute for s in passes), sum(s.exposed for s in passes))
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
        if layers > 1:
            return format_table(table, right=2)
        return format_table([row[:2] for row in table], right=1)


def explain(
    specs: AnySpecs, links: Links, model: ModelSizes, tokens: tuple[int, int], options: Options
) -> Explanation:
    """`tokens` is the batch and the sequence. A GEMM is `[B, S, D] @ [D, F]`."""
    call, arrays = abstract_layer(specs, links.mesh, links.chip, model, tokens, options)
    traced, lengths, blocks = trace(call, arrays), model.lengths(tokens), []
    for name, letters in dimensions(specs, model.gated).items():
        shape = tuple(lengths[letter] for letter in letters)
        layout = read_spec(name, getattr(specs, name), shape, call.mesh_sizes, [])
        blocks.append(Blocks(name, tuple(letters), shape, layout, links.mesh))
    return Explanation(
        specs=specs,
        mesh=links.mesh,
        model=model,
        chip=links.chip,
        dtype=call.dtype.name,
        plan=Plan.of(traced),
        memory=footprint(call, arrays),
        seconds={phase: Seconds.of(traced, phase, Rates.of(links)) for phase in traced.events},
        blocks=blocks,
    )
