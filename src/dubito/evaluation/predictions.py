"""Going through labelled batches, as independent images or as the frames of clips."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dubito.core.batches import Batch, batches_of
from dubito.core.errors import DubitoError
from dubito.core.prediction import Prediction
from dubito.predictor.predictor import Predictor
from dubito.predictor.stream import follows
from dubito.tasks.objects import ObjectTask
from dubito.tasks.targets import checked_targets
from dubito.video.motion import DisFlow, Motion, motion_frame
from dubito.video.smoothing import Smoothing


@dataclass(frozen=True)
class Step:
    """A batch and its prediction. ``motion`` leads back to the step before, if that is the same scene.

    Attributes:
        prediction: At the size of the ``targets``, and ``unresized`` at the working size.
    """

    batch: Batch
    prediction: Prediction
    unresized: Prediction
    targets: Tensor
    motion: Motion | None = None


def predicted(predictor: Predictor, batch: Batch, seed: int, **options: Any) -> Step:
    """With the prediction at the size of the targets."""
    return _step(predictor, batch, predictor(batch.images, seed=seed, **options))


def check_smoothing(predictor: Predictor, smooth: str | Smoothing) -> None:
    if isinstance(predictor.task, ObjectTask) and smooth != "none":
        raise DubitoError("Objects are not smoothed over time; use smooth='none', or --smooth none.")


def iter_predictions(
    predictor: Predictor, loader: Iterable[Any], seed: int, smooth: str | Smoothing, fps: float | None
) -> Iterator[Step]:
    stream, flow = predictor.start_stream(smooth=smooth, fps=30 if fps is None else fps, seed=seed), DisFlow()
    seen, last_clip, last_time, last_picture = 0, None, 0.0, np.empty(0)
    for batch in batches_of(loader):
        if fps is None and (batch.times is None or None in batch.times):
            if smooth != "none":
                raise DubitoError("Smoothing needs the time of each frame, and this data has none; give its fps.")
            yield predicted(predictor, batch, seed)
            continue
        for frame, clip, time in _frames(batch, seen, fps):
            if clip != last_clip:
                stream.reset()
            step, motion = _step(predictor, frame, stream.step(frame.images, time)), None
            if len(step.prediction.map_size) == 2:
                picture = motion_frame(predictor.preprocess.picture(frame.images[0]))
                if clip == last_clip and follows(time - last_time) and picture.shape == last_picture.shape:
                    motion = Motion(last_picture, picture, flow)
                last_picture = picture
            yield replace(step, motion=None if motion is None or motion.is_cut() else motion)
            last_clip, last_time = clip, time
        seen += len(batch.images)


def _frames(batch: Batch, seen: int, fps: float | None) -> Iterator[tuple[Batch, object, float]]:
    """Each image with its clip, which is its folder unless the data says otherwise, and its time."""
    for index in range(len(batch.images)):
        frame = batch.subset([index])
        clip = frame.clips[0] if frame.clips else None, str(Path(frame.sources[0]).parent) if frame.sources else None
        time = (seen + index) / fps if fps else batch.times and batch.times[index]
        assert isinstance(time, (int, float))
        yield replace(frame, clips=[clip], times=[time]), clip, time


def _step(predictor: Predictor, batch: Batch, prediction: Prediction) -> Step:
    targets = checked_targets(predictor.task, batch, prediction)
    return Step(batch, prediction.resized(targets.shape[-len(prediction.map_size) :]), prediction, targets)
