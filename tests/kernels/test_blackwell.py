"""The Blackwell kernel against float64. On a CPU it is interpreted, with the race detector on."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import test_eight_bits
import test_grouped
from helpers import (
    TP,
    check_mlp,
    check_moe,
    make_mesh,
    mlp_args,
    moe_args,
    normal,
    with_gradients,
    worst,
)
from jax.experimental.pallas import mosaic_gpu as plgpu
from reference import f64
from test_grouped import Rows
from test_kernels import assert_each_tile_close, check_fused, matmul_on

from shardmap import mlp
from shardmap.arguments import backends
from shardmap.kernels import dispatch, fused_mlp_pallas
from shardmap.kernels.activations import Activation
from shardmap.kernels.blackwell.backend import BlackwellBackend
from shardmap.kernels.blackwell.tiles import writes_its_forms
from shardmap.kernels.epilogues import gate_up, matmul, quantization
from shardmap.kernels.groups import Groups
from shardmap.kernels.hardware import CHIPS, Device
from shardmap.kernels.hopper.tiles import GpuTiles
from shardmap.kernels.outputs import Output
from shardmap.kernels.problem import UnsupportedError
from shardmap.kernels.xla import XlaBackend
from shardmap.quant.recipes import RECIPES
from shardmap.tuning.check import against_float64
from shardmap.tuning.expert_workloads import operations, parse_shape

ON_CPU = jax.default_backend() == "cpu"
DEVICE = CHIPS["b200"].device if ON_CPU else Device.default()
B200 = BlackwellBackend(
    device=dataclasses.replace(DEVICE, cores=2), interpret=ON_CPU, detect_races=True
)
SINGLE, PAIR = GpuTiles(n=64, stages=2, band=2), GpuTiles(n=128, stages=2, band=2, cluster=2)

pytestmark = pytest.mark.skipif(not B200.runs_on(DEVICE), reason="It needs a CPU or a B200.")
slow = pytest.mark.slow


def runner(tiles):
    return functools.partial(B200, tiles=tiles)


@slow
@pytest.mark.parametrize(
    ("tiles", "dtype", "form"), [(SINGLE, "float16", "pair"), (PAIR, "bfloat16", "fused")]
)
def test_fused_operations(tiles, dtype, form):
    """Every edge is ragged, and one pair's second block has no rows."""
    check_fused(runner(tiles), dtype, 267, 136, 168, form=form)


@pytest.mark.parametrize(
    ("tiles", "ta", "tb"),
    [
        (PAIR, True, False),
        pytest.param(dataclasses.replace(PAIR, n=64, stages=3, wave=2), False, True, marks=slow),
        pytest.param(dataclasses.replace(SINGLE, n=256), True, True, marks=slow),
    ],
)
def test_matmul_transposes(tiles, ta, tb):
    a, b = normal((139, 200), "bfloat16"), normal((200, 296), "bfloat16")
    options = {"transpose_a": ta, "transpose_b": tb, "out_dtype": jnp.float32}
    got = matmul_on(runner(tiles), a.T if ta else a, b.T if tb else b, **options)
    assert_each_tile_close(got, f64(a) @ f64(b), "float32")


@slow
def test_grouped_fused_operations():
    test_grouped.check_fused(runner(SINGLE), "bfloat16", k=72, n=72)


@slow
def test_grouped_matmuls_in_pairs():
    test_grouped.check_plain(runner(PAIR), (128,), Rows((0, 130, 0, 7), 256))


@slow
def test_several_terms_in_one_sum():
    test_grouped.check_terms(runner(SINGLE))


@pytest.fixture
def in_eight_bits(monkeypatch):
    """Gives the checks of the other backends this one, with the tiles in place of a name."""
    monkeypatch.setattr(test_eight_bits, "runner", lambda t: runner(dataclasses.replace(t, k=128)))


@slow
@pytest.mark.usefixtures("in_eight_bits")
@pytest.mark.parametrize(("form", "transposed"), [("int8_runs", "tn"), ("int8", "nn")])
def test_scaled_matmul(form, transposed):
    test_eight_bits.test_matmul(SINGLE, form, transposed)


@slow
@pytest.mark.usefixtures("in_eight_bits")
@pytest.mark.parametrize("form", ["e5m2_by_e4m3", "e4m3_squares"])
def test_scaled_fused_operations_and_their_maxima(form):
    tiles = dataclasses.replace(PAIR, n=64)
    test_eight_bits.test_the_fused_kernels_and_their_maxima(tiles, form, 256, 128)


@pytest.fixture
def on_b200(monkeypatch):
    real = backends.dispatcher_on
    monkeypatch.setattr(backends, "dispatcher_on", lambda _, *rest: real(DEVICE, *rest))
    launched, launch = [], BlackwellBackend.launch

    def counted(backend, problem, tiles):
        launched.append(problem.spec.name)
        return launch(dataclasses.replace(backend, detect_races=True), problem, tiles)

    monkeypatch.setattr(BlackwellBackend, "launch", counted)
    return launched


@slow
@pytest.mark.skipif(not ON_CPU, reason="It needs four devices.")
def test_a_sharded_layer(on_b200):
    args, mesh = mlp_args((48,), 64, 128, "bfloat16"), make_mesh(dp=2, tp=2)
    check_mlp(args, TP, mesh=mesh, backend="pallas_gpu")
    assert set(on_b200) == {"shardmap_gate_up", "shardmap_gate_up_grad", "shardmap_matmul"}


@slow
def test_experts(on_b200):
    check_moe(moe_args((12,), 64, 64, 2, 1, "bfloat16"), backend="pallas_gpu", interpret=ON_CPU)
    assert "shardmap_grouped_gate_up_grad" in on_b200


@slow
@pytest.mark.skipif(not ON_CPU, reason="Only the interpreter sees races.")
def test_a_slot_that_is_released_before_it_is_read_is_a_race(monkeypatch):
    monkeypatch.setattr(plgpu, "wait_load_tmem", lambda: None)
    fused_mlp_pallas._jitted.cache_clear()
    a, b = normal((256, 64), "bfloat16"), normal((64, 384), "bfloat16")
    with pytest.raises(Exception, match=r"data race|RACE DETECTED"):
        np.asarray(matmul_on(runner(PAIR), a, b))


def test_the_chip_chooses_the_main_loop():
    def kind(chip):
        return dispatch.backend_type("pallas_gpu", CHIPS[chip].device).__name__

    assert {kind(chip) for chip in ("b200", "gb200", "b300", "gb300")} == {"BlackwellBackend"}
    assert kind("h100") == "HopperBackend"


def test_dense_matmuls_take_pairs_by_default():
    backend = BlackwellBackend(device=CHIPS["b200"].device)
    for work in operations(parse_shape("llama3-8b")):
        assert backend.configs(work.problem("bfloat16"))[0].cluster == 2


def test_what_it_does_not_serve_is_refused():
    backend, x = BlackwellBackend(device=CHIPS["b200"].device), np.zeros((256, 64), "bfloat16")
    w, groups = np.zeros((2, 64, 64), "bfloat16"), Groups.of(jnp.array([3, 4]), 256, 64)
    assert "padded to 128 rows" in backend.unsupported(matmul(x, w, groups=groups))
    assert "float32" in backend.unsupported(matmul(x.astype("f"), w[0].astype("f")))
    in_int8 = operations(parse_shape("tiny"), quant="int8")[1].problem("bfloat16")
    assert backend.unsupported(in_int8) is None
    assert "no int8" in BlackwellBackend(device=CHIPS["b300"].device).unsupported(in_int8)
    for tiles in (GpuTiles(pingpong=True), GpuTiles(m=256), GpuTiles(n=192), PAIR):
        with pytest.raises(UnsupportedError):
            backend.fit(matmul(x, w[0]), tiles)


@slow
@pytest.mark.parametrize(
    ("shape", "name", "tiles"),
    [
        ("264x160x328", "gate_up_train", PAIR),
        ("264x328x160", "matmul_y", dataclasses.replace(PAIR, n=256)),
        ("264x160x136", "gate_up_grad", dataclasses.replace(SINGLE, n=128)),
        ("40x128x256x3x1", "gate_up_grad", dataclasses.replace(SINGLE, n=128)),
        ("40x160x136x3x1", "gate_up", dataclasses.replace(SINGLE, n=128)),
        ("40x264x136x3x1", "matmul_dwi", PAIR),
    ],
)
def test_mxfp8(shape, name, tiles):
    """Scales differ by up to 2**6, so one that is out of place is seen."""
    (work,) = (w for w in operations(parse_shape(shape), quant="mxfp8") if w.name == name)
    rng = np.random.default_rng(0)

    def varied(x):
        if x.dtype != jnp.float8_e8m0fnu:
            return x
        return (x.view(np.uint8) - rng.integers(0, 7, x.shape, np.uint8)).view(x.dtype)

    inputs = jax.tree.map(varied, jax.device_get(work.random_inputs("bfloat16")))
    assert work.problem("bfloat16").is_microscaled
    test = against_float64(work, inputs, jnp.dtype("bfloat16"))
    assert test(B200, dataclasses.replace(tiles, k=128)).failure is None


@slow
@pytest.mark.parametrize(("t", "d", "dtype"), [(40, 96, "float32"), (128, 128, "bfloat16")])
def test_an_mlp_in_mxfp8_has_the_numbers_of_xla(t, d, dtype, on_b200):
    """In whole tiles the kernels quantise too, and gate and up stay in one array."""
    args, dy = mlp_args((t,), d, d, dtype), normal((t, d), dtype, seed=9)
    ours, theirs = (
        with_gradients(lambda a, b=b: mlp(**a, quant="mxfp8", backend=b, interpret=ON_CPU))(
            args, dy
        )
        for b in ("pallas_gpu", "xla")
    )
    assert ("shardmap_quantize" in on_b200) == (t == 128)
    # XLA takes gate and up apart, and so rounds dx after each.
    assert reference.error(ours[1].pop("x"), f64(theirs[1].pop("x"))) < 2**-8
    assert worst(ours, jax.tree.map(f64, theirs)) < 1e-3


def assert_same_forms(problem, tiles=None):
    ours, theirs = B200(problem, tiles), jax.jit(XlaBackend(device=None).__call__)(problem)
    assert writes_its_forms(problem)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(f64(x), f64(y)), ours, theirs)


def in_both_forms(output):
    targets = {kind: RECIPES["mxfp8"].activation_format(kind, False) for kind in ("y", "dw")}
    return [output.quantized(target, kind == "dw") for kind, target in targets.items()]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((128, 256), "bfloat16"), pytest.param((2, 256, 128), "float32", marks=slow)],
)
def test_one_read_writes_the_bits_of_xla(shape, dtype):
    x = (normal(shape) * np.exp2(8 * normal(shape, seed=1))).astype(dtype)
    x[..., :32, :32] = 0
    assert_same_forms(quantization(x, in_both_forms(Output("out", x.dtype))))


@slow
def test_an_epilogue_writes_the_bits_of_xla():
    """The sums are of small integers, and so are exact in any order."""
    x, wi = (np.rint(normal(shape)).astype("bfloat16") for shape in [(256, 64), (64, 2, 256)])
    problem = gate_up(x, (wi,), Activation.parse("relu"), keep_preact=True)
    hidden, preact = problem.outputs
    assert_same_forms(problem.with_outputs([preact, *in_both_forms(hidden)]), PAIR)
