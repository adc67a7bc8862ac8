"""On an accelerator, in ten minutes: checks and times the kernels, tunes them, and times again."""

import os
import sys
import time
from pathlib import Path

from absl import flags

from shardmap.cli.startup import run_with_flags
from shardmap.kernels import tuning_file
from shardmap.tables import format_table

from .common import only_known
from .stages import run_stage

_OUT = flags.DEFINE_string("out", "bench-results", "The folder for logs, tuning and results.")
_SECONDS = flags.DEFINE_integer("seconds", 570, "The time for all stages.", lower_bound=1)
_PLATFORM = flags.DEFINE_enum("platform", "cuda", ["cuda", "tpu", "cpu"], "cpu is a rehearsal.")
_STAGES = flags.DEFINE_list("stages", [], "Such as check,defaults. Default: all.")
_TESTS = flags.DEFINE_string("tests", "", "Runs only the kernel tests that match this pytest -k.")
_TEST_FILES = ("blackwell", "kernels", "grouped", "eight_bits")


def main() -> bool:
    out, platform = Path(_OUT.value).resolve(), _PLATFORM.value
    out.mkdir(parents=True, exist_ok=True)
    # An empty file until `tune` runs, so that the defaults are timed and not the user's own tuning.
    tuned = out / "tuning.json"
    if tuned.exists():
        tuned.rename(out / f"tuning-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json")
    tuning_file.create(tuned)
    env = os.environ | {tuning_file.VARIABLE: str(tuned), "PYTHONUNBUFFERED": "1"}
    env |= {"JAX_PLATFORMS": platform, "SHARDMAP_TEST_DEVICE": platform}
    shapes = ["tiny"] if platform == "cpu" else ["llama3-8b", "small"]
    experts = ["tiny-moe"] if platform == "cpu" else ["qwen3-30b-a3b"]
    # The first model under both routings, before the time is up. A rehearsal tries one transport.
    routings = [f"--shapes={experts[0]},{experts[0]}-skewed,mixtral-8x7b,deepseek-v3-skewed"]
    if platform == "cpu":
        routings = [f"--shapes={experts[0]}-skewed", "--transports=all_to_all"]
    recipes = ["--quant=int8"] if platform == "cpu" else []
    # A CPU's times mean nothing, so a rehearsal takes as few as it can.
    timing = [f"--out={out}", *(["--seconds=0"] if platform == "cpu" else [])]
    sharded = ["--shape=64x32x64"] if platform == "cpu" else ["--seconds=1"]
    micro = ["bench.micro", *timing]
    files = [f"tests/kernels/test_{name}.py" for name in _TEST_FILES]
    # Only the interpreters make them slow.
    tests = ["pytest", "-v", "-rfEs", "--tb=short", "-m", "slow or not slow", *files]
    tuned_rows = [f"--shapes={','.join(shapes)}", "--work=mlp_train", "--contenders=auto"]
    # Each stage's arguments, and its share of the time. What a stage does not use goes to the next.
    stages = {
        "check": (["shardmap", "check"], 0.14),
        "first_use": (["bench.first_use", f"--shape={shapes[0]}"], 0.06),
        "defaults": (micro, 0.18),
        "experts": (["bench.experts", *timing, *routings], 0.14),
        "eight_bits": (["bench.eight_bits", *timing, f"--shapes={shapes[0]}", *recipes], 0.16),
        "tests": ([*tests, "-k", _TESTS.value], 0.16),
        "tune": (["shardmap", "tune", *(f"--shape={shape}" for shape in shapes + experts)], 0.12),
        "tuned": ([*micro, *tuned_rows], 0.06),
        "sharded": (["bench.sharded", *timing, *sharded], 0.04),
    }
    wanted = only_known("stages", _STAGES.value, list(stages))
    shares = {name: share for name, (_, share) in stages.items() if name in wanted}
    start, allowed, rows = time.monotonic(), 0.0, []
    for name, share in shares.items():
        print(f"\n=== {name}", flush=True)
        arguments, began = stages[name][0], time.monotonic()
        allowed += _SECONDS.value * share / sum(shares.values())
        left = max(start + allowed - began, 0)
        # These stop by themselves, early enough to finish a row and print their report.
        deadlines = dict.fromkeys(("defaults", "experts", "eight_bits"), "--deadline")
        if flag := (deadlines | {"tune": "--seconds"}).get(name):
            arguments = [*arguments, f"{flag}={max(int(left) - 40, 1)}"]
        verdict = run_stage([sys.executable, "-m", *arguments], env, out / f"{name}.log", left)
        rows.append([name, verdict, f"{time.monotonic() - began:.0f} s"])
    print(f"\n{format_table([['stage', 'result', 'time'], *rows], right=1)}\nResults are in {out}")
    return all(verdict == "passed" for _, verdict, _ in rows)


if __name__ == "__main__":
    run_with_flags(main)
