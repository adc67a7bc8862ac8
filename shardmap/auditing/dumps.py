"""Finds and reads the files that XLA dumps."""

import gzip
import io
import zlib
from pathlib import Path

from ..kernels.files import read_bytes
from .hlo_text import MAX_CHARACTERS, HloError

_COMPILED = ("after_optimizations.txt", "after_optimizations.txt.gz")


def compiled_modules(folder: Path) -> list[Path]:
    """Those among the many files of `--xla_dump_to`."""
    found = sorted(path for path in folder.glob("*") if path.name.endswith(_COMPILED))
    if not found:
        raise HloError(
            f"{folder} has no *{_COMPILED[0]}. Pass a file, or the folder of "
            "XLA_FLAGS=--xla_dump_to=DIR from a run that did not use the compilation cache."
        )
    return found


def read_dump(path: Path) -> str:
    data = read_bytes(path, MAX_CHARACTERS)
    if path.suffix.lower() == ".gz":
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_CHARACTERS + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise HloError(f"{path} is not a whole gzip file ({error}). Copy it again.") from error
        if len(data) > MAX_CHARACTERS:
            raise HloError(f"{path} unpacks to over the limit of {MAX_CHARACTERS >> 20} MiB.")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError as error:
        raise HloError(
            f"{path} is not UTF-8 text (see byte {error.start}). PowerShell's > writes UTF-16, and "
            "a .pb is binary. Save the HLO's text as UTF-8."
        ) from error
