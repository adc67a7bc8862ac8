"""`offline_mesh`: auditing what a GPU would run, with no GPU."""

import jax
import jax.numpy as jnp
import pytest
from helpers import abstract
from jax.sharding import PartitionSpec as P

import shardmap


@pytest.mark.cuda_plugin
@pytest.mark.parametrize("axes", [{"a": 1, "b": 4}, {"a": 8, "b": 8}], ids=str)
def test_a_mesh_of_any_size_is_audited(axes):
    mesh = shardmap.offline_mesh(axes)
    gather = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, P()))
    [found] = shardmap.audit(gather, abstract((64, 128), mesh, P("b"))).collectives
    assert (found.kind, found.axes, found.devices) == ("all-gather", ("b",), axes["b"])


@pytest.mark.cuda_plugin
def test_fp8_products_go_to_cublas():
    x = abstract((256, 512), shardmap.offline_mesh({"a": 1}), P(), jnp.float8_e4m3fn)
    product = jax.jit(lambda a, b: jnp.dot(a, b.T, preferred_element_type=jnp.bfloat16))
    compiled = product.lower(x, x).compile({"xla_gpu_enable_triton_gemm": False})
    assert "__cublas$lt$matmul$f8" in compiled.as_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (((2, 4),), "Give each axis a size"),
        (({"a": 0},), "Give each axis a size"),
        (({"a": 8}, "h1000"), "chip='h1000' is unknown"),
        (({"a": 16}, "v5p"), "use 8 at most"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(ValueError, match=message):
        shardmap.offline_mesh(*args)
