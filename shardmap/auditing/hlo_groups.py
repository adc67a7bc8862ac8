"""Which devices a collective in HLO joins, and which mesh axes those lie along."""

import functools
import math
import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from .hlo_module import HloError, Instruction, Module, integers
from .hlo_text import MAX_DEVICES

type Ids = NDArray[np.int64]

_IOTA = r"\[([\d, ]{1,200})\](?:T\(([\d, ]{1,200})\))?"
_MESH = r"mesh\[([^\[\]]{0,4000})\]"
_GROUPS = re.compile(
    rf"replica_groups=({_MESH}[^{{}}=]*(?:=[^{{}}=]*)?\{{[^{{}}]*\}}"
    rf"|\[\d+,\d+\]<={_IOTA}|\{{(?:\{{[\d, ]+\}},? ?)++|\{{\}}|)"
)


def largest_group(instruction: Instruction, module: Module) -> Ids:
    """The devices of the first group that no other is larger than, in its order."""
    match = _GROUPS.search(instruction.bare)
    text = match[1] if match else "{}"
    # With a channel and no global ids, a sum or a gather lists replicas, and joins all their parts.
    of_replicas = (
        "channel_id=" in instruction.bare
        and "use_global_device_ids=true" not in instruction.bare
        and instruction.opcode.startswith(("all-reduce", "all-gather", "reduce-scatter"))
    )
    try:
        if of_replicas and (ids := _parse_group(text, module.replicas)).max() < module.replicas:
            return np.add.outer(
                np.unique(ids) * module.partitions, np.arange(module.partitions)
            ).ravel()
        group = _parse_group(text, module.devices)
        if group.max() >= module.devices:
            raise ValueError(text)
        return group
    except (ValueError, LookupError, OverflowError):
        raise HloError(
            f"The replica groups of {instruction.name[:60]!r} cannot be read as groups of "
            f"{module.devices} devices. Dump the module again."
        ) from None


@functools.lru_cache(64)
def _parse_group(text: str, devices: int) -> Ids:
    """XLA writes groups as lists, as a reshaped and transposed count, or as a mesh's axes."""
    if text == "{}":
        group = np.arange(devices)
    elif text.startswith("{{"):
        group = np.array(max(map(integers, text.split("}")), key=len))
    elif text.startswith("mesh"):
        group = _along_axes(text)
    else:
        shape, ids = text.split("<=")
        group = _iota(ids).reshape(integers(shape))[0]
    if not 0 < group.size <= MAX_DEVICES:
        raise ValueError(text)
    return group


def _count(shape: list[int]) -> Ids:
    if math.prod(shape) > MAX_DEVICES:
        raise ValueError(shape)
    return np.arange(math.prod(shape)).reshape(shape)


def _iota(text: str) -> Ids:
    [(shape, order)] = re.findall(_IOTA, text)
    ids = _count(integers(shape))
    return (ids.transpose(integers(order)) if order else ids).ravel()


def _sizes(text: str) -> dict[str, int]:
    return {axis: int(size) for axis, size in re.findall(r"'([^']*)'=(\d{1,9})", text)}


def _along_axes(text: str) -> Ids:
    """`mesh['a'=2,'b'=4], device_ids=(...) {'b':(2)2}`: 2 of b, after a major part of 2."""
    mesh, _, rest = text.partition("]")
    order, _, used = rest.partition("{")
    sizes = _sizes(mesh)
    ids = _count(list(sizes.values())).ravel()
    if "device_ids" in order:
        ids = (_iota(order) if "[" in order else np.array(integers(order)))[ids]
    places = np.zeros(1, np.int64)
    for axis, before, part in re.findall(r"'([^']*)'(?::\((\d{1,9})\)(\d{1,9}))?", used):
        size, major = int(part or sizes[axis]), list(sizes.values())[: list(sizes).index(axis)]
        if not 0 < places.size * size * int(before or 1) <= ids.size:
            raise ValueError(text)
        stride = ids.size // (math.prod(major) * int(before or 1) * size)
        places = np.add.outer(places, stride * np.arange(size)).ravel()
    return ids[places]


def named_mesh(module: Module) -> dict[str, int] | None:
    """The mesh, where the HLO's groups happen to use its names and not XLA's `axis_0`."""
    for _, instruction in module.instructions(module.computations):
        sizes = _sizes(instruction.find(rf"replica_groups={_MESH}(?!, device_ids)") or "")
        named = not any(re.fullmatch(r"axis_\d+", axis) for axis in sizes)
        if sizes and named and math.prod(sizes.values()) == module.devices:
            return sizes
    return None


def axes_of(instruction: Instruction, module: Module, mesh: Mapping[str, int]) -> tuple[str, ...]:
    """The axes along which a collective's devices differ. A group's run from major to minor."""
    devices = math.prod(mesh.values())
    if instruction.opcode.startswith("collective-permute"):
        pairs = integers(instruction.find(r"source_target_pairs=([\d{}, ]*)") or "")
        count = len(pairs) // 2
        starts, ends = (np.array(pairs[side::2][:count], np.int64) for side in (0, 1))
        in_order = False
    else:
        ends = largest_group(instruction, module)
        starts, in_order = ends[:1], True
    found, stride = {}, devices
    for axis, size in mesh.items():
        stride //= size
        if (differs := starts // stride % size != ends // stride % size).any():
            found[axis] = -int(differs.argmax()) if in_order else 0
    return tuple(sorted(found, key=found.__getitem__))
