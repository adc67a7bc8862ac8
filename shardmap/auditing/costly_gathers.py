"""Finds the gathers for a matmul where moving its other operand would send much less."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from ..sharding.traffic import bytes_sent
from .hlo import Site
from .hlo_dims import Role
from .hlo_origins import Gather, Matmul, Operand
from .verdicts import Remark, Verdict
from .weights import Placement, Weights

# How many times the other operand's bytes a gather may send, where it could be meant.
MUCH = 8
# The same for tokens, by whether the devices look like FSDP's and whether they are all there are.
_ALLOWANCES = {(True, True): 1, (True, False): 2, (False, True): MUCH, (False, False): 4 * MUCH}
_MAX_HEAD = 256  # An attention weight [heads, head size, D] is a stack of matrices too.


@dataclasses.dataclass
class _Weighed:
    """A gather, over all the matmuls that it feeds.

    Attributes:
        instead: what one device would send, at most, if their other operands moved.
        certain: whether it is known to be an activation.
        stays_sharded: whether its devices shard the other operand, as in tensor parallelism.
    """

    instead: int = 0
    certain: bool = False
    stays_sharded: bool = False


class GatherJudge:
    """`sent` gives the bytes of one operand of a site, and `width` those of one element."""

    def __init__(
        self,
        matmuls: list[Matmul],
        placement: Placement,
        sent: Callable[[Site, int], int],
        width: Callable[[Site, int], float],
    ) -> None:
        self._placement, self._sent, self._width = placement, sent, width
        self._is_weight = Weights(matmuls).is_weight
        self._activations: dict[Gather, _Weighed] = defaultdict(_Weighed)
        self._experts: dict[Gather, int] = defaultdict(int)
        self._weights: set[Gather] = set()
        for matmul in matmuls:
            for own, other in matmul.each_way:
                for gather, role in own.gathers:
                    self._weigh(matmul, own, other, gather, role)

    def _weigh(
        self, matmul: Matmul, own: Operand, other: Operand, gather: Gather, role: Role
    ) -> None:
        site, width = gather.site, self._width(*gather)
        is_weight = self._is_weight(gather, own, other)
        twins = [
            role
            for twin, role in other.gathers
            if twin != gather and twin.site.members == site.members
        ]
        matrix = _experts_matrix(gather, own, role, matmul.ragged)
        if matrix and (is_weight or (matmul.ragged and not own.origin.depth)):
            # Tokens go to their experts, or come back, at the narrower of the two widths.
            rows = other.extent("free") * other.extent("batch")
            routed = bytes_sent("all-to-all", int(rows * min(matrix) * width), site.devices)
            self._experts[gather] += matmul.runs * routed
        elif role == "contracted" and "contracted" in twins:
            # As for a weight's gradient, which could be summed afterwards. Each operand bears half.
            summed = bytes_sent("all-reduce", matmul.result.bytes, site.devices)
            self._activations[gather].instead += matmul.runs * summed // 2
            self._activations[gather].certain = True
        elif is_weight:
            self._weights.add(gather)
        elif role == "free":  # Moving a weight cannot make up for the other's features.
            parts = 1 if twins else self._placement.shards(other, site)
            size = int(min(other.array.bytes, other.array.size * width))
            found = self._activations[gather]
            found.instead += matmul.runs * bytes_sent("all-gather", size, parts)
            found.certain |= is_weight is False
            found.stays_sharded |= parts > 1

    def judge(
        self, stated: Callable[[Site], bool], devices: int, resharded: set[bytes]
    ) -> Iterator[Verdict | Remark]:
        """A layout is changed for a whole layer, so gathers of one kind are weighed together.

        `resharded` has the members of faulty all-to-alls, around which XLA gathers weights too.
        """
        for gather, instead in self._experts.items():
            is_clear = gather not in self._activations and not stated(gather.site)
            if (sent := self._sent(*gather)) > instead and is_clear:
                yield Verdict("expert-gather", *gather, sent - instead)
        fsdp: dict[bytes, int] = defaultdict(int)
        for gather in self._weights - self._activations.keys():
            if gather.site.members not in resharded:
                fsdp[gather.site.members] += self._sent(*gather)
        kinds = defaultdict(list)
        for gather, found in self._activations.items():
            site = gather.site
            # Bytes in a loop of unknown length cannot be weighed against bytes outside it.
            kind = site.within, site.members, stated(site), found.certain, found.stays_sharded
            kinds[kind].append(gather)
        for (_, members, is_meant, certain, stays_sharded), gathers in kinds.items():
            site = gathers[0].site
            sent = sum(self._sent(*gather) for gather in gathers)
            instead = sum(self._activations[gather].instead for gather in gathers)
            allowance = 1 if certain else MUCH
            if stays_sharded:
                # Tensor parallelism gathers tokens too. It takes one axis, on which no other layer
                # gathers weights, and leaves the other axes to shard the batch.
                is_fsdp = len(self._placement.axes[site]) > 1 or fsdp[members] * MUCH >= instead
                is_all = site.devices == devices
                allowance = max(allowance, _ALLOWANCES[is_fsdp, is_all])
                is_meant |= not (is_fsdp or is_all or self._placement.is_nested(site))
            if sent > allowance * instead and not is_meant:
                for gather in gathers:
                    if (cost := self._sent(*gather) - self._activations[gather].instead) > 0:
                        yield Verdict("activation-gather", *gather, cost)
            elif sent > instead and certain:
                yield Remark("tensor-parallel", *gathers[0], sent, instead)


def _experts_matrix(gather: Gather, own: Operand, role: Role, ragged: bool) -> tuple[int, ...]:
    """The sides of each matrix, if the gather joins a stack of them along the stack."""
    before, after = gather.shape[: gather.dim], gather.shape[gather.dim + 1 :]
    sides = tuple(sorted(before + after)[-2:])
    if len(sides) < 2 or sides[0] <= 2:
        return ()
    # Where every token meets every expert, the stack is only a part of what is contracted or free.
    is_part = (
        math.prod(before) == 1 and len(after) > 1 and own.extent(role) > gather.shape[gather.dim]
    )
    may_be_heads = not ragged and is_part and after[0] <= _MAX_HEAD
    may_be_heads &= own.extent(role) != gather.shape[gather.dim] * math.prod(after[-1:])
    return sides if role == "batch" or (is_part and not may_be_heads) else ()
