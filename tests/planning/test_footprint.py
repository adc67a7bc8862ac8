"""The memory model against the H100 compiler's count. Run with `-m cuda_plugin`."""

import jax.numpy as jnp
import pytest
from helpers import abstract_mlp, lower_loss, make_mesh

import shardmap
from shardmap import MlpSpecs
from shardmap.kernels.hardware import CHIPS
from shardmap.ops.options import Options
from shardmap.planning.explain import ModelSizes, explain
from shardmap.tuning import offline

pytestmark = pytest.mark.cuda_plugin


@pytest.mark.parametrize(
    ("roles", "options"),
    [
        ({"data": ("a", "b")}, {}),
        ({"fsdp": ("a", "b")}, {}),
        ({"fsdp": ("a", "b")}, {"save": "nothing"}),
        ({"fsdp": ("a", "b")}, {"save": "nothing", "chunks": 8}),
        ({"fsdp": "a", "tensor_sequence": "b"}, {"overlap": False}),
    ],
    ids=["data", "fsdp", "nothing_saved", "chunks", "tensor_sequence"],
)
@pytest.mark.parametrize(("sequence", "d", "f"), [(32768, 4096, 14336), (8192, 2048, 5632)])
def test_one_layer(sequence, d, f, roles, options):
    mesh, specs = make_mesh(devices=offline.devices("h100"), a=2, b=4), MlpSpecs.from_axes(**roles)
    tokens = 8, sequence
    args = abstract_mlp(specs, mesh, tokens, d, f)
    lowered = lower_loss(lambda *a: shardmap.mlp(*a, specs, **options), *args.values())
    count = lowered.compile().memory_analysis()
    compiled = count.argument_size_in_bytes + count.output_size_in_bytes + count.temp_size_in_bytes
    settings = Options(dtype=jnp.bfloat16, **options)
    model = explain(specs, dict(mesh.shape), ModelSizes(d, f), tokens, CHIPS["h100"], settings)
    assert model.memory.total(1) == pytest.approx(compiled, rel=0.15)
