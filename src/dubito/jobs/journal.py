"""The record of finished work, from which a killed run resumes and the work of several processes is merged."""

import json
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from dubito.core.files import replacing
from dubito.data.files import Input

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


class Journal:
    """Lines of JSON, of which only the places stay in memory. Each process appends to a file of its own.

    A damaged line is as if it had never been written, and ``is_damaged`` tells of it.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.is_damaged = path, False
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

    def _files(self) -> list[Path]:
        return sorted(self.path.parent.glob(f"{self.path.name}*"))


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
