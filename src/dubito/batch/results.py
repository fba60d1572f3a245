"""An output folder that knows what it holds, so that a rerun resumes and nothing is overwritten unasked."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dubito.batch.job import Pending
from dubito.batch.journal import Entry, Journal
from dubito.core.errors import DubitoError
from dubito.core.files import replacing, resume_folder
from dubito.core.settings import still_holds
from dubito.data.files import Input, find_inputs, is_nifti
from dubito.data.video_parts import join_videos

REPORT, SUMMARY = "report.html", "summary.csv"
DETECTIONS, PROOFREADING = "detections.json", "proofreading.csv"
NIFTI_MAPS = ("prediction", "total", "epistemic", "risk", "novelty")
_SETTINGS, _JOURNAL = ".dubito-settings.json", ".dubito-journal.jsonl"
_OVERWRITING = "overwriting"  # so that a stopped run with --overwrite goes on when it is repeated
_OVERWRITE = "add --overwrite to replace what is there, or choose another --out"


def picture_name(entry: Entry) -> str:
    return entry.name + (".mp4" if entry.is_video else ".overlay.jpg")


def map_names(entry: Entry) -> list[str]:
    """The arrays, and then for a NIfTI file those of ``NIFTI_MAPS``, which not every predictor gives."""
    in_space = [f"{entry.name}.{name}.nii.gz" for name in NIFTI_MAPS if is_nifti(entry.source)]
    return [f"{entry.name}.npz", *in_space] if entry.has_maps else []


def file_names(entry: Entry) -> list[str]:
    return [picture_name(entry), *map_names(entry)]


class ResultsFolder:
    """An entry is journalled before its files are written, and again when they are whole."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise DubitoError(f"{path} is a file; give a folder for --out.")
        self.path, self.journal = path, Journal(path / _JOURNAL)
        self.state: dict[str, Any] = {}

    def read(self) -> None:
        try:
            self.state = json.loads((self.path / _SETTINGS).read_text())
            self.journal.read()
        except (FileNotFoundError, ValueError, TypeError):
            self.state = {}  # its files then count as someone else's

    def own_files(self) -> set[str]:
        root, entries = self.path.resolve(), filter(None, map(self.journal.first, self.journal.names()))
        return {str(root / name) for entry in entries for name in file_names(entry)}

    def begin(self, wanted: Sequence[Entry], settings: Mapping[str, Any], overwrite: bool) -> list[Pending]:
        """What is still to do. A refusal comes before anything is changed."""
        sources, root = {entry.stamp[0] for entry in wanted}, self.path.resolve()
        if clash := next((name for entry in wanted for name in file_names(entry) if f"{root}/{name}" in sources), None):
            raise DubitoError(f"The result would replace the input {root / clash}; choose another --out.")
        if not overwrite:
            self._refuse_conflicts(wanted, settings)
        if not still_holds(self.state.get("settings"), settings):
            self._clear()
        afresh = overwrite and not self.state.pop(_OVERWRITING, False)
        pending = [self._pending(entry, afresh) for entry in wanted if afresh or not self._is_done(entry)]
        self.remember(settings=settings)
        self.journal.rewrite()
        for each in pending:  # their files stay ours until they are replaced
            for known in self.journal.entries(each.entry.name):
                if known.part not in each.done:
                    self.journal.add(known.blank(known.part))
        if overwrite:
            self.remember(**{_OVERWRITING: True})
        return pending

    def end(self) -> None:
        self.state.pop(_OVERWRITING, None)
        self.remember()

    def remember(self, **state: Any) -> None:
        self.state |= state
        with replacing(self.path / _SETTINGS) as partial:
            partial.write_text(json.dumps(self.state))

    def part_path(self, entry: Entry) -> Path:
        return self._parts_folder(entry) / f"{entry.part:06d}.mp4"

    def join_parts(self, name: str) -> None:
        """Make a video of as much as is done from its start. Its parts go once it is whole."""
        entry = self.journal.first(name)
        if not (entry and entry.is_video and self._parts_folder(entry).exists()):
            return
        parts = [(self.part_path(each), each.rows[0]["time"]) for each in self.journal.unbroken(name) if each.rows]
        if parts and all(path.exists() for path, _ in parts):
            with replacing(self.path / picture_name(entry)) as partial:
                join_videos(parts, partial)
        if self.journal.is_finished(name):
            self._remove_parts(entry)

    def _parts_folder(self, entry: Entry) -> Path:
        return resume_folder(self.path / picture_name(entry))

    def _remove_parts(self, entry: Entry) -> None:
        if entry.is_video and self._parts_folder(entry).exists():
            shutil.rmtree(self._parts_folder(entry))

    def _pending(self, entry: Entry, afresh: bool) -> Pending:
        known = [] if afresh or not entry.is_video else self.journal.entries(entry.name)
        done = (each for each in known if each.finished and each.stamp == entry.stamp and self.part_path(each).exists())
        return Pending(entry, frozenset(each.part for each in done))

    def _is_done(self, entry: Entry) -> bool:
        names = [picture_name(entry), *map_names(entry)[:1]]
        known = self.journal.first(entry.name)
        is_same = known is not None and known.stamp == entry.stamp
        return is_same and self.journal.is_finished(entry.name) and all((self.path / name).exists() for name in names)

    def _refuse_conflicts(self, wanted: Sequence[Entry], settings: Mapping[str, Any]) -> None:
        earlier = self.state.get("settings", settings)
        changed = [name for name in settings if not still_holds(earlier.get(name), settings[name])]
        if changed and any(entry.rows for name in self.journal.names() for entry in self.journal.entries(name)):
            raise DubitoError(
                f"{self.path} holds results made with other settings ({', '.join(changed)}); {_OVERWRITE}."
            )
        new_files = [] if self.state else [REPORT, SUMMARY, *_object_files(settings)]
        for entry in wanted:
            known = self.journal.first(entry.name)
            new_files += [name for name in file_names(entry) if known is None or name not in file_names(known)]
            if known and known.stamp != entry.stamp and self.journal.is_finished(entry.name):
                other = "an earlier version of " if known.stamp[0] == entry.stamp[0] else ""
                raise DubitoError(
                    f"{self.path / picture_name(known)} was made from {other}{known.source}; {_OVERWRITE}."
                )
        for name in new_files:
            if (self.path / name).exists():
                raise DubitoError(f"{self.path / name} already exists; {_OVERWRITE}.")

    def _clear(self) -> None:
        """Results of other settings must not stay among the new ones."""
        root = self.path.resolve()
        for entry in filter(None, map(self.journal.first, self.journal.names())):
            if (root / entry.name).resolve().is_relative_to(root):
                self._remove_parts(entry)
                for name in file_names(entry):
                    (root / name).unlink(missing_ok=True)
        for name in [REPORT, SUMMARY, *_object_files(self.state["settings"])] if "settings" in self.state else ():
            (self.path / name).unlink(missing_ok=True)
        self.journal.rewrite(lambda name: False)
        self.state = {}


def users_inputs(paths: Sequence[Path], exclude: Path | None = None) -> list[Input]:
    """``find_inputs``, without the overlays and maps that any earlier run left among them."""
    found, ours = find_inputs(paths, exclude=exclude), set[str]()
    parents = {folder.resolve() for folder in {item.path.parent for item in found}}
    for folder in {above for parent in parents for above in (parent, *parent.parents)}:
        if (folder / _SETTINGS).exists():
            (results := ResultsFolder(folder)).read()
            ours |= results.own_files()
    if kept := [item for item in found if not ours or str(item.path.resolve()) not in ours]:
        return kept
    raise DubitoError(f"{found[0].path} is a result of dubito predict, not an input; give the original files.")


def _object_files(settings: Mapping[str, Any]) -> list[str]:
    return {"detection": [DETECTIONS], "instances": [DETECTIONS, PROOFREADING]}.get(settings["task"]["name"], [])
