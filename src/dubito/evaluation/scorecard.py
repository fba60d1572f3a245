"""One predictor's metrics over a data set."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dubito.core.errors import DubitoError
from dubito.metrics import kendall_tau, ranking_iou
from dubito.metrics.tally import Floats, Mergeable
from dubito.tasks.judges.base import ImageScores, Step
from dubito.tasks.label_check import LabelCheck
from dubito.video.flicker import Flicker

_RANKING_PERCENTS = (10, 30, 50, 70)


@dataclass
class Scorecard(Mergeable):
    """The task's own ``metrics``, and the figures that every task has."""

    settings = ("is_plain",)

    is_plain: bool = False
    metrics: Any = None
    _images: list[Floats] = field(default_factory=list)
    _unfamiliar: list[bool] = field(default_factory=list)
    _flicker: Flicker = field(default_factory=Flicker)
    _check: LabelCheck = field(default_factory=LabelCheck)

    def add(self, step: Step) -> ImageScores:
        judge, prediction = step.judge, step.prediction
        self._check.see(step.batch, prediction)
        if len(step.targets) == 1 and len(prediction.map_size) == 2:
            self._flicker.add(judge.answers(prediction), step.motion)
        self.metrics = self.metrics or judge.metrics(prediction)
        scores = judge.update(self.metrics, step, self.is_plain)
        self._images.append(np.stack(scores))
        if prediction.image_novelty is not None:
            self._unfamiliar += prediction.unfamiliar.tolist()
        return scores

    def result(self) -> dict[str, float]:
        self._check.finish()
        errors, _, scores, coverage = np.concatenate(self._images, 1)
        if np.isnan(errors).all():
            raise DubitoError("Every target is ignored or missing; check ignore_index, or give labelled data.")
        result = self.metrics.result()
        if not np.isnan(scores).all():
            result["kendall_tau"] = kendall_tau(errors, scores)
            result |= {f"ranking_iou_{share}": ranking_iou(errors, scores, share / 100) for share in _RANKING_PERCENTS}
        if self._unfamiliar:
            result["unfamiliar"] = float(np.mean(self._unfamiliar))
        if not np.isnan(coverage).all():
            result["conformal_coverage"] = float(np.nanmean(coverage))
        if self._flicker.pixels:
            result["flicker"] = self._flicker.change / self._flicker.pixels
        return result | {"images": len(errors)}
