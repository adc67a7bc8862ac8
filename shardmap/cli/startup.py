"""How the commands, the benchmarks and the example start."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
from absl import app, logging


def use_local_devices(cpu_devices: int = 8) -> None:
    """Before JAX starts: sets how many devices a CPU has, and keeps an idle libtpu unloaded.

    libtpu asks a cloud metadata address about its chips when it loads, even where there are none.
    """
    has_tpu = any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))
    if not has_tpu and importlib.util.find_spec("libtpu"):
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        if not jax.config.jax_platforms and not Path("/dev/nvidiactl").exists():
            jax.config.update("jax_platforms", "cpu")
    if jax.config.jax_num_cpu_devices < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        jax.config.update("jax_num_cpu_devices", cpu_devices)


def run_with_flags(main: Callable[[], bool]) -> None:
    """Parses the flags, and exits with 0, with 1 if a check failed, or with 2 for bad input."""

    def guarded(argv: Sequence[str]) -> int:
        try:
            if len(argv) > 1:
                raise ValueError(f"{argv[1]!r} is not a flag. See --help.")
            use_local_devices()
            logging.set_verbosity(logging.WARNING)
            return 0 if main() else 1
        except ValueError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2

    app.run(guarded)
