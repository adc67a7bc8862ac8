"""Every use of `jax._src`. Each import waits until it is needed."""

import jax


def backends_have_started() -> bool:
    """Whether devices can be listed without claiming any, or spoiling `jax.distributed`."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def gpu_interpreter(detect_races: bool) -> object:
    """The Mosaic GPU interpreter's parameters, which JAX 0.11 does not export."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    # Asynchronous operations take these clocks in turn. Of two that share one, a wait for either
    # counts for both, so with the default of 5 a race can go unseen.
    return InterpretGPUParams(detect_races=detect_races, num_tma_threads_per_device=1024)


def gpu_race_found() -> bool:
    """Whether the last interpreted GPU kernel raced. JAX 0.11 only prints a race."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    races = gpu_callbacks._races
    return races is not None and races.races_found


def reset_interpreters() -> None:
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import tpu as pltpu

    gpu_callbacks.reset_gpu_interpret_mode_state()
    pltpu.reset_tpu_interpret_mode_state()


class _PytreeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


def keep_nnx_importable() -> None:
    """`flax.nnx` 0.12.12 imports a table that JAX 0.12.2 dropped, to ask if a type is a pytree."""
    from jax._src import tree_util

    vars(tree_util).setdefault("_registry", _PytreeTypes())
