"""Accuracy and intersection over union, from counts by class."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dubito.core.labels import IGNORE
from dubito.metrics.checks import check_ids, check_shape
from dubito.metrics.grading import Graded
from dubito.metrics.tally import Floats, Mergeable, Tally, ratio


@dataclass(frozen=True)
class ClassCounts:
    """Pixels by class, each (..., C)."""

    hits: Floats
    misses: Floats  # of this class, labelled as another
    false_alarms: Floats  # of another class, labelled as this one

    @property
    def support(self) -> Floats:
        return self.hits + self.misses

    @property
    def recall(self) -> Floats:
        return ratio(self.hits, self.support)

    @property
    def iou(self) -> Floats:
        return ratio(self.hits, self.support + self.false_alarms)

    @property
    def accuracy(self) -> Floats:
        return ratio(self.hits.sum(axis=-1), self.support.sum(axis=-1))

    def result(self) -> dict[str, float]:
        return {
            "accuracy": float(self.accuracy),
            "class_accuracy": float(class_mean(self.recall)),
            "miou": float(class_mean(self.iou)),
        }


def class_mean(values: Floats) -> Floats:
    """The mean of (..., C) over the classes for which it is defined."""
    return ratio(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))


class ConfusionMatrix(Mergeable):
    """One matrix pooled over all pixels."""

    settings = ("num_classes",)

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self._tally = Tally(num_classes, num_classes)

    def update(self, labels: Tensor, targets: Tensor) -> None:
        """Add predicted `labels` and `targets` of the same shape."""
        check_shape("labels", labels, targets.shape)
        check_ids("labels", labels, self.num_classes, lowest=0)
        check_ids("targets", targets, self.num_classes)
        self._tally.add(targets, labels)

    def matrix(self) -> NDArray[np.int64]:
        """(C, C) counts: targets down, predictions across."""
        return self._tally.read()[0].astype(np.int64)

    def result(self) -> dict[str, float]:
        """`accuracy`, `class_accuracy` and `miou`."""
        matrix = self._tally.read()[0]
        hits = matrix.diagonal()
        return ClassCounts(hits, matrix.sum(axis=1) - hits, matrix.sum(axis=0) - hits).result()


class GroupedCounts(Mergeable):
    """Class counts for each of several groups of pixels, in memory linear in the number of classes."""

    def __init__(self, num_classes: int, num_groups: int) -> None:
        self._by_target = Tally(num_classes, 2 * num_groups)
        self._false_alarms = Tally(num_classes, num_groups)

    def add(self, graded: Graded, groups: Tensor) -> None:
        """`groups` (B, *) is int32."""
        is_wrong = graded.wrong.clamp(min=0)
        self._by_target.add(graded.targets, is_wrong.add(groups, alpha=2))
        labels_if_wrong = (graded.labels - IGNORE).mul_(is_wrong).add_(IGNORE)
        self._false_alarms.add(labels_if_wrong, groups)

    def read(self) -> Floats:
        """(3, C, groups), in the order of the fields of `ClassCounts`."""
        by_target = self._by_target.read()[0]
        return np.stack([by_target[:, 0::2], by_target[:, 1::2], self._false_alarms.read()[0]])
