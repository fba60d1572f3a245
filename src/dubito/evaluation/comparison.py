"""A predictor beside the plain model, with everything that the report shows."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from dubito.calibration.classes import ClassCalibration
from dubito.core.batches import Batch
from dubito.core.labels import known
from dubito.core.noise_shapes import NOISE_SHAPES
from dubito.core.prediction import Prediction
from dubito.core.seeds import generator
from dubito.evaluation.baseline import class_baseline, value_baseline
from dubito.evaluation.beside_plain import BesidePlain
from dubito.evaluation.objects import ObjectComparison
from dubito.evaluation.pixels import SOFTENING, units_of
from dubito.evaluation.predictions import Step, iter_predictions, predicted
from dubito.evaluation.scorecard import Scorecard
from dubito.evaluation.state import EvalState
from dubito.metrics.objects import ObjectMetrics
from dubito.metrics.regression import RegressionMetrics
from dubito.predictor.predictor import Predictor
from dubito.report import charts
from dubito.report.overlay import Painter, value_range
from dubito.report.verdict import Baseline
from dubito.tasks.objects import ObjectTask
from dubito.video.smoothing import Smoothing


class Comparison(BesidePlain[Scorecard]):
    def add_all(self, loader: Iterable[Any], first_number: int, smooth: str | Smoothing, fps: float | None) -> None:
        for step in iter_predictions(self.predictor, loader, self.seed, smooth, fps):
            self._add(step, first_number)
            first_number += len(step.targets)

    def figures(self) -> list[charts.Chart]:
        assert self.found.ours.metrics and self.found.plain.metrics
        return (
            charts.for_metrics(self.found.ours.metrics, self.found.plain.metrics, self.painter) + self._draws_figure()
        )

    def _fit_baseline(self) -> Baseline:
        if isinstance(metrics := self.found.ours.metrics, RegressionMetrics):
            return value_baseline(self.found.pixels, NOISE_SHAPES[metrics.noise])
        return class_baseline(self.found.pixels)

    def _add(self, step: Step, first_number: int) -> None:
        batch, prediction, targets, found = step.batch, step.prediction, step.targets, self.found
        scores = found.ours.add(step)
        self._count_known(batch)
        found.plain.add(plain := replace(predicted(self._plain, batch, self.seed), motion=step.motion))
        softened = partial(self._plain.variant(calibration=ClassCalibration(SOFTENING)), batch.images)
        found.pixels.add(
            units_of(batch, first_number), targets, step.unresized, plain.unresized, softened, first_number
        )
        # One image is right or wrong as a whole, so how sure the model was breaks the ties.
        ties = np.zeros_like(scores.error) if prediction.map_size else 1e-3 / (1 + scores.uncertainty)
        for index in range(len(targets)):
            name = batch.sources[index] if batch.sources else f"Image {first_number + index}"
            draw = partial(self._picture, batch.images[index], prediction, targets, index)
            found.worst.offer(scores.error[index] * (1 - ties[index]), name, draw)
            found.confidently_wrong.offer(scores.confident_error[index] * (1 + ties[index]), name, draw)
        found.offer_sample(generator(first_number).random(), replace(batch, targets=targets).copy())

    def _picture(self, image: Tensor, prediction: Prediction, targets: Tensor, index: int) -> np.ndarray | None:
        if image.ndim != 3 or len(prediction.map_size) not in (0, 2):
            return None
        one = prediction.map(lambda values: values[index : index + 1])
        return self.painter.judged(self.predictor.preprocess.picture(image), one, targets[index])

    def _draws_figure(self) -> list[charts.Chart]:
        counts = sorted({min(2**power, self.predictor.samples) for power in range(7)})
        labelled = [batch for _, batch in sorted(self.found.sample) if known(batch.labels()).any()]
        if len(counts) == 1 or not labelled:
            return []

        def metrics(predictor: Predictor) -> dict[str, float]:
            scorecard = Scorecard(softmax_only=True)
            for batch in labelled:
                scorecard.add(predicted(predictor, batch, self.seed))
            return scorecard.result()

        by_draws = {count: metrics(self.predictor.variant(samples=count)) for count in counts}
        return charts.against_draws(by_draws, metrics(self._plain))


def start_comparison(predictor: Predictor, seed: int, first: Batch) -> BesidePlain[Any]:
    """With nothing added. The ``first`` batch sets the colour scale of values."""
    scale = value_range(predictor(first.images, seed=seed)) if predictor.task.name == "regression" else None
    painter = Painter(predictor.class_names, predictor.palette, scale)
    if isinstance(predictor.task, ObjectTask):
        return ObjectComparison(predictor, seed, painter, EvalState(ObjectMetrics(), ObjectMetrics()))
    return Comparison(predictor, seed, painter, EvalState(Scorecard(), Scorecard(softmax_only=True)))
