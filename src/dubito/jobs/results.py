"""An output folder that knows what it holds, so that a rerun resumes and nothing is overwritten unasked."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import av

from dubito.checkpoints.journal import ENTRIES, Entry, Journal, Pending
from dubito.core.errors import DubitoError
from dubito.core.files import check_writable, identity, is_within, refuse_replacing, replacing, resume_folder
from dubito.core.settings import still_holds
from dubito.data.files import Input, find_inputs, is_nifti
from dubito.data.layouts.listing import NIFTI_MAPS, OVERLAY, SETTINGS, has_overlay_mark
from dubito.data.video_parts import join_videos
from dubito.tasks import TASKS

REPORT, SUMMARY = "report.html", "summary.csv"
_OVERWRITING = "overwriting"  # so that a stopped run with --overwrite goes on when it is repeated
_OVERWRITE = "add --overwrite to replace what is there, or choose another --out"


def picture_name(entry: Entry) -> str:
    return entry.name + (".mp4" if entry.is_video else OVERLAY)


def map_names(entry: Entry) -> list[str]:
    """The arrays, and then for a NIfTI file those of ``NIFTI_MAPS``, which not every predictor gives."""
    in_space = [f"{entry.name}.{name}.nii.gz" for name in NIFTI_MAPS if is_nifti(entry.source)]
    return [f"{entry.name}.npz", *in_space] if entry.has_maps else []


def file_names(entry: Entry) -> list[str]:
    return [picture_name(entry), *map_names(entry)]


def _is_results_folder(folder: Path) -> bool:
    return os.path.lexists(folder / SETTINGS) or os.path.lexists(folder / ENTRIES)


class ResultsFolder:
    """An entry is journalled before its files are written, and again when they are whole."""

    def __init__(self, path: Path) -> None:
        self.path, self.journal = path, Journal(path)
        self.state: dict[str, Any] = {}

    def read(self) -> None:
        self.journal.read()
        try:
            self.state = json.loads((self.path / SETTINGS).read_bytes())
            _table_names(self.state["settings"])
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            self.state = {}  # nothing that the journal lists is then known to hold

    def own_files(self) -> Iterator[Path]:
        return (self.path / name for entry in self.known() for name in file_names(entry))

    def holds_for(self, settings: Mapping[str, Any]) -> bool:
        return still_holds(self.state.get("settings"), settings)

    def is_damaged(self) -> bool:
        """Whether it may hold results that it no longer knows of."""
        is_whole = self.state and self.journal.names() and not self.journal.is_damaged
        return not is_whole and _is_results_folder(self.path)

    def has_results(self) -> bool:
        return any(entry.rows for name in self.journal.names() for entry in self.journal.entries(name))

    def check(
        self, wanted: Sequence[Entry], settings: Mapping[str, Any], overwrite: bool, also_read: Iterable[Path]
    ) -> None:
        """Refuse what ``begin`` and the work must not do. ``also_read`` are the files that are read beside inputs."""
        names = [*_table_names(settings), *(name for entry in wanted for name in file_names(entry))]
        there = {name: path for name in names if os.path.lexists(path := self.path / name)}
        refuse_replacing(there.values(), chain((entry.source for entry in wanted), also_read))
        for path in filter(Path.is_dir, there.values()):
            check_writable(path, "file")
        for folder in {name.rpartition("/")[0] for name in names} - {""}:
            check_writable(self.path / folder, "folder")
        if not overwrite:
            self._refuse_conflicts(wanted, settings, there)

    def begin(self, wanted: Sequence[Entry], settings: Mapping[str, Any], overwrite: bool) -> list[Pending]:
        """What is still to do."""
        if not self.holds_for(settings):
            self.drop(self.journal.names())  # results of other settings must not stay among the new ones
            self.remove_tables()
            self.state = {}
        afresh = overwrite and not self.state.pop(_OVERWRITING, False)
        unfinished = (self.journal.pending(entry, self._has_part) for entry in wanted if not self._is_done(entry))
        pending = list(map(Pending, wanted) if afresh else unfinished)
        self.remember(settings=settings)
        self.journal.rewrite()
        for each in pending:  # their files stay ours until they are replaced
            for known in self.journal.entries(each.entry.name):
                if known.part not in each.done:
                    self.journal.add(known.blank(known.part))
                if overwrite:
                    self._remove(known, but=file_names(each.entry))
        if overwrite:
            self.remember(**{_OVERWRITING: True})
        return pending

    def end(self) -> None:
        self.state.pop(_OVERWRITING, None)
        self.remember()

    def remember(self, **state: Any) -> None:
        self.state |= state
        with replacing(self.path / SETTINGS) as partial:
            partial.write_text(json.dumps(self.state))

    def drop(self, names: Collection[str]) -> None:
        """Remove these inputs' results, and write the journal anew without them."""
        for entry in filter(None, map(self.journal.first, names)):
            self._remove(entry)
        dropped = set(names)
        self.journal.rewrite(lambda name: name not in dropped)

    def remove_tables(self) -> None:
        for name in _table_names(self.state["settings"]) if self.state else ():
            (self.path / name).unlink(missing_ok=True)

    def part_path(self, entry: Entry) -> Path:
        return self._parts_folder(entry) / f"{entry.part:06d}.mp4"

    def join_parts(self, name: str) -> None:
        """Make a video of as much as is done from its start. Its parts go once it is whole."""
        entry = self.journal.first(name)
        if not (entry and entry.is_video and self._parts_folder(entry).exists()):
            return
        done = (each for each in self.journal.unbroken(name) if each.rows)
        parts = [(self.part_path(each), each.rows[0]["time"]) if self._has_part(each) else None for each in done]
        if parts and all(parts):
            with replacing(self.path / picture_name(entry)) as partial:
                join_videos(list(filter(None, parts)), partial)
        if self.journal.is_finished(name):
            shutil.rmtree(self._parts_folder(entry))

    def known(self) -> Iterator[Entry]:
        return filter(None, map(self.journal.first, self.journal.names()))

    def _parts_folder(self, entry: Entry) -> Path:
        return resume_folder(self.path / picture_name(entry))

    def _has_part(self, entry: Entry) -> bool:
        """With all its frames: after a power cut, the journal may list what never reached the disk."""
        try:
            with av.open(str(self.part_path(entry).absolute()), format="mp4") as part:
                return sum(any(bytes(each)[:8]) and not each.is_corrupt for each in part.demux()) == len(entry.rows)
        except av.FFmpegError:
            return False

    def _remove(self, entry: Entry, but: Collection[str] = ()) -> None:
        for name in file_names(entry):
            if name not in but and is_within((self.path / name).parent, self.path):
                (self.path / name).unlink(missing_ok=True)
                if entry.is_video:
                    shutil.rmtree(self._parts_folder(entry), ignore_errors=True)

    def _is_done(self, entry: Entry) -> bool:
        paths = (self.path / name for name in (picture_name(entry), *map_names(entry)[:1]))
        known = self.journal.first(entry.name)
        is_same = known is not None and known.stamp == entry.stamp
        return is_same and self.journal.is_finished(entry.name) and all(map(_has_content, paths))

    def _refuse_conflicts(self, wanted: Sequence[Entry], settings: Mapping[str, Any], there: Collection[str]) -> None:
        damaged = f"The record of what {self.path} holds is damaged; {_OVERWRITE}."
        if not self.holds_for(settings) and self.has_results():
            if not self.state:
                raise DubitoError(damaged)
            earlier = self.state["settings"]
            changed = [name for name in {**earlier, **settings} if not _agree(name, earlier, settings)]
            raise DubitoError(
                f"{self.path} holds results made with other settings ({', '.join(changed)}); {_OVERWRITE}."
            )
        ours = _table_names(self.state["settings"]) if self.state else []
        new_files = [name for name in _table_names(settings) if name not in ours]
        for entry in wanted:
            known = self.journal.first(entry.name)
            new_files += [name for name in file_names(entry) if known is None or name not in file_names(known)]
            if known and known.stamp != entry.stamp and self.journal.is_finished(entry.name):
                other = "an earlier version of " if known.stamp[0] == entry.stamp[0] else ""
                raise DubitoError(
                    f"{self.path / picture_name(known)} was made from {other}{known.source}; {_OVERWRITE}."
                )
        for name in (name for name in new_files if name in there):
            raise DubitoError(damaged if self.is_damaged() else f"{self.path / name} already exists; {_OVERWRITE}.")


def users_inputs(paths: Sequence[Path], exclude: Path | None = None) -> list[Input]:
    """``find_inputs``, without the overlays and maps that any earlier run left among them."""
    found, ours = find_inputs(paths, exclude=exclude), set[object]()
    parents = {folder.resolve() for folder in {item.path.parent for item in found}}
    folders = list(filter(_is_results_folder, {above for parent in parents for above in (parent, *parent.parents)}))
    if not folders:
        return found
    for folder in folders:
        (results := ResultsFolder(folder)).read()
        ours |= set(map(identity, results.own_files())) - {None}
    if kept := [item for item in found if identity(item.path) not in ours and not _is_overlay(item.path, folders)]:
        return kept
    raise DubitoError(f"{found[0].path} is a result of dubito predict, not an input; give the original files.")


def _is_overlay(path: Path, folders: Sequence[Path]) -> bool:
    """By its own mark, for when the journal that listed it is damaged."""
    return path.name.endswith(OVERLAY) and any(is_within(path, each) for each in folders) and has_overlay_mark(path)


def _agree(name: str, *settings: Mapping[str, Any]) -> bool:
    return still_holds(*({name: each[name]} if name in each else {} for each in settings))


def _has_content(path: Path) -> bool:
    """A power cut leaves the newest files empty."""
    try:
        return path.stat().st_size > 0
    except OSError:
        return False


def _table_names(settings: Mapping[str, Any]) -> list[str]:
    task = TASKS.get(settings["task"]["name"])
    return [REPORT, SUMMARY, *(task().view().tables if task else ())]
