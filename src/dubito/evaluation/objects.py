"""Judging a detector, alone or beside the plain one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dubito.core.batches import Batch, batches_of
from dubito.core.objects import SURE, ObjectPrediction, Objects
from dubito.evaluation.gallery import Gallery
from dubito.metrics.objects import ObjectMetrics
from dubito.predictor.predictor import Predictor
from dubito.predictor.targets import beside_truth
from dubito.report import charts
from dubito.report.overlay import Painter
from dubito.report.page import write_page
from dubito.report.verdict import table_rows, verdict


def judge_objects(predictor: Predictor, loader: Iterable[Any], seed: int) -> dict[str, float]:
    metrics = ObjectMetrics()
    for batch in batches_of(loader):
        for found, truth in beside_truth(predictor(batch.images, seed=seed), batch):
            metrics.update(found, truth)
    return metrics.result()


@dataclass
class ObjectComparison:
    predictor: Predictor
    seed: int
    ours: ObjectMetrics = field(default_factory=ObjectMetrics)
    plain: ObjectMetrics = field(default_factory=ObjectMetrics)
    worst: Gallery = field(default_factory=Gallery)
    confidently_wrong: Gallery = field(default_factory=Gallery)
    _seen: int = 0

    def result(self) -> dict[str, Any]:
        return self._results[0] | {"plain": self._results[1]}

    def verdict(self) -> list[str]:
        return verdict(*self._results)

    def write(self, path: Path, description: str) -> None:
        write_page(
            path,
            "evaluation.html",
            description=description,
            images=self._results[0]["images"],
            verdict=self.verdict(),
            rows=table_rows(*self._results),
            figures=charts.for_objects(self.ours, self.plain),
            kind="objects",
            worst=self.worst.worst_first(),
            confidently_wrong=self.confidently_wrong.worst_first(),
        )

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

    @cached_property
    def _results(self) -> tuple[dict[str, float], dict[str, float]]:
        return self.ours.result(), self.plain.result()

    def _drawing(self, image: Tensor, found: ObjectPrediction, truth: Objects) -> Callable[[], np.ndarray]:
        painter = Painter(self.predictor.class_names, self.predictor.palette)
        return lambda: painter.beside_objects(self.predictor.preprocess.picture(image), found, truth)


def compare_objects(predictor: Predictor, loader: Iterable[Any], seed: int) -> ObjectComparison:
    comparison, plain = ObjectComparison(predictor, seed), predictor.plain()
    for batch in batches_of(loader):
        comparison.add(batch, plain)
    return comparison
