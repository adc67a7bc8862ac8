"""The grouped matmul alone: `grouped_gemm`, and its two passes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .comm import meshes
from .kernels import epilogues
from .kernels.dispatch import Dispatcher
from .kernels.groups import Groups, padded_rows
from .ops.arguments import as_float_array, as_integer_array, expect_shape, expect_widths
from .ops.call import dispatcher_for
from .ops.options import Options
from .ops.token_routing import take
from .specs import SpecError


def grouped_gemm(
    x: ArrayLike,
    w: ArrayLike,
    group_sizes: ArrayLike,
    *,
    mesh: meshes.AnyMesh | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    backend: str = "auto",
    interpret: bool = False,
) -> Array:
    """Multiplies each group of consecutive rows by its own matrix, as `jax.lax.ragged_dot` does.

    Nothing is split or sent. For sharded arrays, call it inside your own `shard_map`, or use `moe`.

    Args:
        x: `[M, K]`.
        w: `[G, K, N]`.
        group_sizes: `[G]` integers, which may be traced. A negative one counts as 0, and rows
            past M are left out.
        mesh: as for `mlp`.
        dtype: as for `mlp`.
        precision: as for `mlp`.
        backend: as for `mlp`.
        interpret: as for `mlp`.

    Returns:
        `[M, N]`, with zeros past the last group.
    """
    x, w = as_float_array("x", x), as_float_array("w", w)
    sizes = as_integer_array("group_sizes", group_sizes, "how many rows each group has")
    if (x.ndim, w.ndim) != (2, 3):
        raise ValueError(f"x has shape {x.shape} and w has {w.shape}. Pass [M, K] and [G, K, N].")
    expect_widths("w", w.shape)
    expect_shape(
        "w", w.shape, (len(w), x.shape[1], w.shape[2]), "[G, K, N]", f"x has shape {x.shape}"
    )
    expect_shape("group_sizes", sizes.shape, (len(w),), "[G]", f"w has shape {w.shape}")
    arrays, mesh = (x, w, sizes), meshes.find_mesh(mesh, (x, w, sizes))
    if spec := meshes.first_split(arrays):
        raise SpecError(
            f"An argument is sharded as {spec}, and would be gathered whole. Call grouped_gemm "
            "inside jax.shard_map, or use shardmap.moe."
        )
    options = Options(dtype=dtype, precision=precision, backend=backend, interpret=interpret)
    options = options.resolved(jax.dtypes.canonicalize_dtype(x.dtype))
    placed = meshes.place(arrays, (jax.P(),) * 3, mesh)
    y: Array = _grouped_gemm(mesh, dispatcher_for(mesh, options), jnp.dtype(options.dtype), *placed)
    return y


class _Padding:
    """Copies rows to where the kernels take them, with each group in whole blocks, and back."""

    def __init__(self, run: Dispatcher, length: int, sizes: Array) -> None:
        self.block = run.block_rows(length / len(sizes))
        ends = jnp.cumsum(sizes.astype(jnp.int32).clip(0, length), dtype=jnp.int32).clip(0, length)
        sizes, padded = jnp.diff(ends, prepend=0), padded_rows(length, len(sizes), self.block)
        self.groups, rows = (
            Groups.of(sizes, padded, self.block),
            jnp.arange(length, dtype=jnp.int32),
        )
        shifts = self.groups.offsets[:-1] - (ends - sizes)
        owners = jnp.searchsorted(ends, rows, side="right", method="compare_all")
        self.place = jnp.where(rows < ends[-1], rows + shifts[owners], padded)
        self.source = jnp.full(padded, length, jnp.int32).at[self.place].set(rows, mode="drop")

    def pad(self, x: Array) -> Array:
        return x if self.block == 1 else take(x, self.source)

    def unpad(self, x: Array) -> Array:
        return x if self.block == 1 else take(x, self.place)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _grouped_gemm(
    mesh: meshes.AnyMesh, run: Dispatcher, dtype: jnp.dtype, x: Array, w: Array, sizes: Array
) -> Array:
    def forward(x: Array, w: Array, sizes: Array) -> Array:
        rows = _Padding(run, len(x), sizes)
        problem = epilogues.matmul(rows.pad(x.astype(dtype)), w.astype(dtype), groups=rows.groups)
        return rows.unpad(run(problem)[0][0])

    def backward(x: Array, w: Array, sizes: Array, dy: Array) -> tuple[Array, Array]:
        rows = _Padding(run, len(x), sizes)
        matmul, dy = functools.partial(epilogues.matmul, groups=rows.groups), rows.pad(dy)
        wide = jnp.float32 if w.dtype != dtype else dtype
        ((dx,),) = run(matmul(dy, w.astype(dtype), transpose_b=True))
        ((dw,),) = run(matmul(rows.pad(x.astype(dtype)), dy, transpose_a=True, out_dtype=wide))
        return rows.unpad(dx).astype(x.dtype), dw.astype(w.dtype)

    arrays: Any = (x, w, sizes)
    if not len(x):
        return meshes.no_tokens((0, w.shape[2]), dtype, ((), ()), mesh, arrays)
    region = meshes.Region.here(mesh)
    there, back = (region.on_each_device(body, jax.P(), jax.P()) for body in (forward, backward))
    differentiable = jax.custom_vjp(lambda *arrays: there(*arrays))
    differentiable.defvjp(
        lambda *arrays: (there(*arrays), arrays), lambda arrays, dy: (*back(*arrays, dy), None)
    )
    with jax.named_scope("shardmap.grouped_gemm"):
        return differentiable(*meshes.enter(arrays, (jax.P(),) * 3, mesh, dtype))
