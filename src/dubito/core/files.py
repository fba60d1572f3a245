"""Writing a file so that it is either whole or absent, and the hidden places that serve for it."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, keep_if: Callable[[], bool] = lambda: False) -> Iterator[Path]:
    """A hidden path to write to, which then takes the place of ``path``: after an exception, only ``keep_if``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _hidden(path, "partial")
    whole = False
    try:
        yield partial
        whole = True
    finally:
        if whole or keep_if():
            partial.replace(path)
        partial.unlink(missing_ok=True)


def resume_folder(path: Path) -> Path:
    """Where the work towards ``path`` is kept until that is written."""
    return _hidden(path, "resume")


def _hidden(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}.{purpose}")
