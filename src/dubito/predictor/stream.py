"""One video's predictions: a draw or a few for each frame, carried forward in time."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.core.background import workers
from dubito.core.errors import DubitoError
from dubito.core.evidence import Observation
from dubito.core.maps import cropped
from dubito.core.memory import naming_lack_of_memory
from dubito.core.opencv import cv2
from dubito.core.prediction import Prediction
from dubito.data.images import ImageSource, read_image
from dubito.engines.fast import FastEngine
from dubito.engines.forward import Turn
from dubito.engines.frozen import OnnxEngine
from dubito.engines.sites import noise_is_last
from dubito.predictor.pipeline import Call, Pipeline, check_input
from dubito.predictor.request import Request
from dubito.predictor.staleness import ModelStamp
from dubito.video.motion import DisFlow, Flow, Motion, motion_frame
from dubito.video.smoothing import SMOOTHINGS, Smoother, Smoothing

# Frames further apart share too little for the past to make up for fewer draws.
_LONGEST_GAP = 0.3
_DRAWS_A_SECOND, _CHEAP_DRAWS = 15, 4
_FRAMES_AT_ONCE = 2
_KEY_FRAME_SECONDS = 0.25
_STRIDE = 2  # smoothed maps are summed at half size, if the model's own are no larger


def follows(seconds: float) -> bool:
    """Whether a frame that comes so long after another can build on it."""
    return 0 < seconds <= _LONGEST_GAP


@dataclass(frozen=True)
class _Job:
    """The work for one frame. One that ``overlaps`` may run beside those of its neighbours."""

    run: Callable[[], Prediction]
    overlaps: bool = False


class Stream:
    """Predicts for the frames of one video, and smooths them over time. Several streams can share a predictor.

    A frame with no usable past (the first, or one after a cut, a gap or a change of size or weights) gets all the
    predictor's draws, exactly as ``predict`` would give it.

    Attributes:
        motion: From the last frame back to the one before, if it was smoothed along the flow and needed no padding.
    """

    def __init__(
        self, predictor: Pipeline, smoothing: Smoothing | None, fps: float, flow: Flow | None, request: Request
    ) -> None:
        if not 0 < fps < math.inf:
            raise DubitoError(f"fps is {fps}; give the number of frames a second.")
        self._predictor = predictor
        self._take_model()
        self._smoothing, self._interval, self._request = smoothing, 1 / fps, request
        self._flow = (flow or DisFlow()) if smoothing and smoothing.follow_flow else None
        self._time, self._previous = -self._interval, np.empty(0)
        self._size: tuple[int, ...] = ()
        self._padded_size: Sequence[int] = ()
        self._smoother: Smoother | None = None
        self._advanced = threading.Event()
        self._advanced.set()
        self.motion: Motion | None = None
        self._draws_taken = 0
        self._draws_are_cheap: bool | None = None
        self._observation: Observation | None = None
        self._since_key_frame = 0.0

    def push(self, frame: ImageSource, time: float | None = None) -> Any:
        """The prediction for the next frame, as ``predict`` gives it. ``time`` is in seconds."""
        return self._job_for(self._read(frame), time, resize=True).run()

    def step(self, images: Tensor, time: float | None = None) -> Prediction:
        """Like ``push``, for a frame that is already the model's input tensor: a batch of one."""
        prediction = self._job(images, time, ()).run()
        return prediction.resized(prediction.size_for(images.shape[2:])) if prediction.map_size else prediction

    def reset(self) -> None:
        """Forget the earlier frames, as at a cut between scenes."""
        self._smoother = None

    def push_all(self, frames: Iterable[tuple[ImageSource, float | None]], resize: bool = True) -> Iterator[Any]:
        """``push`` for each frame, reading up to two ahead: a frame's small steps leave cores free for the next.

        Args:
            resize: Give the maps at the frames' size, and not at the working size.
        """
        waiting: deque[Future[Prediction]] = deque()
        with workers(_FRAMES_AT_ONCE + 1, torch.get_num_threads() // _FRAMES_AT_ONCE) as pool:
            try:
                for frame, time in frames:
                    job = pool.submit(self._job_for, self._read(frame), time, resize).result()
                    if job.overlaps:
                        waiting.append(pool.submit(job.run))
                    while len(waiting) > (_FRAMES_AT_ONCE if job.overlaps else 0):
                        waiting[0].result()  # if it failed, it stays first, and no later frame is given
                        yield waiting.popleft().result()
                    if not job.overlaps:
                        yield job.run()
            except Exception:
                yield from (each.result() for each in waiting)  # a damaged file keeps the frames before the damage
                raise
            yield from (each.result() for each in waiting)

    def _take_model(self) -> None:
        """The engine freezes the model as it is now."""
        predictor, self._engine, self._stamp = self._predictor, OnnxEngine(), ModelStamp(self._predictor.model)
        is_fast = isinstance(predictor.engine, FastEngine)
        self._smoothed = predictor.variant(engine=self._engine) if is_fast else predictor

    def _read(self, frame: ImageSource) -> np.ndarray:
        return read_image(frame, self._predictor.preprocess.pixel_range)

    def _job_for(self, pixels: np.ndarray, time: float | None, resize: bool) -> _Job:
        images = self._predictor.prepare(pixels)
        job = self._job(images, time, pixels.shape[:2])

        def run() -> Prediction:
            prediction = job.run()
            prediction = prediction.resized(prediction.size_for(pixels.shape[:2] if resize else images.shape[2:]))
            # Found now, since torch in the caller's thread would have to fight the workers for the cores.
            getattr(prediction, "labels", None)
            return prediction

        return replace(job, run=run)

    def _job(self, images: Tensor, time: float | None, source_size: Sequence[int]) -> _Job:
        check_input(images)
        self.motion = None
        time = self._time + self._interval if time is None else time
        seconds, self._time = time - self._time, time
        if self._smoothing is None or self._predictor.tiles_for(images):
            return _Job(lambda: self._predictor.run(images, replace(self._request, samples=None)))
        if images.ndim != 4 or len(images) != 1:
            raise DubitoError(f"A frame has shape {tuple(images.shape)}; smoothing takes one image at a time.")
        if not self._stamp.fits(self._predictor.model):
            self._take_model()
            self.reset()
        previous, self._previous = self._previous, motion_frame(self._predictor.preprocess.picture(images[0]))
        size, self._size = self._size, (*images.shape, *source_size)
        smoother, self._smoother = self._smoother, None
        if smoother and size == self._size and follows(seconds):
            motion = Motion(self._padded(previous, images), self._padded(self._previous, images), self._flow)
            if not motion.is_cut():
                self._smoother = smoother
                self.motion = motion if self._flow and self._padded_size == images.shape[2:] else None
                return self._continuing(images, smoother, seconds, motion)
        return _Job(lambda: self._begin(images))

    def _begin(self, images: Tensor) -> Prediction:
        predictor, self._draws_taken = self._predictor, 0
        predictor.check_model()
        with naming_lack_of_memory(images.shape):
            call = predictor.start(images, replace(self._request, samples=None))
            summary, self._padded_size = predictor.summarise(call, predictor.draw(call)), call.padded_size
            prediction, evidence = predictor.with_signals(call, summary.result())
            prediction = predictor.calibrated(prediction, evidence)
        self._observation, self._since_key_frame = evidence.observation, 0.0
        assert self._smoothing
        if prediction.map_size or not self._smoothing.follow_flow:
            self._smoother = Smoother(self._smoothing, summary)
        elif self._smoothing is SMOOTHINGS["flow"]:
            self._smoothing = None  # a label for the whole image has nothing to move, and its draws cost little
        else:
            raise DubitoError("Smoothing along the flow needs a model that gives maps; use smooth='ema' or 'none'.")
        return prediction

    def _continuing(self, images: Tensor, smoother: Smoother, seconds: float, motion: Motion) -> _Job:
        earlier, self._advanced = self._advanced, (advanced := threading.Event())
        # The observer looks only at key frames, and what it saw there follows the flow.
        teacher = observer.teacher if (observer := self._smoothed.observer) and observer.is_on and self._flow else None
        is_key_frame = self._since_key_frame + seconds >= _KEY_FRAME_SECONDS
        self._since_key_frame = 0.0 if is_key_frame else self._since_key_frame + seconds

        def predict(predictor: Pipeline) -> Prediction:
            call = _in_turn(predictor, predictor.start(images, replace(self._request, samples=samples)), turn)
            summary = predictor.summarise(call, predictor.draw(call, _STRIDE))
            # The risk was learned on stills, where only the draws of one frame disagree.
            has_risk = predictor.calibration and predictor.calibration.gives_risk
            own = summary.result().epistemic if has_risk and samples == turn.cycle else None
            seen = teacher(call.forward.images, call.forward.bfloat16) if teacher and is_key_frame else None
            earlier.wait()
            prediction = smoother.advance(summary, seconds, motion).result()
            if teacher and self._observation:
                seen = self._observation = seen or self._observation.moved(motion.warp)
            advanced.set()
            prediction, evidence = predictor.with_signals(call, prediction, seen)
            epistemic = None if own is None else cropped(own, prediction.map_size)
            return predictor.calibrated(prediction, replace(evidence, epistemic=epistemic))

        def run() -> Prediction:
            try:
                with naming_lack_of_memory(images.shape):
                    return predict(smoothed)
            except BaseException:
                self.reset()
                raise
            finally:
                advanced.set()

        smoothed, (samples, turn) = self._smoothed, self._draws(images, seconds)
        # The call that freezes the model must run alone, and so must any that needs the model itself.
        return _Job(run, overlaps=self._engine.is_frozen_for(self._padded_size))

    def _draws(self, images: Tensor, seconds: float) -> tuple[int, Turn]:
        """Masks that change make the uncertainty ripple, so where draws are cheap every frame gets the same few."""
        cycle = self._predictor.samples
        if self._request.samples is None and self._draws_are_cheap is None:
            forward = self._predictor.forward_for(torch.zeros_like(images))
            self._draws_are_cheap = not self._predictor.posterior.augmentations and noise_is_last(forward)
        # An ensemble has no few members that stand for the rest, so it is all of them or turns.
        few = cycle if self._predictor.posterior.distinct_draws else min(cycle, _CHEAP_DRAWS)
        if self._draws_are_cheap and few <= 2 * _CHEAP_DRAWS:
            return few, Turn(0, few)
        samples = self._request.samples or min(cycle, max(1, round(seconds * _DRAWS_A_SECOND)))
        self._draws_taken += samples
        return samples, Turn(self._draws_taken - samples, max(cycle, samples))

    def _padded(self, frame: np.ndarray, images: Tensor) -> np.ndarray:
        """The summary covers the padding too."""
        sides = zip(frame.shape[:2], self._padded_size, images.shape[2:], strict=True)
        below, right = (round(length * (padded / own - 1)) for length, padded, own in sides)
        return cv2.copyMakeBorder(frame, 0, below, 0, right, cv2.BORDER_REPLICATE)


def _in_turn(predictor: Pipeline, call: Call, turn: Turn) -> Call:
    """With this frame's share of the draws."""
    forward, posterior = call.forward, predictor.posterior
    samples = len(call.augmentations) or forward.samples
    if predictor.hooks and samples < (posterior.distinct_draws or 0):
        # Members take turns, but the signals know the features of the first alone.
        forward(0)
        forward = replace(forward, captures=())
    if every := posterior.augmentations[: turn.cycle]:
        own = [every[(turn.first + number) % len(every)] for number in range(samples)]
        return replace(call, forward=forward, augmentations=own)
    return replace(call, forward=replace(forward, turn=turn))
