"""`plan`: the collectives and matmuls that `mlp`, `gemm` or `moe` will run."""

import dataclasses
import types
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from ..arguments.checks import Shaped, reduced_axes
from ..arguments.gemm import GemmArrays
from ..arguments.mlp import MlpArrays
from ..arguments.moe import MoeArrays
from ..arguments.options import Indivisible, MoeOptions, Options, Overlap, Save, Transport
from ..call import Arrays, GemmCall, prepare
from ..comm import meshes
from ..comm.recording import Level
from ..fsdp_gemm import adapter_gemms
from ..kernels.activations import ActivationLike
from ..kernels.dispatch import Basis, describe
from ..kernels.hardware import chip_named
from ..kernels.tiles import Tiles
from ..quant.recipes import Quant, QuantLike
from ..schedule.experts import MoeSchedule, PieceChoice
from ..schedule.overlap import Choice
from ..schedule.transports import TransportChoice, ragged_is_gathered
from ..schedule.trips import Phase
from ..sharding.traffic import bytes_sent
from ..specs import AnySpecs, GemmSpecs, MlpSpecs, MoeSpecs, SpecError
from ..tables import format_bytes, format_table, printable
from .tracing import Trace, trace

# The arguments of `plan` that are arrays, for each kind of specs.
_ARRAYS: dict[type, tuple[str, ...]] = {
    MlpSpecs: ("x", "wi", "wo", "bi", "bo", "hidden_mask", "lora"),
    GemmSpecs: ("x", "w", "bias", "lora"),
    MoeSpecs: ("x", "wi", "wo", "bi", "bo", "expert_ids", "expert_weights", "lora"),
}
_STATIC_RULE = (
    "The static rule timed nothing. On a device, auto checks each kernel before it uses it."
)


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective.

    Attributes:
        phase: `"forward"` or `"backward"`.
        array: what is sent, such as `"x"`, or `"dwi"` for the gradient of `wi`.
            `"dy, x"` is both, stacked on a ring. In 8 bits, `"weight_scales"` is the trained
            weights' scales, and `"wi_scale"` those of a stored `wi`.
        kind: `"all-gather"`, `"reduce-scatter"`, `"all-reduce"`, `"collective-permute"`,
            `"all-to-all"` or `"ragged-all-to-all"`, whose size is that under an even routing.
            Across GPU nodes XLA runs that one as an all-gather, and it is listed so.
        axes: the mesh axes, from major to minor.
        dtype: the type in which it is sent.
        shape: one device's operand, or None if `plan` was given no arrays.
        bytes: what one device sends on a ring, over all runs, or None likewise.
        runs: how often it runs: once for each chunk, for each of a `(gate, up)` pair, and for each
            step and direction of a ring.
        level: `"between nodes"` or `"inside a node"`, if it is among only those of the devices.
    """

    phase: Phase
    array: str
    kind: str
    axes: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...] | None
    bytes: int | None
    runs: int = 1
    level: Level | None = None


@dataclasses.dataclass(frozen=True)
class Product:
    """One local matmul, and what runs it.

    Attributes:
        phase: `"forward"` or `"backward"`.
        array: what it makes, such as `"hidden"` or `"dwi"`.
        operation: its name in a tuning file.
        shape: its M, K and N.
        backend: such as `"xla"` or `"pallas_gpu"`.
        tiles: the kernel's, as a frozen dataclass, or None for XLA.
        reason: why that backend, or why `"auto"` passed a kernel over.
        runs: how often it runs.
        basis: where the choice comes from. `"checked"` is `auto`'s check on a device, `"tuned"`
            is `shardmap tune`, `"static rule"` is a guess that a device's check will replace, and
            `"fixed"` means that there was nothing to choose.
    """

    phase: Phase
    array: str
    operation: str
    shape: tuple[int, ...]
    backend: str
    tiles: Tiles | None
    reason: str
    runs: int = 1
    basis: Basis = "fixed"


@dataclasses.dataclass(frozen=True)
class Plan:
    """The collectives of one forward and backward pass. Prints as a table.

    `overlap` says, for the arrays that could be sent on rings, whether they do and why. `products`
    is empty if `plan` was given no arrays. `transport` and `pieces` say how tokens reach experts,
    and why. Rounds after the first are not listed.
    """

    collectives: tuple[Collective, ...]
    overlap: tuple[Choice, ...] = ()
    products: tuple[Product, ...] = ()
    transport: TransportChoice | None = None
    pieces: PieceChoice | None = None

    @classmethod
    def of(cls, traced: Trace) -> "Plan":
        collectives, products, call = [], [], traced.call
        for phase in traced.events:
            for sent, runs in traced.sent(phase):
                if sent.kind == "ragged-all-to-all" and ragged_is_gathered(call):
                    sent = sent._replace(kind="all-gather")
                devices = sent.peers or call.mesh_sizes.count(sent.axes)
                total = runs * bytes_sent(sent.kind, sent.operand_bytes, devices)
                collectives.append(Collective(phase, *sent[:5], total, runs, sent.level))
            for (array, problem), runs in traced.multiplied(phase):
                m, k, n = problem.sizes
                named = problem.spec.operation, (m, k * len(problem.terms), n)
                backend, tiles, reason, basis = call.dispatcher.choose(problem)
                products.append(Product(phase, array, *named, backend, tiles, reason, runs, basis))
        if isinstance(schedule := traced.schedule, MoeSchedule):
            how = schedule.transport, schedule.piece_choice
            return cls(tuple(collectives), (), _merged(products), *how)
        choices = schedule.choices if products else ()
        return cls(tuple(collectives), choices, _merged(products))

    def __iter__(self) -> Iterator[Collective]:
        return iter(self.collectives)

    @property
    def forward(self) -> tuple[Collective, ...]:
        return tuple(c for c in self if c.phase == "forward")

    @property
    def backward(self) -> tuple[Collective, ...]:
        return tuple(c for c in self if c.phase == "backward")

    @property
    def bytes(self) -> int | None:
        """What one device sends in both passes, or None if `plan` was given no arrays."""
        sizes = [c.bytes for c in self if c.bytes is not None]
        return sum(sizes) if len(sizes) == len(self.collectives) else None

    def __str__(self) -> str:
        sections = [self._products()] if self.products else []
        sections.append(self._collectives())
        made = *self.overlap, self.pieces, self.transport
        choices = (printable(str(choice)) for choice in made if choice)
        return "\n".join(["\n\n".join(sections), *choices])

    def _products(self) -> str:
        table = [["pass", "array", "matmul", "M x K x N", "backend", "why"]]
        for p in self.products:
            runs_on = f"{p.backend} {describe(p.tiles)}".strip()
            shape = "x".join(map(str, p.shape))
            why = p.reason if p.basis in ("fixed", "tuned") else f"{p.basis}: {p.reason}"
            table.append([p.phase, p.array, _times(p.runs, p.operation), shape, runs_on, why])
        is_a_guess = any(p.basis == "static rule" for p in self.products)
        return format_table(table) + (f"\n{_STATIC_RULE}" if is_a_guess else "")

    def _collectives(self) -> str:
        if not self.collectives:
            return "No collectives."
        table = [["pass", "array", "collective", "axes", "operand", "sent per device"]]
        for c in self:
            operand = c.dtype + ("" if c.shape is None else str(list(c.shape)))
            sent = "" if c.bytes is None else format_bytes(c.bytes)
            axes = ", ".join(map(str, c.axes)) + (f" ({c.level})" if c.level else "")
            table.append([c.phase, c.array, _times(c.runs, c.kind), axes, operand, sent])
        if self.bytes is None:
            return format_table([row[:-1] for row in table])
        return format_table([*table, ["total", *[""] * 4, format_bytes(self.bytes)]], right=1)


def _times(runs: int, what: str) -> str:
    return what if runs == 1 else f"{runs} x {what}"


def _merged(products: list[Product]) -> tuple[Product, ...]:
    """A sum's first, middle and last terms differ only in ways that a plan does not show."""
    runs: Counter[Product] = Counter()
    for product in products:
        runs[dataclasses.replace(product, runs=1)] += product.runs
    return tuple(dataclasses.replace(one, runs=count) for one, count in runs.items())


def plan(
    specs: AnySpecs,
    mesh: meshes.AnyMesh | Mapping[str, int] | None = None,
    x: object = None,
    wi: object = None,
    wo: object = None,
    expert_ids: object = None,
    expert_weights: object = None,
    *,
    w: object = None,
    bi: object = None,
    bo: object = None,
    bias: object = None,
    hidden_mask: object = None,
    activation: ActivationLike = "silu",
    contract: int = 1,
    dtype: DTypeLike | None = None,
    reduce_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    backend: str = "auto",
    interpret: bool = False,
    overlap: Overlap = "auto",
    save: Save = "preact",
    chunks: int = 1,
    chip: str | None = None,
    transport: Transport = "auto",
    capacity_factor: float | None = None,
    buffer_factor: float | None = None,
    node_size: int | None = None,
    weight_inputs: bool = False,
    with_stats: bool = False,
    quant: QuantLike = None,
    lora: object = None,
    lora_scale: object = 1.0,
    indivisible: Indivisible = "error",
) -> Plan:
    """The collectives and matmuls that `mlp`, `gemm` or `moe` runs under `specs`. Needs no devices.

    Pass the arrays as to that function: `plan(specs, mesh, x, wi, wo)`, `plan(specs, mesh, x, w)`
    or `plan(specs, mesh, x, wi, wo, expert_ids)`. Each may be a `jax.ShapeDtypeStruct` or a bare
    shape, which counts as bfloat16, or for ids as int32. With no arrays, the ranks are read from
    the specs and no sizes are given.

    `mesh` may also be a mapping from axis names to sizes. `chip`, such as `"h100"` or `"v5p"`,
    stands in for the mesh's devices in the choice of rings, transports and backends. The rest is as
    for those functions. With `lora`, the weights count as frozen.
    """
    if not isinstance(specs, MlpSpecs | GemmSpecs | MoeSpecs):
        raise SpecError(f"specs is {specs!r}. Pass a shardmap.MlpSpecs, GemmSpecs or MoeSpecs.")
    if isinstance(specs, GemmSpecs) and w is None:
        w, wi = wi, None
    given = {"x": x, "wi": wi, "wo": wo, "w": w, "bi": bi, "bo": bo, "bias": bias}
    given |= {"expert_ids": expert_ids, "expert_weights": expert_weights}
    given |= {"hidden_mask": hidden_mask, "lora": lora}
    given = {name: value for name, value in given.items() if value is not None}
    options = MoeOptions(
        dtype=dtype,
        reduce_dtype=reduce_dtype,
        precision=precision,
        backend=backend,
        interpret=interpret,
        overlap=overlap,
        save=save,
        chunks=chunks,
        quant=quant,
        indivisible=indivisible,
        transport=transport,
        capacity_factor=capacity_factor,
        buffer_factor=buffer_factor,
        node_size=node_size,
        weight_inputs=weight_inputs,
        with_stats=with_stats,
    )
    _refuse_others(specs, given, options)
    mesh = abstract_mesh(mesh, chip)
    if given:
        arrays = _parse(specs, given, contract)
        call = prepare(arrays, specs, mesh, options, activation)
        found = Plan.of(trace(call, arrays, () if lora is None else ("w", "wi", "wo")))
        if isinstance(arrays, GemmArrays) and lora is not None:
            return _with_adapter(found, call, arrays, _stand_in(lora))
        return found

    options = options.resolved(jnp.bfloat16)
    size = 2 * (Quant.parse(quant).tile_size or 2) * options.chunks * max(mesh.size, 1)
    arrays = _parse(specs, _any_shapes(specs, size, contract), contract)
    call = prepare(arrays, specs, mesh, options, activation)
    # Made-up sizes say nothing of the time that anything takes.
    found = Plan.of(trace(dataclasses.replace(call, modelled=False), arrays))
    sizeless = tuple(dataclasses.replace(c, shape=None, bytes=None) for c in found)
    return dataclasses.replace(found, collectives=sizeless, products=(), pieces=None)


def _refuse_others(specs: AnySpecs, given: Iterable[str], options: MoeOptions) -> None:
    """Raises for an argument that belongs to another kind of layer."""
    others = [name for name in given if name not in _ARRAYS[type(specs)]]
    if not isinstance(specs, MoeSpecs):
        for_experts = (name for name in vars(options) if not hasattr(Options, name))
        others += [n for n in for_experts if getattr(options, n) != getattr(MoeOptions, n)]
    if others:
        raise TypeError(
            f"{others[0]} is given, but specs is a {type(specs).__name__}. Leave it out."
        )


def _parse(specs: AnySpecs, given: Mapping[str, object], contract: int) -> Arrays:
    array = {name: _stand_in(given.get(name)) for name in _ARRAYS[type(specs)]}
    if isinstance(specs, GemmSpecs):
        return GemmArrays.parse(array["x"], array["w"], array["bias"], contract)
    x, wi, wo, bi, bo = (array[name] for name in ("x", "wi", "wo", "bi", "bo"))
    if isinstance(specs, MlpSpecs):
        return MlpArrays.parse(x, wi, wo, bi, bo, array["hidden_mask"], array["lora"])
    ids = _stand_in(given.get("expert_ids"), jnp.int32)
    weights = array["expert_weights"] or _stand_in(getattr(ids, "shape", None))
    return MoeArrays.parse(x, wi, wo, ids, weights, bi, bo, array["lora"])


def _with_adapter(base: Plan, call: GemmCall, arrays: GemmArrays, adapter: object) -> Plan:
    """A GEMM's adapter is two more GEMMs. What they send is named after their weights."""
    x, found = Shaped(arrays.x.shape, arrays.x.dtype), list(base)
    for name, (w, specs, how) in zip("ab", adapter_gemms(call, arrays, adapter, 1), strict=True):
        own = plan(specs, call.mesh, x, w, **how)
        found += [dataclasses.replace(c, array=f"{c.array} (lora {name})") for c in own]
        x = Shaped((*arrays.x.shape[: -arrays.contract], w.shape[-1]), jnp.dtype(jnp.bfloat16))
    in_order = sorted(found, key=lambda c: c.phase != "forward")
    return dataclasses.replace(base, collectives=tuple(in_order))


def abstract_mesh(
    mesh: meshes.AnyMesh | Mapping[str, int] | None, chip: str | None
) -> AbstractMesh:
    if isinstance(mesh, Mapping):
        found = AbstractMesh(tuple(mesh.values()), tuple(mesh))
    else:
        found = meshes.find_mesh(mesh).abstract_mesh
    if chip is None:
        return found
    device = chip_named(chip).device.abstract
    return AbstractMesh(
        found.axis_sizes, found.axis_names, found.axis_types, abstract_device=device
    )


def _stand_in(value: object, dtype: DTypeLike = jnp.bfloat16) -> object:
    """A shape or anything that has one, as an array that takes no memory."""
    if isinstance(value, Mapping):
        return {name: _stand_in(each) for name, each in value.items()}
    if hasattr(value, "qvalue"):
        own = {n: _stand_in(getattr(value, n, None)) for n in ("qvalue", "scale", "tensor_scale")}
        rest = {n: getattr(value, n) for n in ("block", "zero_point") if hasattr(value, n)}
        return types.SimpleNamespace(**own, **rest)
    if isinstance(value, tuple | list):
        if not all(isinstance(size, int | np.integer) for size in value):
            return tuple(map(_stand_in, value))
        return Shaped(tuple(map(int, value)), jnp.dtype(dtype))
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return value
    return Shaped(tuple(value.shape), jnp.dtype(value.dtype), reduced_axes(value))


def _any_shapes(specs: AnySpecs, size: int, contract: int) -> dict[str, tuple[int, ...]]:
    """Of the ranks that the specs show. Every number of shards divides `size`."""
    if isinstance(specs, MlpSpecs):
        x = (size,) * max(len(specs.x), len(specs.hidden), 2)
        gate_up = (2,) if len(specs.wi) > 2 else ()
        return {"x": x, "wi": (size, *gate_up, size), "wo": (size, size)}
    if isinstance(specs, MoeSpecs):
        x, wo = (size,) * max(len(specs.x), 2), (size,) * 3
        wi = (size, size, 2, size) if len(specs.wi) > 3 else wo
        return {"x": x, "wi": wi, "wo": wo, "expert_ids": (*x[:-1], 1)}
    features = max(len(specs.w) - contract, 1)
    tokens = max(len(specs.x) - contract, len(specs.out) - features, 1)
    return {"x": (size,) * (tokens + contract), "w": (size,) * (contract + features)}
