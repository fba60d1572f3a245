"""One predictor's metrics over a data set, in memory that grows only by a few numbers an image."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.noise_shapes import NOISE_SHAPES
from dubito.core.prediction import ClassPrediction, RegressionPrediction
from dubito.evaluation.predictions import Step
from dubito.metrics import ClassMetrics, RegressionMetrics, kendall_tau, ranking_iou
from dubito.metrics.tally import Floats, image_sums, ratio
from dubito.tasks.targets import LabelCheck
from dubito.video.flicker import Flicker

_RANKING_PERCENTS = (10, 30, 50, 70)


@dataclass(frozen=True)
class ImageScores:
    """Means over each image's labelled pixels, (B,); NaN for an image that has none.

    Attributes:
        error: The error rate, or the RMSE.
        confident_error: The share that is wrong at over 90% confidence, or outside the 99% interval.
    """

    error: Floats
    confident_error: Floats
    uncertainty: Floats


@dataclass
class Scorecard:
    """``softmax_only`` is for the plain model, whose one measure of doubt is 1 - confidence."""

    softmax_only: bool = False
    metrics: ClassMetrics | RegressionMetrics | None = None
    _images: list[ImageScores] = field(default_factory=list)
    _unfamiliar: list[bool] = field(default_factory=list)
    _flicker: Flicker = field(default_factory=Flicker)
    _coverage: list[Floats] = field(default_factory=list)
    _check: LabelCheck = field(default_factory=LabelCheck)

    def add(self, step: Step) -> ImageScores:
        prediction, targets = step.prediction, step.targets
        self._check.see(step.batch, prediction)
        if len(targets) == 1 and len(prediction.map_size) == 2:
            self._flicker.add(prediction, step.motion)
        if isinstance(prediction, ClassPrediction):
            scores = self._add_classes(prediction, targets)
        else:
            assert isinstance(prediction, RegressionPrediction)
            scores = self._add_values(prediction, targets)
        self._images.append(scores)
        if prediction.image_novelty is not None:
            self._unfamiliar += prediction.unfamiliar.tolist()
        return scores

    def merge(self, other: Self) -> None:
        """It may use ``other`` up."""
        if self.metrics and other.metrics:
            self.metrics.merge(other.metrics)  # type: ignore[arg-type]
        self.metrics = self.metrics or other.metrics
        self._images += other._images
        self._unfamiliar += other._unfamiliar
        self._coverage += other._coverage
        self._flicker.merge(other._flicker)
        self._check.merge(other._check)

    def result(self) -> dict[str, float]:
        self._check.finish()
        errors = np.concatenate([each.error for each in self._images])
        if self.metrics is None or np.isnan(errors).all():
            raise DubitoError("Every target is ignored or missing; check ignore_index, or give labelled data.")
        doubts = np.concatenate([each.uncertainty for each in self._images])
        result = self.metrics.result() | {"kendall_tau": kendall_tau(errors, doubts)}
        result |= {f"ranking_iou_{share}": ranking_iou(errors, doubts, share / 100) for share in _RANKING_PERCENTS}
        if self._unfamiliar:
            result["unfamiliar"] = float(np.mean(self._unfamiliar))
        if self._coverage:
            result["conformal_coverage"] = float(np.nanmean(np.concatenate(self._coverage)))
        if self._flicker.pixels:
            result["flicker"] = self._flicker.change / self._flicker.pixels
        return result | {"images": len(errors)}

    def _add_classes(self, prediction: ClassPrediction, targets: Tensor) -> ImageScores:
        self.metrics = self.metrics or ClassMetrics(prediction.shape[1])
        assert isinstance(self.metrics, ClassMetrics)
        scores = {"softmax": prediction.variation_ratio} if self.softmax_only else prediction.scores()
        sums = self.metrics.update(prediction.probs, targets, scores, prediction.labels, prediction.confidence)
        if prediction.set_limit is not None:
            self._coverage.append(ratio(image_sums(prediction.covers(targets) & (targets >= 0)), sums.valid))
        return ImageScores(
            *(ratio(part, sums.valid) for part in (sums.wrong, sums.confidently_wrong, sums.uncertainty))
        )

    def _add_values(self, prediction: RegressionPrediction, targets: Tensor) -> ImageScores:
        self.metrics = self.metrics or RegressionMetrics(prediction.noise)
        assert isinstance(self.metrics, RegressionMetrics)
        sums = self.metrics.update(prediction.mean, prediction.total, targets, prediction.scores())
        if prediction.interval_stds is not None:
            self._coverage.append(ratio(image_sums(prediction.covers(targets)), sums.valid))
        stds = (prediction.mean - targets).abs() / prediction.total.sqrt()
        far = image_sums(NOISE_SHAPES[prediction.noise].central_mass(stds) > 0.99)
        return ImageScores(
            np.sqrt(ratio(sums.squared_error, sums.valid)), ratio(far, sums.valid), ratio(sums.variance, sums.valid)
        )
