"""Finds the activations that a compiled program gathers where its weights would cost less."""

import dataclasses
import re
from collections.abc import Callable, Iterator

from ..sharding.traffic import bytes_sent
from .hlo import Site
from .hlo_flow import Flow, Gather, Origin, Value, is_product
from .hlo_groups import first_group
from .hlo_text import ArrayType, Module, array_types

_WEIGHT = re.compile(r"param|kernel|weight|\bw(_?[a-z]?_?\d*|_\w+)\b", re.I)
_ACTIVATION = re.compile(r"\bd?[xyh]s?\d*\b|input|batch|token|hidden|activation", re.I)


@dataclasses.dataclass
class GatheredActivation:
    """A gather that feeds products.

    Attributes:
        gather: which.
        instead: what one device would send for those products' weights, at most.
        certain: False if it might be the weight, and the other operand the activation.
    """

    gather: Gather
    instead: int = 0
    certain: bool = False


def gathered_activations(
    module: Module, runs: dict[str, int], flow: Flow, shards: Callable[[Site, int | None], int]
) -> list[GatheredActivation]:
    """`shards` says into how many parts a site's devices split the parameter of some number."""
    found: dict[tuple[int, int], GatheredActivation] = {}
    for times, result, sides in _products(module, runs, flow):
        for (array, origin), (weight, other) in (sides, sides[::-1]):
            for gather in _gathers_of(array, origin):
                site, group = gather.site, members(gather.site, module)
                twins = [g for g in _gathers_of(weight, other) if members(g.site, module) == group]
                is_activation = _is_activation(gather, origin, other, weight)
                if twins and _both_sum_over_tokens(gather, twins[0]):
                    # A weight's gradient could be summed afterwards. Each operand bears half.
                    is_activation = True
                    instead = bytes_sent("all-reduce", result.bytes, site.devices) // 2
                else:
                    size = min(weight.bytes, weight.size * _width(flow, gather))
                    parts = 1 if twins else shards(site, other.number)
                    instead = bytes_sent("all-gather", size, parts)
                if is_activation is not False:
                    entry = found.setdefault((id(site), gather.operand), GatheredActivation(gather))
                    entry.instead += times * instead
                    entry.certain |= bool(is_activation)
    return list(found.values())


def members(site: Site, module: Module) -> frozenset[int]:
    """Equal for two sites that join the same devices."""
    return frozenset(first_group(site.instruction, module.devices).tolist())


def _products(
    module: Module, runs: dict[str, int], flow: Flow
) -> Iterator[tuple[int, ArrayType, list[tuple[ArrayType, Origin]]]]:
    """How often each runs, its result, and its first two matrices."""
    for name, times in runs.items():
        for product in filter(is_product, module.computations[name].values()):
            sides = []
            for operand in product.operands[:4]:
                instruction = flow.instruction(value := Value(name, operand))
                arrays = array_types(instruction.result) if instruction else []
                if arrays and len(arrays[0].shape) > 1:
                    sides.append((arrays[0], flow.origin(value)))
            if len(sides) > 1 and (results := array_types(product.result)):
                yield times, results[0], sides[:2]


def _gathers_of(array: ArrayType, origin: Origin) -> tuple[Gather, ...]:
    """A small gathered array, such as a norm's scale, is not the operand that it went into."""
    gathers = origin.gathers
    is_operand = gathers and 2 * gathers[0].size >= array.size and len(gathers[0].shard.shape) > 1
    return gathers if is_operand else ()


def _width(flow: Flow, gather: Gather) -> int:
    """The bytes of an element, as the activation travels. A weight could travel likewise."""
    dtype = flow.narrow_type(gather.site, gather.operand) or gather.shard.dtype
    return ArrayType(dtype, ()).bytes


def _both_sum_over_tokens(a: Gather, b: Gather) -> bool:
    distinct = a.site is not b.site or a.operand != b.operand
    return distinct and a.dim == b.dim == 0 and a.shard.shape[:-1] == b.shard.shape[:-1]


def _is_activation(gather: Gather, own: Origin, other: Origin, array: ArrayType) -> bool | None:
    """Whether the gathered operand is an activation and the other a weight. None if unclear.

    HLO does not say, so this goes by how each was made, then by name, then by shape.
    """
    if own.computed or other.computed:
        return not other.computed
    if (lead := _by_name(own.name) - _by_name(other.name)) != 0:
        return lead > 0
    # An activation ends with the dimension that is contracted. Most weights start with it.
    shape = list(gather.shard.shape)
    if gather.dim < len(shape):
        shape[gather.dim] *= gather.site.devices
    stored = (other.argument or array).shape
    if shape[-1] not in stored:
        return False
    if shape[-1] != stored[-1] or shape[-1] in stored[:1]:
        return True
    if len(shape) != len(stored):
        return len(shape) > len(stored)
    return False if shape[0] == shape[-1] else None


def _by_name(name: str) -> int:
    return -1 if _WEIGHT.search(name) else 1 if _ACTIVATION.search(name) else 0
