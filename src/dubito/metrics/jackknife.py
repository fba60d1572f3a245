"""Whether one predictor's figure differs from another's by more than chance, on the same images."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from dubito.metrics import curves
from dubito.metrics.scores import log_bins
from dubito.metrics.tally import Floats, ratio

_MOST_GROUPS, _CONFIDENCE_BINS = 30, 10
_CHANCE = 0.01  # for each figure, since a verdict tries several


@dataclass(frozen=True)
class Estimate:
    """A figure, and what it would be ``without`` each group of images."""

    value: float
    without: Floats

    def against(self, other: "Estimate", margin: float) -> int:
        """1 if it is higher by more than ``margin`` and than chance, -1 if so much lower, else 0."""
        from scipy.special import stdtrit

        difference, count = self.value - other.value, len(self.without)
        if count < 2:
            return 0
        noise = math.sqrt((count - 1) * np.var(self.without - other.without))
        is_clear = abs(difference) > margin and abs(difference) > stdtrit(count - 1, 1 - _CHANCE) * noise
        return int(np.sign(difference)) if is_clear else 0


Estimates = dict[str, Estimate]


class Jackknife:
    """Figures over rows, each of which belongs to a unit: an image, or a stretch of a clip.

    Each method takes the rows' ``units``. Pixels of one image are far from independent, so only whole units are
    left out.
    """

    def __init__(self, units: ArrayLike) -> None:
        self.units = np.unique(units)
        self._groups = min(len(self.units), _MOST_GROUPS)

    def mean(self, units: np.ndarray, values: np.ndarray, then: Callable[[float], float] = float) -> Estimate:
        sums = self._sums(units, np.zeros(len(units), int), None, values)
        return _estimate(sums, lambda count, total: then(ratio(total, count)[0]))

    def calibration_error(self, units: np.ndarray, confidence: np.ndarray, is_right: np.ndarray) -> Estimate:
        bins = np.minimum(confidence * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
        sums = self._sums(units, bins, None, confidence - is_right)
        return _estimate(sums, lambda count, gaps: float(ratio(np.abs(gaps).sum(), count.sum())))

    def auroc(self, units: np.ndarray, uncertainties: np.ndarray, is_right: np.ndarray) -> Estimate:
        return _estimate(self._sums(units, _ranks(uncertainties), is_right, ~is_right), curves.auroc)

    def ause(self, units: np.ndarray, uncertainties: np.ndarray, squared_error: np.ndarray) -> Estimate:
        def area(*sums: Floats) -> float:
            by_score, by_error = (curves.error_curve(*pair) for pair in (sums[:2], sums[2:]))
            roots = (curves.ErrorCurve(each.kept, np.sqrt(each.error.clip(min=0))) for each in (by_score, by_error))
            return curves.ause(curves.sparsification(*roots))

        by_each = (
            self._sums(units, _ranks(each), None, squared_error) for each in (uncertainties, np.sqrt(squared_error))
        )
        return _estimate([sums for pair in by_each for sums in pair], area)

    def average_precision(
        self, units: np.ndarray, uncertainties: np.ndarray, is_right: np.ndarray, object_units: np.ndarray
    ) -> Estimate:
        """Pooled over the classes. ``object_units`` has an entry for each true object."""

        def area(right: Floats, wrong: Floats, objects: Floats) -> float:
            return float(ratio(np.nansum(right * ratio(right.cumsum(), (right + wrong).cumsum())), objects[0]))

        objects = self._sums(object_units, np.zeros(len(object_units), int), None)
        return _estimate([*self._sums(units, _ranks(uncertainties), is_right, ~is_right), *objects], area)

    def _sums(self, units: np.ndarray, bins: np.ndarray, *weights: np.ndarray | None) -> list[Floats]:
        """(groups, bins) for each of ``weights``, where None counts the rows."""
        groups, width = np.searchsorted(self.units, units) % self._groups, int(bins.max(initial=0)) + 1
        sums = (np.bincount(groups * width + bins, each, self._groups * width) for each in weights)
        return [each.reshape(-1, width).astype(float) for each in sums]


def _ranks(uncertainties: np.ndarray) -> np.ndarray:
    return np.unique(log_bins(torch.from_numpy(uncertainties.clip(min=0))).numpy(), return_inverse=True)[1]


def _estimate(sums: list[Floats], figure: Callable[..., float]) -> Estimate:
    totals = [each.sum(0) for each in sums]
    rests = (total - each for total, each in zip(totals, sums, strict=True))
    without = [figure(*rest) for rest in zip(*rests, strict=True)] if len(sums[0]) > 1 else []
    return Estimate(figure(*totals), np.array(without))
