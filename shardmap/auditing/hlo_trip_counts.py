"""How many turns a loop in HLO takes, where the HLO shows it."""

from .hlo_module import Instruction, Module

_COPIES = ("copy", "copy-start", "copy-done", "bitcast", "convert")
_MAX_COPIES = 16

type _Computation = dict[str, Instruction]


def trip_count(loop: Instruction, around: _Computation, module: Module) -> int | None:
    if known := loop.find(r'"known_trip_count":\{"n":"?(\d{1,18})', quoted=True):
        return int(known)

    # A TPU's HLO does not say. Recognise `for (i = a; i < b; i += c)`, which `scan` becomes.
    condition = module.computations.get(loop.called("condition"), {})
    body = module.computations.get(loop.called("body"), {})
    test, result = module.roots.get(loop.called("condition")), module.roots.get(loop.called("body"))
    start = _operand(around, loop, 0)
    counter = _place_in_state(condition, _operand(condition, test, 0))
    if not test or not test.find(r"\bdirection=(LT)") or counter is None:
        return None
    if not start or not result or start.opcode != "tuple" or result.opcode != "tuple":
        return None
    step = _operand(body, result, counter)
    stepped = _place_in_state(body, _operand(body, step, 0))
    if not step or step.opcode != "add" or stepped != counter:
        return None

    def invariant(computation: _Computation, value: Instruction | None) -> int | None:
        """A constant, or one that the loop carries unchanged."""
        place = _place_in_state(computation, value)
        if place is not None and _place_in_state(body, _operand(body, result, place)) == place:
            value = _operand(around, start, place)
        return _integer(value)

    first = _integer(_operand(around, start, counter))
    limit = invariant(condition, _operand(condition, test, 1))
    stride = invariant(body, _operand(body, step, 1))
    if not stride or first is None or limit is None:
        return None
    return len(range(first, limit, stride))


def _operand(computation: _Computation, user: Instruction | None, index: int) -> Instruction | None:
    """Followed back through copies."""
    if not user or index >= len(user.operands):
        return None
    found = computation[user.operands[index]]
    for _ in range(_MAX_COPIES):
        if found.opcode in _COPIES and found.operands:
            found = computation[found.operands[0]]
    return found


def _place_in_state(computation: _Computation, read: Instruction | None) -> int | None:
    """Which element of this loop's state it reads. An inner loop's result is a tuple too."""
    if not read or read.opcode != "get-tuple-element":
        return None
    state, index = _operand(computation, read, 0), read.find(r"\), index=(\d{1,9})")
    return int(index) if index and state and state.opcode == "parameter" else None


def _integer(constant: Instruction | None) -> int | None:
    if not constant or constant.opcode != "constant":
        return None
    digits = constant.find(r"^(\d{1,18})\)")
    return int(digits) if digits else None
