"""The images and frames most worth labelling. Each leaves only a score and a short embedding in memory."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dubito.batch.failures import Failures
from dubito.batch.selection import choose
from dubito.calibration.novelty import narrowed
from dubito.core.errors import DubitoError
from dubito.core.files import replacing
from dubito.data.files import Input
from dubito.data.frames import frames_of
from dubito.data.images import to_uint8
from dubito.data.video import Frame
from dubito.predictor.fitting import feature_taps
from dubito.predictor.predictor import Predictor
from dubito.predictor.request import Request
from dubito.runners.taps import Capture, Tap

_FEATURE_WIDTH, _FEATURE_GRID, _THUMBNAIL = 128, 3, (8, 6)


@dataclass(frozen=True, slots=True)
class Item:
    """An image or a frame. ``embedding`` is its features, then its thumbnail; ``digest`` tells exact copies."""

    origin: Input
    frame: int
    time: float | None
    score: float
    embedding: bytes
    digest: bytes

    @property
    def file_name(self) -> str:
        return (
            f"{self.origin.name}_{self.frame:06d}.png"
            if self.origin.is_video
            else f"{self.origin.name}{self.origin.path.suffix}"
        )


@dataclass
class RankJob:
    """``by`` names the score, or is None for the best guide to errors. ``every`` thins videos out."""

    predictor: Predictor
    failures: Failures
    by: str | None = None
    every: int = 1
    seed: int = 0
    on_progress: Callable[[float, float], None] = lambda done, total: None
    _taps: list[Tap] = field(default_factory=list)

    def run(self, inputs: Sequence[Input], labelled: Sequence[Input], top: int) -> list[Item]:
        done_paths = {each.path.resolve() for each in labelled}
        inputs = [each for each in inputs if each.path.resolve() not in done_paths]
        if not inputs:
            raise DubitoError("Every input is among the labelled ones; give some that are not.")
        total = len(inputs) + len(labelled)
        items = list(self._items(inputs, 0, total))
        if not items:
            return []
        done = list(self._items(labelled, len(inputs), total))
        digests, items = {item.digest for item in done}, items + done
        embeddings = torch.frombuffer(bytearray().join(item.embedding for item in items), dtype=torch.float16).view(
            len(items), -1
        )
        is_labelled = torch.tensor([item.digest in digests for item in items])
        spaces = embeddings.tensor_split([-3 * _THUMBNAIL[0] * _THUMBNAIL[1]], 1)
        return [
            items[index] for index in choose(torch.tensor([item.score for item in items]), spaces, is_labelled, top)
        ]

    def _items(self, inputs: Sequence[Input], done: int, total: int) -> Iterator[Item]:
        for number, origin in enumerate(inputs, done):
            with self.failures.caught(str(origin.path)):
                frames = frames_of(origin, lambda share, number=number: self.on_progress(number + share, total))  # type: ignore[misc]
                yield from (self._item(origin, frame) for frame in islice(frames, 0, None, self.every))
            self.on_progress(number + 1, total)

    def _item(self, origin: Input, frame: Frame) -> Item:
        image, time = frame.image, frame.time if origin.is_video else None
        with self.failures.in_model():
            images = self.predictor.prepare(image)
            self._taps = self._taps or feature_taps(self.predictor, images)
            prediction = self.predictor.run(images, Request(self.seed, capture=(capture := Capture(self._taps))))
            scores = prediction.image_scores()
            if self.by and self.by not in scores:
                raise DubitoError(
                    f"This predictor has no score {self.by!r}; use one of {', '.join(scores)}, or fit it first."
                )
        embedding = torch.cat([_features(list(capture.features.values())), _thumbnail(image)]).half()
        score = float(scores[self.by or next(iter(scores))])
        if self.by is None and prediction.image_novelty is not None:
            score += max(0.0, float(prediction.image_novelty) - 1)  # a model can be sure of what it has never seen
        return Item(origin, frame.index, time, score, embedding.numpy().tobytes(), hashlib.sha256(image.data).digest())


def write_frames(items: Sequence[Item], folder: Path) -> None:
    """Copies of the chosen images, and the chosen frames as PNG, without loss."""
    for origin, group in groupby(sorted(items, key=lambda item: item.origin.name), lambda item: item.origin):
        names = {item.frame: item.file_name for item in group}
        if not origin.is_video:
            with replacing(folder / names[0]) as partial:
                partial.write_bytes(origin.path.read_bytes())
            continue
        for frame in islice(frames_of(origin), max(names) + 1):
            if frame.index in names:
                with replacing(folder / names[frame.index]) as partial:
                    Image.fromarray(frame.image).save(partial, "PNG")


def _features(tapped: Sequence[Tensor]) -> Tensor:
    """What the model sees, and roughly where."""
    grids = [
        F.adaptive_avg_pool2d(each, _FEATURE_GRID) if each.ndim == 4 else each.reshape(*each.shape[:2], -1).mean(2)
        for each in tapped
    ]
    joined = narrowed(torch.cat([F.normalize(grid.flatten(), dim=0) for grid in grids]), _FEATURE_WIDTH)
    return F.pad(joined, (0, _FEATURE_WIDTH - len(joined))).cpu()


def _thumbnail(image: np.ndarray) -> Tensor:
    """Noise, a small shift and a change of exposure hardly move it, though they may move the features."""
    small = torch.from_numpy(cv2.resize(to_uint8(image), _THUMBNAIL, interpolation=cv2.INTER_AREA)).flatten().float()
    return (small - small.mean()) / (small.std() + 8)
