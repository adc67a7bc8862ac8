"""Takes one operation through a real compiler, with no accelerator, and reads what came out."""

import base64
import contextlib
import dataclasses
import importlib.util
import io
import re
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from shardmap.kernels import backends, tiles_tpu
from shardmap.kernels.base import Device
from shardmap.kernels.fused_mlp import KernelBackend
from shardmap.kernels.product import Operands, Pipeline, Product
from shardmap.tuning import offline
from shardmap.tuning.workloads import Workload, precision_for

GPUS = {
    "sm_80": Device("gpu", "NVIDIA A100-SXM4-80GB", 108),
    "sm_90": backends.H100,
    "sm_100": Device("gpu", "NVIDIA B200", 148),
}
# Each target's backend. sm_90a is Mosaic GPU's name for Hopper.
TARGETS = {
    **dict.fromkeys(GPUS, "triton"),
    "sm_90a": "pallas_gpu",
    **dict.fromkeys(("v5e", "v5p", "v6e"), "pallas_tpu"),
}
_TENSOR_CORES = {
    "sm_80": "mma.sync",
    "sm_90": "wgmma.mma_async",
    "sm_90a": "wgmma.mma_async",
    "sm_100": "tcgen05.mma",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compiled:
    """One kernel's resources. `memory` is shared memory on a GPU, and VMEM on a TPU."""

    tiles: Any
    memory: int
    memory_limit: int
    instruction: str
    instructions: int
    gpu: offline.GpuKernel | None = None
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


def _prepare(
    target: str, workload: Workload, dtype: Any, tiles: Any
) -> tuple[KernelBackend, list[Any]]:
    name, dtype = TARGETS[target], jnp.dtype(dtype)
    if name == "triton":
        device, sharding = GPUS[target], None
    else:
        chip = offline.devices("h100" if name == "pallas_gpu" else target)[0]
        device = Device(chip.platform, chip.device_kind, getattr(chip, "core_count", None))
        sharding = jax.NamedSharding(jax.sharding.Mesh(np.array([chip]), ("chip",)), jax.P())
    # Interpreted, the Triton backend needs no jax-triton. Only its pipeline is used here.
    request = backends.Request(
        device=device, dtype=dtype, precision=precision_for(dtype), interpret=name == "triton"
    )
    backend = backends.select(name, request, tiles)
    assert isinstance(backend, KernelBackend)
    backend = KernelBackend(dataclasses.replace(backend.pipeline, interpret=False))
    return backend, workload.abstract_inputs(dtype, sharding)


def default_tiles(target: str, workload: Workload) -> Any:
    backend, inputs = _prepare(target, workload, jnp.bfloat16, None)
    return _launched(backend, workload.on(backend), inputs)[0].tiles


def compile_for(
    target: str, workload: Workload, dtype: Any = jnp.bfloat16, tiles: Any = None
) -> Compiled:
    """Compiles `workload` with `tiles`, or with the tiles that the heuristic gives it."""
    backend, inputs = _prepare(target, workload, dtype, tiles)
    pipeline, product, operands = _launched(backend, workload.on(backend), inputs)
    if TARGETS[target] == "triton":
        return _triton(target, pipeline, product, operands)
    if TARGETS[target] == "pallas_gpu":
        return mosaic_gpu(workload.on(backend), inputs, pipeline.tiles)
    return _tpu(workload.on(backend), inputs, pipeline)


def _launched(
    backend: KernelBackend, function: Callable[..., Any], inputs: Sequence[Any]
) -> tuple[Any, Product, Operands]:
    """The pipeline with its tiles chosen, the product and the padded operands of the one launch."""
    seen = []

    def record(pipeline: Pipeline, product: Product, operands: Operands) -> list[jax.Array]:
        seen.append(
            (
                pipeline,
                product,
                jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands),
            )
        )
        return [jnp.zeros(out.shape, out.dtype) for out in product.out_types(operands)]

    with mock.patch.object(type(backend.pipeline), "launch", record):
        jax.eval_shape(function, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))
    return seen[0]


def _triton(target: str, pipeline: Any, product: Product, operands: Operands) -> Compiled:
    import triton
    from triton.backends.compiler import GPUTarget

    from shardmap.kernels.gemm_triton import shardmap_product
    from shardmap.kernels.tiles_triton import shared_limit

    arrays, constants = pipeline.arguments(product, operands)
    arrays |= dict(zip(("out_ptr", "pair_ptr"), product.out_types(operands), strict=False))
    constants |= {name: None for name, array in arrays.items() if array is None}
    pointers = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32"}
    names = shardmap_product.arg_names
    signature = {
        n: "constexpr" if n in constants else pointers[arrays[n].dtype.name] for n in names
    }
    # XLA's buffers are aligned, which jax-triton tells the compiler in the same way.
    aligned = {(i,): [["tt.divisibility", 16]] for i, n in enumerate(names) if n not in constants}
    source = triton.compiler.ASTSource(shardmap_product, signature, constants, aligned)
    options = pipeline.tiles.options
    log, knobs = io.StringIO(), triton.knobs
    with knobs.nvidia.scope(), knobs.compilation.scope(), contextlib.redirect_stdout(log):
        knobs.nvidia.dump_ptxas_log = knobs.compilation.always_compile = True
        kernel = triton.compile(source, GPUTarget("cuda", pipeline.device.sm, 32), options)
    ptx = kernel.asm["ptx"]
    # Under 64 rows, Hopper and Blackwell use the older instruction.
    instruction = _TENSOR_CORES[target] if pipeline.tiles.m >= 64 else "mma.sync"
    return Compiled(
        tiles=pipeline.tiles,
        memory=kernel.metadata.shared,
        memory_limit=shared_limit(pipeline.device),
        instruction=instruction,
        instructions=ptx.count(instruction),
        gpu=offline.GpuKernel(product.name, ptx, log.getvalue()),
        triton_ir=kernel.asm["ttgir"],
    )


# The compiler keeps what it has compiled, and reports a kernel only the first time.
_MOSAIC_GPU_KERNELS: dict[str, offline.GpuKernel] = {}


def mosaic_gpu(function: Callable[..., Any], inputs: Sequence[Any], tiles: Any) -> Compiled:
    with jax.sharding.use_abstract_mesh(inputs[0].sharding.mesh.abstract_mesh):
        lowered = jax.jit(function).lower(*inputs)
    (key,) = re.findall(r'kernel_hash = "(.*?)", module', lowered.as_text())
    if key not in _MOSAIC_GPU_KERNELS:
        with offline.mosaic_gpu_kernels() as kernels:
            lowered.compile()
        (_MOSAIC_GPU_KERNELS[key],) = kernels
    kernel = _MOSAIC_GPU_KERNELS[key]
    assert kernel.shared_bytes, "The compiler did not report the kernel's shared memory."
    return Compiled(
        tiles=tiles,
        memory=kernel.shared_bytes,
        memory_limit=227 * 1024,
        instruction="wgmma.mma_async",
        instructions=kernel.ptx.count("wgmma.mma_async"),
        gpu=kernel,
    )


def jax_hopper_matmul(m: int, k: int, n: int) -> Compiled:
    """The matmul that ships with JAX, at the tile that ours uses."""
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as theirs

    config = theirs.TuningConfig(64, 256, 64, 4, wg_dimension=theirs.MatmulDimension.M)
    mesh = jax.sharding.Mesh(np.array(offline.devices("h100")[:1]), ("chip",))
    a, b = (
        jax.ShapeDtypeStruct(s, jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P()))
        for s in [(m, k), (k, n)]
    )
    return mosaic_gpu(
        lambda a, b: theirs.matmul(a, b, None, config), (a, b), "m=128 n=256 k=64 stages=4"
    )


def _tpu(function: Callable[..., Any], inputs: Sequence[Any], pipeline: Any) -> Compiled:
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
    return Compiled(
        tiles=pipeline.tiles,
        memory=int(used[1]),
        memory_limit=tiles_tpu.vmem_limit(pipeline.device.kind),
        instruction="tpu.matmul",
        instructions=str(traced.jaxpr).count("dot_general[")
        if b"tpu.matmul" in base64.b64decode(body[1])
        else 0,
    )


def missing(target: str) -> str | None:
    """Why `target` cannot be compiled for here, if it cannot."""
    modules = {
        "triton": ("triton", "triton"),
        "pallas_gpu": ("jax_plugins", "cuda"),
        "pallas_tpu": ("libtpu", "tpu"),
    }
    module, extra = modules[TARGETS[target]]
    return (
        None if importlib.util.find_spec(module) else f"shardmap's {extra} extra is not installed."
    )
