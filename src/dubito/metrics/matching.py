"""Which detections are right."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.boxes import box_iou, shared_areas
from dubito.core.errors import DubitoError
from dubito.core.objects import ObjectPrediction, Objects

LEAST_IOU = 0.5


@dataclass(frozen=True)
class Matches:
    """The detections of one image that count, which leaves out wrong ones inside a crowd of their class.

    Attributes:
        is_right: (N,) whether each found an object of its class that no surer one had, at an IoU of 0.5.
        errors: (M, 4) for the right ones, the predicted box minus the true box.
    """

    found: ObjectPrediction
    is_right: Tensor
    errors: Tensor


def matched(found: ObjectPrediction, truth: Objects) -> Matches:
    """Match greedily, at one image size. Instances are compared by their masks, if the truth has any."""
    found = found.map(lambda values: values.cpu())
    check_labels(truth.labels, found.shape[1])
    same_class = found.labels[:, None] == truth.labels
    overlaps = (_overlaps(found, truth) * (same_class & ~truth.crowd)).numpy()
    partners = torch.full([len(overlaps)], -1)
    for index in found.confidence.argsort(descending=True, stable=True).tolist() if overlaps.size else ():
        if overlaps[index, best := overlaps[index].argmax()] >= LEAST_IOU:
            partners[index], overlaps[:, best] = int(best), 0
    inside = shared_areas(found.boxes[:, None], truth.boxes) / shared_areas(found.boxes, found.boxes)[:, None]
    is_right = partners >= 0
    counts = is_right | ~((inside >= LEAST_IOU) & same_class & truth.crowd).any(1)
    return Matches(found.only(counts), is_right[counts], found.boxes[is_right] - truth.boxes[partners[is_right]])


def check_labels(labels: Tensor, classes: int) -> None:
    if len(labels) and not 0 <= labels.min() <= labels.max() < classes:
        raise DubitoError(
            f"The targets hold labels from {labels.min()} to {labels.max()}, but the model's classes are 0 "
            f"to {classes - 1}; check that model and labels belong together."
        )


def _overlaps(found: ObjectPrediction, truth: Objects) -> Tensor:
    overlaps = box_iou(found.boxes[:, None], truth.boxes)
    if found.mask_patches is None or truth.crops is None:
        return overlaps
    for index in range(len(overlaps)):
        mask = (found.mask_of(index) >= 0.5).numpy()
        area = int(mask.sum())
        for near in overlaps[index].nonzero()[:, 0].tolist():
            shared = truth.crops[near].sum_of(mask)
            overlaps[index, near] = shared / max(truth.crops[near].area + area - shared, 1)
    return overlaps
