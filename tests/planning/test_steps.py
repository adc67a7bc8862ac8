"""The model of a whole step, and of a cluster's links."""

import dataclasses

import pytest

from shardmap.arguments.options import MoeOptions
from shardmap.kernels.hardware import CHIPS
from shardmap.planning.layout_report import LayoutReport
from shardmap.planning.models import Attention, ExpertSizes, Matrix, Model, ModelSizes
from shardmap.planning.rates import FITTED, KERNELS, Fitted, Kernels, Rates
from shardmap.planning.search import specs_for
from shardmap.planning.step_costs import CostAdder, Roles
from shardmap.planning.steps import REMATS, StepModel, Training
from shardmap.schedule.links import Links

H100 = CHIPS["h100"]
LLAMA = Model(ModelSizes(8192, 28672, 80), None, Attention(64, 8, 128, 128), 128256)
MLP = Model(ModelSizes(4096, 14336))
MOE = Model(ModelSizes(4096, 0, 0), ExpertSizes(4096, 2048, experts=32, top_k=2))
FINE = Model(ModelSizes(2048, 0, 0), ExpertSizes(2048, 768, experts=128, top_k=8))


def layout(model, **mesh):
    return model, specs_for(model, {axis: axis for axis in mesh}), Links.of(H100, mesh)


def training(batch=64, sequence=8192, remat="minimal", microbatches=1, **options):
    options = MoeOptions(**{"dtype": "bfloat16", "overlap": False} | options)
    return Training(batch, sequence, options, remat, microbatches)


@pytest.mark.parametrize(
    ("kind", "axes", "near", "far", "hops"),
    [
        ("all-gather", "b", 3, 0, 3),
        ("all-gather", "a", 3, 3, 4),  # Two of its eight are in each of four nodes.
        ("all-gather", "ab", 28, 3, 10),
        ("reduce-scatter", "ab", 7 / 8, 3 / 32, 10),
        ("all-reduce", "ab", 14 / 8, 6 / 32, 20),
        ("all-to-all", "ab", 7 / 32, 24 / 32, 10),
        ("collective-permute", "a", 0, 1, 1),
    ],
)
def test_links(kind, axes, near, far, hops):
    links = Links.of(H100, {"a": 8, "b": 4})
    want = max(near * 2**30 / 450e9, far * 2**30 / 50e9) + hops * 5e-6
    assert links.seconds(kind, 2**30, tuple(axes)) == pytest.approx(want)
    assert links.crossing == ["a"]


def test_an_axis_that_straddles_nodes_crosses():
    assert Links.of(H100, {"a": 4, "b": 6}).crossing == ["a", "b"]
    assert Links.of(CHIPS["v5p"], {"a": 64, "b": 64}).crossing == []


@pytest.mark.parametrize(
    ("model", "mesh", "options"),
    [
        (MLP, {"data": 2, "fsdp": 4}, {}),
        (MLP, {"fsdp": 4, "tensor": 4}, {}),
        (MLP, {"fsdp": 4, "tensor_sequence": 2}, {"reduce_dtype": "float32"}),
        (MLP, {"data": 2, "fsdp": 2, "context": 2, "tensor_sequence": 4}, {}),
        (MOE, {"data": 2, "fsdp": 2, "expert": 8}, {"transport": "ragged"}),
        (MOE, {"expert": 4, "tensor_sequence": 2}, {"transport": "gather"}),
        (MOE, {"expert": 4, "tensor_sequence": 2}, {"transport": "ragged"}),
        (MOE, {"fsdp": 4, "tensor": 2}, {}),
        (MOE, {"expert": 16}, {"transport": "two_level", "overlap": True}),
        (MOE, {"expert": 8}, {"transport": "all_to_all", "reduce_dtype": "float32"}),
    ],
)
def test_the_formulas_agree_with_the_traced_plan(model, mesh, options):
    given, settings = layout(model, **mesh), training(**options)
    settings = dataclasses.replace(settings, weight_dtype="bfloat16")  # So nothing is cast.
    [(_, cost)] = StepModel(*given).layer_costs(settings)
    [traced] = LayoutReport.of(*given, settings).layers
    rates, roles = Rates.of(given[2]), Roles.of(given[1].dense)
    router = CostAdder(rates, roles, settings.tokens, settings.options, 2)
    if model.experts:  # Which is no part of the plan, as the experts' ids are none of the formulas.
        router.matrix(Matrix(4096, 32, None), True)
        router.norm(4096)
    sent = cost.sent - router.cost.sent
    assert sent == pytest.approx(traced.plan.bytes, rel=0.01 if model.experts else 0)
    compute = sum(cost.compute.values()) - sum(router.cost.compute.values())
    if model.experts:  # A traced layer's time has its copies too.
        compute += sum(cost.memory_bound.values()) - sum(router.cost.memory_bound.values())
    assert compute == pytest.approx(sum(s.compute for s in traced.seconds.values()), rel=0.05)


@pytest.mark.parametrize("quant", ["fp8", "fp8_block"])
def test_the_formulas_count_tokens_that_are_sent_in_8_bits(quant):
    given, settings = layout(MOE, expert=8), training(transport="all_to_all", quant=quant)
    [(_, cost)] = StepModel(*given).layer_costs(settings)
    [traced] = LayoutReport.of(*given, settings).layers
    assert cost.sent == pytest.approx(traced.plan.bytes, rel=0.01)


def test_no_matmul_hides_a_second_hop(monkeypatch):
    monkeypatch.setitem(FITTED, "gpu", FITTED["gpu"]._replace(contention=0))
    wide = Model(ModelSizes(4096, 0, 0), ExpertSizes(4096, 65536, experts=16, top_k=2))
    settings = training(16, transport="two_level", chunks=32, overlap=True)
    step = StepModel(*layout(wide, expert=16)).step(settings)
    with_no_padding = 5 * 8192 * 2 * 7 / 8 * 4096 * 2 / 360e9
    assert step.seconds["token_traffic"] > with_no_padding


def test_the_parts_of_a_step(monkeypatch):
    monkeypatch.setitem(KERNELS, "h100", Kernels(0.8, 0.7, 0.5, 0.9, hides_stores=True))
    monkeypatch.setitem(FITTED, "gpu", Fitted(sustained=0.75, contention=0, routing=1))
    model = StepModel(*layout(LLAMA, fsdp=64))
    step = model.step(training())
    share = 4 * LLAMA.parameters // 64
    assert [step.memory[k] for k in ("weights", "gradients", "optimizer_state")] == [
        share,
        share,
        2 * share,
    ]
    # Six operations for each weight and token, but the embedding's, and causal attention 4.5 times.
    matmuls, attention = 6 * (LLAMA.parameters - 128256 * 8192), 80 * 2 * 8192 * 8192
    at_peak = 8192 * (matmuls / 0.8 + 4.5 * attention / 0.5) / 989e12
    epilogues = 80 * 8192 * 5 * 28672 * 2 / (0.9 * 3.35e12)
    assert step.seconds["compute"] == pytest.approx(at_peak / 0.75 + epilogues, rel=0.01)
    assert step.tokens_per_second_per_device == pytest.approx(8192 / step.time)
    assert step.mfu == pytest.approx(8192 * (matmuls + 3 * attention) / 989e12 / step.time)
    assert step.seconds["exposed_weight_traffic"] < 0.01 * step.time
    lean = model.step(dataclasses.replace(training(), optimizer="sgd", weight_dtype="bfloat16"))
    assert (lean.memory["weights"], lean.memory["optimizer_state"]) == (share // 2, 0)


def test_remat_and_microbatches_trade_time_for_memory():
    model = StepModel(*layout(LLAMA, fsdp=64))
    steps = [model.step(training(128, remat=remat)) for remat in REMATS]
    assert steps[0].time < steps[1].time < steps[2].time < steps[3].time
    each_token = [8192 * 4 + 2048 + 2 * 28672, 8192 * 3 + 2048 + 2 * 28672, 8192 * 3 + 2048, 8192]
    assert [s.memory["saved_activations"] for s in steps] == [
        80 * 16384 * 2 * n for n in each_token
    ]
    halves = model.step(training(128, microbatches=2))
    assert 2 * halves.memory["saved_activations"] == steps[1].memory["saved_activations"]
    assert halves.time > steps[1].time


def test_rings_hide_a_third_of_the_tokens_traffic_inside_a_node():
    def traffic(mesh, overlap):
        step = StepModel(*layout(LLAMA, **mesh)).step(training(overlap=overlap))
        return step.seconds["token_traffic"]

    near, far = {"fsdp": 8, "tensor_sequence": 4}, {"tensor_sequence": 4, "fsdp": 8}
    assert traffic(near, "auto") == pytest.approx(2 / 3 * traffic(near, False))
    assert traffic(far, True) < traffic(far, "auto") == traffic(far, False)


def test_experts_across_nodes():
    def step(devices, **options):
        return StepModel(*layout(FINE, expert=devices)).step(training(devices, 4096, **options))

    ways = "two_level", "all_to_all", "ragged"
    two_level, plain, ragged = (step(32, transport=way).seconds["token_traffic"] for way in ways)
    # In five trips, a token goes to 3 other nodes and then spreads inside each. Or a third of the
    # tokens have room to each of 24 far devices. Or XLA gathers all 8 choices everywhere,
    # which takes longer on NVLink than on the network.
    once = 5 * 4096 * 2048 * 2 / 43e9
    assert 3 * once < two_level < 4.5 * once
    assert (plain, ragged) == pytest.approx((24 / 3 * once, 8 * 28 * once * 43 / 360), rel=0.05)
    pipelined = step(32, overlap=True).seconds  # It cannot hide more than the matmuls last.
    assert 0 < two_level - pipelined["token_traffic"] < pipelined["compute"]
    kept = [step(devices).memory["saved_activations"] for devices in (8, 64)]
    assert kept == [2 * (4096 * 2048 + 1.5 * 4096 * 8 * 2 * 768)] * 2
    assert step(8, buffer_factor=3).memory["saved_activations"] > 1.8 * kept[0]


def test_too_few_tokens_cannot_hide_the_weights():
    step = StepModel(*layout(LLAMA, fsdp=64)).step(training(sequence=256))
    assert step.seconds["exposed_weight_traffic"] > step.seconds["compute"]
