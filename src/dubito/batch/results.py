"""An output folder that knows what it holds, so that a rerun resumes and nothing is overwritten unasked."""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from dubito.core.errors import DubitoError
from dubito.core.files import replacing
from dubito.core.settings import still_holds
from dubito.data.files import Input

Row = dict[str, Any]

REPORT, SUMMARY = "report.html", "summary.csv"
DETECTIONS, PROOFREADING = "detections.json", "proofreading.csv"
_SETTINGS, _JOURNAL = ".dubito-settings.json", ".dubito-journal.jsonl"
_LONGEST_STEM = 240  # bytes: with its suffix, a name must fit in 255
_OVERWRITE = "add --overwrite to replace what is there, or choose another --out"


@dataclass
class Entry:
    """One input's results. It is journalled before its files are written, and again when they are whole.

    Attributes:
        stamp: The real path, size and time of the file that was read.
    """

    name: str
    source: str
    is_video: bool
    stamp: list[Any]
    has_maps: bool
    rows: list[Row] = field(default_factory=list)
    finished: bool = False

    @classmethod
    def of(cls, item: Input, maps: bool) -> "Entry":
        stat = item.path.stat() if item.path.exists() else item.path.lstat()
        name, stem = item.name, os.fsencode(item.name.name)
        if len(stem) > _LONGEST_STEM:
            name = name.with_name(f"{name.name[:50]}~{zlib.crc32(stem):08x}")
        stamp = [str(item.path.resolve()), stat.st_size, stat.st_mtime_ns]
        return cls(str(name), str(item.path), item.is_video, stamp, maps and not item.is_video)

    @property
    def picture(self) -> str:
        return self.name + (".mp4" if self.is_video else ".overlay.jpg")

    @property
    def maps(self) -> str:
        return self.name + ".npz"

    @property
    def files(self) -> list[str]:
        return [self.picture, self.maps] if self.has_maps else [self.picture]


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise DubitoError(f"{path} is a file; give a folder for --out.")
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.state: dict[str, Any] = {}
        if (path / _SETTINGS).exists():
            self._read()

    def own_files(self) -> set[Path]:
        return {self.path.resolve() / name for entry in self.entries.values() for name in entry.files}

    def begin(self, wanted: Sequence[Entry], settings: Mapping[str, Any], overwrite: bool) -> list[Entry]:
        """The entries that are still to do. A refusal comes before anything is changed."""
        settings = json.loads(json.dumps(settings))
        sources, root = {entry.stamp[0] for entry in wanted}, self.path.resolve()
        for entry in wanted:
            if str(root / entry.picture) in sources:
                raise DubitoError(f"The result would replace the input {root / entry.picture}; choose another --out.")
        if not overwrite:
            self._refuse_conflicts(wanted, settings)
        if overwrite and not still_holds(self.state.get("settings"), settings):
            self._clear()
        elif overwrite:
            for entry in wanted:
                self.entries.pop(entry.name, None)
        self.remember(settings=settings)
        with replacing(self.path / _JOURNAL) as partial:
            partial.write_text("".join(_line(entry) for entry in self.entries.values()))
        return [entry for entry in wanted if not self._is_done(entry)]

    def record(self, entry: Entry) -> None:
        self.entries[entry.name] = entry
        with (self.path / _JOURNAL).open("a") as journal:
            journal.write(_line(entry))

    def remember(self, **state: Any) -> None:
        self.state |= state
        with replacing(self.path / _SETTINGS) as partial:
            partial.write_text(json.dumps(self.state))

    def _is_done(self, entry: Entry) -> bool:
        known = self.entries.get(entry.name)
        return known is not None and known.finished and all((self.path / name).exists() for name in entry.files)

    def _refuse_conflicts(self, wanted: Sequence[Entry], settings: Mapping[str, Any]) -> None:
        earlier = self.state.get("settings", settings)
        changed = [name for name in settings if not still_holds(earlier.get(name), settings[name])]
        if changed and any(entry.rows for entry in self.entries.values()):
            raise DubitoError(
                f"{self.path} holds results made with other settings ({', '.join(changed)}); {_OVERWRITE}."
            )
        new_files = [] if self.state else [REPORT, SUMMARY, *_object_files(settings)]
        for entry in wanted:
            known = self.entries.get(entry.name)
            if known is None:
                new_files += entry.files
            elif entry.has_maps and not known.has_maps and (self.path / entry.maps).exists():
                new_files.append(entry.maps)
            elif known.finished and known.stamp != entry.stamp:
                other = "an earlier version of " if known.stamp[0] == entry.stamp[0] else ""
                raise DubitoError(f"{self.path / known.picture} was made from {other}{known.source}; {_OVERWRITE}.")
        for name in new_files:
            if (self.path / name).exists():
                raise DubitoError(f"{self.path / name} already exists; {_OVERWRITE}.")

    def _clear(self) -> None:
        """Results of other settings must not stay among the new ones."""
        for path in self.own_files():
            if path.resolve().is_relative_to(self.path.resolve()):
                path.unlink(missing_ok=True)
        for name in _object_files(self.state["settings"]) if "settings" in self.state else ():
            (self.path / name).unlink(missing_ok=True)
        self.entries, self.state = {}, {}

    def _read(self) -> None:
        try:
            self.state = json.loads((self.path / _SETTINGS).read_text())
            # The piece after the last newline is empty, or was cut off by a kill.
            lines = (self.path / _JOURNAL).read_text().split("\n")[:-1]
            self.entries = {entry.name: entry for entry in (Entry(**json.loads(line)) for line in lines)}
        except (FileNotFoundError, ValueError, TypeError):
            self.state = {}  # its files then count as someone else's


def _object_files(settings: Mapping[str, Any]) -> list[str]:
    return {"detection": [DETECTIONS], "instances": [DETECTIONS, PROOFREADING]}.get(settings["task"]["name"], [])


def _line(entry: Entry) -> str:
    return json.dumps(asdict(entry)) + "\n"
