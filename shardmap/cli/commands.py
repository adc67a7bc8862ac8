"""The `shardmap` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
from absl.flags import argparse_flags

from .. import __version__
from ..kernels.dispatch import KERNELS, NAMES
from ..tables import printable
from ..tuning import expert_workloads
from ..tuning.expert_workloads import ExpertShape, parse_shape
from ..tuning.workloads import FORMS, SHAPES, Shape
from . import audit_command, explain_command
from .flag_values import DTYPE, QUANT, positive
from .startup import use_local_devices

_DENSE_MODEL, _MOE_MODEL = "google/flan-t5-small", "ibm-granite/granite-3.1-1b-a400m-instruct"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.run(args))
    except ValueError as error:
        lines = map(printable, str(error).splitlines())
        print("shardmap: error:", "\n".join(lines), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = argparse_flags.ArgumentParser(
        prog="shardmap", description="A fused MLP and GEMM with every collective stated."
    )
    parser.add_argument("--version", action="version", version=f"shardmap {__version__}")
    commands = parser.add_subparsers(
        required=True, metavar="COMMAND", parser_class=argparse.ArgumentParser
    )

    demo = commands.add_parser("demo", help="run a real model's MLP under both fault layouts")
    demo.set_defaults(run=_demo)
    demo.add_argument("--moe", action="store_true", help="a layer of experts, with its router")
    demo.add_argument(
        "--model",
        help=f"a name on the Hugging Face hub, or a folder (default: {_DENSE_MODEL}, or with "
        f"--moe {_MOE_MODEL})",
    )
    demo.add_argument("--layer", type=int, default=0, help="which of its MLPs (default: 0)")
    demo.add_argument(
        "--backend",
        action="append",
        choices=NAMES,
        help="may be repeated (default: the device's kernels, or on a CPU both Pallas backends)",
    )
    demo.add_argument(
        "--sequence", type=positive, default=16, help="tokens in each of 8 sequences (default: 16)"
    )

    check = commands.add_parser("check", help="test each kernel on this device, and time it")
    check.set_defaults(run=_check)
    _add_workload(check)
    check.add_argument(
        "--backend",
        action="append",
        choices=KERNELS,
        help="may be repeated (default: all that run here)",
    )
    check.add_argument("--all", action="store_true", help="all seven matmuls, not three")

    tune = commands.add_parser("tune", help="time each operation's candidates, for backend='auto'")
    tune.set_defaults(run=_tune)
    _add_workload(tune)
    tune.add_argument(
        "--file", type=Path, help="the tuning file (default: the one that auto reads)"
    )
    tune.add_argument("--seconds", type=positive, help="start no operation after this long")

    explain_command.add_flags(
        commands.add_parser("explain", help="show what a layout costs, or search for the best")
    )
    audit_command.add_flags(
        commands.add_parser("audit", help="list and judge the collectives in an HLO dump")
    )
    return parser


def _add_workload(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--shape",
        action="append",
        help="one device's TxDxF, or TxDxFxExK for experts, or one of "
        f"{', '.join([*SHAPES, *expert_workloads.SHAPES])}; may be repeated "
        "(default: llama3-8b, or a small one on a CPU)",
    )
    add("--wi", action="append", choices=FORMS, help="its form; may be repeated (default: fused)")
    add("--dtype", default="bfloat16", **DTYPE)
    add("--quant", **QUANT)


def _demo(args: argparse.Namespace) -> int:
    from . import demo, moe_demo

    use_local_devices()
    run, usual = (moe_demo.run, _MOE_MODEL) if args.moe else (demo.run, _DENSE_MODEL)
    return (
        0
        if run(
            usual if args.model is None else args.model,
            args.layer,
            args.backend or [],
            args.sequence,
        )
        else 1
    )


def _workloads(args: argparse.Namespace, on_cpu: str) -> list[tuple[Shape | ExpertShape, str]]:
    use_local_devices()
    names = args.shape or [on_cpu if jax.default_backend() == "cpu" else "llama3-8b"]
    return [(parse_shape(name), form) for name in names for form in args.wi or FORMS[:1]]


def _check(args: argparse.Namespace) -> int:
    from ..tuning import check

    workloads, dtype = _workloads(args, "264x128x192"), jax.numpy.dtype(args.dtype)
    return 0 if check.run(workloads, dtype, args.backend, args.all, quant=args.quant) else 1


def _tune(args: argparse.Namespace) -> int:
    from ..kernels import tuning_file
    from ..tuning import tune

    workloads, file = _workloads(args, "tiny"), args.file or tuning_file.path()
    dtype = jax.numpy.dtype(args.dtype)
    return 0 if tune.run(workloads, dtype, file, args.seconds, quant=args.quant) else 1
