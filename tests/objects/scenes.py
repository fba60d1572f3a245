"""Detections and truths, written by hand."""

import numpy as np
import torch
import torch.nn.functional as F

from dubito.core.boxes import frame_of
from dubito.core.maps import Maps
from dubito.core.objects import Objects
from dubito.core.observations import Candidates
from dubito.tasks.detectors import stacked
from dubito.tasks.objects import Detection, Instances

SIZE = (40, 50)


def grouped(draws, size=SIZE, **options):
    """Each draw is a list of (box, probs) or of (box, probs, a mask over the box)."""
    has_masks, tables = any(len(found) > 2 for draw in draws for found in draw), []
    classes = max([1, *(len(found[1]) for draw in draws for found in draw)])
    for draw in draws:
        boxes, probs = (
            torch.tensor([found[n] for found in draw]).float().reshape(-1, k) for n, k in enumerate((4, classes))
        )
        masks = [
            F.interpolate(torch.tensor(found[2]).float()[None, None], (28, 28)).flatten() for found in draw if has_masks
        ]
        patches = torch.stack(masks) if masks else torch.zeros(len(boxes), 784 * has_masks)
        tables.append(Candidates.of(boxes / frame_of(size), probs, masks=patches))
    maps = Maps(stacked(tables).table()[:, None])
    summary = (Instances if has_masks else Detection)(**options).summary(maps, False)
    summary.add(maps)
    return summary.result().resized(size)


def truth(*boxes, labels=None, crowd=(), size=SIZE):
    labels = torch.tensor(labels or [0] * len(boxes), dtype=torch.long)
    is_crowd = torch.tensor([index in crowd for index in range(len(boxes))], dtype=torch.bool)
    return Objects(size, torch.tensor(boxes).float().reshape(-1, 4), labels, is_crowd)


def discs(seed, side=64):
    """Bright discs on a dark ground, and their ids."""
    rng, ids = np.random.default_rng(seed), np.zeros((side, side), np.uint16)
    rows, columns = np.indices(ids.shape)
    for number, place in enumerate(rng.permutation(9)[:4], 1):
        centre = (np.array(divmod(place, 3)) + 0.5) * side / 3 + rng.uniform(-3, 3, 2)
        ids[np.hypot(rows - centre[0], columns - centre[1]) < rng.uniform(5, 8)] = number
    return np.repeat(np.where(ids, 220, 30).astype(np.uint8)[..., None], 3, 2), ids
