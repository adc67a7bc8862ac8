"""From a parsed HLO module to its audit."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from ..sharding.traffic import bytes_sent
from ..tables import format_bytes
from .costly_gathers import GatheredActivation, gathered_activations, members
from .hlo import Site, count_runs, find_sites
from .hlo_flow import Flow
from .hlo_groups import axes_of
from .hlo_sources import Sources
from .hlo_text import ArrayType, Module
from .report import Audit, CompiledCollective, Finding

_TYPE_NAMES = {"bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}


type Splits = Mapping[int, set[str]]


def read_module(module: Module, mesh: Mapping[str, int] | None, splits: Splits) -> Audit:
    """`splits` has the mesh axes that split each parameter, by its number, where they are known."""
    return _Reader(module, mesh, splits).audit()


class _Reader:
    def __init__(self, module: Module, mesh: Mapping[str, int] | None, splits: Splits) -> None:
        self.module, self.mesh, self.splits = module, mesh, splits
        self.unread: list[str] = []
        self.notes: list[str] = []
        self.runs = count_runs(module, self.unread)
        self.sites = list(find_sites(module, self.runs, self.unread))
        self.flow, self.sources = Flow(module, self.sites), Sources(module)
        self.on_cpu = _is_for_cpu(module)
        self.listed = {id(site): list(self._describe(site)) for site in self.sites}

    def audit(self) -> Audit:
        collectives = tuple(c for listed in self.listed.values() for c in listed)
        findings = [_all_to_all(c) for c in collectives if c.kind == "all-to-all" and c.bytes]
        findings += self._judge_gathers()
        if not self.module.scheduled:
            self.unread.append(
                "The module is not compiled, so it lacks the collectives that XLA would add. Pass "
                "the HLO from after the optimisations."
            )
        if any("windowed_dot_general_body_ag" in site.computation for site in self.sites):
            self.unread.append("XLA turned a gather into a loop of permutes, which is not judged.")
        if collectives and not self.mesh:
            self.notes.append("The HLO does not name its mesh. Pass the mesh to see the axes.")
        unread, notes = (tuple(dict.fromkeys(lines)) for lines in (self.unread, self.notes))
        return Audit(collectives, tuple(findings), unread, notes)

    def _describe(self, site: Site) -> Iterator[CompiledCollective]:
        operands = site.operands
        if site.kind == "all-to-all" and len(operands) > 1 and len(set(operands)) == 1:
            # On a CPU there is one operand for each device.
            operands = (ArrayType(operands[0].dtype, (len(operands), *operands[0].shape)),)
        if not operands:
            self.unread.append(f"The type of {site.instruction.name} cannot be read.")
        axes = axes_of(site.instruction, self.mesh) if self.mesh else ()
        source = self.sources.of(site.computation, site.instruction)
        for index, array in enumerate(operands):
            widened = self.on_cpu and array.dtype == "f32"
            if widened and (narrow := self.flow.narrow_type(site, index)):
                array = dataclasses.replace(array, dtype=narrow)
                self.notes.append(
                    f"XLA's CPU compiler widens {_type_name(narrow)} collectives to float32. They "
                    "are counted as an accelerator would send them."
                )
            yield CompiledCollective(
                kind=site.kind,
                axes=axes,
                dtype=_type_name(array.dtype),
                shape=array.shape,
                bytes=site.runs * bytes_sent(site.kind, array.bytes, site.devices),
                runs=site.runs,
                devices=site.devices,
                source=source,
                name=site.instruction.name,
            )

    def _shards(self, site: Site, parameter: int | None) -> int:
        """Where that is not known, as many as there are devices."""
        if not self.mesh or parameter is None or parameter not in self.splits:
            return site.devices
        axes = self.splits[parameter].intersection(axes_of(site.instruction, self.mesh))
        return min(math.prod(self.mesh[axis] for axis in axes), site.devices)

    def _collective(self, found: GatheredActivation) -> CompiledCollective:
        return self.listed[id(found.gather.site)][found.gather.operand]

    def _judge_gathers(self) -> Iterator[Finding]:
        """A layout is changed for a whole layer, so gathers of one kind are weighed together."""
        kinds = defaultdict(list)
        for found in gathered_activations(self.module, self.runs, self.flow, self._shards):
            site = found.gather.site
            stated = "shardmap." in self.sources.op_name(site.computation, site.instruction)
            on_batch = found.gather.dim == 0 and not stated
            kinds[members(site, self.module), on_batch, found.certain].append(found)
        for (_, on_batch, certain), all_found in kinds.items():
            sent = sum(self._collective(found).bytes for found in all_found)
            instead = sum(found.instead for found in all_found)
            first = self._collective(all_found[0])
            if sent <= instead:
                continue
            if on_batch and certain:
                yield from (
                    _gather(self._collective(found), found.instead)
                    for found in all_found
                    if self._collective(found).bytes > found.instead
                )
            elif on_batch:
                self.unread.append(
                    f"{first.name} gathers {first.operand}, the larger operand of a product, but "
                    "which is the weight cannot be told. Name the arguments x and w, or params."
                )
            elif certain:
                self.notes.append(
                    f"Tensor parallelism over {first.over} gathers {format_bytes(sent)} of "
                    f"activations. Gathering the weights would send {format_bytes(instead)}."
                )


def _all_to_all(collective: CompiledCollective) -> Finding:
    return Finding(
        "all-to-all",
        collective,
        f"{collective.operand} changes which dimension is split over {collective.over}, and each "
        f"device sends {format_bytes(collective.bytes)}.",
        "Unless that is meant, as it is for experts, split the same dimension before and after. "
        "Check that each constraint near there has an entry for every dimension: a fused gate/up "
        "value is [batch, sequence, 2, hidden], and its tensor axes belong on the last.",
    )


def _gather(collective: CompiledCollective, instead: int) -> Finding:
    axes = collective.axes
    entry = repr(axes[0] if len(axes) == 1 else axes) if axes else "the FSDP axes"
    cost = f"at most {format_bytes(instead)}" if instead else "nothing more"
    return Finding(
        "activation-gather",
        collective,
        f"The batch of {collective.operand} is gathered over {collective.over}, and each device "
        f"sends {format_bytes(collective.bytes)}. Moving the weight would send {cost}.",
        f"Keep the batch of the product's input and result split over {entry}, and gather the "
        "weight over all of it. Look for code that misses an axis inside a tuple, or use "
        "shardmap.gemm or shardmap.mlp.",
    )


def _type_name(dtype: str) -> str:
    match = re.fullmatch(r"(bf|[fsuc])(\d+)(\w*)", dtype)
    if not match:
        return "bool" if dtype == "pred" else dtype
    return _TYPE_NAMES[match[1]] + match[2] + (match[3] and f"_{match[3]}")


def _is_for_cpu(module: Module) -> bool:
    """HLO does not say. A TPU's has tiled layouts, and a GPU's has names for its scheduler."""
    return not any(
        ":T(" in i.result or "scheduling_name=" in i.rest or "operation_queue_id" in i.rest
        for i in module.computations[module.entry].values()
    )
