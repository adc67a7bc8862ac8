"""Takes one operation through a real compiler, with no accelerator, and reads what came out."""

import base64
import contextlib
import dataclasses
import functools
import importlib.util
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardmap.kernels.backend import Backend
from shardmap.kernels.dispatch import backend_type
from shardmap.kernels.hardware import CHIPS, Device
from shardmap.kernels.hopper.tiles import GpuTiles
from shardmap.kernels.problem import Problem
from shardmap.kernels.tiles import Tiles
from shardmap.kernels.tpu import tiles as tpu_tiles
from shardmap.kernels.triton.backend import TritonBackend
from shardmap.kernels.triton.tiles import TritonTiles
from shardmap.tuning import offline

from .gpu_kernels import GpuKernel, compile_with_kernels, shared_bytes

# Each target's backend and chip. sm_90a and sm_100a are Mosaic GPU's names.
TARGETS = {
    "sm_80": ("triton", "a100"),
    "sm_90": ("triton", "h100"),
    "sm_100": ("triton", "b200"),
    "sm_90a": ("pallas_gpu", "h100"),
    "sm_100a": ("pallas_gpu", "b200"),
    **{name: ("pallas_tpu", name) for name, chip in CHIPS.items() if chip.topology},
}
# By compute capability, where there is a newer instruction than mma.sync.
_TENSOR_CORES = {90: "wgmma.mma_async"} | dict.fromkeys((100, 103, 110), "tcgen05.mma")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compiled:
    """One kernel's resources. `memory` is shared memory on a GPU, and VMEM on a TPU."""

    tiles: Tiles
    memory: int
    memory_limit: int
    instruction: str
    instructions: int
    gpu: GpuKernel | None = None
    triton_ir: str = ""

    @property
    def faults(self) -> list[str]:
        found = {
            "spills": self.gpu and self.gpu.spilled_bytes,
            "serialises wgmma": self.gpu and self.gpu.serialised,
            "overflows memory": self.memory > self.memory_limit,
            f"has no {self.instruction}": not self.instructions,
        }
        return [fault for fault, present in found.items() if present]


def backend_for(target: str) -> Backend[Any]:
    name, chip = TARGETS[target]
    device = CHIPS[chip].device
    return backend_type(name, device)(device=device)


def compile_for(target: str, problem: Problem, tiles: Tiles | None = None) -> Compiled:
    """Compiles an abstract problem with `tiles`, or with its default ones."""
    (name, chip), backend = TARGETS[target], backend_for(target)
    fitted = backend.fit(problem, tiles) if tiles else backend.configs(problem)[0]
    if isinstance(backend, TritonBackend):
        return triton_kernel(backend, problem, fitted)
    operands = jax.tree.map(lambda x: x.update(sharding=_on_one(chip)), problem)
    compile_kernel = mosaic_gpu if name == "pallas_gpu" else _tpu
    return compile_kernel(lambda problem: backend(problem, fitted), [operands], fitted)


@functools.cache
def _on_one(chip: str) -> jax.NamedSharding:
    mesh = jax.sharding.Mesh(np.array(offline.devices(chip)[:1]), ("chip",))
    return jax.NamedSharding(mesh, jax.P())


def triton_kernel(backend: TritonBackend, problem: Problem, tiles: TritonTiles) -> Compiled:
    """Compiles for the backend's device, whichever GPU that is."""
    import triton
    from triton.backends.compiler import GPUTarget

    from shardmap.kernels.gemm_triton import shardmap_gemm

    device = backend.device
    assert device is not None
    call = backend.call(jax.eval_shape(backend.as_matrices, problem), tiles)
    pointers = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32", "int32": "*i32"}
    pointers |= {"int8": "*i8", "float8_e4m3fn": "*fp8e4nv", "float8_e5m2": "*fp8e5"}
    pointers |= dict.fromkeys(("float4_e2m1fn", "float8_e8m0fnu"), "*u8")
    types = call.pointers([pointers[x.dtype.name] for x in call.inputs + call.fresh])
    constants = call.constants | {name: None for name, kind in types.items() if kind is None}
    signature = types | dict.fromkeys(constants, "constexpr")
    # XLA's buffers are aligned, which jax-triton tells the compiler in the same way.
    places = [(0, i) for i in range(len(call.inputs))] + [(i + 1,) for i in range(len(call.fresh))]
    aligned = {place: [["tt.divisibility", 16]] for place in places}
    source = triton.compiler.ASTSource(shardmap_gemm, signature, constants, aligned)
    options = tiles.options(device)
    log, knobs = io.StringIO(), triton.knobs
    with knobs.nvidia.scope(), knobs.compilation.scope(), contextlib.redirect_stdout(log):
        knobs.nvidia.dump_ptxas_log = knobs.compilation.always_compile = True
        kernel = triton.compile(source, GPUTarget("cuda", device.sm, 32), options)
    ptx = kernel.asm["ptx"]
    # Under 64 rows, Hopper and Blackwell use the older instruction.
    instruction = _TENSOR_CORES.get(device.sm or 0 if tiles.m >= 64 else 0, "mma.sync")
    return Compiled(
        tiles=tiles,
        memory=kernel.metadata.shared,
        memory_limit=device.scratch,
        instruction=instruction,
        instructions=ptx.count(instruction),
        gpu=GpuKernel(problem.spec.name, ptx, log.getvalue()),
        triton_ir=kernel.asm["ttgir"],
    )


def mosaic_gpu(function: Callable[..., object], inputs: Sequence[object], tiles: Tiles) -> Compiled:
    mesh = jax.tree.leaves(inputs)[0].sharding.mesh
    device = Device("gpu", mesh.devices.flat[0].device_kind)
    instruction = _TENSOR_CORES[device.sm or 0]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(function).lower(*inputs)
    _, (kernel,) = compile_with_kernels(lowered)
    return Compiled(
        tiles=tiles,
        memory=shared_bytes(lowered),
        memory_limit=device.scratch,
        instruction=instruction,
        instructions=kernel.ptx.count(instruction),
        gpu=kernel,
    )


def jax_hopper_matmul(m: int, k: int, n: int) -> Compiled:
    """The matmul that ships with JAX, at the tile that ours uses."""
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as theirs

    config = theirs.TuningConfig(64, 256, 64, 4, wg_dimension=theirs.MatmulDimension.M)
    a, b = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=_on_one("h100"))
        for shape in [(m, k), (k, n)]
    )
    tiles = GpuTiles(m=128, n=256, k=64, stages=4, band=1)
    return mosaic_gpu(lambda a, b: theirs.matmul(a, b, None, config), (a, b), tiles)


def _tpu(function: Callable[..., object], inputs: Sequence[object], tiles: Tiles) -> Compiled:
    kind = jax.tree.leaves(inputs)[0].sharding.mesh.devices.flat[0].device_kind
    traced = jax.jit(function).trace(*inputs)
    text = traced.lower().compile().as_text()
    (call,) = (line for line in text.splitlines() if '"tpu_custom_call"' in line)
    used = re.search(
        r'"used_scoped_memory_configs":\[\{"memory_space":"1"[^}]*"size":"(\d+)"', call
    )
    assert used, "The compiler did not report the kernel's VMEM."
    # The compiled kernel is opaque, so its MXU operations are counted in Mosaic's input.
    body = re.search(r'"body":\s*"([^"]+)"', call)
    assert body
    uses_mxu = b"tpu.matmul" in base64.b64decode(body[1])
    return Compiled(
        tiles=tiles,
        memory=int(used[1]),
        memory_limit=tpu_tiles.vmem_limit(Device("tpu", kind)),
        instruction="tpu.matmul",
        instructions=str(traced.jaxpr).count("dot_general[") if uses_mxu else 0,
    )


def missing(target: str) -> str | None:
    """Why `target` cannot be compiled for here, if it cannot."""
    modules = {
        "triton": ("triton", "triton"),
        "pallas_gpu": ("jax_plugins", "cuda"),
        "pallas_tpu": ("libtpu", "tpu"),
    }
    module, extra = modules[TARGETS[target][0]]
    is_there = importlib.util.find_spec(module)
    return None if is_there else f"shardmap's {extra} extra is not installed."
