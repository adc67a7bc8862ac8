"""Two processes on loopback give the one-process result. Run as a script, this is one of them."""

import socket
import subprocess
import sys

import jax
import numpy as np
import optax
from safetensors.numpy import load_file

import shardmap
from shardmap import GemmSpecs, MlpSpecs
from shardmap.checkpoints import HfCheckpoint, save_hf, to_hf


def train(folder):
    """Takes steps with dropout, exports the weights, and returns the losses and a reloaded sum."""
    from flax import nnx  # On JAX 0.12.2, it loads only after shardmap.

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("fsdp", "tp"))
    axes = {"fsdp": "fsdp", "tensor_sequence": "tp"}
    specs, data = MlpSpecs.from_axes(**axes), np.random.default_rng(0).normal(size=(4, 8, 16))
    with jax.set_mesh(mesh):
        rngs = nnx.Rngs(0)
        mlp = shardmap.nnx.Mlp(16, 32, specs=specs, dropout_rate=0.1, rngs=rngs)
        model = nnx.Sequential(
            mlp, shardmap.nnx.Linear(16, 16, specs=GemmSpecs.from_axes(**axes), rngs=rngs)
        )
        optimiser = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        x = jax.make_array_from_callback(
            data.shape, jax.NamedSharding(mesh, specs.x), lambda i: data[i].astype("f4")
        )

        @nnx.jit
        def step(model, optimiser, x):
            loss, grads = nnx.value_and_grad(lambda model: ((model(x) - x) ** 2).mean())(model)
            optimiser.update(model, grads)
            return loss

        losses = [float(step(model, optimiser, x)) for _ in range(3)]
        save_hf(folder, to_hf(nnx.to_pure_dict(nnx.state(mlp, nnx.Param)), "mlp"), {})
        return [*losses, float(abs(HfCheckpoint(folder).mlp(0, specs)["wi"]["kernel"]).sum())]


def test_two_processes_give_the_one_process_result(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, address, str(tmp_path / "two")]
    workers = [
        subprocess.Popen([*command, str(i)], stdout=subprocess.PIPE, text=True) for i in range(2)
    ]
    try:
        want = train(tmp_path / "one")
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert want[2] < want[0]
    for worker, output in zip(workers, outputs, strict=True):
        assert worker.returncode == 0
        np.testing.assert_allclose(
            [float(v) for v in output.splitlines()[-1].split()], want, rtol=1e-6
        )
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), one, two)


if __name__ == "__main__":
    address, folder, number = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(number),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    print(*train(folder))
