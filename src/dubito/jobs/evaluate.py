"""``dubito evaluate`` as one process among several that may be stopped at any time."""

import math
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from dubito.core.objects import Objects
from dubito.core.processes import Processes
from dubito.data.layouts import Split
from dubito.data.layouts.split import Record
from dubito.data.loader import SplitLoader
from dubito.evaluation.comparison import Comparison
from dubito.evaluation.state import read_state, write_state
from dubito.jobs.progress import Progress
from dubito.predictor.predictor import Predictor
from dubito.predictor.saving import fingerprint_of
from dubito.predictor.stream import follows

_SECONDS_BETWEEN_SAVES = 3.0
_VALUES_A_STRETCH = 2_000_000


@dataclass(kw_only=True)
class EvaluateJob:
    """Each process takes one block of the split, and keeps what it has found in a file of its own.

    Attributes:
        origin: JSON values for all that decided how the split was read.
    """

    predictor: Predictor
    split: Split
    origin: dict[str, object]
    progress: Progress
    processes: Processes
    seed: int
    smooth: str
    fps: float | None
    on_progress: Callable[[float, float], None]

    def run(self) -> Comparison | None:
        """The first process gets the whole comparison."""
        folder, done = self.processes.from_first(self._begin)
        self.processes.check_shared(self.progress.folder)
        own, comparison = folder / f"{self.processes.rank:06d}.pt", self._blank()
        if own.exists():
            comparison.state.merge(read_state(own, self.predictor.task.judge()))
        stretches = self.processes.block_of(list(self._stretches()))
        save_at = _next_save(time.monotonic())
        for stretch in (each for each in stretches if each.start not in done):

            def report(read: float, _: float, before: int = stretch.start - stretches[0].start) -> None:
                self.on_progress(before + read, stretches[-1].stop - stretches[0].start)

            loader = SplitLoader(self.split.subset(stretch), self.predictor.prepare, report)
            comparison.add_all(loader, stretch.start)
            comparison.state.starts.append(stretch.start)
            if (now := time.monotonic()) > save_at:
                write_state(own, comparison.state)
                save_at = _next_save(now)
        if not self.processes.is_first:
            write_state(own, comparison.state)
        self.processes.gathered(None)
        if not self.processes.is_first:
            return None
        for path in sorted(set(folder.glob("*.pt")) - {own}):
            comparison.state.merge(read_state(path, self.predictor.task.judge()))
        return comparison

    def _blank(self) -> Comparison:
        first = next(iter(SplitLoader(self.split.subset([0]), self.predictor.prepare)))
        return Comparison(
            self.predictor, first, self.seed, self.smooth, self.fps, self.origin, self.split.class_mapping
        )

    def _begin(self) -> tuple[Path, set[int]]:
        """The folder for this very work, and where the stretches start that an earlier run of it has finished."""
        work = [fingerprint_of(self.predictor), self.seed, self.smooth, self.fps, self.origin]
        work += [self.split.class_names, self.split.palette, self.split.class_mapping]
        for record in self.split.records:
            # Objects come from files that only their layout knows, so they stand for themselves.
            target = _digest(self.split.target_of(record)) if callable(record.target) else record.target
            work.append([_stamp(record.source), _stamp(target), record.clip, record.time])
        folder = self.progress.folder_for(work)
        return folder, {start for path in list(folder.glob("*.pt")) for start in _starts_in(path, self.predictor)}

    def _stretches(self) -> Iterator[range]:
        """Runs of examples that depend on no others, and are the same for any number of processes."""
        least, start = math.ceil(_VALUES_A_STRETCH / self.predictor.prepare(self.split[0].image).numel()), 0
        for index, (before, record) in enumerate(pairwise(self.split.records), 1):
            if index - start >= least and not _continues(before, record, self.fps):
                yield range(start, start := index)
        yield range(start, len(self.split))


def _starts_in(path: Path, predictor: Predictor) -> list[int]:
    """A damaged file is removed, and its work done again."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # damage may show as an error of any kind
        if archive.testzip() is None:  # torch writes checksums, but does not read them
            return read_state(path, predictor.task.judge()).starts
    path.unlink()
    return []


def _next_save(began: float) -> float:
    """After a save that ``began`` then. Saving takes at most a thirtieth of the time."""
    now = time.monotonic()
    return now + max(_SECONDS_BETWEEN_SAVES, 30 * (now - began))


def _digest(objects: Objects) -> int:
    parts = [each.numpy().tobytes() for each in (objects.boxes, objects.labels, objects.crowd)]
    parts += [repr(crop.box).encode() + crop.pixels.tobytes() for crop in objects.crops or ()]
    return zlib.crc32(b"".join(parts))


def _stamp(place: object) -> object:
    if not isinstance(place, str | Path) or not Path(place).exists():
        return place
    return str(place), Path(place).stat().st_size, Path(place).stat().st_mtime_ns


def _continues(before: Record, record: Record, fps: float | None) -> bool:
    if (before.clip, Path(before.source).parent) != (record.clip, Path(record.source).parent):
        return False
    if fps:
        return follows(1 / fps)
    return before.time is not None and record.time is not None and follows(record.time - before.time)
