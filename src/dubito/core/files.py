"""Writing a file so that it is either whole or absent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, keep_if: Callable[[], bool] = lambda: False) -> Iterator[Path]:
    """A hidden path to write to, which then takes the place of ``path``: after an exception, only ``keep_if``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[-60:]}.partial")
    whole = False
    try:
        yield partial
        whole = True
    finally:
        if whole or keep_if():
            partial.replace(path)
        partial.unlink(missing_ok=True)
