"""Writes a folder of files that appears whole, or leaves nothing behind."""

import contextlib
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path


class _Terminated(BaseException):
    pass


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Lets `finally` run before SIGTERM ends the process. A program's own handler is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return

    def unwind(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Terminated

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def drafting(folder: Path, last: str) -> Iterator[Path]:
    """Gives a folder to write, whose files go to the new or empty `folder` if the block succeeds.

    A folder that exists is filled where it is, with the file `last` last. It may be a mount point
    or the working directory, and keeps its mode and owner.
    """
    exists, made = folder.exists(), [parent for parent in folder.parents if not parent.exists()]
    draft = (folder if exists else folder.parent) / f".{folder.name}.{secrets.token_hex(4)}.partial"
    moved: list[Path] = []
    with _unwinding_on_sigterm():
        try:
            draft.mkdir(parents=True)
            yield draft
            files = sorted(draft.iterdir(), key=lambda file: file.name == last)
            for file in files:
                # safetensors makes its files private, whatever the umask.
                with contextlib.suppress(OSError):
                    shutil.copymode(draft / last, file)
            for file in files if exists else ():
                moved.append(folder / file.name)
                file.replace(moved[-1])
            if not exists:
                draft.replace(folder)
            moved = made = []
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            for file in moved:
                file.unlink(missing_ok=True)
            for parent in made:
                with contextlib.suppress(OSError):
                    parent.rmdir()
