"""Temporal smoothing, as decay, warp and merge of summaries."""

import copy
import math
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.maps import resized
from dubito.core.summary import Summary
from dubito.video.motion import Motion

_RATED_FPS = 30


@dataclass(frozen=True)
class Smoothing:
    """How much of the past a frame keeps. Shares are for 1/30 s, and compound over the real time between frames.

    Attributes:
        keep: The weight of the past.
        follow_flow: Move the past along the optical flow first (TA: Huang et al., 2018).
        changed_keep: The weight of the past where a pixel differs by ``threshold`` or more, on the 0..255 scale,
            from what the flow predicts (RTA).
        window: Without flow, the earlier frames that count, or None for all (VQ-BNN: Park et al., 2021).
    """

    keep: float
    follow_flow: bool = True
    changed_keep: float | None = None
    threshold: float = 40
    window: int | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.keep < 1 and 0 <= (self.changed_keep or 0) < 1):
            raise DubitoError(
                f"keep is {self.keep} and changed_keep {self.changed_keep}; give shares from 0 to under 1."
            )
        if self.window is not None and (self.follow_flow or self.window < 1):
            raise DubitoError(f"window is {self.window}; give at least 1 frame, and only with follow_flow=False.")

    def kept_after(self, seconds: float) -> float:
        return self.keep ** (seconds * _RATED_FPS)


SMOOTHINGS: dict[str, Smoothing | None] = {
    "none": None,
    "ema": Smoothing(math.exp(-1 / 1.25), follow_flow=False, window=5),
    "ta": Smoothing(0.8),
    "rta": Smoothing(0.8, changed_keep=0.3),
    "flow": Smoothing(0.8, changed_keep=0.55, threshold=10),
}


def smoothing_named(smooth: str | Smoothing) -> Smoothing | None:
    if not isinstance(smooth, Smoothing) and smooth not in SMOOTHINGS:
        raise DubitoError(f"smooth is {smooth!r}; use one of {', '.join(SMOOTHINGS)}, or a dubito.Smoothing.")
    return smooth if isinstance(smooth, Smoothing) else SMOOTHINGS[smooth]


class Smoother:
    """The state of one unbroken stretch of video. Every frame weighs the same, however many draws it had."""

    def __init__(self, smoothing: Smoothing, first: Summary) -> None:
        self._smoothing = smoothing
        self._past = deque([_as_one(first)], maxlen=(smoothing.window or 0) + 1)

    def advance(self, new: Summary, seconds: float, motion: Motion) -> Summary:
        """The smoothed summary, once ``new`` has followed the last frame by ``seconds``. It uses ``new`` up."""
        new, keep = _as_one(new), self._smoothing.kept_after(seconds)
        for past in self._past:
            if past.centre.shape != new.centre.shape:  # the first frame was summarised in full detail
                past.warp(lambda maps: resized(maps, new.centre.shape[2:]))
        if self._smoothing.follow_flow:
            return self._along_flow(new, seconds, motion)
        for past in self._past:
            past.decay(keep)
        if self._smoothing.window is None:
            self._past[0].merge(new)
            return self._past[0]
        self._past.append(copy.deepcopy(new))
        for past in list(self._past)[:-1]:
            new.merge(past)
        return new

    def _along_flow(self, new: Summary, seconds: float, motion: Motion) -> Summary:
        state, smoothing, like = self._past[0], self._smoothing, new.centre
        keep: Tensor = motion.inside(like) * like.new_tensor(smoothing.kept_after(seconds))
        if smoothing.changed_keep is not None:
            changed = motion.difference(like) >= smoothing.threshold
            keep = torch.where(changed, keep.clamp(max=smoothing.changed_keep ** (seconds * _RATED_FPS)), keep)
        state.warp(motion.warp)
        state.blend(new, 1 - keep)
        return state


def _as_one(summary: Summary) -> Summary:
    if summary.weight != 1:
        summary.decay(1 / summary.weight)
    return summary
