"""From specs, shapes and axis sizes to reshardings. No axis name is special.

docs/specs.md states the rules.
"""

import dataclasses

from ..specs import GemmSpecs, MlpSpecs, MoeSpecs, SpecError, make_spec
from .layouts import Axes, Layout, MeshSizes, Shape, flat, only, read_spec, without
from .resharding import Resharding, plan_resharding, plan_strided


@dataclasses.dataclass(frozen=True)
class OperandPlan:
    """How one array meets the matmuls.

    Attributes:
        stored: its layout outside.
        gather: from there to the matmuls' layout. For an output, its gradient goes this way.
        reduce: the way back, for an output or an argument's gradient, with its sum.
        summed: the axes along which devices have terms of that sum.
        deferred: those of them that `reduce` leaves to the caller.
        scale: the stored layout of its scales, if it comes in 8 bits.
    """

    stored: Layout
    gather: Resharding
    reduce: Resharding
    summed: Axes = ()
    deferred: Axes = ()
    scale: Layout = ()

    def deferring(self, axes: Axes) -> "OperandPlan":
        steps = plan_resharding(self.used, self.gather.source, without(self.summed, axes)).steps
        reduce = dataclasses.replace(self.reduce, steps=steps)
        return dataclasses.replace(self, reduce=reduce, deferred=axes)

    @property
    def used(self) -> Layout:
        """Its layout in the matmuls."""
        return self.reduce.source

    def as_weight(self, columns_from: int | None = None, row_major: bool = False) -> "OperandPlan":
        """With these fields of `Resharding` set, both ways."""
        gather, reduce = (
            dataclasses.replace(way, columns_from=columns_from, row_major=row_major)
            for way in (self.gather, self.reduce)
        )
        return dataclasses.replace(self, gather=gather, reduce=reduce)


@dataclasses.dataclass(frozen=True)
class LayerPlan:
    """A layer's parameters. `wi` and `bi` are planned for the gate alone."""

    wi: OperandPlan
    wo: OperandPlan
    bi: OperandPlan
    bo: OperandPlan
    wi_a: OperandPlan  # Adapters. Each is sharded as the side of the weight that it shares.
    wi_b: OperandPlan
    wo_a: OperandPlan
    wo_b: OperandPlan


@dataclasses.dataclass(frozen=True)
class MlpPlan(LayerPlan):
    x: OperandPlan  # The output's too. It is sent as `[T, D]`.
    hidden: Layout
    gathered: Layout  # The tensor axes on each token dimension of x.
    mask: Resharding


@dataclasses.dataclass(frozen=True)
class GemmPlan:
    x: OperandPlan
    w: OperandPlan
    out: OperandPlan
    bias: OperandPlan


def plan_mlp(
    specs: MlpSpecs,
    mesh: MeshSizes,
    x_shape: Shape,
    wi_shape: Shape,
    mask_shape: Shape | None = None,
) -> MlpPlan:
    """`wi_shape` has the rank of `specs.wi`, and `mask_shape` the rank of x."""
    x, wi, wo, hidden = _read_mlp(specs, mesh, x_shape, wi_shape)
    tokens, tensor = hidden[:-1], hidden[-1]
    wi = (wi[0], wi[-1])

    # Tokens do not mix, so their order is free. x is gathered as a matrix, one device's rows after
    # another's, which takes no transpose, and the scatter of the output puts them back.
    gathered = tuple(only(axes, tensor) for axes in x[:-1])
    x_as_matrix = (flat(tokens) + flat(gathered), x[-1])
    if wi[-1] == wo[0] and set(tensor) <= set(wo[0]):
        columns = wo[0]  # Strided alike in both weights, which is all that the hidden needs.
        f = only(columns, tensor)
        f_of_wi = f_of_wo = f + without(columns, tensor)
    else:
        columns = f = tensor
        f_of_wi, f_of_wo = wi[-1], wo[0]

    # A dimension that the mask broadcasts over is not sharded.
    mask_sizes = mask_shape or (1,) * len(x)
    mask = tuple(() if size == 1 else axes for axes, size in zip(hidden, mask_sizes, strict=True))
    return MlpPlan(
        x=plan_operand(x, (flat(tokens), ()), tensor, x_as_matrix),
        wi=plan_operand(wi, ((), f), flat(tokens), (wi[0], f_of_wi)),
        wo=plan_operand(wo, (f, ()), flat(tokens), (f_of_wo, wo[1])),
        bi=plan_operand(wi[1:], (f,), flat(tokens), (f_of_wi,)),
        bo=plan_operand(x[-1:], x[-1:], flat(x[:-1])),
        wi_a=plan_operand((wi[0], ()), ((), ()), flat(tokens) + tensor),
        wi_b=plan_operand(((), wi[1]), ((), f), flat(tokens), ((), f_of_wi)),
        wo_a=plan_operand((wo[0], ()), (f, ()), flat(tokens), (f_of_wo, ())),
        wo_b=plan_operand(((), wo[1]), ((), ()), flat(tokens) + tensor),
        hidden=hidden,
        gathered=gathered,
        mask=plan_strided(mask, (*x[:-1], columns)),
    )


def plan_gemm(
    specs: GemmSpecs, mesh: MeshSizes, x_shape: Shape, w_shape: Shape, contract: int
) -> GemmPlan:
    faults: list[str] = []
    out_shape = x_shape[:-contract] + w_shape[contract:]
    layouts = [
        read_spec("x", specs.x, x_shape, mesh, faults),
        read_spec("w", specs.w, w_shape, mesh, faults),
        read_spec("out", specs.out, out_shape, mesh, faults),
    ]
    if faults:
        raise SpecError(faults[0], GemmSpecs(*map(make_spec, layouts)))
    x, w, out = map(mesh.without_ones, layouts)

    first_feature = len(x) - contract
    k = tuple(only(of_x, of_w) for of_x, of_w in zip(x[first_feature:], w, strict=False))
    n = tuple(without(axes, flat(k)) for axes in out[first_feature:])
    tokens = tuple(without(axes, flat(n)) for axes in x[:first_feature])
    return GemmPlan(
        x=plan_operand(x, tokens + k, flat(n)),
        w=plan_operand(w, k + n, flat(tokens)).as_weight(contract),
        out=plan_operand(out, tokens + n, flat(k)),
        bias=plan_operand(out[first_feature:], out[first_feature:], flat(out[:first_feature])),
    )


def plan_operand(
    stored: Layout, used: Layout, summed: Axes, as_if: Layout | None = None
) -> OperandPlan:
    start = stored if as_if is None else as_if
    ways = plan_resharding(start, used), plan_resharding(used, start, summed)
    return OperandPlan(stored, *ways, summed)


def read_layer(
    specs: MlpSpecs | MoeSpecs, mesh: MeshSizes, x_shape: Shape, wi_shape: Shape, faults: list[str]
) -> tuple[Layout, Layout, Layout, Layout]:
    """The layouts of x, wi, wo and hidden, by the rules that dense layers and experts share.

    Each fault goes into `faults` and is mended, so that the error can show good specs.
    """
    experts = wi_shape[:1] if isinstance(specs, MoeSpecs) else ()
    d, *gate_up, f = wi_shape[len(experts) :]
    # The gate/up axis has its own error below, so its size is not checked here.
    unchecked = [None] * len(gate_up)
    x = read_spec("x", specs.x, x_shape, mesh, faults)
    wi = read_spec("wi", specs.wi, (*experts, d, *unchecked, f), mesh, faults)
    wo = read_spec("wo", specs.wo, (*experts, f, d), mesh, faults)
    hidden = read_spec("hidden", specs.hidden, (*(experts or x_shape[:-1]), f), mesh, faults)
    x, wi, wo, hidden = map(mesh.without_ones, (x, wi, wo, hidden))
    tensor = hidden[-1]

    if gate_up and wi[-2]:
        form = "[E, D, 2, F]" if experts else "[D, 2, F]"
        faults.append(
            f"specs.wi={specs.wi} shards the gate/up axis of wi, which is {form}, over "
            f"{wi[-2]}. Each device needs both: leave that entry None, and shard F."
        )
        wi = (*wi[:-2], (), wi[-1] or without(tensor, flat(wi[:-2])))
    if on_d := without(x[-1], tensor):
        faults.append(
            f"specs.x={specs.x} shards D over {on_d}, but specs.hidden={specs.hidden} does not "
            "shard F over it. Only the tensor axes, those on the hidden's F, may shard D."
        )
    return (*x[:-1], only(x[-1], tensor)), wi, wo, hidden


def _read_mlp(specs: MlpSpecs, mesh: MeshSizes, x_shape: Shape, wi_shape: Shape) -> list[Layout]:
    """The four layouts, or a `SpecError` with the nearest specs that would work."""
    faults: list[str] = []
    x, wi, wo, hidden = read_layer(specs, mesh, x_shape, wi_shape, faults)
    tensor = hidden[-1]
    tokens = tuple(without(axes, tensor) for axes in x[:-1])
    if tokens != hidden[:-1]:
        faults.append(
            f"specs.hidden={specs.hidden} shards the tokens as {make_spec(hidden[:-1])}, but "
            f"specs.x={specs.x}, less the tensor axes {tensor}, shards them as "
            f"{make_spec(tokens)}. Going from one to the other would take an all-to-all. Shard "
            f"them alike, and put the tensor axes on F, which is entry {len(x) - 1} of hidden."
        )
        hidden = (*tokens, tensor)
    for name, spec, d_axes in (("wi", specs.wi, wi[0]), ("wo", specs.wo, wo[1])):
        if clash := only(d_axes, tensor):
            faults.append(
                f"specs.{name}={spec} shards D over {clash}, which specs.hidden={specs.hidden} "
                f"uses for F. Put it on the F of {name}, or leave it out."
            )
    wi, wo = (without(wi[0], tensor), *wi[1:]), (wo[0], without(wo[1], tensor))

    if faults:
        raise SpecError(faults[0], MlpSpecs(*map(make_spec, (x, wi, wo, hidden))))
    return [x, wi, wo, hidden]
