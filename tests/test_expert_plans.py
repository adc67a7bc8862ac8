"""What a mixture of experts decides at real sizes: its transport, its pieces and its buffers."""

import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmap
from shardmap import MoeSpecs
from shardmap.schedule.buffers import Load

SPECS = MoeSpecs.from_axes(expert="e")
TOKENS = ("x", "y", "dy", "dx")


def plan(devices, k=8, tokens=4096, chip="h100", **options):
    """For Qwen3-30B-A3B's layer."""
    wi, rows = (128, 2048, 768), (devices, tokens)
    shapes = (*rows, 2048), (wi, wi), (128, 768, 2048), (*rows, k)
    return shardmap.plan(SPECS, {"e": devices}, *shapes, chip=chip, **options)


@pytest.mark.parametrize(
    ("devices", "k", "chip", "transport"),
    [
        (8, 2, "h100", "ragged"),
        (8, 8, "h100", "gather"),
        (8, 2, "v5p", "ragged"),
        # Where XLA's ragged all-to-all is not known to work.
        (8, 2, None, "all_to_all"),
        (8, 2, "b200", "all_to_all"),
        (8, 2, "h100-pcie", "all_to_all"),
        (32, 8, "h100", "two_level"),
    ],
)
def test_auto_takes_the_transport_that_is_modelled_fastest(devices, k, chip, transport):
    found = plan(devices, k, chip=chip)
    assert found.transport.name == transport
    assert str(found).splitlines()[-1].startswith(f"transport: {transport}, since ")
    if transport in ("gather", "ragged"):
        sent = sum(c.bytes for c in found if c.array in TOKENS)
        assert sent == 5 * 7 * 4096 * 2048 * 2 * (k / 8 if transport == "ragged" else 1)


def test_ragged_is_listed_as_the_all_gather_that_it_is_across_gpu_nodes():
    found = plan(32, transport="ragged", overlap=False)
    assert {c.kind for c in found if c.array in TOKENS} == {"all-gather"}
    assert sum(c.bytes for c in found if c.array in TOKENS) == 5 * 31 * 4096 * 8 * 2048 * 2
    assert found.transport.reason.endswith("an all-gather across nodes of 8")
    on_a_tpu = plan(32, chip="v5p", transport="ragged")
    assert {c.kind for c in on_a_tpu if c.array in TOKENS} == {"ragged-all-to-all"}


def test_a_token_crosses_the_network_once_for_each_other_node():
    far = [c for c in plan(32) if c.level == "between nodes" and c.array in TOKENS]
    assert sum(c.bytes for c in far) == 5 * 3 * 4096 * 2048 * 2
    # With more nodes than a token has experts, most are sent nothing.
    far = [c for c in plan(128).forward if c.level == "between nodes" and c.array == "x"]
    assert {c.kind for c in far} == {"all-to-all"}
    assert sum(c.bytes for c in far) < 8 * 4096 * 2048 * 2


@pytest.mark.parametrize("devices", [8, 64])
def test_buffers_hold_one_and_a_half_even_shares_on_any_mesh(devices):
    pieces, rows, _, _ = plan(devices).pieces
    assert 1.4 < pieces * rows / (4096 * 8) <= 1.5


def test_options_size_the_buffers():
    def rows(**options):
        return plan(8, overlap=False, **options).pieces.rows

    assert rows(capacity_factor=1.25) == 1.25 * 4096 * 8
    assert rows(buffer_factor=2) == pytest.approx(2 * 4096 * 8, rel=0.07)
    assert rows(buffer_factor=math.inf) >= 8 * 4096 * 8


def test_decoding_takes_one_piece_and_one_round():
    found = plan(8, tokens=2)
    assert (found.transport.name, found.pieces.pieces) == ("gather", 1)
    assert "overflow" not in {c.array for c in found}


def test_each_weights_gradient_and_dx_take_one_matmul():
    runs = {p.array: p.runs for p in plan(8, chunks=4).products}
    assert runs == {"hidden": 4, "y": 4, "dpreact": 4, "dx": 4, "dwo": 1, "dwi": 2}


@given(
    st.integers(1, 3000),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([2, 8, 32]),
    st.sampled_from([1, 64, 256]),
)
def test_a_random_even_routing_fits_the_default_buffers(tokens, k, devices, block):
    rng, load = np.random.default_rng(tokens), Load(tokens, k, 64, 64 // devices)
    ids = rng.random((tokens, 64)).argsort()[:, :k]
    sizes = np.bincount(ids.ravel(), minlength=64)[: load.held]
    assert (sizes + -sizes % block).sum() <= load.rows(block, None, None)
    assert (ids < load.held).any(1).sum() <= load.tokens_for(tokens, load.held, None, 1.5)


def test_the_tensor_scales_of_nvfp4_are_listed_where_whole_experts_are_gathered():
    w = jax.eval_shape(lambda w: shardmap.quantize(w, "nvfp4"), np.zeros((8, 32, 32), "float32"))
    specs = MoeSpecs(x=jax.P("f"), wi=jax.P(("e", "f")), wo=jax.P(("e", "f")), hidden=jax.P("e"))
    found = shardmap.plan(specs, {"f": 2, "e": 4}, (16, 32), w, w, (16, 2))
    scales = [(c.dtype, c.shape) for c in found.forward if c.array == "wo_scale"]
    assert scales == [("float8_e4m3fn", (1, 2, 32)), ("float32", (1, 1, 1))]


def test_a_plan_with_no_arrays_and_one_with_a_stray_option():
    plan = shardmap.plan(
        MoeSpecs.from_axes(fsdp="f", expert="e"), {"f": 2, "e": 4}, transport="ragged"
    )
    assert {(c.array, c.axes) for c in plan.forward} == {
        ("wi", ("f",)),
        ("wo", ("f",)),
        ("counts", ("e",)),
        ("overflow", ("e",)),
        ("x", ("e",)),
        ("y", ("e",)),
    }
    with pytest.raises(TypeError, match="transport is given, but specs is a MlpSpecs"):
        shardmap.plan(shardmap.MlpSpecs.from_axes(), {}, transport="ragged")
