"""Traces a call's two passes on an abstract mesh, and records what they send and multiply."""

import dataclasses
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType

from .. import fsdp_gemm, fused_mlp
from ..comm.recording import Sent, recording
from ..kernels.backend import Outputs
from ..kernels.dispatch import Dispatcher
from ..kernels.spec import Problem
from ..ops.call import Arrays, Call, Multiplied
from ..ops.gemm_schedule import GemmSchedule, schedule_gemm
from ..ops.mlp_arrays import MlpArrays
from ..ops.mlp_schedule import MlpSchedule, schedule_mlp

type Phase = Literal["forward", "backward"]


@dataclasses.dataclass(frozen=True)
class Trace:
    """`events` counts each `Sent` and `Multiplied` of each pass."""

    call: Call[Any, Any]
    arrays: Arrays
    schedule: MlpSchedule | GemmSchedule
    events: dict[Phase, Counter[Hashable]]

    def sent(self, phase: Phase) -> list[tuple[Sent, int]]:
        return [(e, runs) for e, runs in self.events[phase].items() if isinstance(e, Sent)]

    def multiplied(self, phase: Phase) -> list[tuple[Multiplied, int]]:
        return [(e, runs) for e, runs in self.events[phase].items() if isinstance(e, Multiplied)]


class _ShapesOnly(Dispatcher):
    """A plan needs no kernel traced."""

    def __call__(self, problem: Problem) -> Outputs:
        return jax.tree.map(jnp.zeros_like, problem.out_types)


def trace(call: Call[Any, Any], arrays: Arrays) -> Trace:
    is_mlp = isinstance(arrays, MlpArrays)
    schedule: Any = (schedule_mlp if is_mlp else schedule_gemm)(call, arrays)  # type: ignore[arg-type]
    dry = dataclasses.replace(call, dispatcher=_ShapesOnly(**vars(call.dispatcher)))
    events: dict[Phase, Counter[Hashable]] = {"forward": Counter(), "backward": Counter()}

    def both_passes(local: Any) -> None:
        with recording() as events["forward"]:
            if is_mlp:
                y, preacts = fused_mlp.forward(dry, schedule, local, call.options.save == "preact")
            else:
                y = fsdp_gemm.forward(dry, schedule, local)
        with recording() as events["backward"]:
            if is_mlp:
                fused_mlp.backward(dry, schedule, local, preacts, y)
            else:
                fsdp_gemm.backward(dry, schedule, local, y)

    names, sizes = zip(*(call.mesh_sizes.sizes or [("one", 1)]), strict=True)
    mapped = jax.shard_map(
        both_passes,
        mesh=AbstractMesh(sizes, names, (AxisType.Auto,) * len(names)),
        in_specs=(arrays.partition_specs(call.plan),),
        out_specs=None,
        check_vma=False,
    )
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)), arrays
    )
    if 0 not in arrays.x.shape:
        # JAX's tracing context is per thread, so a new thread is free of the caller's mesh.
        with ThreadPoolExecutor(max_workers=1) as thread:
            thread.submit(jax.eval_shape, mapped, types).result()
    return Trace(call, arrays, schedule, events)
