"""Teaches the Mosaic GPU interpreter Blackwell's pairs of blocks and its block scales.

Both are made of its own operations, so that its race detector follows them. They check a
kernel's logic, and not this reading of the chip.
"""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret
from jax._src.pallas.mosaic_gpu.interpret.shared_memory import HostAllocationKey
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import TransposeTransform
from jax.experimental.pallas import Slice
from jax.extend import core

from ..quantized import E8M0, MX_BLOCK

type Callback = Callable[..., Any]  # The interpreter's take everything by name.

_PAIR = (0, 1)
_key = HostAllocationKey.from_array


@contextlib.contextmanager
def with_blackwell() -> Iterator[None]:
    interpreter = jaxpr_interpret.JaxprInterpreter
    copy = functools.partialmethod(_copy, interpreter._interpret_copy_gmem_to_smem_p)
    mma = functools.partial(_scaled_mma, functools.partial(_mma, gpu_callbacks.tcgen05_mma))
    scales = functools.partial(_copy_scales, gpu_callbacks.async_copy_smem_to_tmem)
    others = functools.partialmethod(_with_scale_copies, interpreter.interpret)
    commit = functools.partial(_commit, gpu_callbacks.tcgen05_commit_arrive)
    with (
        mock.patch.object(interpreter, "_interpret_copy_gmem_to_smem_p", copy),
        mock.patch.object(interpreter, "interpret", others),
        mock.patch.object(gpu_callbacks, "async_copy_smem_to_tmem", scales),
        mock.patch.multiple(gpu_callbacks, tcgen05_mma=mma, tcgen05_commit_arrive=commit),
    ):
        yield


def _copy(interpreter: object, interpret: Callback, eqn: core.JaxprEqn, *args: object) -> object:
    """While the kernel is traced, since the interpreter's callback is not told of halves."""
    if (halves := eqn.params["leader_tracked"]) is None:
        return interpret(interpreter, eqn, *args)
    half = functools.partial(_copy_half, gpu_callbacks.copy_gmem_to_smem, halves.axis)
    with mock.patch.object(gpu_callbacks, "copy_gmem_to_smem", half):
        return interpret(interpreter, eqn, *args)


@gpu_callbacks.fail_on_exception
def _copy_half(copy: Callback, axis: int, **given: Any) -> object:
    """Both halves arrive at the leader's barrier, which the chip tells apart by their bytes."""
    source = _half(given, "src", axis, given["thread"].block_id)
    leader = _in_block(given["barrier_allocation_key_as_array"], 0)
    barrier = gpu_callbacks._get_shared_memory().get_barrier(_key(leader))
    with barrier.cv:
        barrier.num_arrivals = vars(barrier).setdefault("in_halves", 2 * barrier.num_arrivals)
    return copy(**given | source | {"barrier_allocation_key_as_array": leader})


def _mma(mma: Callback, *, collective_axis: str | None, **given: Any) -> object:
    """Each block's rows of `a` times each block's columns of `b`."""
    if collective_axis is None:
        return mma(**given)
    assert given["thread"].block_id == 0, "Only the leader may issue a pair's MMA."
    for rows, columns in itertools.product(_PAIR, _PAIR):
        places = {"acc": rows, "a": rows, "b": columns}
        names = {f"{name}_allocation_key_as_array": block for name, block in places.items()}
        keys = {name: _in_block(given[name], block) for name, block in names.items()}
        token = mma(**given | keys | _half(given, "acc", 1, columns))
    return token


def _with_scale_copies(interpreter: object, run: Callback, jaxpr: core.Jaxpr, *args: object) -> Any:
    """It knows only plain copies to TMEM, so `_copy_scales` gets the scales' as such."""
    scales, plain = primitives.async_copy_scales_to_tmem_p, primitives.async_copy_smem_to_tmem_p
    eqns = [eqn.replace(primitive=plain) if eqn.primitive is scales else eqn for eqn in jaxpr.eqns]
    return run(interpreter, jaxpr.replace(eqns=eqns), *args)


@gpu_callbacks.fail_on_exception
def _copy_scales(copy: Callback, *, collective_axis: str | None, **given: Any) -> object:
    """One atom, in each block. It lands as `[128, 4]`."""
    memory = gpu_callbacks._get_shared_memory()
    if memory.buffer_shape_and_dtype(_key(given["smem_allocation_key_as_array"])).dtype != E8M0:
        return copy(collective_axis=collective_axis, **given)
    for block in _PAIR if collective_axis else [given["thread"].block_id]:
        names = "smem_allocation_key_as_array", "tmem_allocation_key_as_array"
        own = given | {name: _in_block(given[name], block) for name in names}
        atom = _read(given, "smem", block).reshape(32, 4, 4).swapaxes(0, 1).reshape(128, 4)
        # A plain copy of its first row takes care of the clocks.
        own |= _indexed(given, "smem", 0, 0, 0, Slice(0, 4))
        own |= _indexed(given, "tmem", 0, Slice(0, 4))
        token = copy(**own)
        memory.store_buffer_content(
            *_place(given, "tmem", block), atom, given["thread"], increment_clock=False
        )
    return token


@gpu_callbacks.fail_on_exception
def _scaled_mma(mma: Callback, **given: Any) -> object:
    """The plain MMA takes care of the clocks. Its result is then replaced."""
    if given["a_scale_allocation_key_as_array"] is None:
        return mma(**given)
    memory, thread = gpu_callbacks._get_shared_memory(), given["thread"]
    blocks = _PAIR if given["collective_axis"] else [thread.block_id]
    b, sums = np.hstack([_read(given, "b", block) for block in blocks]).astype(np.float32), {}
    for block in blocks:
        of_a, of_b = (_read(given, f"{x}_scale", block).astype(np.float32) for x in "ab")
        a = _read(given, "a", block).astype(np.float32) * of_a.repeat(MX_BLOCK, 1)
        earlier = _read(given, "acc", block) if given["accumulate"] else 0
        sums[block] = earlier + a @ (b * of_b.repeat(MX_BLOCK, 1).T)
    token = mma(**given | {f"{x}_scale_allocation_key_as_array": None for x in "ab"})
    for block, total in sums.items():
        memory.store_buffer_content(
            *_place(given, "acc", block), total, thread, increment_clock=False
        )
        if (done := memory.get_tcgen05_async_clock(thread)) is not None:
            for name in ("a_scale", "b_scale"):
                clock = done.generic_clock.copy()
                gpu_callbacks.get_races().check_read(thread, clock, *_place(given, name, block))
    return token


def _place(given: dict[str, Any], name: str, block: int) -> tuple[Any, Any]:
    """The key of this ref in that block, and the part of its buffer that the ref stands for."""
    key = _key(_in_block(given[f"{name}_allocation_key_as_array"], block))
    logical = NDIndexer | TransposeTransform  # JAX 0.11 lists the swizzle too.
    transforms = jax.tree.map(
        int, [x for x in given[f"{name}_transforms"] if isinstance(x, logical)]
    )
    return key, gpu_callbacks._get_shared_memory().access(key, transforms)


def _read(given: dict[str, Any], name: str, block: int) -> np.ndarray:
    memory = gpu_callbacks._get_shared_memory()
    return np.array(memory.get_buffer_content(*_place(given, name, block), None)[0])


@gpu_callbacks.fail_on_exception
def _commit(commit: Callback, *, collective_axis: str | None, **given: Any) -> object:
    if collective_axis is None:
        return commit(**given)
    for block in _PAIR:
        own = _in_block(given["barrier_key_as_array"], block)
        token = commit(**given | {"barrier_key_as_array": own})
    return token


def _half(given: dict[str, Any], name: str, axis: int, which: int) -> dict[str, object]:
    shape = given[f"{name}_transforms"][-1].get_indexer_shape()
    sides = [Slice(0, size) for size in shape]
    sides[axis] = Slice(int(which) * shape[axis] // 2, shape[axis] // 2)
    return _indexed(given, name, *sides)


def _indexed(given: dict[str, Any], name: str, *index: int | Slice) -> dict[str, object]:
    """The argument that narrows this ref."""
    transforms = given[f"{name}_transforms"]
    indexer = NDIndexer(index, transforms[-1].get_indexer_shape(), ())  # type: ignore[abstract]
    return {f"{name}_transforms": (*transforms, indexer)}


def _in_block(array: np.ndarray, block: int) -> np.ndarray:
    """The key of that block's own. It waits until that is allocated, as the chip's blocks do."""
    key = dataclasses.replace(_key(array), block_id=block)
    memory = gpu_callbacks._get_shared_memory()
    while key not in memory.mem:
        memory.check_failed()
        time.sleep(1e-3)
    return key.as_np_array
