"""From a parsed HLO module to its audit."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ..sharding.traffic import bytes_sent
from ..tables import format_bytes
from .costly_gathers import GatherJudge
from .costly_sums import judge_sum
from .hlo import RAGGED, Site, count_runs, find_sites
from .hlo_flow import Flow
from .hlo_graph import Graph
from .hlo_groups import axes_of
from .hlo_sources import Sources
from .hlo_text import ArrayType, Module
from .report import Audit, CompiledCollective, Finding, by_place, short
from .routing import embedding_sites, routing_sites
from .verdicts import Remark, Verdict
from .weights import Placement, Weights

SMALL = 0.01  # Of a step's bytes. A fault that sends less is a note.
_TYPE_NAMES = {"bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}

type Splits = Mapping[int, Sequence[Sequence[str]]]


def read_module(module: Module, mesh: Mapping[str, int] | None, splits: Splits) -> Audit:
    """`splits` has the axes that split each dimension of each parameter, where they are known."""
    return _Reader(module, mesh or {}, splits).audit()


class _Reader:
    def __init__(self, module: Module, mesh: Mapping[str, int], splits: Splits) -> None:
        self.module = module
        self.unread: list[str] = []
        self.notes: list[str] = []
        self.runs = count_runs(module, self.unread)
        self.sites = list(find_sites(module, self.runs, self.unread))
        self.graph, self.sources = Graph(module, self.runs), Sources(module)
        self.on_cpu = _is_for_cpu(module)
        axes = {site: axes_of(site.instruction, module, mesh) for site in self.sites}
        self.placement = Placement(mesh, axes, splits)
        self.listed = {site: list(self._describe(site)) for site in self.sites}

    def audit(self) -> Audit:
        collectives = tuple(c for listed in self.listed.values() for c in listed)
        total, judged = sum(c.bytes for c in collectives), list(self._judge())
        found = [
            v.finding(self.listed[v.site][v.operand]) for v in judged if isinstance(v, Verdict)
        ]
        findings: list[Finding] = []
        small: list[list[Finding]] = []
        for group in by_place(found):
            if sum(finding.collective.bytes for finding in group) >= SMALL * total:
                findings += group
            else:
                small.append(group)
        self._note_small(small, total)
        self._note_remarks([remark for remark in judged if isinstance(remark, Remark)], total)
        if any("windowed_dot_general_body_ag" in site.computation for site in self.sites):
            self.unread.append("XLA turned a gather into a loop of permutes, which is not judged.")
        if any(site.kind == RAGGED for site in self.sites):
            self.notes.append(f"A {RAGGED} is counted as if it filled the smaller of its buffers.")
        if collectives and not self.placement.mesh:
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
        source = self.sources.of(site.computation, site.instruction)
        for index, array in enumerate(operands):
            widened = self.on_cpu and array.dtype == "f32"
            if widened and (narrow := self.graph.narrow_type(site, index)):
                array = dataclasses.replace(array, dtype=narrow)
                self.notes.append(
                    f"XLA's CPU compiler widens {_type_name(narrow)} collectives to float32. They "
                    "are counted as an accelerator would send them."
                )
            yield CompiledCollective(
                kind=site.kind,
                axes=self.placement.axes[site],
                dtype=_type_name(array.dtype),
                shape=array.shape,
                bytes=site.runs * bytes_sent(site.kind, array.bytes, site.devices),
                runs=site.runs,
                devices=site.devices,
                source=source,
                name=site.instruction.name,
            )

    def _judge(self) -> Iterator[Verdict | Remark]:
        if not self.sites:
            return
        flow = Flow(self.graph, self.runs, self.sites)
        weights = Weights(flow.products)
        routing = routing_sites(flow, self.sites, self.placement)
        routing |= embedding_sites(flow, self.sites)
        for site, listed in self.listed.items():
            for index, collective in enumerate(listed):
                if site.kind == "all-to-all" and collective.bytes and site not in routing:
                    yield Verdict("all-to-all", site, index, collective.bytes)
                elif site.kind == "all-reduce" and collective.bytes:
                    yield from judge_sum(flow, site, index, collective.bytes, self.on_cpu)
        gathers = GatherJudge(flow.products, weights, self.placement, self._sent, self._width)
        resharded = {s.members for s in self.sites if s.kind == "all-to-all" and s not in routing}
        yield from gathers.judge(self._is_stated, self.module.devices, resharded)

    def _sent(self, site: Site, operand: int) -> int:
        return self.listed[site][operand].bytes

    def _width(self, site: Site, operand: int) -> float:
        narrow = self.graph.narrow_type(site, operand) if self.on_cpu else None
        return ArrayType(narrow or site.operands[operand].dtype, (8,)).bytes / 8

    def _is_stated(self, site: Site) -> bool:
        """Whether it is in one of our layers, whose specs ask for it."""
        return "shardmap." in self.sources.op_name(site.computation, site.instruction)

    def _note_small(self, groups: list[list[Finding]], total: int) -> None:
        by_kind = defaultdict(list)
        for group in groups:
            by_kind[group[0].kind].append(group)
        for kind, alike in by_kind.items():
            first = alike[0][0].collective
            sent = sum(finding.collective.bytes for group in alike for finding in group)
            more = f" and {len(alike) - 1} more" * (len(alike) > 1)
            self.notes.append(
                f"{kind} at {short(first.source) or first.name}{more}: {format_bytes(sent)}, "
                f"{sent / total:.2%} of the traffic. A place that sends under {SMALL:.0%} is no "
                "finding."
            )

    def _note_remarks(self, remarks: list[Remark], total: int) -> None:
        halved = sum(r.sent - r.instead for r in remarks if r.kind == "cpu-scatter")
        if halved:
            self.notes.append(
                "XLA's CPU compiler writes a reduce-scatter as an all-reduce and a slice. An "
                f"accelerator would send {format_bytes(halved)} less."
            )
        for remark in remarks:
            if remark.kind != "tensor-parallel" or remark.sent < SMALL * total:
                continue
            site, over = remark.site, self.listed[remark.site][remark.operand].over
            said = (
                f"over {over} gathers {format_bytes(remark.sent)} of activations. Gathering the "
                f"weights would send {format_bytes(remark.instead)}."
            )
            if self.placement.mesh or self._is_stated(site) or site.devices < self.module.devices:
                self.notes.append(f"Tensor parallelism {said}")
            else:
                self.unread.append(
                    f"Tensor parallelism, or a fault in FSDP, {said} Pass the mesh to tell which."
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
