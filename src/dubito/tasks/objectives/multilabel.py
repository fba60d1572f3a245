"""Training for labels, or regions, that do not exclude one another."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.labels import known
from dubito.tasks.objectives.base import Options
from dubito.tasks.objectives.classes import ClassObjective, SegmentationObjective


class MultiLabelObjective(ClassObjective):
    metrics = ("map", "nll")

    def class_weights(self, labels: Iterable[Tensor]) -> Tensor:
        raise DubitoError("Median-frequency weights are for classes that exclude one another; leave balance out.")

    def model_for(
        self, split: Any, classes: int, size: tuple[int, int], aleatoric: bool | None
    ) -> tuple[Options, Options]:
        if aleatoric:
            raise DubitoError("A multi-label model has no head for its noise; leave --aleatoric out.")
        return super().model_for(split, classes, size, aleatoric)


class RegionObjective(MultiLabelObjective, SegmentationObjective):
    metrics = SegmentationObjective.metrics

    def overlap_loss(self, decoded: Tensor, targets: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
        """Averaged over the classes in the batch, as for ordinary masks."""
        probs, truth = decoded.sigmoid() * known(targets), (targets == 1).to(decoded)
        sums = (each.movedim(1, 0).flatten(1).sum(1) for each in (probs * truth, truth, probs))
        shared, sizes, claimed = pool(torch.stack(list(sums)))
        misses = 1 - shared / (claimed + sizes - shared).clamp(min=1)
        return (misses * (sizes > 0)).sum() / (sizes > 0).sum().clamp(min=1)
