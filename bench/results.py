"""Benchmark results: their JSON file, their table and their plot."""

import contextlib
import datetime
import importlib.metadata
import importlib.util
import json
import time
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import jax

import shardmap
from shardmap.auto.timing import Result
from shardmap.kernels.files import FileError, read_json, replacing, write_atomically
from shardmap.kernels.hardware import chip_of
from shardmap.tables import format_bytes, format_table, printable

FORMAT, VERSION = "shardmap-bench", 1
type Document = dict[str, Any]


class Run:
    """One run of a benchmark. It has a file of its own, which is saved after every change."""

    def __init__(
        self, folder: str, name: str, dtype: str, clock: str, devices: int = 1, **more: object
    ) -> None:
        device, now = jax.devices()[0], datetime.datetime.now(datetime.UTC)
        versions = {"shardmap": shardmap.__version__, "jax": jax.__version__}
        for package in ("triton", "jax-triton", "tokamax", "transformer-engine"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        self.document: Document = {
            "format": FORMAT,
            "version": VERSION,
            "benchmark": name,
            "date": now.isoformat(timespec="seconds"),
            "platform": device.platform,
            "device_kind": device.device_kind,
            "devices": devices,
            "dtype": dtype,
            "clock": clock,
            "versions": versions,
            "skipped": {},
            "rows": [],
            **more,
        }
        self._path = Path(folder) / f"{name}-{now:%Y%m%d-%H%M%S-%f}.json"
        self._began = time.monotonic()
        self._save()

    def skip(self, name: str, why: object) -> None:
        """Keeps the cause, which is the first sentence of an error."""
        self.document["skipped"][name] = str(why).split(". ")[0]
        self._save()

    def is_too_late(self, name: str, deadline: float | None) -> bool:
        """Whether that many seconds have passed. If so, `name` is noted as skipped."""
        if deadline is None or time.monotonic() - self._began <= deadline:
            return False
        self.skip(name, "--deadline passed")
        return True

    def add(
        self, shape: str, work: str, flops: int, results: Mapping[str, Result], baseline: str
    ) -> None:
        add(self.document, shape, work, flops, results, baseline)
        self._save()

    def finish(self, ours: Container[str]) -> bool:
        """Prints and plots the results, and returns whether none of these contenders failed."""
        report(self._path, self.document)
        return not any(row["failure"] for row in self.document["rows"] if row["contender"] in ours)

    def _save(self) -> None:
        write_atomically(self._path, json.dumps(self.document, indent=1) + "\n")


def add(
    document: Document,
    shape: str,
    work: str,
    flops: int,
    results: Mapping[str, Result],
    baseline: str,
) -> None:
    """Adds one comparison. Each `ratio` is the baseline's time over that contender's."""
    chip = chip_of(document["device_kind"]) if document["dtype"] != "float32" else None
    base = results[baseline]
    for contender, result in results.items():
        row: dict[str, Any] = {"shape": shape, "work": work, "contender": contender}
        row |= {"baseline": baseline, "failure": result.failure}
        if not result.failure:
            rate = flops / result.median / document["devices"]
            row |= {
                "error": result.error,
                "median_seconds": result.median,
                "spread": result.spread,
                "samples": len(result.samples),
                "tflops": rate / 1e12,
                "share_of_peak": chip and rate / chip.flops,
                "memory_bytes": result.memory_bytes,
                "compile_seconds": result.compile_seconds,
                "ratio": None if base.failure else base.median / result.median,
            }
        document["rows"].append(row)


def load(path: Path) -> Document:
    document = read_json(path)
    if (document.get("format"), document.get("version")) != (FORMAT, VERSION):
        raise FileError(
            f"{path} is not a benchmark result of version {VERSION}. Pass another file."
        )
    try:
        table(document)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FileError(f"{path} is damaged ({error!r}). Run the benchmark again.") from error
    return document


def title(document: Document) -> str:
    where = f"{document['devices']} x {document['device_kind']}"
    how = f"JAX {document['versions']['jax']}, the {document.get('clock', 'host')}'s clock"
    return f"Measured on {where}, {document['dtype']}, {how}"


def table(document: Document) -> str:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    figures = ["ms", "spread", "TFLOP/s", "of peak", "memory", "compile", "ratio"]
    rows = [["shape", "work", "contender", *figures]]
    notes = [f"Skipped {name}: {why}" for name, why in document["skipped"].items()]
    for row in document["rows"]:
        names = [row["shape"], row["work"], row["contender"]]
        if row["failure"]:
            rows.append([*names, "failed", *[""] * 6])
            notes.append(f"Failed {' '.join(names)}: {row['failure']}")
            continue
        rows.append([
            *names,
            f"{row['median_seconds'] * 1e3:.3f}",
            f"{row['spread']:.1%}",
            f"{row['tflops']:.3g}",
            shown(row["share_of_peak"], ".0%"),
            format_bytes(row["memory_bytes"]) if row["memory_bytes"] else "",
            f"{row['compile_seconds']:.1f} s",
            shown(row["ratio"], ".2f"),
        ])  # fmt: skip
    lines = [printable(title(document)), format_table(rows, right=7), *map(printable, notes)]
    return "\n".join(lines)


def plot(path: Path, document: Document) -> None:
    """One row of dots for each comparison, at each contender's ratio."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in document["rows"] if row.get("ratio")]
    groups = list(dict.fromkeys((row["shape"], row["work"]) for row in rows))
    baselines = " or ".join(dict.fromkeys(row["baseline"] for row in rows))
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(9, 1.8 + 0.28 * len(groups)), layout="constrained")
        axes = figure.subplots()
        for number, contender in enumerate(dict.fromkeys(row["contender"] for row in rows)):
            own = [row for row in rows if row["contender"] == contender]
            axes.errorbar(
                [row["ratio"] for row in own],
                [groups.index((row["shape"], row["work"])) for row in own],
                xerr=[row["ratio"] * row["spread"] / 2 for row in own],
                fmt="os^Dv<>p"[number % 8],
                label=contender,
            )
        axes.axvline(1, color="grey", linewidth=1, zorder=0)
        axes.set_yticks(range(len(groups)), [": ".join(group) for group in groups])
        axes.set_ylim(len(groups) - 0.5, -0.5)
        axes.set_xlabel(f"Speed relative to {baselines} (further right is faster)")
        axes.set_title(title(document))
        axes.grid(axis="y", alpha=0.3)
        figure.legend(loc="outside lower center", ncols=4)
        with replacing(path) as draft:
            figure.savefig(draft, format="png", dpi=120)


def report(path: Path, document: Document) -> None:
    print(table(document))
    print(f"Results: {path}")
    if not importlib.util.find_spec("matplotlib"):
        print("Skipped the plot: matplotlib is not installed.")
    elif any(row.get("ratio") for row in document["rows"]):
        plot(path.with_suffix(".png"), document)
        print(f"Plot: {path.with_suffix('.png')}")
