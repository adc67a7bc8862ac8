"""Models the time and memory of a whole model's training step, under one layout."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from ..arguments.moe import MoeArrays
from ..arguments.options import MoeOptions
from ..quant.recipes import Quant, QuantLike
from ..schedule.experts import MoeSchedule, schedule_moe
from ..schedule.links import Links
from ..schedule.trips import Phase
from ..sharding.moe_planner import MoePlan
from ..specs import MlpSpecs, MoeSpecs
from ..tables import format_bytes, format_table
from .abstract_layers import abstract_layer
from .footprint import Footprint, footprint, footprint_of_experts
from .models import ExpertSizes, Model, ModelSizes
from .rates import Rates
from .step_costs import Cost, CostAdder, Roles

# MaxText's policies, from the one that saves the most. docs/explain.md says what each saves.
SAVING_PREACTS = ("minimal_with_context", "minimal")
REMATS = (*SAVING_PREACTS, "save_dot_except_mlp", "full")
OPTIMIZERS = {"adam": 2, "momentum": 1, "sgd": 0}  # The values that each keeps for a weight.
USABLE = 0.9  # Of a chip's memory. The rest is for the runtime, and for fragments.
LEFT_OUT = (
    "Times are modelled at the rates that tuned training attains, and --published compares them "
    "with real runs. They leave out uneven routing, input, checkpoints and failures. Attention is "
    "taken to be causal and fused. Pipelines, offloading and an optimiser sharded beyond its "
    "weights are not modelled."
)


@dataclasses.dataclass(frozen=True)
class Training:
    """What a step does, beside its model and layout. `batch` counts all its microbatches."""

    batch: int
    sequence: int
    options: MoeOptions
    remat: str = "minimal"
    microbatches: int = 1
    optimizer: str = "adam"
    weight_dtype: str = "float32"

    @property
    def tokens(self) -> tuple[int, int]:
        if self.batch % self.microbatches:
            raise ValueError(
                f"{self.microbatches} microbatches do not divide a batch of {self.batch}. Change "
                "--microbatches or --batch."
            )
        return self.batch // self.microbatches, self.sequence


class LayerSpecs(NamedTuple):
    """Those of the dense MLPs also say how attention and the embedding are sharded."""

    dense: MlpSpecs
    experts: MoeSpecs | None = None


@dataclasses.dataclass(frozen=True)
class Step:
    """`seconds` and each device's `memory` are by their parts.

    Attributes:
        tokens: each device's share of the batch.
        peak_seconds: the time of the model's own operations at the chip's 16-bit peak.
    """

    seconds: dict[str, float]
    memory: dict[str, int]
    usable_memory: int
    tokens: float
    peak_seconds: float

    @property
    def time(self) -> float:
        return sum(self.seconds.values())

    @property
    def tokens_per_second_per_device(self) -> float:
        return self.tokens / self.time

    @property
    def mfu(self) -> float:
        return self.peak_seconds / self.time

    @property
    def bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.bytes <= self.usable_memory

    def to_dict(self) -> dict[str, object]:
        return {
            "modelled_seconds": self.seconds | {"total": self.time},
            "modelled_memory": self.memory | {"total": self.bytes},
            "usable_memory": self.usable_memory,
            "fits": self.fits,
            "tokens_per_second_per_device": self.tokens_per_second_per_device,
            "mfu": self.mfu,
        }

    def __str__(self) -> str:
        seconds, memory = self.seconds | {"total": self.time}, self.memory | {"total": self.bytes}
        times = [[_words(k), f"{v * 1e3:.1f} ms"] for k, v in seconds.items()]
        sizes = [[_words(k), format_bytes(v)] for k, v in memory.items()]
        sizes.append([f"usable ({USABLE:.0%} of the chip's)", format_bytes(self.usable_memory)])
        tables = [["time in", "a step"], *times], [["memory for", "each device"], *sizes]
        speed = (
            f"That is {self.tokens_per_second_per_device:,.0f} tokens a second on each device, and "
            f"an MFU of {self.mfu:.1%} of its 16-bit peak."
        )
        time, space = (format_table(table, right=1) for table in tables)
        return "\n\n".join([time, speed, space])


def _words(key: str) -> str:
    return key.replace("_", " ")


class StepModel:
    """One model under one layout. Its methods raise `SpecError` if the specs do not fit."""

    def __init__(self, model: Model, specs: LayerSpecs, links: Links) -> None:
        self.model, self.specs, self.links = model, specs, links
        self._roles, self._rates = Roles.of(specs.dense), Rates.of(links)
        self._prepared = functools.cache(self._prepare)

    def step(self, training: Training) -> Step:
        layers, chip, rates = self.layer_costs(training), self.links.chip, self._rates
        turns, width = training.microbatches, jnp.dtype(training.weight_dtype).itemsize
        # Nothing runs beside the first layer's gathers, or beside the last one's sums.
        first = layers[0][1]
        exposed = turns * first.weight_traffic["backward"] + first.final_sum
        for count, cost in layers:
            sent = cost.weight_traffic
            forward, backward = (rates.exposed(sent[phase], cost.busy(phase)) for phase in sent)
            last = rates.exposed(sent["backward"] + cost.final_sum, cost.busy("backward"))
            exposed += count * (turns * forward + (turns - 1) * backward + last)

        def total(part: Callable[[Cost], dict[Phase, float]]) -> float:
            return turns * sum(count * sum(part(cost).values()) for count, cost in layers)

        weights = width * sum(count * cost.parameters for count, cost in layers)
        state = weights * OPTIMIZERS[training.optimizer]
        seconds = {
            "compute": total(lambda cost: cost.compute),
            "memory_bound": total(lambda cost: cost.memory_bound),
            "quantizing": total(lambda cost: cost.quantizing),
            "token_traffic": turns * sum(count * cost.token_traffic for count, cost in layers),
            "exposed_weight_traffic": exposed,
            # It reads the gradients for their norm too, and later microbatches add to them.
            "optimizer": rates.memory((4 + 3 * (turns - 1)) * weights + 2 * state),
        }
        memory = {
            "weights": weights,
            "gradients": weights * min(turns, 2),  # A microbatch's, and their running total.
            "optimizer_state": state,
            "saved_activations": sum(count * cost.kept for count, cost in layers),
            "working": max(c.gathered + c.restored + c.working for _, c in layers),
        }
        tokens = training.batch * training.sequence / math.prod(self.links.mesh.values())
        return Step(
            seconds,
            {part: int(size) for part, size in memory.items()},
            int(USABLE * chip.memory),
            tokens,
            tokens * self.model.flops(training.sequence) / chip.flops,
        )

    def layer_costs(self, training: Training) -> list[tuple[int, Cost]]:
        """How many there are of each kind of layer, and the cost of one. The logits are one."""
        model, found = self.model, []
        if model.dense.layers:
            found.append((model.dense.layers, self._layer(training, model.dense)))
        if experts := model.experts:
            found.append((experts.layers, self._layer(training, experts, experts.shared)))
        if model.vocabulary:
            found.append((1, self._logits(training)))
        return found

    def _adder(self, training: Training, quant: QuantLike) -> CostAdder:
        named, chip = Quant.parse(quant).weight_qtype, self.links.chip
        qtype = None if named is None else jnp.dtype(named)
        if qtype is not None and not chip.rate(qtype):
            raise ValueError(
                f"quant={quant!r} multiplies {qtype.name}, which the {chip.name} lacks. Use "
                "another recipe or chip."
            )
        options = dataclasses.replace(training.options, quant=quant)
        weight_size = jnp.dtype(training.weight_dtype).itemsize
        return CostAdder(self._rates, self._roles, training.tokens, options, weight_size)

    def _layer(self, training: Training, *mlps: ModelSizes) -> Cost:
        # First, since this is what checks the specs against the mesh.
        parts = {s: self._prepared(s, training.tokens, training.options) for s in mlps if s.hidden}
        adder, remat = self._adder(training, training.options.quant), training.remat
        width, saves = self.model.dense.width, remat in SAVING_PREACTS
        cost, x = adder.cost, adder.x_bytes(width)
        adder.norm(width)
        if attention := self.model.attention:
            adder.norm(width)
            adder.attention(attention, width, remat == "full", remat != "minimal_with_context")
        else:
            cost.kept += x
        for sizes, (memory, routing) in parts.items():
            gathered = cost.gathered
            if routing and isinstance(sizes, ExpertSizes):
                adder.experts(sizes, *routing, again=not saves)
            else:
                adder.mlp(sizes, again=not saves)
            cost.gathered = gathered  # The footprint has counted them.
            if saves:
                cost.kept += memory.kept - x
            cost.restored += memory.kept
            cost.working = max(cost.working, memory.working)
        return cost

    def _logits(self, training: Training) -> Cost:
        model, adder = self.model, self._adder(training, quant=None)
        adder.logits(model.dense.width, model.vocabulary)
        table = model.dense.width * model.vocabulary / adder.shards
        if not model.tied:
            adder.weight(table)
        adder.cost.gathered = 2 * table * adder.dtype.itemsize  # The weight and its gradient.
        return adder.cost

    def _prepare(
        self, sizes: ModelSizes, tokens: tuple[int, int], options: MoeOptions
    ) -> tuple[Footprint, tuple[MoePlan, MoeSchedule] | None]:
        """Under remat the pre-activations are made again by the forward pass, which saves them."""
        experts = self.specs.experts if isinstance(sizes, ExpertSizes) else None
        overlap = options.overlap if experts else False  # Rings take too long to schedule.
        options = dataclasses.replace(options, save="preact", overlap=overlap)
        call, arrays = abstract_layer(
            experts or self.specs.dense, self.links.mesh, self.links.chip, sizes, tokens, options
        )
        if isinstance(call.plan, MoePlan) and isinstance(arrays, MoeArrays):
            schedule = schedule_moe(call, arrays)
            return footprint_of_experts(call, arrays, schedule), (call.plan, schedule)
        return footprint(dataclasses.replace(call, modelled=False), arrays), None
