"""Prints and plots a saved benchmark result."""

from pathlib import Path

from absl import flags

from shardmap.cli.startup import run_with_flags

from . import results

_FILE = flags.DEFINE_string("file", None, "The JSON that a benchmark wrote.", required=True)


def main() -> bool:
    results.report(Path(_FILE.value), results.load(Path(_FILE.value)))
    return True


if __name__ == "__main__":
    run_with_flags(main)
