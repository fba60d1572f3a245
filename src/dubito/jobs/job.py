"""Going through many files, as one process among several that may be stopped at any time."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from typing import TypeVar

from dubito.checkpoints.journal import Entry, Journal, Pending
from dubito.core.background import overlapped
from dubito.core.prediction import Prediction
from dubito.core.processes import Processes
from dubito.data.video import Frame, VideoReader
from dubito.data.volumes import Pixels
from dubito.engines import fused
from dubito.jobs.failures import Failures
from dubito.jobs.select_engine import are_many, select_engine
from dubito.predictor.inputs import run_on
from dubito.predictor.predictor import Predictor
from dubito.predictor.request import Request

Result = TypeVar("Result")

PART_FRAMES = 600
"""A video is worked on in parts of this length, each of which depends on no other."""


@dataclass
class Job:
    """A subclass fills the rows of each input. One that fails is listed in ``failures``, and the rest go on.

    Attributes:
        on_progress: Told the inputs done (a video counts by its share of frames) and their total.
        every: Take every so many frames of a video.
    """

    predictor: Predictor
    journal: Journal
    failures: Failures
    processes: Processes
    on_progress: Callable[[float, float], None]
    seed: int = 0
    every: int = 1
    _fastest: Predictor = field(init=False)
    _at_once: int = 1
    _model_lock: AbstractContextManager[object] = field(default_factory=threading.Lock)

    @property
    def lead_in(self) -> int:
        """How many frames before a part it needs to see."""
        return 0

    def do_image(self, entry: Entry) -> None:
        """Fill its rows."""
        raise NotImplementedError

    def do_part(self, entry: Entry, frames: Iterator[Frame], video: VideoReader) -> None:
        """Fill its rows, from frames that begin with the lead-in."""
        raise NotImplementedError

    def after_video(self, entry: Entry) -> None:
        """This process has done all that it will of that video."""

    def request(self, pixels: Pixels) -> Request:
        return Request(self.seed)

    def is_streamed(self, entry: Entry) -> bool:
        """Whether it goes through a stream, which has an engine of its own."""
        return False

    def predicted(self, pixels: Pixels) -> tuple[Prediction, Request]:
        with self._model_lock, self.failures.in_model():
            return run_on(self._fastest, pixels, request := self.request(pixels)), request

    def each_frame(self, work: Callable[[Frame], Result], frames: Iterator[Frame]) -> Iterator[tuple[Frame, Result]]:
        return ((frame, result()) for frame, result in overlapped(work, frames, self._at_once))

    def record(self, entry: Entry) -> None:
        self.journal.add(entry, self.processes.rank)

    def work_through(self, pending: Sequence[Pending], entries: Sequence[Entry]) -> None:
        """This process's share. Once all are through, the first has the whole journal and every failure."""
        alone = [entry for entry in entries if pending and not self.is_streamed(entry)]
        self._fastest, self._at_once = select_engine(self.predictor, alone, self.request)
        if self._fastest is not self.predictor:
            self._model_lock = nullcontext()
        with fused.switched(are_many(alone)):
            self._work(pending, len(entries))
        self.failures.join(self.processes.gathered(self.failures.by_source))
        if self.processes.count > 1 and self.processes.is_first:
            self.journal.read()

    def _work(self, pending: Sequence[Pending], total: int) -> None:
        def report(number: int, share: float) -> None:
            self.on_progress(total - len(pending) + number + share, total)

        for is_video, run in groupby(enumerate(pending), lambda pair: pair[1].entry.is_video):
            if is_video:
                for number, each in run:
                    with self.failures.caught(each.entry.source):
                        self._video(each, number, partial(report, number))
                continue
            mine = ((number, each.entry) for number, each in run if self.processes.takes(number))
            for (number, entry), finish in overlapped(lambda pair: self._image(pair[1]), mine, self._at_once):
                with self.failures.caught(entry.source):
                    finish()
                report(number, 1)

    def _image(self, entry: Entry) -> None:
        self.do_image(entry := entry.blank())
        entry.finished = True
        self.record(entry)

    def _video(self, pending: Pending, number: int, report: Callable[[float], None]) -> None:
        with VideoReader(pending.entry.source, self.predictor.preprocess.pixel_range) as video:
            likely_last = max(0, math.ceil(video.likely_count / PART_FRAMES) - 1)

            def is_mine(part: int) -> bool:
                return part not in pending.done and self.processes.takes(number + min(part, likely_last))

            mine = [part for part in range(max([likely_last, *pending.done]) + 2) if is_mine(part)]
            if not mine:
                return
            for part, frames in self._parts(video, is_mine, report):
                entry = pending.entry.blank(part)
                try:
                    self.do_part(entry, frames, video)
                    entry.finished, entry.is_last = True, video.decoded <= (part + 1) * PART_FRAMES
                finally:
                    self.record(entry)
                if part == mine[-1] and not is_mine(part + 1):
                    break
        self.after_video(pending.entry)

    def _parts(
        self, video: VideoReader, is_mine: Callable[[int], bool], report: Callable[[float], None]
    ) -> Iterator[tuple[int, Iterator[Frame]]]:
        recent: deque[Frame] = deque(maxlen=self.lead_in)

        def is_wanted(index: int) -> bool:
            is_near = any(map(is_mine, range(index // PART_FRAMES, (index + self.lead_in) // PART_FRAMES + 1)))
            return index % PART_FRAMES == 0 or (is_near and index % self.every == 0)  # a part ends as the next begins

        def noted(frames: Iterator[Frame]) -> Iterator[Frame]:
            for frame in frames:
                report(video.share_read(frame))
                if frame.index % self.every == 0:
                    recent.append(frame)
                    yield frame

        for part, frames in groupby(video.frames(is_wanted), lambda frame: frame.index // PART_FRAMES):
            if is_mine(part):
                yield part, chain(list(recent), noted(frames))
            else:
                deque(noted(frames), maxlen=0)


def is_lead_in(frame: Frame, entry: Entry) -> bool:
    return frame.index < entry.part * PART_FRAMES
