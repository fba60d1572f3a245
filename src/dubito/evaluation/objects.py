"""Judging a detector, alone or beside the plain one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dubito.core.batches import Batch, batches_of
from dubito.core.objects import SURE, ObjectPrediction, Objects
from dubito.evaluation.beside_plain import BesidePlain
from dubito.metrics.objects import ObjectMetrics
from dubito.predictor.predictor import Predictor
from dubito.predictor.targets import beside_truth
from dubito.report import charts
from dubito.report.overlay import Painter


def judge_objects(predictor: Predictor, loader: Iterable[Any], seed: int) -> dict[str, float]:
    metrics = ObjectMetrics()
    for batch in batches_of(loader):
        for found, truth in beside_truth(predictor(batch.images, seed=seed), batch):
            metrics.update(found, truth)
    return metrics.result()


@dataclass
class ObjectComparison(BesidePlain[ObjectMetrics]):
    _seen: int = 0

    def figures(self) -> list[charts.Chart]:
        return charts.for_objects(self.ours, self.plain)

    def add(self, batch: Batch, plain: Predictor) -> None:
        for found, truth in beside_truth(plain(batch.images), batch):
            self.plain.update(found, truth)
        for index, (found, truth) in enumerate(beside_truth(self.predictor(batch.images, seed=self.seed), batch)):
            matches, name = (
                self.ours.update(found, truth),
                batch.sources[index] if batch.sources else f"Image {self._seen}",
            )
            scores, draw = matches.found.confidence, self._drawing(batch.images[index], found, truth)
            missed = int((~truth.crowd).sum() - (matches.is_right & (scores >= SURE)).sum())
            self.worst.offer(missed + int((~matches.is_right & (scores >= SURE)).sum()), name, draw)
            self.confidently_wrong.offer(int((~matches.is_right & (scores > 0.9)).sum()), name, draw)
            self._seen += 1

    def _drawing(self, image: Tensor, found: ObjectPrediction, truth: Objects) -> Callable[[], np.ndarray]:
        painter = Painter(self.predictor.class_names, self.predictor.palette)
        return lambda: painter.beside_objects(self.predictor.preprocess.picture(image), found, truth)


def compare_objects(predictor: Predictor, loader: Iterable[Any], seed: int) -> ObjectComparison:
    comparison, plain = ObjectComparison(predictor, seed, ObjectMetrics(), ObjectMetrics()), predictor.plain()
    for batch in batches_of(loader):
        comparison.add(batch, plain)
    return comparison
