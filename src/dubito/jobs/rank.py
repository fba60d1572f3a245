"""The images and frames most worth labelling. Each leaves only a score and a short embedding in memory."""

import base64
import hashlib
import io
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby, islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dubito.checkpoints.journal import Entry, Row
from dubito.core.errors import DubitoError
from dubito.core.files import folded, identity, replacing
from dubito.core.opencv import cv2
from dubito.data.files import Input, suffix_of
from dubito.data.images import PixelRange, to_uint8
from dubito.data.video import Frame, VideoReader
from dubito.data.volumes import Pixels, Volume
from dubito.engines.hooks import FeatureCapture, FeatureHook
from dubito.jobs.job import Job
from dubito.jobs.selection import choose
from dubito.predictor.features import feature_hooks
from dubito.predictor.inputs import read_for, tensors_for
from dubito.predictor.request import Request
from dubito.signals.density import narrowed

_FEATURE_WIDTH, _FEATURE_GRID, _THUMBNAIL = 128, 3, (8, 6)


@dataclass(frozen=True, slots=True)
class Item:
    """An image, a volume or a frame. ``digest`` tells exact copies."""

    origin: Input
    frame: int
    time: float | None
    score: float
    digest: str


@dataclass(kw_only=True)
class RankJob(Job):
    """``by`` names the score, or is None for the best guide to errors."""

    by: str | None = None
    _hooks: list[FeatureHook] = field(default_factory=list)

    def run(self, inputs: Sequence[Input], labelled: Sequence[Input], top: int) -> list[Item]:
        """The first process gets the choice, and the others nothing."""
        self._check_score()
        done = {entry.name: (origin, entry) for origin, entry in map(_with_entry, labelled)}
        new = {entry.name: (origin, entry) for origin, entry in map(_with_entry, inputs) if entry.name not in done}
        if not new:
            raise DubitoError("Every input is among the labelled ones; give some that are not.")
        entries = [entry for _, entry in (new | done).values()]
        self.work_through(self.processes.from_first(lambda: self.journal.resume(entries)), entries)
        if not self.processes.is_first:
            return []
        items, embeddings = list[Item](), bytearray()
        for name, (origin, _) in (new | done).items():
            for row in (row for part in self.journal.unbroken(name) for row in part.rows):
                embeddings += base64.b64decode(row.pop("embedding"))
                items.append(Item(origin, **row))
        of_labelled = {origin for origin, _ in done.values()}
        digests = {item.digest for item in items if item.origin in of_labelled}
        if not items:
            return []
        spaces = torch.frombuffer(embeddings, dtype=torch.float16).view(len(items), -1)
        scores, is_labelled = (
            torch.tensor(each) for each in zip(*((i.score, i.digest in digests) for i in items), strict=True)
        )
        return [items[index] for index in choose(scores, spaces.tensor_split([_FEATURE_WIDTH], 1), is_labelled, top)]

    def do_image(self, entry: Entry) -> None:
        entry.rows.append({"frame": 0, "time": None, **self._row(read_for(self.predictor, entry.source))})

    def do_part(self, entry: Entry, frames: Iterator[Frame], video: VideoReader) -> None:
        for frame, row in self.each_frame(lambda frame: self._row(frame.image), frames):
            entry.rows.append({"frame": frame.index, "time": frame.time, **row})

    def request(self, pixels: Pixels) -> Request:
        self._hooks = self._hooks or feature_hooks(self.predictor, next(tensors_for(self.predictor, pixels)))
        return Request(self.seed, capture=FeatureCapture(self._hooks))

    def _check_score(self) -> None:
        predictor = self.predictor
        has_risk = predictor.calibration_in_use and predictor.calibration_in_use.gives_risk
        gives = {"risk": has_risk, "total": True, "aleatoric": True, "epistemic": predictor.posterior.stochastic}
        known = [name for name, has in (gives | {"novelty": predictor.gives_novelty}).items() if has]
        if self.by and self.by not in known:
            raise DubitoError(
                f"This predictor has no score {self.by!r}; use one of {', '.join(known)}, or fit it first."
            )

    def _row(self, pixels: Pixels) -> Row:
        prediction, request = self.predicted(pixels)
        assert request.capture
        scores = prediction.image_scores()
        image, values = (
            (pixels.picture(len(pixels) // 2), pixels.voxels) if isinstance(pixels, Volume) else [pixels] * 2
        )
        embedding = torch.cat([_features(list(request.capture.features.values())), _thumbnail(image)]).half()
        score = float(scores[self.by or next(iter(scores))])
        if self.by is None and prediction.image_novelty is not None:
            score += max(0.0, float(prediction.image_novelty) - 1)  # a model can be sure of what it has never seen
        digest = hashlib.sha256(values.data).hexdigest()[:24]
        return {"score": score, "digest": digest, "embedding": base64.b64encode(embedding.numpy().data).decode()}


def write_frames(
    items: Sequence[Item], folder: Path, pixel_range: PixelRange, overwrite: bool, inputs: Collection[object]
) -> None:
    """Copies of the chosen images, and the chosen frames as PNG, without loss. A name that is taken gets a number.

    Not even ``overwrite`` frees the name of one of the ``inputs``, which are given by their ``identity``.
    """
    written = set[str]()
    for item, content in _contents(items, pixel_range):
        ending = f"_{item.frame:06d}.png" if item.origin.is_video else suffix_of(item.origin.path)
        names = (f"{item.origin.name}{f'~{number}' * (number > 1)}{ending}" for number in count(1))
        for name in (name for name in names if folded(name) not in written):
            path = folder / name
            if path.is_file() and path.read_bytes() == content:
                break
            if not os.path.lexists(path) or (overwrite and path.is_file() and identity(path) not in inputs):
                with replacing(path) as hidden:
                    hidden.write_bytes(content)
                break
        written.add(folded(name))


def _contents(items: Sequence[Item], pixel_range: PixelRange) -> Iterator[tuple[Item, bytes]]:
    for origin, group in groupby(sorted(items, key=lambda item: item.origin.name), lambda item: item.origin):
        chosen = {item.frame: item for item in group}
        if not origin.is_video:
            yield chosen[0], origin.path.read_bytes()
            continue
        with VideoReader(origin.path, pixel_range) as video:
            for frame in islice(video.frames(chosen.__contains__), len(chosen)):
                Image.fromarray(frame.image).save(file := io.BytesIO(), "PNG", compress_level=1)
                yield chosen[frame.index], file.getvalue()


def _with_entry(origin: Input) -> tuple[Input, Entry]:
    entry = Entry.of(origin)
    return origin, replace(entry, name=entry.stamp[0])


def _features(features: Sequence[Tensor]) -> Tensor:
    """What the model sees, and roughly where."""
    grids = [
        F.adaptive_avg_pool2d(each, _FEATURE_GRID) if each.ndim == 4 else each.reshape(*each.shape[:2], -1).mean(2)
        for each in (each.cpu() if each.is_mps else each for each in features)  # Apple's pools only by whole factors
    ]
    joined = narrowed(torch.cat([F.normalize(grid.flatten(), dim=0) for grid in grids]), _FEATURE_WIDTH)
    return F.pad(joined, (0, _FEATURE_WIDTH - len(joined))).cpu()


def _thumbnail(image: np.ndarray) -> Tensor:
    """Noise, a small shift and a change of exposure hardly move it, though they may move the features."""
    small = torch.from_numpy(cv2.resize(to_uint8(image), _THUMBNAIL, interpolation=cv2.INTER_AREA)).flatten().float()
    return (small - small.mean()) / (small.std() + 8)
