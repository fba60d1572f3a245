"""A predictor beside the plain model, with everything that the report shows."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.labels import known
from dubito.core.prediction import Prediction
from dubito.core.seeds import generator
from dubito.evaluation.beside_plain import BesidePlain
from dubito.evaluation.objects import ObjectComparison, compare_objects
from dubito.evaluation.scorecard import Scorecard
from dubito.evaluation.walk import Step, predicted, walk
from dubito.predictor.predictor import Predictor
from dubito.report import charts
from dubito.report.overlay import Painter, value_range
from dubito.tasks.objects import ObjectTask
from dubito.video.smoothing import Smoothing

_DRAWS_STUDY_VALUES = 6_000_000  # of the images on which the number of draws is varied


@dataclass
class Comparison(BesidePlain[Scorecard]):
    sample: list[tuple[float, Batch]] = field(default_factory=list)
    _painter: Painter | None = None

    def figures(self) -> list[charts.Chart]:
        assert self.ours.metrics and self.plain.metrics
        figures = charts.for_metrics(self.ours.metrics, self.plain.metrics, self._painter or Painter())
        return figures + self._draws_figure()

    def add(self, step: Step, first_number: int, plain: Predictor) -> None:
        batch, prediction, targets = step.batch, step.prediction, step.targets
        scores = self.ours.add(step)
        self.plain.add(replace(predicted(plain, batch, self.seed), motion=step.motion))
        self._painter = self._painter or Painter(
            self.predictor.class_names, self.predictor.palette, value_range(prediction)
        )
        # One image is right or wrong as a whole, so how sure the model was breaks the ties.
        ties = np.zeros_like(scores.error) if prediction.map_size else 1e-3 / (1 + scores.uncertainty)
        for index in range(len(targets)):
            name = batch.sources[index] if batch.sources else f"Image {first_number + index}"
            draw = partial(self._picture, batch.images[index], prediction, targets, index)
            self.worst.offer(scores.error[index] * (1 - ties[index]), name, draw)
            self.confidently_wrong.offer(scores.confident_error[index] * (1 + ties[index]), name, draw)
        heapq.heappush(
            self.sample,
            (generator(first_number).random(), replace(batch, targets=targets).copy()),
        )
        while len(self.sample) > 1 and sum(each.images.numel() for _, each in self.sample) > _DRAWS_STUDY_VALUES:
            heapq.heappop(self.sample)

    def _picture(self, image: Tensor, prediction: Prediction, targets: Tensor, index: int) -> np.ndarray | None:
        if image.ndim != 3 or len(prediction.map_size) not in (0, 2):
            return None
        assert self._painter
        one = prediction.map(lambda values: values[index : index + 1])
        return self._painter.judged(self.predictor.preprocess.picture(image), one, targets[index])

    def _draws_figure(self) -> list[charts.Chart]:
        counts = sorted({min(2**power, self.predictor.samples) for power in range(7)})
        labelled = [batch for _, batch in self.sample if known(batch.labels()).any()]
        if len(counts) == 1 or not labelled:
            return []

        def metrics(predictor: Predictor) -> dict[str, float]:
            scorecard = Scorecard(softmax_only=True)
            for batch in labelled:
                scorecard.add(predicted(predictor, batch, self.seed))
            return scorecard.result()

        by_draws = {count: metrics(self.predictor.variant(samples=count)) for count in counts}
        return charts.against_draws(by_draws, metrics(self.predictor.plain()))


def compare(
    predictor: Predictor, loader: Iterable[Any], seed: int, smooth: str | Smoothing, fps: float | None
) -> Comparison | ObjectComparison:
    if isinstance(predictor.task, ObjectTask):
        return compare_objects(predictor, loader, seed)
    comparison = Comparison(predictor, seed, Scorecard(), Scorecard(softmax_only=True))
    plain, seen = predictor.plain(), 0
    for step in walk(predictor, loader, seed, smooth, fps):
        comparison.add(step, seen, plain)
        seen += len(step.targets)
    return comparison
