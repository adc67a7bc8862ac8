"""From a parsed HLO module to its audit."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ..comm import peers
from ..sharding.traffic import bytes_sent
from ..tables import format_bytes
from .costly_gathers import GatherJudge
from .costly_sums import judge_sum
from .hlo import COUNTED, RAGGED, UNCOUNTED, Site, communicates, find_sites
from .hlo_flow import Flow
from .hlo_graph import Graph
from .hlo_groups import axes_of
from .hlo_keys import Keys
from .hlo_module import ArrayType, Module
from .hlo_runs import count_runs, is_later_rounds
from .hlo_sources import Sources
from .report import Audit, CompiledCollective, Finding
from .report_text import by_place, short
from .routing import embedding_sites, routing_sites
from .unknowns import Gap, Scope, over_budget, totals
from .verdicts import Remark, Verdict
from .weights import Placement, Shardings

SMALL = 0.01  # Of a step's bytes. A fault that sends less is a note.
_UNREADABLE = "so it is neither counted nor judged. To let it pass, allow 'unreadable'."
_TYPE_NAMES = {"bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}


def read_module(module: Module, mesh: Mapping[str, int] | None, shardings: Shardings) -> Audit:
    """`shardings` has those of the parameters for which they are known."""
    return _Reader(module, mesh or {}, shardings).audit()


class _Reader:
    def __init__(self, module: Module, mesh: Mapping[str, int], shardings: Shardings) -> None:
        self.module = module
        self.notes: list[str] = []
        self.keys, self.sources = Keys(module), Sources(module)
        self.runs, self.scopes = count_runs(module, self.keys, self.sources)
        self.sites = list(find_sites(module, self.runs, self.scopes))
        self.gaps = list(self._uncounted())
        self.graph = Graph(module, self.runs)
        self.on_cpu = _is_for_cpu(module)
        axes = {site: axes_of(site.instruction, module, mesh) for site in self.sites}
        self.placement = Placement(mesh, axes, shardings)
        self.listed = {site: list(self._describe(site)) for site in self.sites}
        self.collectives = tuple(c for listed in self.listed.values() for c in listed)
        self.by_scope = totals((c.within, c.bytes) for c in self.collectives)

    def audit(self) -> Audit:
        collectives = self.collectives
        total, judged = sum(c.bytes for c in collectives), list(self._judge())
        found = [
            v.finding(self.listed[v.site][v.operand]) for v in judged if isinstance(v, Verdict)
        ]
        findings: list[Finding] = []
        small: list[list[Finding]] = []
        for group in by_place(found):
            if self._is_small((f.collective.within, f.collective.bytes) for f in group):
                small.append(group)
            else:
                findings += group
        self._note_small(small, total)
        self._note_remarks([remark for remark in judged if isinstance(remark, Remark)])
        for site, listed in self.listed.items():
            if "windowed_dot_general_body_ag" in site.computation:
                text = "XLA turned a gather into a loop of permutes, which is not judged."
                self.gaps += [
                    Gap("unjudged", text, f"permutes over {c.over}", c.bytes, c.within)
                    for c in listed
                ]
        if any(site.kind == RAGGED for site in self.sites):
            self.notes.append(f"A {RAGGED} is counted as if it filled the smaller of its buffers.")
        running = self.module.instructions(self.runs)
        if any(is_later_rounds(name, instruction, self.sources) for name, instruction in running):
            self.notes.append("shardmap.moe is counted for a routing that takes one round.")
        if collectives and not self.placement.mesh:
            self.notes.append("The HLO does not name its mesh. Pass the mesh to see the axes.")
        scopes = [*self.by_scope, *(gap.within for gap in self.gaps)]
        lines = [gap.text for gap in self.gaps] + [c.text for scope in scopes for c in scope]
        unread, notes = tuple(dict.fromkeys(lines)), tuple(dict.fromkeys(self.notes))
        return Audit(collectives, tuple(findings), unread, notes, tuple(self.gaps))

    def _uncounted(self) -> Iterator[Gap]:
        for site in self.sites:
            if not site.operands:
                text = f"The type of {site.instruction.name} cannot be read, {_UNREADABLE}"
                yield Gap("unreadable", text, None, site.runs, site.within)
        for name, found in self.module.instructions(self.runs):
            opcode = found.opcode.removesuffix("-start")
            if opcode in COUNTED or not communicates(found):
                continue
            key, within = self.keys.of_operation(name, found), self.scopes[name]
            if opcode in UNCOUNTED:
                what = "kernel that communicates" if opcode == "custom-call" else opcode
                text = f"{found.name} is a {what}, which is not counted."
                yield Gap("uncounted", text, key, self.runs[name], within)
            else:
                text = f"{found.name} is a {opcode}, which is unknown, {_UNREADABLE}"
                yield Gap("unreadable", text, key, self.runs[name], within)

    def _is_small(self, sent: Iterable[tuple[Scope, int]]) -> bool:
        """Whether it stays under `SMALL` of the traffic, for loops of any length and any branch."""
        budget = {scope: max(math.ceil(SMALL * n) - 1, 0) for scope, n in self.by_scope.items()}
        return not over_budget(totals(sent), budget, loops_run=True)

    def _describe(self, site: Site) -> Iterator[CompiledCollective]:
        operands = site.operands
        if site.kind == "all-to-all" and len(operands) > 1 and len(set(operands)) == 1:
            # On a CPU there is one operand for each device.
            operands = (ArrayType(operands[0].dtype, (len(operands), *operands[0].shape)),)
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
                within=site.within,
            )

    def _judge(self) -> Iterator[Verdict | Remark]:
        if not self.sites:
            return
        flow = Flow(self.graph, self.runs, self.sites)
        routing = routing_sites(flow, self.sites, self.placement)
        routing |= embedding_sites(flow, self.sites)
        routing |= {site for site in self.sites if self._is_stated(site, peers.SCOPE)}
        for site, listed in self.listed.items():
            for index, collective in enumerate(listed):
                if site.kind == "all-to-all" and collective.bytes and site not in routing:
                    yield Verdict("all-to-all", site, index, collective.bytes)
                elif site.kind == "all-reduce" and collective.bytes:
                    yield from judge_sum(flow, site, index, collective.bytes, self.on_cpu)
        gathers = GatherJudge(flow.matmuls, self.placement, self._sent, self._width)
        resharded = {s.members for s in self.sites if s.kind == "all-to-all" and s not in routing}
        yield from gathers.judge(self._is_stated, self.module.devices, resharded)

    def _sent(self, site: Site, operand: int) -> int:
        return self.listed[site][operand].bytes

    def _width(self, site: Site, operand: int) -> float:
        narrow = self.graph.narrow_type(site, operand) if self.on_cpu else None
        return ArrayType(narrow or site.operands[operand].dtype, (8,)).bytes / 8

    def _is_stated(self, site: Site, scope: str = "shardmap.") -> bool:
        """Whether it is in one of our layers, whose specs ask for it."""
        return scope in self.sources.op_name(site.computation, site.instruction)

    def _note_small(self, groups: list[list[Finding]], total: int) -> None:
        by_kind = defaultdict(list)
        for group in groups:
            by_kind[group[0].kind].append(group)
        for kind, alike in by_kind.items():
            first = alike[0][0].collective
            sent = sum(finding.collective.bytes for group in alike for finding in group)
            more = f" and {len(alike) - 1} more" if len(alike) > 1 else ""
            self.notes.append(
                f"{kind} at {short(first.source) or first.name}{more}: {format_bytes(sent)}, "
                f"{sent / total:.2%} of the traffic. A place that sends under {SMALL:.0%} is no "
                "finding."
            )

    def _note_remarks(self, remarks: list[Remark]) -> None:
        halved = sum(r.sent - r.instead for r in remarks if r.kind == "cpu-scatter")
        if halved:
            self.notes.append(
                "XLA's CPU compiler writes a reduce-scatter as an all-reduce and a slice. An "
                f"accelerator would send {format_bytes(halved)} less."
            )
        for remark in remarks:
            site, over = remark.site, self.listed[remark.site][remark.operand].over
            if remark.kind != "tensor-parallel" or self._is_small([(site.within, remark.sent)]):
                continue
            said = (
                f"over {over} gathers {format_bytes(remark.sent)} of activations. Gathering the "
                f"weights would send {format_bytes(remark.instead)}."
            )
            if self.placement.mesh or self._is_stated(site) or site.devices < self.module.devices:
                self.notes.append(f"Tensor parallelism {said}")
            else:
                text = (
                    f"Tensor parallelism, or a fault in FSDP, {said} Pass the mesh to tell which."
                )
                key = f"activations over {over}"
                self.gaps.append(Gap("unjudged", text, key, remark.sent, site.within))


def _type_name(dtype: str) -> str:
    match = re.fullmatch(r"(bf|[fsuc])(\d+)(\w*)", dtype)
    if not match:
        return "bool" if dtype == "pred" else dtype
    prefix, bits, variant = match.groups()
    return _TYPE_NAMES[prefix] + (f"{bits}_{variant}" if variant else bits)


def _is_for_cpu(module: Module) -> bool:
    """HLO does not say. A TPU's has tiled layouts, and a GPU's has names for its scheduler."""
    return not any(
        ":T(" in i.result or "scheduling_name=" in i.rest or "operation_queue_id" in i.rest
        for i in module.computations[module.entry].values()
    )
