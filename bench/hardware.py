"""On an accelerator: the kernel tests compiled, then tuning and benchmarks, in ten minutes."""

import os
import sys
import time
from pathlib import Path

from absl import flags

from shardmap.cli.startup import run_with_flags
from shardmap.kernels import tuning_file
from shardmap.tables import format_table

from .stages import run_stage

_OUT = flags.DEFINE_string("out", "bench-results", "The folder for logs, tuning and results.")
_SECONDS = flags.DEFINE_integer("seconds", 570, "The time for all stages.", lower_bound=1)
_PLATFORM = flags.DEFINE_enum("platform", "cuda", ["cuda", "tpu", "cpu"], "cpu is a rehearsal.")
_TESTS = flags.DEFINE_string("tests", "", "Runs only the kernel tests that match this pytest -k.")


def main() -> bool:
    out, platform = Path(_OUT.value).resolve(), _PLATFORM.value
    out.mkdir(parents=True, exist_ok=True)
    tuned = out / "tuning.json"
    env = {key: value for key, value in os.environ.items() if key != tuning_file.VARIABLE}
    env |= {"JAX_PLATFORMS": platform, "SHARDMAP_TEST_DEVICE": platform, "PYTHONUNBUFFERED": "1"}
    shapes = ["tiny"] if platform == "cpu" else ["llama3-8b", "small"]
    # Each stage's arguments, and the share of the whole time by which it must end.
    stages = {
        "tests": (["pytest", "-q", "-rs", "tests/test_kernels.py", "-k", _TESTS.value], 0.22),
        "tune": (["shardmap", "tune", f"--file={tuned}", *(f"--shape={s}" for s in shapes)], 0.5),
        "micro": (["bench.micro", f"--out={out}"], 0.95),
        "sharded": (["bench.sharded", f"--out={out}", "--seconds=1"], 1.0),
    }
    start, rows = time.monotonic(), []
    for name, (arguments, share) in stages.items():
        print(f"\n=== {name}", flush=True)
        began = time.monotonic()
        left = max(start + share * _SECONDS.value - began, 0)
        # These two stop by themselves, early enough to finish a race and print their report.
        if flag := {"tune": "--seconds", "micro": "--deadline"}.get(name):
            arguments = [*arguments, f"{flag}={max(int(left) - 40, 1)}"]
        verdict = run_stage([sys.executable, "-m", *arguments], env, out / f"{name}.log", left)
        rows.append([name, verdict, f"{time.monotonic() - began:.0f} s"])
        if tuned.exists():
            env[tuning_file.VARIABLE] = str(tuned)
    print(f"\n{format_table([['stage', 'result', 'time'], *rows], right=1)}\nResults are in {out}")
    return all(verdict == "passed" for _, verdict, _ in rows)


if __name__ == "__main__":
    run_with_flags(main)
