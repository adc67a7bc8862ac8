"""Finds all-reduces that are only added up over a loop, or of which each device keeps a slice."""

import math
from collections.abc import Iterator

from ..sharding.traffic import bytes_sent
from .hlo import Site
from .hlo_flow import Flow, is_matmul
from .hlo_graph import RESHAPES, Value
from .hlo_trip_counts import trip_count
from .verdicts import Remark, Verdict

_LINEAR = (
    *RESHAPES,
    *("add", "subtract", "multiply", "divide", "negate", "select", "reduce-precision"),
    *("slice", "dynamic-update-slice", "concatenate", "pad", "broadcast"),
)
_MAX_VALUES = 2000  # That are followed from one sum.


def judge_sum(
    flow: Flow, site: Site, operand: int, sent: int, on_cpu: bool
) -> Iterator[Verdict | Remark]:
    """`sent` is what that operand of the all-reduce sends."""
    start = flow.graph.result_of(site, operand)
    for turns, parts in _accumulations(flow, site, start):
        # Under FSDP the sum is also a scatter, which has to stay. The rest of it could wait.
        size = site.operands[operand].bytes
        rest = bytes_sent("all-reduce", size // parts, max(site.devices // parts, 1))
        if rest:
            share = rest / bytes_sent("all-reduce", size, site.devices)
            wasted = share * (1 - 1 / turns) if turns else share
            yield Verdict("microbatch-sum", site, operand, int(sent * wasted), turns)
            return
    sliced, direct = _is_sliced(flow, start)
    # JAX writes a psum of its own for the gradient of what enters a shard_map replicated.
    scopes, _, operation = site.instruction.op_name.rpartition("/")
    by_user = "psum" in operation and "transpose(" not in scopes
    if sliced and direct and on_cpu and not by_user:
        yield Remark("cpu-scatter", site, operand, sent, sent // 2)
    elif sliced:
        yield Verdict("sliced-all-reduce", site, operand, sent // 2)


def _parts(flow: Flow, value: Value) -> int:
    """Into how many the devices slice it, if `value` is such a slice."""
    instruction, operands = flow.graph.instruction(value), flow.graph.operands(value)
    if instruction.opcode != "dynamic-slice" or not operands:
        return 1
    flow.origin(value)
    size = math.prod(flow.graph.instruction(operands[0]).shape)
    parts = size // max(math.prod(instruction.shape), 1)
    return max(parts, 1) if flow.slices_by_device(value) else 1


def _is_sliced(flow: Flow, start: Value) -> tuple[bool, bool]:
    """Whether only slices and reductions of it are used, and whether it is sliced at once."""
    graph, stack, seen = flow.graph, [start], {start}
    sliced, direct = False, True
    while stack:
        value = stack.pop()
        if value in graph.outputs or len(seen) > _MAX_VALUES:
            return False, False
        users = graph.users(value)
        if value in graph.carries:
            users, direct = [*users, graph.carries[value][0]], False
        for user in users:
            instruction = graph.instruction(user)
            if _parts(flow, user) > 1:
                sliced = True
            elif is_matmul(instruction) or instruction.opcode.startswith(("all-", "gather")):
                return False, False
            elif instruction.opcode in ("reduce", "reduce-window"):  # As for a gradient's norm.
                direct = False
            elif user not in seen:
                direct &= instruction.opcode in RESHAPES or graph.routed(user) is not None
                seen.add(user)
                stack.append(user)
    return sliced, direct


def _linear_reach(flow: Flow, start: Value, leaves_loops: bool) -> tuple[dict[Value, int], bool]:
    """The values that are linear in `start`, with their parts, and whether it has other uses."""
    graph, stack, reached, other_uses = flow.graph, [start], {start: 1}, False
    while stack and len(reached) < _MAX_VALUES:
        value = stack.pop()
        if not leaves_loops and value in graph.carries and value.computation == start.computation:
            continue
        for user in graph.users(value):
            parts, opcode = _parts(flow, user), graph.instruction(user).opcode
            is_linear = opcode in _LINEAR or opcode == "dynamic-slice"
            if not is_linear and graph.routed(user) is None:
                other_uses = True
            elif user not in reached:
                reached[user] = reached[value] * parts
                stack.append(user)
    return reached, other_uses or bool(stack)


def _accumulations(flow: Flow, site: Site, start: Value) -> Iterator[tuple[int | None, int]]:
    """The turns of each loop that adds it to a total which it never reads, and its parts there.

    The turns are None for a loop of unknown length.
    """
    if site.runs == 1 and not site.within:
        return
    graph = flow.graph
    reached, _ = _linear_reach(flow, start, leaves_loops=True)
    for result in (value for value in reached if value in graph.carries):
        total, loop = graph.carries[result]
        of_total, is_read = _linear_reach(flow, total, leaves_loops=False)
        results = [v for v in of_total if v in graph.carries and v.computation == total.computation]
        adds = any(
            graph.instruction(v).opcode in ("add", "subtract") for v in of_total if v in reached
        )
        if not adds or is_read or results != [result] or _feeds_matmul(flow, reached, result):
            continue
        around = graph.module.computations[loop.computation]
        turns = trip_count(graph.instruction(loop), around, graph.module)
        if turns is None:
            repeats = any(control.name == loop.name for control in site.within)
        else:
            repeats = turns > 1 and site.runs > 1
        if repeats:
            yield turns, reached[result]


def _feeds_matmul(flow: Flow, reached: dict[Value, int], result: Value) -> bool:
    """Whether the sum is needed in its own turn, as an activation's would be."""
    graph, before = flow.graph, set()
    stack = [result]
    while stack:
        for source in graph.inputs(stack.pop()):
            if source in reached and source not in before:
                before.add(source)
                stack.append(source)
    return any(is_matmul(graph.instruction(u)) for value in before for u in graph.users(value))
