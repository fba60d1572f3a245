"""Calibration for regression: the scale of the variance, then conformal intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from dubito.calibration.base import Results, WithRiskModel
from dubito.calibration.conformal import Misses
from dubito.calibration.error_size import ErrorSize, fit_error_size
from dubito.calibration.seen import NO_PROMISE
from dubito.core.evidence import Evidence
from dubito.core.maps import Maps
from dubito.core.noise_shapes import NOISE_SHAPES, NoiseShape
from dubito.core.prediction import RegressionPrediction
from dubito.core.records import record
from dubito.core.summary import RegressionSummary

_TINY = 1e-30


@record("regression_calibration")
@dataclass(frozen=True)
class RegressionCalibration(WithRiskModel):
    """For each output: a ``scale`` on both variances, and a ``noise`` variance where the model predicts none."""

    scale: Sequence[float] = (1.0,)
    noise: Sequence[float] = (0.0,)
    interval_stds: float | None = None
    noise_shape: str = "gaussian"
    risk: ErrorSize | None = None

    def after(self, prediction: RegressionPrediction, evidence: Evidence) -> RegressionPrediction:
        mean = prediction.mean
        scale, noise = mean.new_tensor([self.scale, self.noise]).view(2, -1, *[1] * (mean.ndim - 2))
        aleatoric, epistemic = prediction.aleatoric * scale + noise, prediction.epistemic * scale
        prediction = replace(prediction, aleatoric=aleatoric, epistemic=epistemic, interval_stds=self.interval_stds)
        return prediction.with_added(risk=self.risk(prediction, evidence)) if self.risk else prediction

    def with_observation(self, results: Results) -> "RegressionCalibration":
        return replace(self, risk=fit_error_size(results))

    def describe(self) -> str:
        scale, noise = (", ".join(f"{value:.3g}" for value in values[:4]) for values in (self.scale, self.noise))
        learned = f"variance scaled by {scale}" + (f", noise variance {noise}" if any(self.noise) else "")
        return learned + ", risk" * self.gives_risk + NO_PROMISE * self.on_training_images

    def for_training_images(self) -> "RegressionCalibration":
        """Errors are too small on those, so they may widen the model's own variance, but never narrow it."""
        scale = [each if noise else max(each, 1.0) for each, noise in zip(self.scale, self.noise, strict=True)]
        return RegressionCalibration(scale, self.noise, noise_shape=self.noise_shape, on_training_images=True)

    def nll(self, draws: Maps, targets: Tensor) -> float:
        """For (S, 1, K, N) draws and (1, C, N) targets. A model that predicts no noise has it fitted first."""
        prediction = _summarised(draws, targets)
        is_complete = prediction.aleatoric.any() or any(self.noise)
        prediction = (self if is_complete else self.fit_scale(draws, targets)).after(prediction, Evidence())
        squared = (prediction.mean - targets).double().square()
        return float(NOISE_SHAPES[self.noise_shape].nll(squared, prediction.total.double() + _TINY).nanmean())

    def fit_scale(self, draws: Maps, targets: Tensor) -> "RegressionCalibration":
        """With the scale and noise of least NLL."""
        prediction = _summarised(draws, targets)
        columns = zip((prediction.mean - targets).square()[0], prediction.total[0], strict=True)
        has_head, shape = bool(prediction.aleatoric.any()), NOISE_SHAPES[self.noise_shape]
        fits = (fit_variance(error[error.isfinite()], var[error.isfinite()], has_head, shape) for error, var in columns)
        scale, noise = zip(*fits, strict=True)
        return RegressionCalibration(scale, noise, noise_shape=self.noise_shape)

    def completed(self, results: Results, coverage: float) -> tuple["RegressionCalibration", int]:
        misses = Misses()
        for prediction, _, batch in results:
            stds = (prediction.mean - batch.labels()).abs() / (prediction.total + _TINY).sqrt()
            misses.add(stds.nan_to_num(0).log(), batch.labels().isfinite().long() - 1, batch.clips)
        limit = misses.limits(coverage)[0]
        if limit is None:
            return self, misses.units()[0]
        return replace(self, coverage=coverage, interval_stds=math.exp(min(limit, 80))), misses.units()[0]


def _summarised(draws: Maps, targets: Tensor) -> RegressionPrediction:
    summary = RegressionSummary(targets.shape, draws.like())
    summary.add(draws)
    return summary.result()


def fit_variance(squared_error: Tensor, variance: Tensor, has_head: bool, shape: NoiseShape) -> tuple[float, float]:
    """For any mix of the model's variance and a constant, the best overall factor has a closed form."""
    if not len(squared_error):
        return 1.0, 0.0
    squared_error, typical = squared_error.double() + _TINY, float(variance.mean())
    if typical == 0:
        return 1.0, shape.best_variance(squared_error)

    def fitted(constant: float) -> tuple[float, float, float]:
        mixed = variance.double() + constant + _TINY
        factor = shape.best_variance(squared_error / mixed)
        return math.log(factor) + float(mixed.log().mean()), factor, factor * constant

    return min(map(fitted, [0.0] if has_head else (typical * np.logspace(-2, 3, 51)).tolist()))[1:]
