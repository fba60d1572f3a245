"""One video's predictions: a draw or so for each frame, carried forward in time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.prediction import Prediction
from dubito.core.summary import Summary
from dubito.data.images import ImageSource, read_image
from dubito.predictor.request import Request
from dubito.runners.fast import FastRunner
from dubito.runners.forward import Turn
from dubito.runners.frozen import FrozenRunner
from dubito.video.motion import DisFlow, Flow, Motion, motion_frame
from dubito.video.smoothing import SMOOTHINGS, Smoother, Smoothing

if TYPE_CHECKING:
    from dubito.predictor.predictor import Predictor

_DRAWS_A_SECOND = 15
# Frames further apart share too little for the past to make up for fewer draws.
LONGEST_GAP = 0.3


class Stream:
    """It owns all its state, so any number of streams can share a predictor.

    A frame with no usable past (the first, or one after a cut, a gap or a change of size) gets all the predictor's
    draws, exactly as ``predict`` would give it.
    """

    def __init__(
        self, predictor: "Predictor", smoothing: Smoothing | None, fps: float, flow: Flow | None, request: Request
    ) -> None:
        if not 0 < fps < math.inf:
            raise DubitoError(f"fps is {fps}; give the number of frames a second.")
        self._predictor = predictor
        self._smoothed = (
            predictor.variant(runner=FrozenRunner()) if isinstance(predictor.runner, FastRunner) else predictor
        )
        self._smoothing, self._interval, self._request = smoothing, 1 / fps, request
        self._flow = (flow or DisFlow()) if smoothing and smoothing.follow_flow else None
        self._time = -self._interval
        self._draws_taken = 0
        self._smoother: Smoother | None = None
        self._previous = np.empty(0)
        self._size: tuple[int, ...] = ()
        self._padded_size: Sequence[int] = ()

    def push(self, frame: ImageSource, time: float | None = None) -> Any:
        """The prediction for the next frame, as ``predict`` gives it. ``time`` is in seconds."""
        pixels = read_image(frame)
        return self.step(self._predictor.prepare(pixels), time, pixels.shape[:2]).resized(pixels.shape[:2])

    def step(self, images: Tensor, time: float | None = None, source_size: Sequence[int] = ()) -> Prediction:
        """The same for the tensor that the model takes, a batch of one."""
        time = self._time + self._interval if time is None else time
        seconds, self._time = time - self._time, time
        if self._smoothing is None:
            return self._predictor.run(images, replace(self._request, samples=None))
        if images.ndim != 4 or len(images) != 1:
            raise DubitoError(f"A frame has shape {tuple(images.shape)}; smoothing takes one image at a time.")
        previous, self._previous = self._previous, motion_frame(self._predictor.preprocess.picture(images[0]))
        size, self._size = self._size, (*images.shape, *source_size)
        # If this frame fails, the next one starts afresh.
        smoother, self._smoother = self._smoother, None
        if smoother and size == self._size and 0 < seconds <= LONGEST_GAP:
            motion = Motion(self._padded(previous, images), self._padded(self._previous, images), self._flow)
            if not motion.is_cut():
                return self._continue(images, smoother, seconds, motion)
        return self._begin(images)

    def reset(self) -> None:
        """Forget the past, as at a cut."""
        self._smoother = None

    def _begin(self, images: Tensor) -> Prediction:
        summaries = []

        def keep(summary: Summary, padded_size: Sequence[int]) -> Summary:
            summaries.append(summary)
            self._padded_size = padded_size
            return summary

        prediction = self._predictor.run(images, replace(self._request, samples=None, smooth=keep))
        assert self._smoothing
        if prediction.map_size or not self._smoothing.follow_flow:
            self._smoother = Smoother(self._smoothing, summaries[-1])
        elif self._smoothing is SMOOTHINGS["flow"]:
            self._smoothing = None  # a label for the whole image has nothing to move, and its draws cost little
        else:
            raise DubitoError("Smoothing along the flow needs a model that gives maps; use smooth='ema' or 'none'.")
        return prediction

    def _continue(self, images: Tensor, smoother: Smoother, seconds: float, motion: Motion) -> Prediction:
        cycle = self._predictor.samples
        samples = self._request.samples or min(cycle, max(1, round(seconds * _DRAWS_A_SECOND)))
        request = replace(
            self._request,
            samples=samples,
            turn=Turn(self._draws_taken, max(cycle, samples)),
            coarse=True,
            smooth=lambda summary, _: smoother.advance(summary, seconds, motion),
        )
        prediction = self._smoothed.run(images, request)
        self._draws_taken += samples
        self._smoother = smoother
        return prediction

    def _padded(self, frame: np.ndarray, images: Tensor) -> np.ndarray:
        """The summary covers the padding too."""
        sides = zip(frame.shape[:2], self._padded_size, images.shape[2:], strict=True)
        below, right = (round(length * (padded / own - 1)) for length, padded, own in sides)
        return cv2.copyMakeBorder(frame, 0, below, 0, right, cv2.BORDER_REPLICATE)
