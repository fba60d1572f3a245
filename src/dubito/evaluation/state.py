"""All that a comparison has gathered so far, in a form that is merged and kept on disk."""

import heapq
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import torch

from dubito.core.batches import Batch
from dubito.core.files import replacing
from dubito.core.reservoir import KeyedSample
from dubito.evaluation.gallery import Exhibit, Gallery
from dubito.evaluation.pixels import PixelSample
from dubito.evaluation.scorecard import ImageScores, Scorecard
from dubito.metrics.calibration import CalibrationHistogram
from dubito.metrics.classes import ClassMetrics
from dubito.metrics.coco import MeanAveragePrecision
from dubito.metrics.confusion import GroupedCounts
from dubito.metrics.objects import ObjectMetrics
from dubito.metrics.patches import PatchHistogram
from dubito.metrics.pdq import PDQ
from dubito.metrics.regression import RegressionMetrics
from dubito.metrics.scores import Rankings, ScoreHistogram
from dubito.metrics.tally import Tally
from dubito.tasks.targets import LabelCheck
from dubito.video.flicker import Flicker

_SAMPLE_VALUES = 6_000_000


class _Metrics(Protocol):
    def result(self) -> dict[str, float]: ...

    def merge(self, other: Self) -> object: ...


Metrics = TypeVar("Metrics", bound=_Metrics)


@dataclass
class EvalState(Generic[Metrics]):
    """Our metrics and the plain model's, with the images that the report shows.

    Attributes:
        sample: A few batches, each with its random key, on which the number of draws is varied.
        starts: The number of the first example in each run of them that has been added.
        trained_on: How many of the images were given to ``fit``, and ``risk_learned_on`` how many to ``calibrate``.
        pixels: For the plain model's temperature, and to tell gains from chance.
        check: Of a detector's labels. A scorecard has its own.
    """

    ours: Metrics
    plain: Metrics
    worst: Gallery = field(default_factory=Gallery)
    confidently_wrong: Gallery = field(default_factory=Gallery)
    sample: list[tuple[float, Batch]] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    trained_on: int = 0
    risk_learned_on: int = 0
    pixels: PixelSample = field(default_factory=PixelSample)
    check: LabelCheck = field(default_factory=LabelCheck)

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
        self.trained_on += other.trained_on
        self.risk_learned_on += other.risk_learned_on
        self.pixels.merge(other.pixels)
        self.check.merge(other.check)
        for key, batch in other.sample:
            self.offer_sample(key, batch)


# Loading builds these plain records and tensors, and refuses anything else.
_HELD: list = [EvalState, Batch, Gallery, Exhibit, Scorecard, ImageScores, Flicker, Tally, Rankings, ScoreHistogram]
_HELD += [ClassMetrics, CalibrationHistogram, GroupedCounts, PatchHistogram, RegressionMetrics, LabelCheck]
_HELD += [ObjectMetrics, MeanAveragePrecision, PDQ, np.ndarray, np.dtype, np.dtypes.Float64DType]
_HELD += [PixelSample, KeyedSample, np.empty(0).__reduce__()[0]]


def write_state(path: Path, findings: EvalState) -> None:
    with replacing(path) as partial:
        torch.save(findings, partial)


def read_state(path: Path) -> EvalState:
    with torch.serialization.safe_globals(_HELD):
        return torch.load(path, "cpu", weights_only=True)
