"""The record of finished work, from which a killed run resumes and the work of several processes is merged.

Work on separate inputs leaves an entry for each. Work that adds up to one state, as in training, leaves snapshots.
"""

import hashlib
import json
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from dubito.checkpoints.folder import MANIFEST, read_folder, write_folder
from dubito.core.files import replacing, resume_folder
from dubito.core.processes import Processes
from dubito.data.files import Input

ENTRIES = ".dubito-journal.jsonl"
_CHECKSUM = b', "crc": '  # closes a line, since damage inside a number or a text would still be JSON

Row = dict[str, Any]
_Places = dict[str, dict[int, tuple[Path, int]]]  # by name and part: the file, and the offset in it


@dataclass
class Entry:
    """The results for one image or volume, or for one part of a video.

    Attributes:
        stamp: The real path, size and time of the file that was read.
        is_last: Whether no part follows.
    """

    name: str
    source: str
    is_video: bool
    stamp: list[Any]
    has_maps: bool = False
    rows: list[Row] = field(default_factory=list)
    finished: bool = False
    part: int = 0
    is_last: bool = True

    @classmethod
    def of(cls, item: Input, maps: bool = False) -> "Entry":
        stat = item.path.stat() if item.path.exists() else item.path.lstat()
        stamp = [str(item.path.resolve()), stat.st_size, stat.st_mtime_ns]
        return cls(str(item.name), str(item.path), item.is_video, stamp, maps and not item.is_video)

    def blank(self, part: int = 0) -> "Entry":
        return replace(self, rows=[], finished=False, part=part, is_last=True)


@dataclass(frozen=True)
class Pending:
    """An input that is still to do, but for the ``done`` parts of a video."""

    entry: Entry
    done: frozenset[int] = frozenset()


class Journal:
    """Each process writes to files of its own in ``folder``, and everything has a checksum.

    Entries are lines of JSON, of which only the places stay in memory. A damaged line is as if it had never been
    written, and ``is_damaged`` tells of it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.path, self.is_damaged = folder, folder / ENTRIES, False
        self._places: _Places = {}
        self._lock = threading.Lock()

    def read(self) -> None:
        """Take in what every process has written. A later line replaces an earlier one."""
        places: _Places = {}
        for path in self._files():
            with path.open("rb") as file:
                offset = 0
                for line in file:
                    if line.endswith(b"\n"):  # a kill may have cut the last one off
                        if entry := _parsed(line):
                            places.setdefault(entry.name, {})[entry.part] = path, offset
                        self.is_damaged |= entry is None
                    offset += len(line)
        self._places = places

    def add(self, entry: Entry, rank: int = 0) -> None:
        path = self.path.with_name(f"{self.path.name}.{rank}") if rank else self.path
        with self._lock:
            with path.open("ab") as file:
                offset = file.tell()
                file.write(_line(entry))
            self._places.setdefault(entry.name, {})[entry.part] = path, offset

    def names(self) -> list[str]:
        return list(self._places)

    def first(self, name: str) -> Entry | None:
        """Any one of an input's entries."""
        return next(self.entries(name), None)

    def entries(self, name: str) -> Iterator[Entry]:
        for _, (path, offset) in sorted(self._places.get(name, {}).items()):
            with path.open("rb") as file:
                file.seek(offset)
                yield _entry(file.readline())

    def unbroken(self, name: str) -> Iterator[Entry]:
        """An input's entries from its start, up to the first that is unfinished or missing."""
        for number, entry in zip(count(), self.entries(name)):
            if entry.part != number:
                return
            yield entry
            if entry.is_last or not entry.finished:
                return

    def is_finished(self, name: str) -> bool:
        return any(entry.finished and entry.is_last for entry in self.unbroken(name))

    def pending(self, entry: Entry, is_intact: Callable[[Entry], bool] = lambda part: True) -> Pending:
        """With the parts that were finished from this very version of a video."""
        parts = (each for each in self.entries(entry.name) if entry.is_video and each.finished)
        return Pending(entry, frozenset(each.part for each in parts if each.stamp == entry.stamp and is_intact(each)))

    def resume(self, entries: Sequence[Entry]) -> list[Pending]:
        """What is still to do of ``entries``. What was found for other inputs, or for other versions, is dropped."""
        stamps = {entry.name: entry.stamp for entry in entries}
        self.read()
        self.rewrite(lambda name: all(each.stamp == stamps.get(name) for each in self.entries(name)))
        return [self.pending(entry) for entry in entries if not self.is_finished(entry.name)]

    def count_rows(self, name: str) -> int:
        return sum(len(entry.rows) for entry in self.unbroken(name))

    def rewrite(self, keep: Callable[[str], bool] = lambda name: True) -> None:
        """As one file, in an order that does not depend on how the work was shared or when it was stopped."""
        others, places = [path for path in self._files() if path != self.path], _Places()
        if others and not all(map(keep, self._places)):
            self.rewrite()  # or a kill could leave a file that brings dropped entries back
        with replacing(self.path) as partial, partial.open("wb") as file:
            for name in sorted(filter(keep, self._places)):
                for entry in self.entries(name):
                    places.setdefault(name, {})[entry.part] = self.path, file.tell()
                    file.write(_line(entry))
        self._places = places
        for path in others:
            path.unlink(missing_ok=True)

    def save(self, values: Mapping[str, Any], tensors: Mapping[str, Tensor], rank: int = 0) -> None:
        """Replace a process's snapshot. A kill leaves the old one or the new one."""
        write_folder(self._snapshot(rank).parent, {**values, "crc": _checksum(values)}, tensors)

    def load(self, rank: int = 0) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """A process's snapshot. Damage is a ``ValueError``."""
        values, tensors = read_folder(self._snapshot(rank).parent)
        if "crc" in values and values.pop("crc") != _checksum(values):
            raise ValueError(f"{self._snapshot(rank)} does not match its checksum")
        return values, tensors

    def saved_ranks(self) -> list[int]:
        ranks = [0, *sorted(int(each.name) for each in self.folder.glob("*") if each.name.isdecimal())]
        return [rank for rank in ranks if self._snapshot(rank).is_file()]

    def drop_snapshot(self, rank: int = 0) -> None:
        self._snapshot(rank).unlink()

    def _snapshot(self, rank: int) -> Path:
        return self.folder / str(rank or "") / MANIFEST

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(f"{ENTRIES}*"))


@dataclass(frozen=True)
class Journals:
    """Those of the unfinished runs towards one file."""

    folder: Path
    processes: Processes

    def open(self, settings: Callable[[], object]) -> Journal:
        """``settings`` gives JSON values for all that decides the result. Other runs neither use nor harm this one."""
        name = self.processes.from_first(lambda: hashlib.sha256(json.dumps(settings()).encode()).hexdigest()[:24])
        self.processes.check_shared(self.folder)
        return Journal(self.folder / name)

    def forget(self) -> None:
        """Once the result is written, there is nothing to resume."""
        for each in filter(Path.is_dir, self.folder.iterdir()):
            shutil.rmtree(each, ignore_errors=True)


@contextmanager
def journals_towards(result: Path, processes: Processes) -> Iterator[Journals]:
    """They lie in a hidden folder beside it. Another run towards the same file is refused meanwhile."""
    folder = resume_folder(result)
    with processes.locking(folder, result):
        yield Journals(folder, processes)
    if processes.is_first:
        with suppress(OSError):
            folder.rmdir()


def _checksum(values: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(values).encode())


def _parsed(line: bytes) -> Entry | None:
    try:
        entry = _entry(line)
    except (ValueError, TypeError):
        return None
    start, has_checksum, _ = line.rpartition(_CHECKSUM)
    return entry if not has_checksum or line == _closed(start) else None


def _entry(line: bytes) -> Entry:
    values = dict(json.loads(line))
    values.pop("crc", None)
    return Entry(**values)


def _line(entry: Entry) -> bytes:
    return _closed(json.dumps(vars(entry)).encode()[:-1])


def _closed(start: bytes) -> bytes:
    return b"%s%s%d}\n" % (start, _CHECKSUM, zlib.crc32(start))
