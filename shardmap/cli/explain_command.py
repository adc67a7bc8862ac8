"""`shardmap explain`."""

import argparse
import json
import math
from pathlib import Path
from typing import get_args

from ..arguments.options import MoeOptions, Overlap, Transport
from ..auditing.hlo_text import MAX_DEVICES
from ..kernels.hardware import CHIPS
from ..planning import accuracy, plots
from ..planning.layout_report import LayoutReport
from ..planning.models import Model
from ..planning.reports import OPTIONS
from ..planning.search import search
from ..planning.search_report import SearchReport
from ..planning.steps import OPTIMIZERS, REMATS, SAVING_PREACTS, Training
from ..schedule.links import Links
from .flag_values import add_dtype, add_quant, parse_chip, parse_mesh, positive, positive_number
from .layout_flag import parse_layout

_OVERLAPS: dict[str, Overlap] = {"auto": "auto", "true": True, "false": False}
_PLOTS = (".png", ".svg", ".pdf")


def add_flags(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=run)
    add = command.add_argument_group("the model").add_argument
    add("--config", type=Path, help="a Hugging Face config.json or its folder, or MaxText's YAML")
    add("--width", type=positive, help="D, the model width")
    add("--hidden", type=positive, help="F, the hidden width, or a GEMM's output width")
    add("--layers", type=positive, help="how many layers (default: 1)")
    add("--ungated", action="store_true", help="an MLP with no gate")
    add("--heads", type=positive, help="attention's query heads")
    add("--kv-heads", type=positive, help="its key and value heads (default: as many)")
    add("--vocabulary", type=positive, help="the rows of the embedding")
    add("--experts", type=positive, help="E, the experts in a layer")
    add("--top-k", type=positive, help="how many of them each token takes")

    add = command.add_argument_group("the cluster").add_argument
    add(
        "--chip",
        default="h100",
        type=parse_chip,
        help=f"one of {', '.join(CHIPS)}, or with a size, as in v5p-128 (default: h100)",
    )
    add("--devices", type=positive, help="how many, for --search or a -1 in --mesh")
    add(
        "--node",
        "--node-size",
        type=positive,
        help="devices in a node or a slice (default: the chip's)",
    )
    add("--network", type=positive_number, help="GB/s from a device to other nodes")

    add = command.add_argument_group("the layout").add_argument
    add("--mesh", action="append", help="axes and sizes, as in data=2,fsdp=4; may be repeated")
    add(
        "--layout",
        help="each role's axes, as in fsdp=fsdp+expert,tensor=tp, or a printed MlpSpecs(...), "
        "MoeSpecs(...) or GemmSpecs(...) (default: the roles that the axes are named for)",
    )
    add("--search", action="store_true", help="rank the layouts that fit, in place of those two")
    add("--top", type=positive, default=8, help="how many a search lists (default: 8)")
    add("--plot", type=Path, help=f"also draw a search in a {', '.join(_PLOTS)} file")

    step = command.add_argument_group("the step")
    add = step.add_argument
    add("--batch", type=positive, help="sequences in all (default: one a device and microbatch)")
    add("--sequence", type=positive, default=8192, help="tokens in each (default: 8192)")
    add("--microbatches", type=positive, help="(default: 1, or in a search the fewest that fit)")
    add("--remat", choices=REMATS, help="what each layer saves (default: as --save, or any)")
    add("--optimizer", default="adam", type=str.lower, choices=list(OPTIMIZERS))
    add_dtype(step, "--weight-dtype", "float32", help="of weights, gradients and optimiser")

    layers = command.add_argument_group("the layers' options, as for mlp and moe")
    add = layers.add_argument
    add_dtype(layers, "--dtype", "bfloat16")
    add_dtype(layers, "--reduce-dtype", None, help="of sums between devices (default: --dtype)")
    add_quant(layers)
    add("--overlap", default="auto", type=str.lower, choices=list(_OVERLAPS))
    add("--save", default="preact", choices=["preact", "nothing"])
    add("--chunks", type=positive, default=1)
    add("--capacity-factor", type=positive_number, help="as for moe (default: drop no token)")
    add("--buffer-factor", type=positive_number, help="as for moe (default: for a usual routing)")
    add("--transport", default="auto", choices=get_args(Transport.__value__))

    add = command.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print JSON")
    add("--published", action="store_true", help="only print the errors against published runs")


def run(args: argparse.Namespace) -> int:
    from .model_sizes import FLAGS, choose_model

    if args.published:
        print(accuracy.report())
        return 0
    links = _links(args)
    model = choose_model(args.config, {name: getattr(args, name) for name in FLAGS}, args.ungated)
    args.overlap = _OVERLAPS[args.overlap]
    args.node_size = links.node if model.experts and links.node != links.chip.largest_node else None
    options = MoeOptions(**{name: getattr(args, name) for name in OPTIONS})
    turns = args.microbatches or 1
    training = Training(
        args.batch or turns * math.prod(links.mesh.values()),
        args.sequence,
        options,
        args.remat or ("minimal" if args.save == "preact" else "save_dot_except_mlp"),
        turns,
        args.optimizer,
        args.weight_dtype,
    )
    report: SearchReport | LayoutReport
    if args.search:
        report = _search(args, model, links, training)
    else:
        report = LayoutReport.of(
            model, parse_layout(args.layout, links.mesh, model), links, training
        )
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return int(isinstance(report, SearchReport) and not report.fitting)


def _remats(args: argparse.Namespace) -> tuple[str, ...]:
    """The policies that the flags allow, with the one that saves the most first."""
    if args.remat:
        return (args.remat,)
    return REMATS[len(SAVING_PREACTS) :] if args.save == "nothing" else REMATS


def _links(args: argparse.Namespace) -> Links:
    chip, in_name = args.chip
    devices = args.devices or in_name
    if args.search and (args.mesh or args.layout):
        raise ValueError("--search chooses the mesh and the layout. Pass --devices in their place.")
    if args.search and not 0 < (devices or 0) <= MAX_DEVICES:
        raise ValueError(f"--search needs a device count. Pass --devices, up to {MAX_DEVICES}.")
    if not args.search and (args.plot or not args.mesh):
        raise ValueError(
            "Pass --mesh, as in --mesh data=2,fsdp=4, or --search, which --plot draws."
        )
    mesh = {"data": devices} if args.search else parse_mesh(args.mesh, devices)
    count = math.prod(mesh.values())
    if args.devices not in (None, count):
        raise ValueError(
            f"--mesh has {count} devices, and --devices is {devices}. Make one size -1."
        )
    node = args.node or (in_name if chip.platform == "tpu" else None) or chip.largest_node
    return Links(chip, mesh, node, args.network * 1e9 if args.network else chip.network)


def _search(
    args: argparse.Namespace, model: Model, links: Links, training: Training
) -> SearchReport:
    if args.plot and args.plot.suffix.lower() not in _PLOTS:
        raise ValueError(f"--plot is {args.plot}. End it with one of {', '.join(_PLOTS)}.")
    ranked = search(model, links, training, _remats(args), args.microbatches)
    if not ranked:
        raise ValueError(
            f"No mesh of {math.prod(links.mesh.values())} devices divides this model and a batch "
            f"of {training.batch}. Change --batch, --microbatches or --devices."
        )
    report = SearchReport(model, ranked, args.top)
    if args.plot and report.fitting:
        plots.save(ranked, min(args.top, len(report.fitting)), report.title, args.plot)
    return report
