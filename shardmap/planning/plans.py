"""`plan`: the collectives and matmuls that `mlp`, `gemm` or `moe` will run."""

import dataclasses
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from ..comm import meshes
from ..fsdp_gemm import adapter_gemms
from ..kernels.activations import ActivationLike
from ..kernels.dispatch import describe
from ..kernels.hardware import chip_named
from ..ops.arguments import Shaped, reduced_axes
from ..ops.call import Arrays, prepare
from ..ops.gemm_arrays import GemmArrays
from ..ops.mlp_arrays import MlpArrays
from ..ops.moe_arrays import MoeArrays
from ..ops.moe_schedule import MoeSchedule, TransportChoice
from ..ops.options import Indivisible, MoeOptions, Options, Overlap, Save, Transport
from ..ops.overlap import Choice
from ..ops.recipes import Quant, QuantLike
from ..sharding.traffic import bytes_sent
from ..specs import AnySpecs, GemmSpecs, MlpSpecs, MoeSpecs, SpecError
from ..tables import format_bytes, format_table, printable
from .tracing import Phase, Trace, trace

# An MLP's collectives are listed in this order, and a GEMM's in that, wherever each is traced.
_MLP_ORDER = "hidden_mask wi wo bi dy x y dx dwi dwo dbi dbo".split()  # noqa: SIM905
_SUFFIXES = r",.*|_(max|scale|a|b)$"  # Scales and adapters go with their weight.
_GEMM_ORDER = {"forward": ["x", "w", "y"], "backward": ["dy", "w", "dx", "x", "dw", "dbias"]}
# For each kind of specs, its arrays, and their names among the arguments of `plan`.
_ARRAYS: dict[type, tuple[Any, tuple[str, ...]]] = {
    MlpSpecs: (MlpArrays, ("x", "wi", "wo", "bi", "bo", "hidden_mask", "lora")),
    GemmSpecs: (GemmArrays, ("x", "w", "bias", "lora")),
    MoeSpecs: (MoeArrays, ("x", "wi", "wo", "expert_ids", "expert_weights", "bi", "bo")),
}


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective.

    Attributes:
        phase: `"forward"` or `"backward"`.
        array: what travels, such as `"x"`, or `"dwi"` for the gradient of `wi`.
            `"dy, x"` is both, stacked on a ring. In 8 bits, `"wi_max"` is the maxima of `wi`, of
            which an all-reduce takes the largest, and `"wi_scale"` its scales.
        kind: `"all-gather"`, `"reduce-scatter"`, `"all-reduce"`, `"collective-permute"` or
            `"ragged-all-to-all"`, whose size is that under an even routing.
        axes: the mesh axes, from major to minor.
        dtype: the type in which it travels.
        shape: one device's operand, or None if `plan` was given no arrays.
        bytes: what one device sends on a ring, over all runs, or None likewise.
        runs: how often it runs: once for each chunk, for each of a `(gate, up)` pair, and for each
            step and direction of a ring.
    """

    phase: Phase
    array: str
    kind: str
    axes: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...] | None
    bytes: int | None
    runs: int = 1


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
    """

    phase: Phase
    array: str
    operation: str
    shape: tuple[int, ...]
    backend: str
    tiles: Any
    reason: str
    runs: int = 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """The collectives of one forward and backward pass. Prints as a table.

    `overlap` says, for the arrays that could travel on rings, whether they do and why. `products`
    is empty if `plan` was given no arrays. `transport` says how tokens reach experts, and why.
    """

    collectives: tuple[Collective, ...]
    overlap: tuple[Choice, ...] = ()
    products: tuple[Product, ...] = ()
    transport: TransportChoice | None = None

    @classmethod
    def of(cls, traced: Trace) -> "Plan":
        collectives, products, call = [], [], traced.call
        for phase in traced.events:
            by_array = traced.sent(phase)
            if not isinstance(traced.arrays, MoeArrays):
                order = _MLP_ORDER if isinstance(traced.arrays, MlpArrays) else _GEMM_ORDER[phase]
                by_array.sort(key=lambda sent: order.index(re.sub(_SUFFIXES, "", sent[0].array)))
            for sent, runs in by_array:
                total = runs * bytes_sent(
                    sent.kind, sent.operand_bytes, call.mesh_sizes.count(sent.axes)
                )
                collectives.append(Collective(phase, *sent[:5], total, runs))
            for (array, problem), runs in traced.multiplied(phase):
                named = problem.spec.operation, tuple(problem.sizes)
                products.append(
                    Product(phase, array, *named, *call.dispatcher.choose(problem), runs)
                )
        if isinstance(traced.schedule, MoeSchedule):
            return cls(tuple(collectives), (), _merged(products), traced.schedule.transport)
        choices = traced.schedule.choices if products else ()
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
        sections = (
            [self._products(), self._collectives()] if self.products else [self._collectives()]
        )
        choices = (printable(str(choice)) for choice in (*self.overlap, self.transport) if choice)
        return "\n".join(["\n\n".join(sections), *choices])

    def _products(self) -> str:
        table = [["pass", "array", "matmul", "M x K x N", "backend", "why"]]
        for p in self.products:
            runs_on = f"{p.backend} {describe(p.tiles)}".strip()
            shape = "x".join(map(str, p.shape))
            table.append([p.phase, p.array, _times(p.runs, p.operation), shape, runs_on, p.reason])
        return format_table(table)

    def _collectives(self) -> str:
        if not self.collectives:
            return "No collectives."
        table = [["pass", "array", "collective", "axes", "operand", "sent per device"]]
        for c in self:
            operand = c.dtype + ("" if c.shape is None else str(list(c.shape)))
            sent = "" if c.bytes is None else format_bytes(c.bytes)
            axes = ", ".join(map(str, c.axes))
            table.append([c.phase, c.array, _times(c.runs, c.kind), axes, operand, sent])
        if self.bytes is None:
            return format_table([row[:-1] for row in table])
        return format_table([*table, ["total", *[""] * 4, format_bytes(self.bytes)]], right=1)


def _times(runs: int, what: str) -> str:
    return what if runs == 1 else f"{runs} x {what}"


def _merged(products: list[Product]) -> tuple[Product, ...]:
    """A sum's first, middle and last terms differ only in ways that a plan does not show."""
    runs: dict[Product, int] = {}
    for product in products:
        one = dataclasses.replace(product, runs=1)
        runs[one] = runs.get(one, 0) + product.runs
    return tuple(dataclasses.replace(one, runs=count) for one, count in runs.items())


def plan(
    specs: AnySpecs,
    mesh: meshes.AnyMesh | Mapping[str, int] | None = None,
    x: Any = None,
    wi: Any = None,
    wo: Any = None,
    expert_ids: Any = None,
    expert_weights: Any = None,
    *,
    w: Any = None,
    bi: Any = None,
    bo: Any = None,
    bias: Any = None,
    hidden_mask: Any = None,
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
    weight_inputs: bool = False,
    with_stats: bool = False,
    quant: QuantLike = None,
    lora: Any = None,
    lora_scale: Any = 1.0,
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
    arguments = dict(locals())
    if not (kinds := [found for of, found in _ARRAYS.items() if isinstance(specs, of)]):
        raise SpecError(f"specs is {specs!r}. Pass a shardmap.MlpSpecs, GemmSpecs or MoeSpecs.")
    kind, names = kinds[0]
    if kind is GemmArrays:
        arguments |= {"w": wi if w is None else w, "wi": None}
    options = (MoeOptions if kind is MoeArrays else Options).among(arguments)
    unset = dict.fromkeys(name for _, each in _ARRAYS.values() for name in each) | vars(
        MoeOptions()
    )
    for name, default in unset.items():
        value = arguments[name]
        is_set = value is not None and (default is None or value != default)
        if is_set and name not in (*names, *vars(options)):
            raise TypeError(
                f"{name} is given, but specs is a {type(specs).__name__}. Leave it out."
            )
    mesh, given = abstract_mesh(mesh, chip), [arguments[name] for name in names]
    sized = any(value is not None for value in given)
    if not sized:
        options = options.resolved(jnp.bfloat16)
        unit = Quant.parse(quant).tile_size or 2
        given = _any_shapes(specs, 2 * unit * options.chunks * max(mesh.size, 1), contract)
    if kind is MoeArrays:
        given[3] = _stand_in(given[3], jnp.int32)
        given[4] = getattr(given[3], "shape", None) if given[4] is None else given[4]
    given = list(map(_stand_in, given))
    adapter = given.pop() if kind is GemmArrays else None
    arrays: Arrays = kind.parse(*given, *[contract] * (kind is GemmArrays))
    call = prepare(arrays, specs, mesh, options, activation)
    if sized:
        found = Plan.of(trace(call, arrays, () if lora is None else ("w", "wi", "wo")))
        return found if adapter is None else _with_adapter(found, call, arrays, adapter)
    # Made-up sizes say nothing of the time that anything takes.
    found = Plan.of(trace(dataclasses.replace(call, modelled=False), arrays))
    sizeless = tuple(dataclasses.replace(c, shape=None, bytes=None) for c in found)
    return dataclasses.replace(found, collectives=sizeless, products=())


def _with_adapter(base: Plan, call: Any, arrays: Any, adapter: Any) -> Plan:
    """A GEMM's adapter is two more GEMMs. What they send is named after their weights."""
    x, found = arrays.x, list(base)
    for name, (w, specs, how) in zip("ab", adapter_gemms(call, arrays, adapter, 1), strict=True):
        own = plan(specs, call.mesh, x, w, **how)
        found += [dataclasses.replace(c, array=f"{c.array} (lora {name})") for c in own]
        x = (*x.shape[: -arrays.contract], w.shape[-1]) if name == "a" else x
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


def _stand_in(value: Any, dtype: DTypeLike = jnp.bfloat16) -> Any:
    """A shape or anything that has one, as an array that takes no memory."""
    if isinstance(value, Mapping):
        return {name: _stand_in(each) for name, each in value.items()}
    if hasattr(value, "qvalue"):
        own = {name: _stand_in(getattr(value, name)) for name in ("qvalue", "scale")}
        rest = {
            name: getattr(value, name) for name in ("block", "zero_point") if hasattr(value, name)
        }
        return types.SimpleNamespace(**own, **rest)
    if isinstance(value, tuple | list):
        if not all(isinstance(size, int | np.integer) for size in value):
            return tuple(map(_stand_in, value))
        return Shaped(tuple(map(int, value)), jnp.dtype(dtype))
    if not hasattr(value, "shape"):
        return value
    return Shaped(tuple(value.shape), jnp.dtype(value.dtype), reduced_axes(value))


def _any_shapes(specs: AnySpecs, size: int, contract: int) -> list[Any]:
    """Of the ranks that the specs show. Every split divides `size`."""
    if isinstance(specs, MlpSpecs):
        wi = (size, 2, size) if len(specs.wi) > 2 else (size, size)
        return [(size,) * max(len(specs.x), len(specs.hidden), 2), wi, (size, size), *[None] * 4]
    if isinstance(specs, MoeSpecs):
        x, wo = (size,) * max(len(specs.x), 2), (size,) * 3
        return [
            x,
            (size, size, 2, size) if len(specs.wi) > 3 else wo,
            wo,
            (*x[:-1], 1),
            *[None] * 3,
        ]
    features = max(len(specs.w) - contract, 1)
    tokens = max(len(specs.x) - contract, len(specs.out) - features, 1)
    return [(size,) * (tokens + contract), (size,) * (contract + features), None, None]
