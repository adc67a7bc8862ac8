"""The flags of `shardmap demo`."""

import argparse

from ..kernels.dispatch import NAMES
from .flag_values import positive
from .startup import use_local_devices

_DENSE_MODEL, _MOE_MODEL = "google/flan-t5-small", "ibm-granite/granite-3.1-1b-a400m-instruct"


def add_flags(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=_demo)
    add = command.add_argument
    add("--moe", action="store_true", help="a layer of experts, with its router")
    add(
        "--model",
        help=f"a name on the Hugging Face hub, or a folder (default: {_DENSE_MODEL}, or with "
        f"--moe {_MOE_MODEL})",
    )
    add("--layer", type=int, default=0, help="which of its MLPs (default: 0)")
    add(
        "--backend",
        action="append",
        choices=NAMES,
        help="may be repeated; the first is timed (default: auto, or on a CPU both Pallas ones)",
    )
    add("--sequence", type=positive, default=16, help="tokens in each of 8 sequences (default: 16)")
    add("--verbose", action="store_true", help="print each layout's plan too")


def _demo(args: argparse.Namespace) -> int:
    from . import demo, moe_demo

    use_local_devices()
    run, usual = (moe_demo.run, _MOE_MODEL) if args.moe else (demo.run, _DENSE_MODEL)
    model = usual if args.model is None else args.model
    return 0 if run(model, args.layer, args.backend or [], args.sequence, args.verbose) else 1
