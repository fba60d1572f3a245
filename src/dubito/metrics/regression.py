"""Every metric for regression, in one pass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.float64 import near_float64
from dubito.core.labels import IGNORE
from dubito.core.noise_shapes import NOISE_SHAPES
from dubito.metrics import curves
from dubito.metrics.checks import check_range
from dubito.metrics.scores import Rankings
from dubito.metrics.tally import Floats, Mergeable, Tally, image_sums, ratio

ZERO_VARIANCE = 1e-12  # stands in for 0, so that the NLL is huge but finite
_DELTA, _NUM_DELTAS = 1.25, 3
_COVERAGE_PERCENTS = (50, 90, 95)


@dataclass(frozen=True)
class RegressionImageSums:
    """Sums over each image's values that have a target, (B,)."""

    valid: Floats
    squared_error: Floats
    absolute_error: Floats
    variance: Floats


@dataclass(frozen=True)
class CoverageCurve:
    """The share of targets inside the central interval of each level, 0.01 to 0.99."""

    level: Floats
    coverage: Floats


def deltas_missed(mean: Tensor, targets: Tensor) -> Tensor:
    """How many of the factors 1.25, 1.25^2 and 1.25^3 `mean` is off by, for positive `targets`."""
    larger, smaller = torch.maximum(mean, targets), torch.minimum(mean, targets)
    return torch.stack([larger >= _DELTA ** (k + 1) * smaller for k in range(_NUM_DELTAS)]).sum(dim=0)


class RegressionMetrics(Mergeable):
    """Error, calibration and how well uncertainty scores rank the errors, pooled over all values with a target.

    Args:
        noise: The shape of the predictive distribution, ``"gaussian"`` or ``"laplace"``.
    """

    settings = ("noise",)

    def __init__(self, noise: str = "gaussian") -> None:
        if noise not in NOISE_SHAPES:
            raise DubitoError(f"noise is {noise!r}; use {' or '.join(map(repr, NOISE_SHAPES))}.")
        self.noise = noise
        self._rankings = Rankings(num_rows=1)
        self._by_percent = Tally(1, 101, num_weights=2)
        self._by_deltas = Tally(1, _NUM_DELTAS + 1, num_weights=1)

    @property
    def score_names(self) -> list[str]:
        return self._rankings.names

    @torch.inference_mode()
    def update(
        self, mean: Tensor, variance: Tensor, targets: Tensor, scores: Mapping[str, Tensor]
    ) -> RegressionImageSums:
        """Add a batch of tensors that are all (B, *). One that is refused changes nothing.

        Args:
            mean: Predictions, in the targets' unit.
            variance: Total predictive variance, in that unit squared.
            targets: NaN or infinite where missing.
            scores: Non-negative, higher where less sure, with the same names in every batch.
        """
        mean, variance, targets = map(near_float64, (mean, variance, targets))
        scores = {name: near_float64(values) for name, values in scores.items()}
        valid = targets.isfinite()
        rows = _rows(valid)
        check_range("mean", mean, rows, low=-math.inf)
        check_range("variance", variance, rows)
        mean, variance, targets = (values.where(valid, 0).double() for values in (mean, variance, targets))
        error = (mean - targets).abs_()
        squared = error.square()
        self._rankings.add(rows, squared, scores)

        spread, shape = variance.where(variance > 0, ZERO_VARIANCE), NOISE_SHAPES[self.noise]
        # The level, in whole percent, of the narrowest central interval that holds each target.
        percent = shape.central_mass((squared / spread).sqrt_()).mul_(100).ceil_().int().clamp_(0, 100)
        self._by_percent.add(rows, percent, error, shape.nll(squared, spread))
        self._by_deltas.add(_rows(targets > 0), deltas_missed(mean, targets), error / targets)
        return RegressionImageSums(*map(image_sums, (valid, squared, error, variance)))

    def result(self) -> dict[str, float]:
        """Every metric by its key. Rates are fractions, and what is undefined is NaN."""
        count, error, nats = self._by_percent.read().sum(axis=(1, 2))
        by_deltas, relative = self._by_deltas.read()[:, 0]
        within = ratio(by_deltas.cumsum(), by_deltas.sum())
        calibration = self.calibration()
        result = {
            "rmse": self.rmse_kept().error[-1],
            "mae": ratio(error, count),
            "rel": ratio(relative.sum(), by_deltas.sum()),
            **{f"delta{k + 1}": within[k] for k in range(_NUM_DELTAS)},
            "nll": ratio(nats, count),
            "auce": curves.area(np.abs(calibration.coverage - calibration.level), calibration.level),
            **{f"coverage_{percent}": calibration.coverage[percent - 1] for percent in _COVERAGE_PERCENTS},
            **{f"ause_{name}": curves.ause(self.sparsification(name)) for name in self.score_names},
        }
        return {key: float(value) for key, value in result.items()}

    def calibration(self) -> CoverageCurve:
        covered = self._by_percent.read()[0, 0].cumsum()
        return CoverageCurve(np.arange(1, 100) / 100, ratio(covered[1:100], covered[-1]))

    def rmse_kept(self, name: str | None = None) -> curves.ErrorCurve:
        """The RMSE of the values kept by the score `name`, or by the oracle."""
        squared = self._rankings.mean_loss(name)
        return curves.ErrorCurve(squared.kept, np.sqrt(squared.error))

    def sparsification(self, name: str) -> curves.Sparsification:
        """The RMSE left as the score `name` removes values."""
        return curves.sparsification(self.rmse_kept(name), self.rmse_kept())


def _rows(counted: Tensor) -> Tensor:
    """Row 0 of a tally where `counted`, and IGNORE elsewhere."""
    return (~counted).int().mul_(IGNORE)
