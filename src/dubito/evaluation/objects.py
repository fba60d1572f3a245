"""Judging a detector, alone or beside the plain one."""

from collections.abc import Callable, Iterable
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
from dubito.video.smoothing import Smoothing


def judge_objects(predictor: Predictor, loader: Iterable[Any], seed: int) -> dict[str, float]:
    metrics = ObjectMetrics()
    for batch in batches_of(loader):
        for found, truth in beside_truth(predictor(batch.images, seed=seed), batch):
            metrics.update(found, truth)
    return metrics.result()


class ObjectComparison(BesidePlain[ObjectMetrics]):
    def add_all(self, loader: Iterable[Any], first_number: int, smooth: str | Smoothing, fps: float | None) -> None:
        for batch in batches_of(loader):
            self._add(batch, first_number)
            first_number += len(batch.images)

    def figures(self) -> list[charts.Chart]:
        return charts.for_objects(self.found.ours, self.found.plain)

    def _add(self, batch: Batch, first_number: int) -> None:
        for found, truth in beside_truth(self._plain(batch.images), batch):
            self.found.plain.update(found, truth)
        for index, (found, truth) in enumerate(beside_truth(self.predictor(batch.images, seed=self.seed), batch)):
            matches = self.found.ours.update(found, truth)
            name = batch.sources[index] if batch.sources else f"Image {first_number + index}"
            scores, draw = matches.found.confidence, self._drawing(batch.images[index], found, truth)
            missed = int((~truth.crowd).sum() - (matches.is_right & (scores >= SURE)).sum())
            self.found.worst.offer(missed + int((~matches.is_right & (scores >= SURE)).sum()), name, draw)
            self.found.confidently_wrong.offer(int((~matches.is_right & (scores > 0.9)).sum()), name, draw)

    def _drawing(self, image: Tensor, found: ObjectPrediction, truth: Objects) -> Callable[[], np.ndarray]:
        return lambda: self.painter.beside_objects(self.predictor.preprocess.picture(image), found, truth)
