"""`plan`: the collectives that `mlp` or `gemm` will run, as data and as a table."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..chips import chip_named
from ..comm import meshes
from ..ops.arguments import Overlap, Save, Shaped, Types, check_overlap, check_save, parse_chunks
from ..ops.gemm_arrays import GemmArrays
from ..ops.gemm_schedule import GemmJob
from ..ops.mlp_arrays import MlpArrays
from ..ops.mlp_schedule import MlpJob
from ..ops.overlap import Choice, Setting
from ..ops.tally import Collective, Tally
from ..sharding.layouts import MeshSizes
from ..sharding.planner import plan_gemm
from ..specs import GemmSpecs, MlpSpecs, SpecError
from ..tables import format_bytes, format_table, printable


@dataclasses.dataclass(frozen=True)
class Plan:
    """The collectives of one forward and backward pass. Prints as a table.

    `overlap` says, for the arrays that could travel on rings, whether they do and why.
    """

    collectives: tuple[Collective, ...]
    overlap: tuple[Choice, ...] = ()

    @classmethod
    def of(cls, tallies: list[Tally], choices: list[Choice]) -> "Plan":
        return cls(tuple(c for tally in tallies for c in tally.collectives), tuple(choices))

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
        if not self.collectives:
            return "No collectives."
        table = [["pass", "array", "collective", "axes", "operand", "sent per device"]]
        for c in self:
            operand = c.dtype + ("" if c.shape is None else str(list(c.shape)))
            sent = "" if c.bytes is None else format_bytes(c.bytes)
            kind = c.kind if c.runs == 1 else f"{c.runs} x {c.kind}"
            table.append([c.phase, c.array, kind, ", ".join(map(str, c.axes)), operand, sent])
        if self.bytes is None:
            text = format_table([row[:-1] for row in table])
        else:
            text = format_table([*table, ["total", *[""] * 4, format_bytes(self.bytes)]], right=1)
        return "\n".join([text, *(printable(str(choice)) for choice in self.overlap)])


def plan(
    specs: MlpSpecs | GemmSpecs,
    mesh: meshes.AnyMesh | Mapping[str, int] | None = None,
    x: Any = None,
    wi: Any = None,
    wo: Any = None,
    *,
    w: Any = None,
    bi: Any = None,
    bo: Any = None,
    bias: Any = None,
    hidden_mask: Any = None,
    contract: int = 1,
    dtype: DTypeLike | None = None,
    reduce_dtype: DTypeLike | None = None,
    overlap: Overlap = "auto",
    save: Save = "preact",
    chunks: int = 1,
    chip: str | None = None,
) -> Plan:
    """The collectives that `mlp` or `gemm` runs under `specs`. Needs no devices.

    Pass the arrays as to that function: `plan(specs, mesh, x, wi, wo)` or
    `plan(specs, mesh, x, w)`. Each may be a `jax.ShapeDtypeStruct` or a bare shape, which counts
    as bfloat16. With no arrays, the ranks are read from the specs and no sizes are given.

    `mesh` may also be a mapping from axis names to sizes. `chip`, such as `"h100"` or `"v5p"`,
    stands in for the mesh's devices in the choice of rings. The rest is as for `mlp` and `gemm`.
    """
    if not isinstance(specs, MlpSpecs | GemmSpecs):
        raise SpecError(f"specs is {specs!r}. Pass a shardmap.MlpSpecs or shardmap.GemmSpecs.")
    check_overlap(overlap)
    check_save(save)
    chunks = parse_chunks(chunks)
    if isinstance(mesh, Mapping):
        sizes, device = MeshSizes(tuple(mesh.items())), None
    else:
        mesh = meshes.find_mesh(mesh)
        meshes.resolve_specs(specs, type(specs), mesh, ())
        sizes, device = meshes.sizes_of(mesh), None if mesh.empty else meshes.device_of(mesh)
    is_mlp = isinstance(specs, MlpSpecs)
    foreign = (
        {"w": w, "bias": bias}
        if is_mlp
        else {"wo": wo, "bi": bi, "bo": bo, "hidden_mask": hidden_mask}
    )
    for name, value in foreign.items():
        if value is not None:
            raise TypeError(
                f"{name} is given, but specs is a {type(specs).__name__}. Leave it out."
            )

    given = (x, wi, wo, bi, bo, hidden_mask) if is_mlp else (x, wi if w is None else w, bias)
    sized = any(value is not None for value in given)
    arrays = list(map(_stand_in, given)) if sized else _any_arrays(specs, sizes, contract, chunks)
    x_type = getattr(arrays[0], "dtype", jnp.bfloat16)
    types = Types.parse(jax.dtypes.canonicalize_dtype(x_type), dtype, reduce_dtype)
    if chip is None:
        setting = Setting.on(device, sizes, overlap, ())
    else:
        setting = Setting.on_chip(chip_named(chip), sizes, overlap)
    if not sized:
        setting = dataclasses.replace(setting, chip=None)

    if isinstance(specs, MlpSpecs):
        mlp_arrays = MlpArrays.parse(*arrays)
        mlp = MlpJob(mlp_arrays.plan(specs, sizes), mlp_arrays, types, setting)
        mlp_schedule, choices = mlp.schedule(save, chunks)
        found = Plan.of(mlp.tally(mlp_schedule), choices)
    else:
        gemm_arrays = GemmArrays.parse(arrays[0], arrays[1], arrays[2], contract)
        moves = plan_gemm(specs, sizes, gemm_arrays.x.shape, gemm_arrays.w.shape, contract)
        gemm = GemmJob(moves, gemm_arrays, contract, types, setting)
        gemm_schedule, choices = gemm.schedule(chunks)
        found = Plan.of(gemm.tally(gemm_schedule), choices)
    if 0 in arrays[0].shape:
        return Plan(())
    if sized:
        return found
    return Plan(tuple(dataclasses.replace(c, shape=None, bytes=None) for c in found), found.overlap)


def _stand_in(value: Any) -> Any:
    """A shape or anything that has one, as an array that takes no memory."""
    if isinstance(value, tuple | list):
        if not all(isinstance(size, int | np.integer) for size in value):
            return tuple(map(_stand_in, value))
        return Shaped(tuple(map(int, value)), jnp.dtype(jnp.bfloat16))
    return Shaped(tuple(value.shape), jnp.dtype(value.dtype)) if hasattr(value, "shape") else value


def _any_arrays(
    specs: MlpSpecs | GemmSpecs, mesh: MeshSizes, contract: int, chunks: int
) -> list[Any]:
    """Of the ranks that the specs show, and of sizes that every split divides."""
    size = 4 * chunks * math.prod(size for _, size in mesh.sizes)
    shapes: list[tuple[int, ...] | None]
    if isinstance(specs, MlpSpecs):
        wi = (size, 2, size) if len(specs.wi) > 2 else (size, size)
        shapes = [(size,) * max(len(specs.x), len(specs.hidden), 2), wi, (size, size), *[None] * 3]
    else:
        features = max(len(specs.w) - contract, 1)
        tokens = max(len(specs.x) - contract, len(specs.out) - features, 1)
        shapes = [(size,) * (tokens + contract), (size,) * (contract + features), None]
    return list(map(_stand_in, shapes))
