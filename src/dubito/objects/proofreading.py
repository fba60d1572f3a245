"""From the instances of one image to a label map, an entropy map, and a list of places to check."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.boxes import shared_areas
from dubito.core.errors import DubitoError
from dubito.core.objects import SURE, ObjectPrediction

_INSIDE = 0.7  # the share of a part that must lie in the whole


@dataclass(frozen=True)
class Doubt:
    """A place where some draws saw one object and others several.

    Attributes:
        kind: ``"merge"`` if one of the sure instances may be several, ``"split"`` if several may be one.
        instances: Their ids in ``instance_map``.
        probability: The share of the draws that saw it the other way.
    """

    kind: str
    instances: tuple[int, ...]
    probability: float
    box: tuple[float, ...]


def instance_map(prediction: ObjectPrediction) -> Tensor:
    """(H, W) ids of the sure instances: k for ``prediction``'s k-th object, counted from 1, and 0 for none."""
    best = prediction.boxes.new_zeros(prediction.image_size)
    ids = best.long()
    for index, mask in _masks(prediction):
        if prediction.confidence[index] >= SURE:
            wins = (mask >= 0.5) & (mask * prediction.count[index] > best)
            ids[wins], best[wins] = index + 1, mask[wins] * prediction.count[index]
    return ids


def mask_entropy(prediction: ObjectPrediction) -> Tensor:
    """(H, W) nats: the sum over instances of the entropy of a pixel's being in it."""
    total = prediction.boxes.new_zeros(prediction.image_size)
    for index, mask in _masks(prediction):
        probs = mask * prediction.count[index]
        total += torch.special.entr(probs) + torch.special.entr(1 - probs)
    return total


def likely_mistakes(prediction: ObjectPrediction) -> list[Doubt]:
    """Find the instances that may be wrongly merged or split, the likeliest first."""
    boxes, is_sure, doubts = prediction.boxes, (prediction.confidence >= SURE).tolist(), []
    areas = shared_areas(boxes, boxes)
    near = shared_areas(boxes[:, None], boxes) > _INSIDE / 2 * areas
    for whole, outline in _masks(prediction):
        others = [part for part in near[whole].nonzero()[:, 0].tolist() if is_sure[part] != is_sure[whole]]
        if len(others) < 2:
            continue
        masks = prediction.only(torch.tensor(others)).masks >= 0.5
        inside, sizes = (masks & (outline >= 0.5)).sum((1, 2)), masks.sum((1, 2))
        fits = (inside > _INSIDE * sizes) & (sizes < 0.9 * (outline >= 0.5).sum())
        if len(parts := [part for part, each in zip(others, fits, strict=True) if each]) >= 2:
            box = tuple(boxes[whole].tolist())
            if is_sure[whole]:
                doubts.append(Doubt("merge", (whole + 1,), float(prediction.count[parts].topk(2).values[1]), box))
            else:
                doubts.append(Doubt("split", tuple(part + 1 for part in parts), float(prediction.count[whole]), box))
    return sorted(doubts, key=lambda doubt: -doubt.probability)


def _masks(prediction: ObjectPrediction) -> Iterator[tuple[int, Tensor]]:
    """Yield the masks one at a time, since hundreds at full size would take gigabytes."""
    if prediction.batch_size != 1:
        raise DubitoError(f"The prediction is for {prediction.batch_size} images; give one of them, as out[0].")
    return ((index, prediction.mask_of(index)) for index in range(len(prediction.boxes)))
