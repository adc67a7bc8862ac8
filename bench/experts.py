"""Times a grouped matmul and a layer of experts, on one device and on all, beside the peers."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from absl import flags

import shardmap
from shardmap.arguments.backends import dispatcher_on
from shardmap.auto.accuracy import tile_tolerance
from shardmap.auto.clocks import HOST, device_clock
from shardmap.auto.timing import ByProgram, benchmark
from shardmap.cli.startup import run_with_flags
from shardmap.kernels import dispatch
from shardmap.kernels.hardware import Device
from shardmap.progress import progress
from shardmap.quant.recipes import RECIPES
from shardmap.tuning import expert_workloads
from shardmap.tuning.expert_workloads import SHAPES, ExpertShape, group_by_group, sorted_moe
from shardmap.tuning.workloads import FORMS

from . import common, ragged_peers, results, transports

_SHAPES = flags.DEFINE_list(
    "shapes", [], "Names or TxDxFxExK. Default: all real ones, or tiny-moe."
)
_WI = flags.DEFINE_enum("wi", "pair", FORMS, "Its form, in the whole layer.")
_CONTENDERS = flags.DEFINE_list("contenders", [], "Default: all that can run here.")
_TRANSPORTS = flags.DEFINE_list(
    "transports", list(transports.NAMES), "Of the layer on all devices."
)
_QUANT = flags.DEFINE_enum("quant", None, list(RECIPES), "Of our whole layer. Peers stay in bf16.")
_SECONDS = flags.DEFINE_float("seconds", 0.3, "How long to time each row.", lower_bound=0)
_DEADLINE = flags.DEFINE_float("deadline", None, "Starts no row after this many seconds.")
_OUT = flags.DEFINE_string("out", "bench-results", "The folder for the JSON and the plot.")

_DTYPE = jnp.dtype(jnp.bfloat16)
type Peers = dict[str, ragged_peers.RaggedDot]
type Ours = dict[str, dispatch.Dispatcher]
type Programs = dict[str, Callable[..., object]]
type Row = tuple[int, Programs, Sequence[object], object]  # Flops, programs, inputs, results.


def _matmul(shape: ExpertShape, ours: Ours, peers: Peers) -> Row:
    """The down projection. Our backends have its rows padded already, as they are inside `moe`."""
    work = expert_workloads.operations(shape, platform=Device.default().platform)[1]
    padded, w, groups = own = work.random_inputs(_DTYPE)
    inputs = padded[: shape.t * shape.k], w, jnp.asarray(shape.sizes), padded, groups

    def exact(function: Callable[..., object]) -> object:
        with jax.default_matmul_precision("highest"):
            return jax.jit(function)(inputs[0].astype(jnp.float32), w.astype(jnp.float32))

    programs: Programs = {"dense": lambda x, w, *_: x @ w[0]}
    for name, dot in ({"grouped_gemm": shardmap.grouped_gemm} | peers).items():
        programs[name] = lambda *inputs, dot=dot: dot(*inputs[:3])
    want = dict.fromkeys(programs, exact(functools.partial(group_by_group, shape.sizes)))
    want |= {"dense": exact(programs["dense"])} | dict.fromkeys(ours, work.reference(own))
    for name, run in ours.items():
        programs[name] = lambda _, w, __, padded, groups, run=run: work.on(run)(padded, w, groups)
    return work.flops, programs, inputs, ByProgram(want)


def _layer(shape: ExpertShape, ours: Ours, peers: Peers) -> Row:
    work = expert_workloads.training_step(shape, _WI.value)
    layers = {name: functools.partial(sorted_moe, dot) for name, dot in peers.items()}
    layers |= {
        name: functools.partial(shardmap.moe, backend=name, quant=_QUANT.value) for name in ours
    }
    inputs = work.random_inputs(_DTYPE)
    programs: Programs = {name: functools.partial(work.run, x) for name, x in layers.items()}
    return work.flops, programs, inputs, work.reference(inputs)


def _sharded_layer(shape: ExpertShape, _: object, peers: Peers) -> Row:
    """With the experts spread over the devices. The flops are one device's."""
    mesh = transports.mesh_for(shape)
    work = expert_workloads.training_step(transports.on_all(shape, mesh), _WI.value)
    layers = transports.of_peers(mesh, peers)
    layers |= transports.ours(mesh, _TRANSPORTS.value, fused=_WI.value == "fused")
    inputs = work.random_inputs(_DTYPE)
    programs: Programs = {name: functools.partial(work.run, x) for name, x in layers.items()}
    inputs, want = transports.placed((inputs, work.reference(inputs)), mesh)
    return work.flops // mesh.size, programs, inputs, want


def main() -> bool:
    device, clock = Device.default(), device_clock()
    usual = [name for name in SHAPES if name.startswith("tiny") == (device.platform == "cpu")]
    shapes = {name: expert_workloads.parse_shape(name) for name in _SHAPES.value or usual}
    if dense := [name for name, shape in shapes.items() if not isinstance(shape, ExpertShape)]:
        raise ValueError(f"--shapes has {dense[0]}, which has no experts. Use TxDxFxExK.")
    known = [*dispatch.NAMES, *ragged_peers.NAMES]
    names = common.only_known("contenders", _CONTENDERS.value, known)
    common.only_known("transports", _TRANSPORTS.value, transports.NAMES)
    run = results.Run(_OUT.value, "experts", _DTYPE.name, clock.name)
    ours, peers = {}, {}
    probe = expert_workloads.operations(SHAPES["tiny-moe"], platform=device.platform)[0]
    for name in dict.fromkeys(["ragged_dot", *names]):
        try:
            if name in ragged_peers.NAMES:
                peers[name] = ragged_peers.load(name, device)
            else:
                dispatcher = dispatcher_on(device, name)
                dispatcher.choose(probe.problem(_DTYPE))
                ours[name] = dispatcher
        except ValueError as error:
            run.skip(name, error)

    works: dict[str, Callable[..., Row]] = {"moe_train": _layer, "grouped_matmul": _matmul}
    works["moe_train_sharded"] = _sharded_layer
    works = {f"moe_train_{_QUANT.value}": _layer} if _QUANT.value else works
    limit = tile_tolerance(_DTYPE, _QUANT.value)
    for name, shape in shapes.items():
        assert isinstance(shape, ExpertShape)
        for work, make in works.items():
            if run.is_too_late(f"{name} {work}", _DEADLINE.value):
                continue
            with progress(f"{name} {work}"):
                flops, programs, inputs, want = make(shape, ours, peers)
                jitted = {name: jax.jit(program) for name, program in programs.items()}
                own_clock = HOST if make is _sharded_layer else clock
                timed = benchmark(jitted, inputs, want, limit, _SECONDS.value, own_clock)
            ran = [peer for peer in peers if not timed[peer].failure]
            fastest = min(ran, key=lambda peer: timed[peer].median, default="ragged_dot")
            run.add(name, work, flops, timed, "dense" if "dense" in timed else fastest)
    return run.finish({*ours, *transports.NAMES})


if __name__ == "__main__":
    run_with_flags(main)
