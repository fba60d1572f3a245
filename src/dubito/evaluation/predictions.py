"""Going through labelled batches, as independent images or as the frames of clips."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dubito.core.batches import Batch, batches_of
from dubito.core.errors import DubitoError
from dubito.core.prediction import Prediction
from dubito.predictor.predictor import Predictor
from dubito.predictor.stream import follows
from dubito.tasks.judges.base import Step
from dubito.video.motion import DisFlow, Motion, motion_frame
from dubito.video.smoothing import Smoothing


def predicted(predictor: Predictor, batch: Batch, seed: int, **options: Any) -> Step:
    return _step(predictor, batch, predictor(batch.images, seed=seed, **options))


def iter_predictions(
    predictor: Predictor, loader: Iterable[Any], seed: int, smooth: str | Smoothing, fps: float | None, number: int = 0
) -> Iterator[Step]:
    """A step for each batch, or for each frame where the images have times. ``number`` is that of the first image."""
    if smooth != "none" and predictor.task.finds_objects:
        raise DubitoError("Objects are not smoothed over time; use smooth='none', or --smooth none.")
    stream, flow = predictor.start_stream(smooth=smooth, fps=30 if fps is None else fps, seed=seed), DisFlow()
    first, last_clip, last_time, last_picture = number, None, 0.0, np.empty(0)
    for batch in batches_of(loader):
        if predictor.task.finds_objects or (fps is None and (batch.times is None or None in batch.times)):
            if smooth != "none":
                raise DubitoError("Smoothing needs the time of each frame, and this data has none; give its fps.")
            yield replace(predicted(predictor, batch, seed), number=number)
            number += len(batch.images)
            continue
        for frame, clip, time in _frames(batch, number - first, fps):
            if clip != last_clip:
                stream.reset()
            step, motion = _step(predictor, frame, stream.step(frame.images, time)), None
            if len(step.prediction.map_size) == 2:
                picture = motion_frame(predictor.preprocess.picture(frame.images[0]))
                if clip == last_clip and follows(time - last_time) and picture.shape == last_picture.shape:
                    motion = stream.motion or Motion(last_picture, picture, flow)
                last_picture = picture
            yield replace(step, number=number, motion=None if motion is None or motion.is_cut() else motion)
            last_clip, last_time, number = clip, time, number + 1


def _frames(batch: Batch, seen: int, fps: float | None) -> Iterator[tuple[Batch, object, float]]:
    """Each image with its clip, which is its folder unless the data says otherwise, and its time."""
    for index in range(len(batch.images)):
        frame = batch.subset([index])
        clip = frame.clips[0] if frame.clips else None, str(Path(frame.sources[0]).parent) if frame.sources else None
        time = (seen + index) / fps if fps else batch.times and batch.times[index]
        assert isinstance(time, (int, float))
        yield replace(frame, clips=[clip], times=[time]), clip, time


def _step(predictor: Predictor, batch: Batch, prediction: Prediction) -> Step:
    judge = predictor.task.judge()
    resized, targets = judge.aligned(batch, prediction)
    return Step(judge, batch, resized, prediction, targets)
