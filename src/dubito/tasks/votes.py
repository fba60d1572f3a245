"""Which class a model gives to each true one, as evidence for a renumbering."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dubito.core.boxes import box_iou
from dubito.core.objects import ObjectPrediction, Objects

Vote = tuple[tuple[int, int], Sequence[float]]
"""A true and a predicted class, with how much of the data that is, how many independent cases, and their summed margin.

The margin is the log odds of the predicted class against the next.
"""

MISSED = -1
_POINTS, _MOST_REGIONS = 1024, 16  # of one image
_LEAST_IOU, _LEAST_SCORE = 0.5, 0.25


def class_votes(probs: Tensor, targets: Tensor, temperature: float) -> Iterator[Vote]:
    """From a grid of points. Neighbouring pixels are not independent, so each region of a mask is one case."""
    classes, axes = probs.shape[1], targets.ndim - 1
    for axis in range(-axes, 0):
        count = min(round(_POINTS ** (1 / axes)), targets.shape[axis])
        places = (torch.arange(count) + 0.5) / count
        probs, targets = (
            each.index_select(axis, (places * each.shape[axis]).long().to(each.device)) for each in (probs, targets)
        )
    top = probs.detach().reshape(len(probs), classes, -1).topk(2, 1)
    odds, predicted = top.values.float().cpu().clamp(min=1e-4).log().numpy(), top.indices[:, 0].cpu().numpy()
    grid = targets.cpu().long().numpy()
    regions = 1 + sum(
        (np.diff(grid, axis=axis) != 0).sum(axis).reshape(len(grid), -1).mean(1) for axis in range(-axes, 0)
    )
    true = grid.reshape(len(grid), -1)
    images, points = np.nonzero((true >= 0) & (true < classes))
    true, predicted, margins = (
        true[images, points],
        predicted[images, points],
        (odds[:, 0] - odds[:, 1])[images, points],
    )
    _, region, sizes = np.unique(images * classes + true, return_inverse=True, return_counts=True)
    present = np.bincount(images, 1 / sizes[region], len(grid))
    cases = np.maximum(np.minimum(regions, _MOST_REGIONS) / np.maximum(present, 1), 1)[images] / sizes[region]
    pairs, pair = np.unique(true * classes + predicted, return_inverse=True)
    sums = np.stack(
        [np.bincount(pair, weights) for weights in (np.ones(len(pair)), cases, cases * margins * temperature)], 1
    )
    return ((divmod(key, classes), values) for key, values in zip(pairs.tolist(), sums.tolist(), strict=True))


def object_votes(found: ObjectPrediction, truth: Objects) -> Iterator[Vote]:
    """The class of the surest detection on each object. Only a few count, since enough boxes would cover anything."""
    scores, labels = found.probs.cpu().max(1)
    kept = scores.argsort(descending=True)[: 2 * len(truth.boxes) + 2]
    kept = kept[scores[kept] >= _LEAST_SCORE]
    covers = (box_iou(truth.boxes[:, None], found.boxes.cpu()[kept]) >= _LEAST_IOU).tolist()
    predicted = labels[kept].tolist()
    for label, is_crowd, row in zip(truth.labels.tolist(), truth.crowd.tolist(), covers, strict=True):
        if not is_crowd and 0 <= label < found.shape[1]:
            # A good detector still misses many objects.
            yield ((label, predicted[row.index(True)]), [1, 1, 1]) if any(row) else ((label, MISSED), [0.5, 0.5, 0])
