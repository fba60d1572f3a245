"""All that a comparison has gathered so far, in a form that is merged and kept on disk."""

import heapq
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import torch

from dubito.core.batches import Batch
from dubito.core.files import replacing
from dubito.core.reservoir import KeyedSample
from dubito.evaluation.scorecard import Scorecard
from dubito.report.page import embedded
from dubito.tasks.judges.base import Judge
from dubito.tasks.judges.pixels import PixelSample
from dubito.tasks.targets import LabelCheck
from dubito.video.flicker import Flicker

_SAMPLE_VALUES, _SHOWN = 6_000_000, 6


@dataclass(frozen=True, order=True)
class Exhibit:
    badness: float
    name: str
    picture: str = field(compare=False)


class Gallery:
    """The few worst images, each of which is drawn only if it makes the list."""

    def __init__(self) -> None:
        self._heap: list[Exhibit] = []

    def offer(self, badness: float, name: str, draw: Callable[[], np.ndarray | None]) -> None:
        if badness > 0 and (len(self._heap) < _SHOWN or Exhibit(badness, name, "") > self._heap[0]):
            picture = draw()
            self._add(Exhibit(float(badness), name, "" if picture is None else embedded(picture)))

    def merge(self, other: "Gallery") -> None:
        for exhibit in other._heap:
            self._add(exhibit)

    def _add(self, exhibit: Exhibit) -> None:
        (heapq.heappush if len(self._heap) < _SHOWN else heapq.heappushpop)(self._heap, exhibit)

    def worst_first(self) -> list[Exhibit]:
        return sorted(self._heap, reverse=True)


@dataclass
class EvalState:
    """Our metrics and the plain model's, with the images that the report shows.

    Attributes:
        sample: A few batches, each with its random key, on which the number of draws is varied.
        starts: The number of the first example in each run of them that has been added.
        seen_before: How many of the images were given to ``fit``, and how many to ``calibrate``.
        pixels: For the plain model's temperature, and to tell gains from chance.
    """

    ours: Scorecard = field(default_factory=Scorecard)
    plain: Scorecard = field(default_factory=lambda: Scorecard(is_plain=True))
    worst: Gallery = field(default_factory=Gallery)
    confidently_wrong: Gallery = field(default_factory=Gallery)
    sample: list[tuple[float, Batch]] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    seen_before: np.ndarray = field(default_factory=lambda: np.zeros(2))
    pixels: PixelSample = field(default_factory=PixelSample)

    def offer_sample(self, key: float, batch: Batch) -> None:
        heapq.heappush(self.sample, (key, batch))
        while len(self.sample) > 1 and sum(each.images.numel() for _, each in self.sample) > _SAMPLE_VALUES:
            heapq.heappop(self.sample)

    def merge(self, other: Self) -> None:
        self.ours.merge(other.ours)
        self.plain.merge(other.plain)
        self.worst.merge(other.worst)
        self.confidently_wrong.merge(other.confidently_wrong)
        self.starts += other.starts
        self.seen_before += other.seen_before
        self.pixels.merge(other.pixels)
        for key, batch in other.sample:
            self.offer_sample(key, batch)


def write_state(path: Path, state: EvalState) -> None:
    with replacing(path) as partial:
        torch.save(state, partial)


def read_state(path: Path, judge: Judge) -> EvalState:
    """It builds only tensors, arrays and the classes that hold metrics, so that a file cannot run code."""
    allowed: list = [EvalState, Batch, Gallery, Exhibit, Scorecard, Flicker, LabelCheck, PixelSample, KeyedSample]
    allowed += [np.ndarray, np.dtype, np.dtypes.Float64DType, np.empty(0).__reduce__()[0], *judge.saved_classes]
    for name, module in list(sys.modules.items()):
        if name.startswith("dubito.metrics."):
            allowed += [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == name]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, "cpu", weights_only=True)
