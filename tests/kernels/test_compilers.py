"""Every kernel, at every default tile of the benchmarked shapes, through its compiler."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest

from bench import compilers
from shardmap.kernels.activations import NAMED, Activation
from shardmap.kernels.epilogues import gate_up, gate_up_grad
from shardmap.kernels.problem import UnsupportedError
from shardmap.kernels.tpu.tiles import TpuTiles
from shardmap.kernels.triton.tiles import TritonTiles
from shardmap.tuning.workloads import SHAPES, Shape, operations

LLAMA = {work.name: work.problem("bfloat16") for work in operations(SHAPES["llama3-8b"])}
pytestmark = pytest.mark.slow

# test_blackwell_compile.py has the other.
IN_ONE_PROCESS = [target for target in compilers.TARGETS if target != "sm_100a"]


def on(*targets):
    def marks(target):
        if target == "sm_90a":
            return pytest.mark.cuda_plugin
        if compilers.TARGETS[target][0] == "pallas_tpu":
            return pytest.mark.libtpu
        return pytest.mark.skipif(bool(why := compilers.missing(target)), reason=why or "")

    return pytest.mark.parametrize("target", [pytest.param(t, marks=marks(t)) for t in targets])


@pytest.mark.parametrize("work", LLAMA)
@on(*IN_ONE_PROCESS)
def test_default_tiles(target, work):
    distinct, backend = {}, compilers.backend_for(target)
    for name, shape in SHAPES.items():
        trains = work not in ("gate_up", "matmul_y")
        if name != "tiny" and not (trains and name.startswith("decode")):
            (problem,) = (w.problem("bfloat16") for w in operations(shape) if w.name == work)
            distinct.setdefault(backend.configs(problem)[0], problem)
    for tiles, problem in distinct.items():
        assert not compilers.compile_for(target, problem).faults, (tiles, problem.sizes)


@pytest.mark.parametrize("form", ["pair", "ungated"])
@on(*IN_ONE_PROCESS)
def test_other_forms_of_wi(target, form):
    for workload in operations(SHAPES["llama3-8b"], form)[2:4]:
        assert not compilers.compile_for(target, workload.problem("bfloat16")).faults, workload.name


@pytest.mark.parametrize("work", ["gate_up_train", "gate_up_grad", "matmul_dwi"])
@on("sm_90", "sm_90a")
def test_tuning_candidates(target, work):
    _, *others = compilers.backend_for(target).configs(LLAMA[work])
    assert len(others) >= 2
    for tiles in others:
        # One that spills is only slow, and is not chosen.
        assert set(compilers.compile_for(target, LLAMA[work], tiles).faults) <= {"spills"}, tiles


@pytest.mark.parametrize(
    ("target", "version"), [("sm_80", "8.0"), ("sm_90", "8.0"), ("sm_100", "8.6")]
)
def test_triton_writes_ptx_that_older_assemblers_take(target, version):
    if why := compilers.missing(target):
        pytest.skip(why)
    assert f".version {version}\n" in compilers.compile_for(target, LLAMA["matmul_y"]).gpu.ptx


@pytest.mark.parametrize("activation", NAMED)
@on("sm_90a")
def test_each_named_activation_fits_the_wide_epilogue(target, activation):
    x, wi = LLAMA["gate_up"].a, LLAMA["gate_up"].b
    act = Activation.parse(activation)
    problem = jax.eval_shape(lambda x, wi: gate_up(x, wi, act, keep_preact=True), x, wi)
    compiled = compilers.compile_for(target, problem)
    assert not compiled.faults
    assert "multicast::cluster" in compiled.gpu.ptx
    assert "div.rn" not in compiled.gpu.ptx


@pytest.mark.parametrize(
    ("dtype", "activation"), [(jnp.float16, "gelu_exact"), (jnp.float32, "relu2")]
)
@on("sm_80", "sm_90")
def test_ragged_sizes_with_a_bias_and_a_mask(target, dtype, activation):
    t, d, f, act = 8195, 4100, 14344, Activation.parse(activation)

    def forward(x, wi, bias, mask):
        return gate_up(x, (wi,), act, bias=(bias,), mask=mask, keep_preact=True)

    def backward(dy, wo, preact, mask):
        return gate_up_grad(dy, wo, (preact,), act, mask=mask)

    for describe, shapes in [
        (forward, [(t, d), (d, 2, f), (2, f), (t, f)]),
        (backward, [(t, d), (f, d), (t, 2, f), (t, f)]),
    ]:
        problem = jax.eval_shape(describe, *(jax.ShapeDtypeStruct(s, dtype) for s in shapes))
        compiled = compilers.compile_for(target, problem.with_spec(precision="highest"))
        assert compiled.memory <= compiled.memory_limit
        # At the highest precision, f32 must stay off the tensor cores, which would cut it to TF32.
        assert bool(compiled.instructions) == (dtype != jnp.float32)
        assert "tf32" not in compiled.gpu.ptx


@pytest.mark.parametrize(
    ("shape", "wide"),
    [
        (Shape(65664, 128, 32768), True),
        (Shape(128, 32896, 32768), True),
        (Shape(8192, 128, 4096), False),
    ],
)
@on("sm_90")
def test_offsets_are_64_bit_where_sizes_need_it(target, shape, wide):
    compiled = compilers.compile_for(target, operations(shape)[2].problem("bfloat16"))
    offsets = re.findall(r"tt\.addptr .*, tensor<[\dx]+(i32|i64)", compiled.triton_ir)
    assert set(offsets) == {"i64" if wide else "i32"}


@on("sm_90")
def test_a_spill_is_a_fault(target):
    tiles = TritonTiles(m=128, n=256, warps=4, stages=2)
    assert "spills" in compilers.compile_for(target, LLAMA["matmul_y"], tiles=tiles).faults


@on("sm_80")
def test_other_faults_are_named(target):
    clean = compilers.compile_for(target, LLAMA["matmul_y"])
    log = clean.gpu.ptxas_log + "wgmma.mma_async instructions are serialized due to"
    bad = dataclasses.replace(
        clean, memory=2**20, instructions=0, gpu=dataclasses.replace(clean.gpu, ptxas_log=log)
    )
    assert bad.faults == ["serialises wgmma", "overflows memory", "has no mma.sync"]


@pytest.mark.parametrize("target", ["sm_80", "v5p"])
def test_tiles_that_overflow_are_refused_before_the_compiler(target):
    tiles = TpuTiles(m=4096, n=4096, k=1024) if target == "v5p" else TritonTiles(n=256, stages=8)
    with pytest.raises(UnsupportedError, match=r"shared memory|VMEM"):
        compilers.compile_for(target, LLAMA["matmul_y"], tiles=tiles)
