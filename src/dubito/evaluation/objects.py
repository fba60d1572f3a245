"""Judging a detector, alone or beside the plain one."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from dubito.core.batches import Batch, batches_of
from dubito.core.objects import SURE, ObjectPrediction, Objects
from dubito.evaluation.baseline import object_baseline
from dubito.evaluation.beside_plain import BesidePlain
from dubito.evaluation.pixels import units_of
from dubito.evaluation.predictions import check_smoothing
from dubito.metrics.matching import LEAST_IOU
from dubito.metrics.objects import ObjectMetrics
from dubito.nn.model_list import ModelList
from dubito.predictor.predictor import Predictor
from dubito.report import charts
from dubito.report.verdict import Baseline
from dubito.tasks.detectors import own_thresholds
from dubito.tasks.targets import LabelCheck, beside_truth
from dubito.video.smoothing import Smoothing


def judge_objects(predictor: Predictor, loader: Iterable[Any], seed: int) -> dict[str, float]:
    metrics, check = ObjectMetrics(), LabelCheck()
    for batch in batches_of(loader):
        check.see(batch, prediction := predictor(batch.images, seed=seed))
        for found, truth in beside_truth(prediction, batch):
            metrics.update(found, truth)
    check.finish()
    return metrics.result()


class ObjectComparison(BesidePlain[ObjectMetrics]):
    def add_all(self, loader: Iterable[Any], first_number: int, smooth: str | Smoothing, fps: float | None) -> None:
        check_smoothing(self.predictor, smooth)
        for batch in batches_of(loader):
            self._add(batch, first_number)
            first_number += len(batch.images)

    def figures(self) -> list[charts.Chart]:
        return charts.for_objects(self.found.ours, self.found.plain)

    def _fit_baseline(self) -> Baseline:
        return object_baseline(self.found.ours, self.found.plain)

    def _settings(self) -> dict[str, object]:
        model = self.predictor.model
        own = own_thresholds(model[0] if isinstance(model, ModelList) else model)
        fixed = {"IoU from which a detection is right": LEAST_IOU, "score from which PDQ and the counts take it": SURE}
        return super()._settings() | {f"the model's {name}": value for name, value in own.items()} | fixed

    def _add(self, batch: Batch, first_number: int) -> None:
        units, prediction = units_of(batch, first_number), self.predictor(batch.images, seed=self.seed)
        self.found.check.see(batch, prediction)
        self._count_known(batch)
        for index, (found, truth) in enumerate(beside_truth(self._plain(batch.images), batch)):
            self.found.plain.update(found, truth, units[index])
        for index, (found, truth) in enumerate(beside_truth(prediction, batch)):
            matches = self.found.ours.update(found, truth, units[index])
            name = batch.sources[index] if batch.sources else f"Image {first_number + index}"
            scores, draw = matches.found.confidence, self._drawing(batch.images[index], found, truth)
            missed = int((~truth.crowd).sum() - (matches.is_right & (scores >= SURE)).sum())
            self.found.worst.offer(missed + int((~matches.is_right & (scores >= SURE)).sum()), name, draw)
            self.found.confidently_wrong.offer(int((~matches.is_right & (scores > 0.9)).sum()), name, draw)

    def _drawing(self, image: Tensor, found: ObjectPrediction, truth: Objects) -> Callable[[], np.ndarray]:
        return lambda: self.painter.beside_objects(self.predictor.preprocess.picture(image), found, truth)
