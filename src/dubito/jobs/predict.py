"""Predictions for images, volumes and videos, written to an output folder."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image

from dubito.checkpoints.journal import Entry, Pending, Row
from dubito.core.background import done_behind
from dubito.core.errors import DubitoError
from dubito.core.files import replacing
from dubito.core.opencv import cv2
from dubito.core.prediction import Prediction
from dubito.data.class_matching import ModelClasses
from dubito.data.images import to_uint8
from dubito.data.layouts.listing import NIFTI_MAPS, OVERLAY_MARK
from dubito.data.video import Frame, VideoReader, VideoWriter
from dubito.data.volumes import Pixels, Volume, nifti_like, size_of
from dubito.jobs.annotations import find_annotations
from dubito.jobs.detections import Numbering
from dubito.jobs.failures import HOPELESS_START
from dubito.jobs.job import Job, is_lead_in
from dubito.jobs.results import ResultsFolder, map_names, picture_name
from dubito.jobs.select_engine import first_pixels, readable
from dubito.jobs.summary import write_summary
from dubito.predictor.inputs import read_for, run_on
from dubito.predictor.saving import fingerprint_of
from dubito.predictor.stream import Stream
from dubito.report.panels import captioned
from dubito.tasks.views.base import View, view_of
from dubito.tasks.views.objects import DETECTIONS, UNLISTED

_LEAD_IN = 20  # frames, after which the default smoothing keeps at most 1% of its start, at 30 a second
_ANY_IMAGE = (1, 3, 8, 8)
_KEPT = "The earlier results are as they were."


@dataclass(kw_only=True)
class PredictJob(Job):
    """The work of ``dubito predict``.

    Attributes:
        model_files: They are read, and so must not be written.
        annotations: The COCO file whose ids detections take. By default the one named last time, or else one is sought.
        notes: Filled with what the user should know of the results.
    """

    results: ResultsFolder
    model_name: str
    model_files: Iterable[Path] = ()
    smooth: str = "flow"
    annotations: Path | None = None
    notes: list[str] = field(default_factory=list)
    _numbering: Numbering | None = None

    def run(self, entries: Sequence[Entry], overwrite: bool = False) -> None:
        pending = self.processes.from_first(partial(self._begin, entries, overwrite))
        self.processes.check_shared(self.results.path)
        self.results.state = self.processes.from_first(lambda: self.results.state)
        try:
            self.work_through(pending, entries)
        except BaseException as error:
            if self.processes.count == 1 and not isinstance(error, OSError):  # no other is writing, and we still can
                self._finish(pending)
            raise
        if self.processes.is_first:
            self._finish(pending)
            self.results.end()

    @property
    def lead_in(self) -> int:
        return _LEAD_IN if self._smooths else 0

    def is_streamed(self, entry: Entry) -> bool:
        return entry.is_video and self._smooths

    def do_image(self, entry: Entry) -> None:
        pixels = read_for(self.predictor, entry.source)
        prediction, _ = self.predicted(pixels)
        picture = self._picture(pixels, prediction)
        self.record(entry)
        if entry.has_maps:
            self._write_maps(entry, prediction, prediction.size_for(size_of(pixels)))
        with replacing(self.results.path / picture_name(entry)) as path:
            Image.fromarray(picture).save(path, "JPEG", quality=90, comment=OVERLAY_MARK)
        entry.rows.append({"frame": 0, **self._row(prediction, pixels)})

    def do_part(self, entry: Entry, frames: Iterator[Frame], video: VideoReader) -> None:
        def write(frame: Frame, prediction: Prediction) -> None:
            # Parts are joined as they are, so all their pictures keep the size of the video's first frame.
            image = frame.image if frame.image.shape[:2] == size else cv2.resize(frame.image, size[::-1])
            start = entry.rows[0]["time"] if entry.rows else frame.time
            writer.write(self._picture(image, prediction), frame.time - start)
            entry.rows.append({"frame": frame.index, "time": frame.time, **self._row(prediction, frame.image)})

        self.record(entry)
        self.results.part_path(entry).unlink(missing_ok=True)
        size = size_of(first_pixels(self.predictor, entry))
        with (
            replacing(self.results.part_path(entry), keep_if=lambda: bool(entry.rows)) as path,
            VideoWriter(path, video.fps) as writer,
            done_behind() as queue,
        ):
            for frame, prediction in self._predictions(frames):
                if not is_lead_in(frame, entry):
                    queue(write, frame, prediction)

    def after_video(self, entry: Entry) -> None:
        if self.processes.count == 1:
            self.results.join_parts(entry.name)

    def _predictions(self, frames: Iterator[Frame]) -> Iterator[tuple[Frame, Prediction]]:
        if not self._smooths:
            return self.each_frame(lambda frame: self.predicted(frame.image)[0], frames)
        reading: deque[Frame] = deque()  # the stream is a few frames ahead

        def timed() -> Iterator[tuple[np.ndarray, float]]:
            for frame in frames:
                reading.append(frame)
                yield frame.image, frame.time

        self._stream.reset()
        return ((reading.popleft(), prediction) for prediction in self._stream.push_all(timed(), resize=False))

    @property
    def _smooths(self) -> bool:
        has_maps = self.predictor.task.is_dense(_ANY_IMAGE, _ANY_IMAGE)
        return self.smooth != "none" and (has_maps or self.smooth != "flow")

    @cached_property
    def _stream(self) -> Stream:
        """One for all videos, so that the model is frozen once."""
        return self.predictor.start_stream(smooth=self.smooth, seed=self.seed)

    @property
    def _view(self) -> View:
        return view_of(self.predictor, self.results.state.get("value_range"))

    def _begin(self, entries: Sequence[Entry], overwrite: bool) -> list[Pending]:
        settings = fingerprint_of(self.predictor) | {"seed": self.seed, "smooth": self.smooth}
        holds = self.results.holds_for(settings)
        named = self.annotations or (Path(each) if holds and (each := self.results.state.get("annotations")) else None)
        self.results.check(entries, settings, overwrite, chain(self.model_files, filter(None, [named])))
        if overwrite and self.results.has_results():
            self._dry_run(entries, must_read=not holds)
        if DETECTIONS in self._view.tables:
            self._numbering = self._number(entries, list(self.results.known()) if holds else [], named)
        elif named:
            raise DubitoError(f"--annotations is for detectors, not for {self.predictor.task.name}; leave it out.")
        pending = self.results.begin(entries, settings, overwrite)
        if named:
            self.results.remember(annotations=str(named.absolute() if named.is_file() else named))
        predictions = (run_on(self.predictor, each, self.request(each)) for each in readable(self.predictor, entries))
        if not self._view.value_range and (value_range := self._view.fit_value_range(predictions)):
            self.results.remember(value_range=value_range)
        return pending

    def _number(self, entries: Sequence[Entry], earlier: Sequence[Entry], named: Path | None) -> Numbering:
        predictor, inputs = self.predictor, {entry.stamp[0]: entry for entry in (*earlier, *entries)}
        own = Numbering({self._view.class_id(label): name for label, name in enumerate(predictor.class_names or ())})
        annotations = find_annotations(list(inputs.values()), named)
        if not annotations or (pixels := next(readable(predictor, entries), None)) is None:
            return own
        classes = ModelClasses.of(predictor, run_on(predictor.plain(), pixels, self.request(pixels)).shape[1])
        try:
            ids = annotations.category_ids(classes)
        except DubitoError as error:
            if named:
                raise
            self.notes.append(f"{DETECTIONS} cannot be scored against {annotations.file}, and has its own ids. {error}")
            return own
        self.notes.append(f"{DETECTIONS} has the ids of {annotations.file}.")
        if unlisted := len(inputs) - len(annotations.image_ids):
            self.notes.append(f"That file lacks {unlisted:,} of the inputs, whose detections are in {UNLISTED}.")
        return Numbering(own.names, annotations, {self._view.class_id(label): id for label, id in ids.items()})

    def _dry_run(self, entries: Sequence[Entry], must_read: bool) -> None:
        """Earlier results go only once the model and its options have worked, on an image and on a video."""
        unread, has_worked = list[DubitoError](), False
        for is_video in (False, True):
            failed = list[DubitoError]()
            for entry in (each for each in entries if each.is_video == is_video and len(failed) < HOPELESS_START):
                errors = unread
                try:
                    start = self._start_of(entry)
                    errors = failed
                    self._try(start)
                except DubitoError as error:
                    errors.append(error)
                else:
                    failed, has_worked = [], True
                    break
            if failed:
                raise DubitoError(f"{failed[0]} {_KEPT}") from failed[0]
        if must_read and not has_worked:
            raise DubitoError(f"{unread[0]} {_KEPT}") from unread[0]

    def _start_of(self, entry: Entry) -> Pixels | list[Frame]:
        if not self.is_streamed(entry):
            return first_pixels(self.predictor, entry)
        with VideoReader(entry.source, self.predictor.preprocess.pixel_range) as video:
            return list(islice(video, 2))  # the second is the first to be smoothed

    def _try(self, start: Pixels | list[Frame]) -> None:
        if isinstance(start, list):
            deque(self._predictions(iter(start)), maxlen=0)
        else:
            self._row(run_on(self.predictor, start, self.request(start)), start)

    def _finish(self, pending: Sequence[Pending]) -> None:
        for name in self.journal.names():
            self.results.join_parts(name)
        failed = (each.entry.name for each in pending if each.entry.source in self.failures.by_source)
        self.results.drop([name for name in failed if not self.journal.count_rows(name)])
        stopped = (self.journal.first(name) for name in self.journal.names() if not self.journal.is_finished(name))
        notices = self.failures.messages + [
            f"{each.source} is unfinished; run predict on it again."
            for each in stopped
            if each and each.source not in self.failures.by_source
        ]
        description = f"{self.model_name}: {self.predictor.describe()}"
        write_summary(self.results, self._view.unit, description, notices, self._numbering)

    def _write_maps(self, entry: Entry, prediction: Prediction, size: Sequence[int]) -> None:
        maps = {name: values.cpu().numpy() for name, values in self._view.arrays(prediction, size).items()}
        archive, *in_space = (self.results.path / name for name in map_names(entry))
        with replacing(archive) as path, path.open("wb") as file:
            np.savez(file, **maps)  # type: ignore[arg-type]
        for target, name in zip(in_space, NIFTI_MAPS, strict=False):
            values = maps.get(self._view.answer if name == "prediction" else name)
            if values is not None and values.ndim >= 3:
                with replacing(target) as path:
                    path.write_bytes(nifti_like(entry.source, np.moveaxis(values, 0, 3) if values.ndim > 3 else values))

    def _row(self, prediction: Prediction, pixels: Pixels) -> Row:
        return self._view.row(prediction, size_of(pixels))

    def _picture(self, pixels: Pixels, prediction: Prediction) -> np.ndarray:
        """A volume is shown by its least sure slice."""
        if not isinstance(pixels, Volume):
            return self._view.overlay(to_uint8(pixels), prediction)
        index, axis = len(pixels) // 2, pixels.slice_axis - 3
        if prediction.map_size:
            totals = prediction.total.movedim(axis, 0).flatten(1).mean(1)
            worst = int(totals.argmax())
            index = int((worst + 0.5) * len(pixels) / len(totals))
            prediction = prediction.map(lambda maps: maps.select(axis, worst))
        return captioned(self._picture(pixels.picture(index), prediction), f"Slice {index} of 0 to {len(pixels) - 1}")
