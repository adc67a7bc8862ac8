"""Traces a call's two passes on an abstract mesh, and records what they send and multiply."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType

from ..arguments.gemm import GemmArrays
from ..arguments.moe import MoeArrays
from ..call import Arrays, Call, Multiplied, stored_in_8_bits
from ..comm.recording import Sent, recording
from ..fsdp_gemm import Gemm
from ..fused_mlp import Layer
from ..kernels.dispatch import Dispatcher
from ..kernels.problem import Problem, Results
from ..schedule.dense import MlpSchedule, schedule_mlp
from ..schedule.experts import MoeSchedule, schedule_moe
from ..schedule.gemm import GemmSchedule, schedule_gemm
from ..schedule.trips import Phase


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

    def bind(self, problem: Problem) -> Callable[[], Results]:
        return lambda: jax.tree.map(jnp.zeros_like, problem.result_types)


def trace(call: Call[Any, Any], arrays: Arrays, frozen: Iterable[str] = ()) -> Trace:
    """The `frozen` weights get no gradient, and nor do those that are stored in 8 bits."""
    dry = dataclasses.replace(call, dispatcher=_ShapesOnly(**vars(call.dispatcher)))
    schedule: MlpSchedule | GemmSchedule | MoeSchedule
    if isinstance(arrays, GemmArrays):
        schedule = schedule_gemm(call, arrays)
    elif isinstance(arrays, MoeArrays):
        schedule = schedule_moe(call, arrays)
    else:
        schedule = schedule_mlp(call, arrays)
    layer = Gemm(dry, schedule) if isinstance(schedule, GemmSchedule) else Layer(dry, schedule)
    events: dict[Phase, Counter[Hashable]] = {"forward": Counter(), "backward": Counter()}

    def both_passes(local: Any) -> None:
        with recording() as events["forward"]:
            y, _, preacts = layer.forward(local, call.options.save == "preact")
        with recording() as events["backward"]:
            layer.backward(local, preacts, y, {"mask", *frozen, *stored_in_8_bits(arrays)})

    specs = jax.tree.map(lambda spec: spec.update(reduced=frozenset()), call.specs_of(arrays))
    names, sizes = zip(*(call.mesh_sizes.sizes or [("one", 1)]), strict=True)
    mapped = jax.shard_map(
        both_passes,
        mesh=AbstractMesh(sizes, names, (AxisType.Auto,) * len(names)),
        in_specs=(specs,),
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
