"""From a mixture of experts' specs to reshardings. docs/specs.md states the rules."""

import dataclasses

from ..specs import MoeSpecs, SpecError, make_spec
from .layouts import Axes, Layout, MeshSizes, Shape, flat, only, without
from .planner import LayerPlan, OperandPlan, plan_operand, read_layer


@dataclasses.dataclass(frozen=True)
class TokenPlan:
    """How tokens reach their experts under one transport. They are sent as rows of a matrix.

    Attributes:
        x: gathered over every expert and tensor axis that shards it, but for `exchanged`.
        choices: likewise, for the experts' ids and weights.
        exchanged: the expert axes over which each token is sent to its experts' devices alone.
    """

    x: OperandPlan
    choices: OperandPlan
    exchanged: Axes


@dataclasses.dataclass(frozen=True)
class MoePlan(LayerPlan):
    gather: TokenPlan
    exchange: TokenPlan
    stats: OperandPlan  # `[2, E]`.
    expert: Axes
    tensor: Axes
    replicas: Axes  # The axes that shard only the tokens.
    senders: Axes  # The others that shard them. Their tokens share one copy of the experts.

    @property
    def tokens(self) -> Axes:
        return self.replicas + self.senders

    @property
    def x(self) -> OperandPlan:
        return self.gather.x

    @property
    def axes(self) -> Axes:
        """All those along which devices have different work."""
        return self.replicas + self.expert + self.tensor


def plan_moe(specs: MoeSpecs, mesh: MeshSizes, x_shape: Shape, wi_shape: Shape) -> MoePlan:
    x, wi, wo, (expert, tensor) = _read(specs, mesh, x_shape, wi_shape)
    wi, tokens = (wi[0], wi[1], wi[-1]), flat(x[:-1])
    replicas, spread = without(tokens, expert + tensor), only(only(mesh.names, expert), tokens)
    senders = spread + only(tokens, tensor)
    rows = replicas + senders

    def transport(exchanged: Axes) -> TokenPlan:
        used, summed = (replicas + exchanged, ()), without(expert + tensor, exchanged)
        return TokenPlan(
            plan_operand(x, used, summed, (rows, x[-1])),
            plan_operand((*x[:-1], ()), used, summed, (rows, ())),
            exchanged,
        )

    return MoePlan(
        gather=transport(()),
        exchange=transport(spread),
        wi=plan_operand(wi, (expert, (), tensor), replicas).as_weight(row_major=True),
        wo=plan_operand(wo, (expert, tensor, ()), replicas).as_weight(row_major=True),
        bi=plan_operand((wi[0], wi[2]), (expert, tensor), replicas),
        # It is added where the tokens are, which may be for any expert.
        bo=plan_operand((wo[0], ()), ((), ()), replicas + expert + tensor),
        wi_a=plan_operand((wi[0], wi[1], ()), (expert, (), ()), replicas + tensor),
        wi_b=plan_operand((wi[0], (), wi[2]), (expert, (), tensor), replicas),
        wo_a=plan_operand((wo[0], wo[1], ()), (expert, tensor, ()), replicas),
        wo_b=plan_operand((wo[0], (), wo[2]), (expert, (), ()), replicas + tensor),
        stats=plan_operand(((), ()), ((), ()), rows),
        expert=expert,
        tensor=tensor,
        replicas=replicas,
        senders=senders,
    )


def _read(specs: MoeSpecs, mesh: MeshSizes, x_shape: Shape, wi_shape: Shape) -> list[Layout]:
    """The four layouts, or a `SpecError` with the nearest specs that would work."""
    faults: list[str] = []
    x, wi, wo, hidden = read_layer(specs, mesh, x_shape, wi_shape, faults)
    expert, tensor = hidden

    def in_place(name: str, layout: Layout, dims: str) -> Layout:
        """With no expert or tensor axis on another dimension than its own."""
        mended = []
        for dim, axes in zip(dims, layout, strict=True):
            for own, proper in ((expert, "E"), (tensor, "F")):
                if dim != proper and (clash := only(axes, own)):
                    faults.append(
                        f"specs.{name}={getattr(specs, name)} shards {dim} over {clash}, which "
                        f"specs.hidden={specs.hidden} uses for {proper}, so every device would "
                        f"fetch weights that it does not use. Put it on the {proper} of {name}."
                    )
                    axes = without(axes, own)
            mended.append(axes)
        return tuple(mended)

    wi, wo = in_place("wi", wi, "ED2F" if len(wi) == 4 else "EDF"), in_place("wo", wo, "EFD")
    if faults:
        raise SpecError(faults[0], MoeSpecs(*map(make_spec, (x, wi, wo, hidden))))
    return [x, wi, wo, hidden]
