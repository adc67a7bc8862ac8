"""`shardmap audit`."""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from ..auditing.comparison import AuditComparison, audit_from_dict
from ..auditing.dumps import compiled_modules, read_dump
from ..auditing.hlo_text import HloError, Module, parse_module
from ..auditing.programs import audit_module
from ..auditing.report import Audit
from ..kernels.files import read_json
from .flag_values import parse_mesh, parse_share


def add_flags(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=run)
    add = command.add_argument
    add("file", type=Path, help="compiled HLO as text or .gz, up to 256 MiB, or XLA's dump folder")
    add("--mesh", action="append", help="names the axes, as in data=2,fsdp=4; one may be -1")
    add(
        "--allow",
        action="append",
        default=[],
        help="findings to let pass: kinds, mesh axes or sources, as in all-to-all,moe.py:80",
    )
    add("--strict", action="store_true", help="fail if anything could not be read or judged")
    add(
        "--baseline",
        type=Path,
        help="an earlier dump, or its --json: fail only on more traffic or a new fault",
    )
    add(
        "--tolerance",
        type=parse_share,
        default=0.01,
        help="how much more than the baseline may be sent (default: 1%%)",
    )
    add("--all", action="store_true", help="list every finding and collective")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    allowed = [word.strip() for words in args.allow for word in words.split(",")]
    report = _read(args.file, args.mesh).allowing(allowed)
    found, text, failed = report.to_dict(), report.format(full=args.all), bool(report.findings)
    if args.baseline:
        comparison = AuditComparison(_read(args.baseline, args.mesh), report, args.tolerance)
        found["comparison"], failed = comparison.to_dict(), bool(comparison.regressions)
        text = f"{comparison}\n\n{text}" if args.all else str(comparison)
    print(json.dumps(found, indent=2) if args.json else text)
    return int(failed or (args.strict and bool(report.unread)))


def _read(path: Path, mesh: Sequence[str] | None) -> Audit:
    def audit(module: Module) -> Audit:
        return audit_module(module, parse_mesh(mesh, module.devices) if mesh else None)

    if not path.is_dir():
        return audit_from_dict(read_json(path)) if path.suffix == ".json" else audit(_parse(path))
    # A run dumps every program that it compiles. The step is the one that sends the most.
    modules = {file: _parse(file) for file in compiled_modules(path)}
    most = max(module.devices for module in modules.values())
    audits = {file: audit(module) for file, module in modules.items() if module.devices == most}
    file = max(audits, key=lambda file: audits[file].bytes)
    others = [other.name for other in audits if other != file and audits[other].findings]
    return dataclasses.replace(
        audits[file],
        notes=(f"Of {len(modules)} programs, {file.name} sends the most.", *audits[file].notes),
        unread=(*audits[file].unread, *(f"{name} has findings too." for name in others)),
    )


def _parse(path: Path) -> Module:
    text = read_dump(path)
    try:
        return parse_module(text)
    except HloError as error:
        raise HloError(f"{path}: {error}") from error
