"""Traces a call's two passes on an abstract mesh, and records what they send and multiply."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType

from .. import expert_mlp, fsdp_gemm, fused_mlp
from ..comm.recording import Sent, recording
from ..kernels.backend import Outputs
from ..kernels.dispatch import Dispatcher
from ..kernels.spec import Problem
from ..ops.call import Arrays, Call, Multiplied, stored_in_8_bits
from ..ops.gemm_arrays import GemmArrays
from ..ops.gemm_schedule import GemmSchedule, schedule_gemm
from ..ops.mlp_arrays import MlpArrays
from ..ops.mlp_schedule import MlpSchedule, schedule_mlp
from ..ops.moe_arrays import MoeArrays
from ..ops.moe_schedule import MoeSchedule, schedule_moe

type Phase = Literal["forward", "backward"]


@dataclasses.dataclass(frozen=True)
class Trace:
    """`events` counts each `Sent` and `Multiplied` of each pass."""

    call: Call[Any, Any]
    arrays: Arrays
    schedule: MlpSchedule | GemmSchedule | MoeSchedule
    events: dict[Phase, Counter[Hashable]]

    def sent(self, phase: Phase) -> list[tuple[Sent, int]]:
        return [(e, runs) for e, runs in self.events[phase].items() if isinstance(e, Sent)]

    def multiplied(self, phase: Phase) -> list[tuple[Multiplied, int]]:
        return [(e, runs) for e, runs in self.events[phase].items() if isinstance(e, Multiplied)]


class _ShapesOnly(Dispatcher):
    """A plan needs no kernel traced."""

    def __call__(self, problem: Problem) -> Outputs:
        return jax.tree.map(jnp.zeros_like, problem.all_out_types())


# For each kind of layer, its scheduler and the module that has its passes.
_LAYERS: dict[type, tuple[Any, Any]] = {
    MlpArrays: (schedule_mlp, fused_mlp),
    GemmArrays: (schedule_gemm, fsdp_gemm),
    MoeArrays: (schedule_moe, expert_mlp),
}


def trace(call: Call[Any, Any], arrays: Arrays, frozen: Iterable[str] = ()) -> Trace:
    """The `frozen` weights get no gradient, and nor do those that are stored in 8 bits."""
    scheduler, passes = _LAYERS[type(arrays)]
    schedule = scheduler(call, arrays)
    dry = dataclasses.replace(call, dispatcher=_ShapesOnly(**vars(call.dispatcher)))
    events: dict[Phase, Counter[Hashable]] = {"forward": Counter(), "backward": Counter()}

    def both_passes(local: Any) -> None:
        with recording() as events["forward"]:
            if passes is fsdp_gemm:
                y, saved = passes.forward(dry, schedule, local), []
            else:
                y, *rest = passes.forward(dry, schedule, local, call.options.save == "preact")
                saved = rest[-1:]
        with recording() as events["backward"]:
            passes.backward(
                dry, schedule, local, *saved, y, frozen={"mask", *frozen, *stored_in_8_bits(arrays)}
            )

    names, sizes = zip(*(call.mesh_sizes.sizes or [("one", 1)]), strict=True)
    mapped = jax.shard_map(
        both_passes,
        mesh=AbstractMesh(sizes, names, (AxisType.Auto,) * len(names)),
        in_specs=(
            jax.tree.map(
                lambda s: s.update(reduced=frozenset()), arrays.partition_specs(call.plan)
            ),
        ),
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
