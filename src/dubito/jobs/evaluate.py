"""``dubito evaluate`` as one process among several that may be stopped at any time."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from zlib import crc32

import numpy as np

from dubito.checkpoints.journal import Journal, Journals
from dubito.core.objects import Objects
from dubito.data.layouts import Split
from dubito.data.layouts.split import Record
from dubito.data.loader import SplitLoader
from dubito.evaluation.comparison import Comparison
from dubito.evaluation.state import EvalState, packed, unpacked
from dubito.predictor.saving import fingerprint_of
from dubito.predictor.stream import follows

_SECONDS_BETWEEN_SAVES = 3.0
_VALUES_A_STRETCH = 2_000_000


def add_split(comparison: Comparison, split: Split, journals: Journals, on_progress: Callable[..., None]) -> None:
    """Each process takes one block of the split. In the end, the first one's ``comparison`` has them all."""
    processes, journal = journals.processes, journals.open(lambda: _settings(comparison, split))
    done = processes.from_first(lambda: {start for each in _saved(journal) for start in each.starts})
    if processes.rank in journal.saved_ranks():
        comparison.state = _state_of(journal, processes.rank)
    stretches, save_at = processes.block_of(list(_stretches(comparison, split))), _next_save(time.monotonic())
    for stretch in (each for each in stretches if each.start not in done):

        def report(read: float, _: float, before: int = stretch.start - stretches[0].start) -> None:
            on_progress(before + read, stretches[-1].stop - stretches[0].start)

        comparison.add_all(SplitLoader(split.subset(stretch), comparison.predictor.prepare, report), stretch.start)
        comparison.state.starts.append(stretch.start)
        if (now := time.monotonic()) > save_at:
            journal.save({}, {"state": packed(comparison.state)}, processes.rank)
            save_at = _next_save(now)
    if not processes.is_first:
        journal.save({}, {"state": packed(comparison.state)}, processes.rank)
    processes.gathered(None)
    for rank in journal.saved_ranks():
        if processes.is_first and rank:
            comparison.state.merge(_state_of(journal, rank))


def _state_of(journal: Journal, rank: int) -> EvalState:
    return unpacked(journal.load(rank)[1]["state"])


def _saved(journal: Journal) -> Iterator[EvalState]:
    """A damaged snapshot is dropped, and its work done again."""
    for rank in journal.saved_ranks():
        try:
            yield _state_of(journal, rank)
        except Exception:  # one that another release wrote may fail in any way
            journal.drop_snapshot(rank)


def _settings(comparison: Comparison, split: Split) -> list[object]:
    about_data: list[object] = [split.class_names, split.palette, split.class_mapping]
    for record in split.records:
        # These come from files that only their layout knows, so they stand for themselves.
        target = split.target_of(record) if callable(record.target) else record.target
        about_data.append([_stamp(record.source), _stamp(target), record.clip, record.time])
    return [fingerprint_of(comparison.predictor), comparison.settings(), about_data]


def _stretches(comparison: Comparison, split: Split) -> Iterator[range]:
    """Runs of examples that depend on no others, and are the same for any number of processes."""
    least, start = math.ceil(_VALUES_A_STRETCH / comparison.predictor.prepare(split[0].image).numel()), 0
    for index, (before, record) in enumerate(pairwise(split.records), 1):
        if index - start >= least and not _continues(before, record, comparison.fps):
            yield range(start, start := index)
    yield range(start, len(split))


def _next_save(began: float) -> float:
    """After a save that ``began`` then. Saving takes at most a thirtieth of the time."""
    now = time.monotonic()
    return now + max(_SECONDS_BETWEEN_SAVES, 30 * (now - began))


def _stamp(source: object) -> object:
    """JSON values that change with a file or with labels."""
    if isinstance(source, Objects):
        crops = [(crop.box, _stamp(crop.pixels)) for crop in source.crops or ()]
        return [_stamp(each.numpy()) for each in (source.boxes, source.labels, source.crowd)], crc32(
            repr(crops).encode()
        )
    if isinstance(source, np.ndarray):
        return crc32(source.tobytes())
    if isinstance(source, str | Path) and Path(source).exists():
        return str(source), Path(source).stat().st_size, Path(source).stat().st_mtime_ns
    return str(source)


def _continues(before: Record, record: Record, fps: float | None) -> bool:
    if (before.clip, Path(before.source).parent) != (record.clip, Path(record.source).parent):
        return False
    if fps:
        return follows(1 / fps)
    return before.time is not None and record.time is not None and follows(record.time - before.time)
