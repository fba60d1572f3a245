"""Writing files so that nothing is lost: whole or absent, never over an input, and one run at a time."""

import errno
import os
import shutil
import tempfile
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Literal

from dubito.core.errors import DubitoError

LOCK = ".dubito-lock"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_PROBE = bytes(1 << 16)


@contextmanager
def replacing(path: Path, keep_if: Callable[[], bool] = lambda: False) -> Iterator[Path]:
    """A hidden path to write to, which then takes the place of ``path``: after an exception, only ``keep_if``.

    A full disk is an ``OSError`` that names ``path``, however the library that was writing reports it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _hidden(path, "partial")
    partial.unlink(missing_ok=True)  # a kill may have left one
    try:
        try:
            yield partial
        except BaseException as error:
            if isinstance(error, Exception) and (reason := _why_full(partial)):
                raise OSError(reason.errno, reason.strerror, str(path)) from error
            if keep_if() and partial.exists():
                partial.replace(path)
            raise
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _why_full(path: Path) -> OSError | None:
    """What stops a file from growing, if anything does."""
    try:
        with path.open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.write(_PROBE)
            file.truncate(size)
    except OSError as error:
        return error if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else None
    return None


def keep_earlier(path: Path) -> Path | None:
    """Copy a file that is at ``path`` already to a numbered name, and give that."""
    if not path.is_file():
        return None
    kept = next(each for number in count(1) if not os.path.lexists(each := path.with_suffix(f".{number}{path.suffix}")))
    with replacing(kept) as partial:
        shutil.copy2(path, partial)
    return kept


def resume_folder(path: Path) -> Path:
    """Where the work towards ``path`` is kept until that is written."""
    return _hidden(path, "resume")


def _hidden(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}.{purpose}")


def check_writable(path: Path, kind: Literal["file", "folder"] | None = None) -> None:
    """Refuse a place that cannot be written, or that is not of that ``kind``. Nothing is left behind."""
    try:
        if path.exists() and kind != "folder" and not (path.is_file() or (path.is_dir() and kind is None)):
            raise DubitoError(f"{path} is {'a folder' if path.is_dir() else 'no ordinary file'}; give a file's name.")
        target = Path(os.path.realpath(path.parent if path.is_file() and kind != "folder" else path))
        missing = _missing(target)
        existing = missing[-1].parent if missing else target
        if not existing.is_dir():
            raise DubitoError(f"Cannot write to {path}, since {existing} is a file; give a folder.")
        # Only trying tells: permissions say nothing of quotas, network shares or names that a disk forbids.
        with tempfile.TemporaryDirectory(prefix=".dubito-", dir=existing) as scratch:
            trial = Path(scratch, target.relative_to(existing) if missing else "trial")
            trial.parent.mkdir(parents=True, exist_ok=True)
            trial.write_bytes(b"\0")
    except OSError as error:
        raise DubitoError(f"Cannot write to {path} ({error.strerror}); choose another place.") from error


def _missing(path: Path) -> list[Path]:
    """``path`` and the folders above it, as far as they do not exist."""
    return list(takewhile(lambda each: not os.path.lexists(each), (path, *path.parents)))


def folded(name: str) -> str:
    """macOS and Windows take names that differ only in case or in how accents are encoded as one."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def identity(path: str | os.PathLike[str]) -> object | None:
    """What all the names of one file have in common, or None if there is no such file."""
    try:
        stat = Path(path).stat()
    except OSError:
        return None
    return (stat.st_dev, stat.st_ino) if stat.st_ino else folded(os.path.realpath(path))  # some shares number no file


def same_file(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> bool:
    """Also through links. Two files that are yet to be written are the same if some disk would take them for one."""
    a, b = os.path.realpath(a), os.path.realpath(b)
    first, second = identity(a), identity(b)
    return first == second and (first is not None or folded(a) == folded(b))


def is_within(path: Path, folder: Path) -> bool:
    """Whether ``path`` is ``folder``, which exists, or lies below it, under any of their names."""
    real, wanted = Path(os.path.realpath(path)), identity(folder)
    return wanted is not None and any(identity(each) == wanted for each in (real, *real.parents))


def refuse_replacing(outputs: Iterable[Path], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """An output never takes the place of an input. ``inputs`` is gone through only if some output exists."""
    taken = {identity(os.path.realpath(each) if ".." in each.parts else each) for each in outputs} - {None}
    if clash := next((each for each in inputs if identity(each) in taken), None) if taken else None:
        raise DubitoError(f"The result would replace the input {clash}; write it to another place.")


@contextmanager
def locked(folder: Path, name: Path | None = None) -> Iterator[None]:
    """Make ``folder`` and refuse other runs into it. The system frees the lock however the process ends.

    Folders that were made for it go again if they stay empty. ``name`` is what the user knows the place as.
    """
    from filelock import FileLock, Timeout

    real, name = Path(os.path.realpath(folder)), name or folder
    with ExitStack() as stack:
        for each in reversed(_missing(real)):
            stack.callback(_remove_quietly, each.rmdir)
        for each in (real, folder):  # as it was given too, or new/../folder would seem to hold nothing
            each.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(folder / LOCK, timeout=0))
        except Timeout:
            raise DubitoError(f"Another run is writing to {name}; wait for it, or write to another place.") from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:  # some network disks have none, and must stay usable
                raise
        stack.callback(_remove_quietly, (folder / LOCK).unlink)  # while it is held, so that it is no other run's
        yield


def _remove_quietly(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()
