"""The tuning file: which backend and tiles were fastest for each operation. docs/tuning.md has
its format."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from .dispatch import Choice, Key, backend_type
from .files import FileError, read_json, write_atomically

FORMAT, VERSION = "shardmap-tuning", 2  # Version 1 has the same entries, with fewer tile fields.
VARIABLE = "SHARDMAP_TUNING_FILE"


def path() -> Path:
    if named := os.environ.get(VARIABLE):
        return Path(named).expanduser()
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache) / "shardmap" / "tuning.json"


def current() -> frozenset[tuple[Key, Choice]]:
    """What `auto` goes by. With several processes, only a file that the variable names counts."""
    named, file = bool(os.environ.get(VARIABLE)), path()
    # Hosts with different files in their own caches would lower different programs, and deadlock.
    if not named and (jax.distributed.is_initialized() or not os.path.exists(file)):
        return frozenset()
    try:
        stat = file.stat()
    except OSError as error:
        raise FileError(
            f"{VARIABLE} names {file}, which cannot be read: {error.strerror}. Write it with "
            "`shardmap tune`, or unset the variable."
        ) from error
    return _cached(file, stat.st_ino, stat.st_mtime_ns, stat.st_size)


@functools.lru_cache(maxsize=4)
def _cached(file: Path, *_: int) -> frozenset[tuple[Key, Choice]]:
    return frozenset(read(file).items())


def read(file: Path) -> dict[Key, Choice]:
    return dict(_parse(entry, file) for entry in _document(file)["entries"])


def update(file: Path, key: Key, choice: Choice, seconds: Mapping[str, float]) -> None:
    """Adds or replaces one entry, and keeps the others as they are."""
    document = _document(file) if file.exists() else {"entries": []}
    tiles = None if choice.tiles is None else dataclasses.asdict(choice.tiles)
    entry = key._asdict() | {"backend": choice.backend, "tiles": tiles, "seconds": dict(seconds)}
    document["entries"] = [e for e in document["entries"] if _parse(e, file)[0] != key] + [entry]
    _write(file, document)


def create(file: Path) -> None:
    """Writes a file with no entries."""
    _write(file, {"entries": []})


def _write(file: Path, document: dict[str, Any]) -> None:
    whole = {"format": FORMAT, "version": VERSION} | document | {"version": VERSION}
    write_atomically(file, json.dumps(whole, indent=1) + "\n")


def _document(file: Path) -> dict[str, Any]:
    document = read_json(file)
    if document.get("format") != FORMAT or not isinstance(document.get("entries"), list):
        raise FileError(f"{file} is not a tuning file. Move it away, and run `shardmap tune`.")
    if document.get("version") not in range(1, VERSION + 1):
        raise FileError(
            f"{file} has version {document.get('version')!r}, and this release reads 1 to "
            f"{VERSION}. Upgrade shardmap, or move the file away and run `shardmap tune`."
        )
    return document


def _parse(entry: Any, file: Path) -> tuple[Key, Choice]:
    try:
        key = Key(entry["device_kind"], entry["operation"], tuple(entry["shape"]), entry["dtype"])
        if [type(v) for v in (*key[:2], *key.shape, key.dtype)] != [str, str, int, int, int, str]:
            raise ValueError("its key needs three names and three whole numbers")
        kind, tiles = backend_type(entry["backend"]).tiles_type, entry["tiles"]
        if tiles is not None and not all(isinstance(size, int) for size in tiles.values()):
            raise ValueError("its tiles need whole numbers")
        return key, Choice(entry["backend"], None if tiles is None else kind(**tiles))  # type: ignore[misc]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FileError(
            f"{file} has a damaged entry, {str(entry)[:200]} ({type(error).__name__}: {error}). "
            "Remove the entry, or move the file away and run `shardmap tune`."
        ) from error
