"""Predictions for images, folders and videos, written to an output folder."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dubito.batch.detections import listed
from dubito.batch.failures import Failures
from dubito.batch.results import Entry, ResultsFolder, Row
from dubito.batch.summary import write_summary
from dubito.core.background import done_behind
from dubito.core.errors import DubitoError
from dubito.core.files import replacing
from dubito.core.maps import Maps
from dubito.core.objects import SURE, ObjectPrediction
from dubito.core.prediction import ClassPrediction, Prediction, RegressionPrediction, resize_maps
from dubito.core.top_class import top_class
from dubito.data.files import find_inputs
from dubito.data.images import read_image
from dubito.data.video import Frame, VideoReader, VideoWriter
from dubito.objects.proofreading import instance_map, mask_entropy
from dubito.predictor.predictor import Predictor
from dubito.predictor.saving import settings_of, tensors_of
from dubito.report.overlay import Painter, value_range
from dubito.video.smoothing import smoothing_named


def find_entries(inputs: Sequence[Path], results: ResultsFolder, maps: bool) -> list[Entry]:
    """The images and videos among ``inputs``, without our own earlier results."""
    inside = any(path.resolve().is_relative_to(results.path.resolve()) for path in inputs)
    found = [Entry.of(item, maps) for item in find_inputs(inputs, exclude=None if inside else results.path)]
    ours = {str(path) for path in results.own_files()}
    if entries := [entry for entry in found if entry.stamp[0] not in ours]:
        return entries
    raise DubitoError(f"{found[0].source} is a result in {results.path}, not an input; choose another --out.")


@dataclass
class PredictJob:
    """One run. An input that fails is listed in ``failures``, and the rest go on.

    Attributes:
        on_progress: Told the inputs done (a video counts by its share of frames) and their total.
    """

    predictor: Predictor
    results: ResultsFolder
    model_name: str
    failures: Failures
    seed: int = 0
    smooth: str = "flow"
    on_progress: Callable[[float, int], None] = lambda done, total: None

    def run(self, entries: Sequence[Entry], overwrite: bool = False) -> None:
        smoothing_named(self.smooth)
        settings = settings_of(self.predictor) | {
            "weights": self._weights_digest(),
            "seed": self.seed,
            "smooth": self.smooth,
        }
        pending = self.results.begin(entries, settings, overwrite)
        try:
            for done, entry in enumerate(pending, len(entries) - len(pending)):
                self._process(entry, lambda share, done=done: self.on_progress(done + share, len(entries)))  # type: ignore[misc]
        finally:
            write_summary(self.results, f"{self.model_name}: {self.predictor.describe()}", self.failures.messages)

    def _process(self, entry: Entry, advance: Callable[[float], None]) -> None:
        try:
            with self.failures.caught(entry.source):
                if entry.is_video:
                    self._video(entry, advance)
                else:
                    self._image(entry)
                entry.finished = True
        finally:
            if entry.rows:
                self.results.record(entry)
        advance(1)

    def _image(self, entry: Entry) -> None:
        image = read_image(entry.source)
        with self.failures.in_model():
            prediction = self.predictor(self.predictor.prepare(image), seed=self.seed)
        picture = self._picture(image, prediction)
        self.results.record(entry)
        if entry.has_maps:
            with replacing(self.results.path / entry.maps) as partial, partial.open("wb") as file:
                np.savez(file, **arrays(prediction, image.shape[:2]))  # type: ignore[arg-type]
        with replacing(self.results.path / entry.picture) as partial:
            Image.fromarray(picture).save(partial, "JPEG", quality=90)
        entry.rows.append({"frame": 0, **self._row(prediction, image)})

    def _video(self, entry: Entry, advance: Callable[[float], None]) -> None:
        target = self.results.path / entry.picture
        stream = self.predictor.start_stream(smooth=self.smooth, seed=self.seed)
        with (
            VideoReader(entry.source) as video,
            replacing(target, keep_if=lambda: bool(entry.rows)) as partial,
        ):
            self.results.record(entry)
            reading: deque[Frame] = deque()  # the stream is a few frames ahead

            def frames() -> Iterator[tuple[np.ndarray, float]]:
                for frame in video:
                    reading.append(frame)
                    yield frame.image, frame.time

            with VideoWriter(partial, video.fps) as writer, done_behind() as queue:
                for prediction in stream.push_all(frames(), resize=False):
                    queue(self._write_frame, entry, writer, frame := reading.popleft(), prediction)
                    advance(video.share_read(frame))

    def _write_frame(self, entry: Entry, writer: VideoWriter, frame: Frame, prediction: Prediction) -> None:
        writer.write(self._picture(frame.image, prediction), frame.time)
        entry.rows.append({"frame": frame.index, "time": frame.time, **self._row(prediction, frame.image)})

    def _picture(self, image: np.ndarray, prediction: Prediction) -> np.ndarray:
        if "value_range" not in self.results.state:
            self.results.remember(value_range=value_range(prediction))
        return self._painter()(image, prediction)

    def _painter(self) -> Painter:
        return Painter(self.predictor.class_names, self.predictor.palette, self.results.state["value_range"])

    def _row(self, prediction: Prediction, image: np.ndarray) -> Row:
        row: Row = {name: values.item() for name, values in prediction.image_scores().items()}
        if isinstance(prediction, ObjectPrediction):
            row |= {"objects": int((prediction.confidence >= SURE).sum())}
            row |= listed(prediction.resized(image.shape[:2]), self.predictor)
        if isinstance(prediction, ClassPrediction) and not prediction.map_size:
            row |= {
                "label": self._painter().name(int(prediction.labels)),
                "confidence": prediction.confidence.item(),
            }
        return row

    def _weights_digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in tensors_of(self.predictor).values():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def arrays(prediction: Prediction, size: Sequence[int]) -> dict[str, np.ndarray]:
    """What is saved for one image, with maps at (H, W) ``size``."""
    if isinstance(prediction, ObjectPrediction):
        return _object_arrays(prediction.resized(size))
    tensors = prediction.scores()
    if isinstance(prediction, RegressionPrediction):
        tensors = {name: values.squeeze(1) for name, values in (tensors | {"mean": prediction.mean}).items()}
    if prediction.map_size:
        tensors = {name: resize_maps(values, size) for name, values in tensors.items()}
    if isinstance(prediction, ClassPrediction) and prediction.map_size:
        tensors["labels"] = _labels_at(prediction, size)
    elif isinstance(prediction, ClassPrediction):
        tensors |= {"labels": prediction.labels, "probs": prediction.probs}
    return {name: values[0].cpu().numpy() for name, values in tensors.items()}


def _object_arrays(found: ObjectPrediction) -> dict[str, np.ndarray]:
    tensors = found.scores() | {name: getattr(found, name) for name in ("boxes", "box_covariance", "labels", "probs")}
    if found.mask_patches is not None:
        tensors |= {"instances": instance_map(found).int(), "mask_entropy": mask_entropy(found)}
    return {name: values.cpu().numpy() for name, values in tensors.items()}


def _labels_at(prediction: ClassPrediction, size: Sequence[int]) -> torch.Tensor:
    """Tile by tile: a photo's probabilities at full size would take gigabytes."""
    dtype = torch.uint8 if prediction.probs.shape[1] <= 256 else torch.int32
    if prediction.probs.shape[2:] == tuple(size):
        return prediction.labels.to(dtype)
    labels = prediction.probs.new_empty((1, 1, *size), dtype=dtype)
    for region, tile in Maps(prediction.probs[None]).resized(size).tiles():
        labels[region] = top_class(tile[0])[1]
    return labels[0]
