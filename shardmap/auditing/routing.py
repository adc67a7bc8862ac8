"""Tells the all-to-alls that let a sharded weight stay where it is: experts, or an embedding."""

from collections.abc import Iterator

from ..sharding.traffic import bytes_sent
from .costly_gathers import MUCH
from .hlo import Site
from .hlo_flow import Flow
from .hlo_graph import Value
from .hlo_origins import Matmul, Operand
from .weights import Placement


def routing_sites(flow: Flow, sites: list[Site], placement: Placement) -> set[Site]:
    """Those that feed a matmul with experts that their devices shard, or that one feeds."""
    matmuls = {matmul.value: matmul for matmul in flow.matmuls}
    beside = [
        (site, matmul)
        for matmul in flow.matmuls
        for operand in matmul.operands
        for site in operand.origin.exchanges
    ]
    beside += [(site, matmuls[made]) for site, made in _makers(flow, sites) if made in matmuls]
    # Two arguments that meet with no all-to-all between them are a model's input and first weight.
    dense = {
        operand.origin.argument.number
        for matmul in flow.matmuls
        if all(o.origin.argument and not o.origin.exchanges for o in matmul.operands)
        for operand in matmul.operands
        if operand.origin.argument
    }
    return {
        site
        for site, matmul in beside
        for stack in _stacks(matmul, dense)
        if placement.shards(stack, site, slice(None, -2)) > 1
    }


def embedding_sites(flow: Flow, sites: list[Site]) -> set[Site]:
    """Those that bring a table's rows to the tokens, or their gradients back.

    One that sends much more than gathering the table would is left out.
    """
    graph = flow.graph
    tables = [
        (site, made, table)
        for site, made in _makers(flow, sites)
        if graph.instruction(made).opcode == "gather"
        for table in graph.operands(made)[:1]
        if flow.origin(table).argument
    ]
    for name, instruction in graph.module.instructions(flow.runs):
        if instruction.opcode == "scatter":
            value = Value(name, instruction.name)
            tables += [(site, value, value) for site in flow.origin(value).exchanges]
    return {
        site
        for site, lookup, table in tables
        for array in graph.instruction(table).arrays[:1]
        if site.runs == flow.runs.get(lookup.computation)
        and bytes_sent(site.kind, sum(operand.size for operand in site.operands), site.devices)
        <= MUCH * bytes_sent("all-gather", array.size, site.devices)
    }


def _makers(flow: Flow, sites: list[Site]) -> Iterator[tuple[Site, Value]]:
    for site in sites:
        if site.kind == "all-to-all":
            for value in flow.graph.operands(Value(site.computation, site.instruction.name)):
                yield from ((site, made) for made in flow.origin(value).makers)


def _stacks(matmul: Matmul, dense: set[int]) -> Iterator[Operand]:
    for own, other in matmul.each_way:
        argument = own.origin.argument
        has_tokens = other.origin.depth or other.origin.exchanges or matmul.ragged
        if argument and has_tokens and not own.origin.exchanges and argument.number not in dense:
            # With one expert on a device, the matmul is a plain one.
            stack = argument.stored.shape[:-2]
            if stack and (matmul.ragged or own.extent("batch") > 1 or 1 in stack):
                yield own
