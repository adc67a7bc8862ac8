"""The three local operations on every backend, with several ragged tiles in each dimension.

On a CPU the kernels are interpreted, the GPU's with the race detector on.
"""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import BACKENDS, BACKENDS_AND_TYPES, KERNELS, assert_close, normal
from reference import f64

from shardmap.comm import meshes
from shardmap.kernels import backends
from shardmap.kernels.activations import NAMED, Activation
from shardmap.kernels.fused_mlp import KernelBackend
from shardmap.kernels.tiles_gpu import GpuTiles
from shardmap.kernels.tiles_tpu import TpuTiles
from shardmap.kernels.tiles_triton import TritonTiles

SMALL = {
    "pallas_gpu": GpuTiles(n=64, stages=2, band=2),
    "triton": TritonTiles(m=32, n=64, k=64, group=2, persistent=True),
    "pallas_tpu": TpuTiles(m=128, n=128, k=128),
}
M, K, N = 139, 200, 168


def make_backend(name, dtype="bfloat16", tiles="small"):
    device = meshes.default_device()
    request = backends.Request(
        device=device,
        dtype=jnp.dtype(dtype),
        precision="highest",
        interpret=device.platform == "cpu",
    )
    backend = backends.select(name, request)
    if name == "xla":
        return backend
    options = {"detect_races": True} if name == "pallas_gpu" else {}
    tiles = SMALL[name] if tiles == "small" else tiles
    return KernelBackend(dataclasses.replace(backend.pipeline, tiles=tiles, **options))


def check_fused(backend, dtype, m, k, n, activation="silu", expect=None, gated=True, extras=True):
    act = Activation.parse(activation, gated=gated)
    x, dy = normal((m, k), dtype), normal((m, k), dtype, seed=1)
    wi, wo = normal((k, act.parts * n), dtype, k**-0.5), normal((n, k), dtype, k**-0.5)
    bias, mask = (
        (normal((act.parts * n,), dtype), normal((m, n), dtype, seed=2)) if extras else (None, None)
    )

    @jax.jit
    def both(x, wi, bias, mask, dy, wo):
        hidden, preact = backend.gate_up(x, wi, act, bias=bias, mask=mask, keep_preact=True)
        return hidden, preact, *backend.gate_up_grad(dy, wo, preact, act, mask=mask)

    got = both(x, wi, bias, mask, dy, wo)
    preact = f64(x) @ f64(wi) + (f64(bias) if extras else 0)
    rest = f64(dy) @ f64(wo).T, expect or activation, f64(mask) if extras else 1.0
    hidden, _ = reference.gate(preact.reshape(m, -1, n), *rest)
    # The backward kernel's input is the rounded pre-activation.
    again, dpreact = reference.gate(f64(got[1]).reshape(m, -1, n), *rest)
    assert_close(got, (hidden, preact, dpreact.reshape(m, -1), again), dtype)
    assert all(out.dtype == dtype for out in got)


@pytest.mark.parametrize(("name", "dtype"), BACKENDS_AND_TYPES)
def test_fused_operations(name, dtype):
    check_fused(make_backend(name, dtype), dtype, M, K, N)


@pytest.mark.parametrize("name", BACKENDS)
def test_ungated(name):
    check_fused(make_backend(name), "bfloat16", 24, 72, N, "relu2", gated=False)


@pytest.mark.parametrize("activation", NAMED)
@pytest.mark.parametrize("name", BACKENDS)
def test_named_activations(name, activation):
    dtype = "float16" if name == "pallas_gpu" else "float32"
    check_fused(make_backend(name, dtype, None), dtype, 16, 64, 64, activation, extras=False)


@pytest.mark.parametrize("name", BACKENDS)
def test_saturated_activations_stay_finite(name):
    backend, one = make_backend(name, tiles=None), jnp.eye(64, dtype=jnp.bfloat16)
    x = jnp.tile(jnp.array([-3e4, -200, 200, 3e4], jnp.bfloat16), (8, 16))
    for activation in ("silu", "gelu_tanh", "gelu_exact"):
        act = Activation.parse(activation, gated=False)
        dpreact, hidden = backend.gate_up_grad(jnp.ones_like(x), one, x, act)
        np.testing.assert_array_equal(f64(hidden), np.maximum(f64(x), 0))
        np.testing.assert_array_equal(f64(dpreact), f64(x) > 0)


@pytest.mark.parametrize(
    ("function", "expect"),
    [
        (lambda z: jax.nn.gelu(z, approximate=False), "gelu_exact"),
        (jax.nn.softplus, lambda z: np.logaddexp(z, 0)),
        (
            (lambda g: jax.nn.silu(jnp.minimum(g, 1.01)), lambda u: jnp.clip(u, -0.99, 0.99) + 1),
            (
                lambda g: reference.ACTIVATIONS["silu"](np.minimum(g, 1.01)),
                lambda u: np.clip(u, -0.99, 0.99) + 1,
            ),
        ),
    ],
    ids=["erfc", "log1p", "clamped_swiglu"],
)
@pytest.mark.parametrize("name", KERNELS)
def test_custom_activations(name, function, expect):
    backend = make_backend(name, "float16", None)
    check_fused(backend, "float16", 16, 64, 64, function, expect, extras=False)


@pytest.mark.parametrize(("ta", "tb"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("name", BACKENDS)
def test_matmul_transposes(name, ta, tb):
    a, b = normal((M, K), "bfloat16"), normal((K, N), "bfloat16")
    got = make_backend(name).matmul(
        a.T if ta else a, b.T if tb else b, transpose_a=ta, transpose_b=tb, out_dtype=jnp.float32
    )
    assert_close(got, f64(a) @ f64(b), "float32")  # Only an f32 accumulator gets this close.


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", BACKENDS)
def test_sums_are_kept_in_f32(name, dtype):
    a = np.ones((8, 256), jnp.dtype(dtype))
    a[:, 0], a[:, -1] = 4096, -4096  # In 16 bits, 4096 + 1 is 4096.
    got = make_backend(name, dtype).matmul(a, np.ones((256, 16), a.dtype))
    np.testing.assert_array_equal(f64(got), 254)


@pytest.mark.parametrize(("name", "dtype"), BACKENDS_AND_TYPES)
def test_matmul_with_bias_and_accumulator(name, dtype):
    a, b, bias, c = (normal(shape, dtype) for shape in [(M, K), (K, N), (N,), (M, N)])
    got = make_backend(name, dtype).matmul(a, b / 8, bias=bias, accumulator=c)
    assert got.dtype == dtype
    assert_close(got, f64(a) @ f64(b / 8) + f64(bias) + f64(c), dtype)


@pytest.mark.parametrize(
    "tiles",
    [GpuTiles(m=64, n=64, stages=3, pingpong=True), GpuTiles(n=64, stages=4, pingpong=True), None],
    ids=["pingpong", "tall_pingpong", "default"],
)
def test_pallas_gpu_schedules(tiles):
    check_fused(make_backend("pallas_gpu", tiles=tiles), "bfloat16", M, 136, N)


@pytest.mark.parametrize("tiles", [TritonTiles(m=64, n=32, k=32, warps=4), None], ids=str)
def test_triton_schedules(tiles):
    check_fused(make_backend("triton", tiles=tiles), "bfloat16", M, K, N)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (3, 128, 384), (272, 384, 256)])
def test_pallas_tpu_lets_every_held_half_out(m, k, n):
    check_fused(make_backend("pallas_tpu", "float32"), "float32", m, k, n)


@pytest.mark.parametrize("name", BACKENDS)
def test_inference_keeps_no_preact(name):
    x, wi = normal((5, 72), "bfloat16"), normal((72, 2 * N), "bfloat16", 0.1)
    hidden, preact = make_backend(name).gate_up(x, wi, Activation.parse("silu"))
    assert preact is None
    want, _ = reference.gate((f64(x) @ f64(wi)).reshape(5, 2, N), 0, "silu")
    assert_close(hidden, want, "bfloat16")


@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
@pytest.mark.parametrize("name", BACKENDS)
def test_empty_products(name, m, k, n):
    a, b = jnp.ones((m, k), jnp.bfloat16), jnp.ones((k, n), jnp.bfloat16)
    got = make_backend(name, tiles=None).matmul(a, b, bias=jnp.ones(n, jnp.bfloat16))
    np.testing.assert_array_equal(f64(got), np.ones((m, n)))


@pytest.mark.parametrize("name", BACKENDS)
def test_last_k_tile_reads_no_junk(name):
    # The TPU interpreter fills what lies past an edge with NaN, and so does the GPU's for
    # shared memory that TMA has not written.
    got = make_backend(name).matmul(
        jnp.ones((16, 200), "bfloat16"), jnp.ones((200, 128), "bfloat16")
    )
    np.testing.assert_array_equal(f64(got), 200)


@pytest.mark.parametrize("name", BACKENDS)
def test_accumulator_is_not_overwritten(name):
    backend, ones = make_backend(name), jnp.ones((128, 128), jnp.bfloat16)
    call = jax.jit(lambda c: (backend.matmul(ones, ones, accumulator=c), c))
    for _ in range(2):
        total, c = call(ones)
        np.testing.assert_array_equal(f64(total), 129)
        np.testing.assert_array_equal(f64(c), 1)


@pytest.mark.parametrize("name", BACKENDS)
def test_kernels_with_64_bit_types_enabled(name):
    with jax.enable_x64():
        check_fused(make_backend(name), "bfloat16", 8, 72, 72)
