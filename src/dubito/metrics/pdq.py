"""Probability-based detection quality (Hall et al., 2020), with the conventions of its reference code."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from dubito.core.crops import Crop, Window
from dubito.core.objects import ObjectPrediction, Objects
from dubito.metrics.tally import Mergeable

_EPSILON, _CUT, _REACH = 1e-14, 0.0027, 4.0
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_QUALITIES = ("pdq_spatial", "pdq_label", "pdq_foreground", "pdq_background")


@dataclass
class PDQ(Mergeable):
    """Pooled over images. Crowd regions are matched like any object, and then left out with their matches."""

    true: int = 0
    false: int = 0
    missed: int = 0
    sums: np.ndarray = field(default_factory=lambda: np.zeros(1 + len(_QUALITIES)))

    def update(self, found: ObjectPrediction, truth: Objects) -> None:
        """Add one image, at the size of its truth. Every detection counts, however weak."""
        from scipy.optimize import linear_sum_assignment  # slow to import

        foreground, background = _pixel_qualities(found, truth)
        spatial = foreground * background
        spatial = np.where(spatial <= 1e-8, 0, np.where(spatial > 1 - 1e-5, 1, spatial))
        label = found.probs.cpu().double().numpy()[:, truth.labels.numpy()]
        qualities = np.stack([np.sqrt(spatial * label), spatial, label, foreground, background])
        rows, columns = linear_sum_assignment(qualities[0], maximize=True)
        is_match, crowd = qualities[0, rows, columns] > 0, truth.crowd.numpy()
        counted = is_match & ~crowd[columns]
        self.sums += qualities[:, rows[counted], columns[counted]].sum(1)
        self.true += int(counted.sum())
        self.false += len(label) - int(is_match.sum())
        self.missed += int((~crowd).sum() - counted.sum())

    def result(self) -> dict[str, float]:
        """With no objects and no detections, nothing is wrong: PDQ is 1."""
        total = self.true + self.false + self.missed
        means = dict(zip(_QUALITIES, (self.sums[1:] / max(self.true, 1)).tolist(), strict=True))
        return {"pdq": float(self.sums[0] / total) if total else 1.0, **means}


def _pixel_qualities(found: ObjectPrediction, truth: Objects) -> tuple[np.ndarray, np.ndarray]:
    """The foreground and the background quality, each of shape (detections, objects)."""
    masks = _as_masks(truth.boxes.numpy(), truth.size)
    if truth.crops is not None:
        masks = [crop if crop.pixels.size else box for crop, box in zip(truth.crops, masks, strict=True)]
    free = masks if found.mask_patches is not None else [Crop.filled(m.top, m.left, *m.pixels.shape) for m in masks]
    boxes, areas = np.reshape([mask.box for mask in masks], (-1, 4)), np.array([max(mask.area, 1) for mask in masks])
    losses = np.zeros((2, len(found.boxes), len(masks)))
    for index, ((rows, columns), probs) in enumerate(_pixel_probs(found)):
        hits, spills = np.log(probs / _EPSILON + 1), np.log((1 - probs) + _EPSILON) * (probs > 0)
        touches = (boxes[:, :2] < (columns.stop, rows.stop)) & (boxes[:, 2:] > (columns.start, rows.start))
        for near in np.flatnonzero(touches.all(1)):
            losses[0, index, near] = masks[near].sum_of(hits, rows.start, columns.start)
            losses[1, index, near] = -free[near].sum_of(spills, rows.start, columns.start)
        losses[1, index] += spills.sum()
    return np.exp(losses[0] / areas + math.log(_EPSILON)), np.exp(losses[1] / areas)


def _as_masks(boxes: np.ndarray, size: tuple[int, int]) -> list[Crop]:
    """Each pixel that a box covers at least half of, along both axes; at least one."""
    starts = np.minimum(np.round(boxes[:, :2]), np.array(size[::-1]) - 1)
    corners = np.hstack([starts, np.maximum(np.round(boxes[:, 2:]), starts + 1)]).clip(0, size[::-1] * 2).astype(int)
    return [Crop.filled(top, left, bottom - top, right - left) for left, top, right, bottom in corners.tolist()]


def _pixel_probs(found: ObjectPrediction) -> Iterator[tuple[Window, np.ndarray]]:
    """For each detection, the part of the image where it has any probability, and that probability."""
    height, width = found.image_size
    covariances = found.box_covariance.cpu().double().numpy()
    for index, (box, covariance) in enumerate(zip(found.boxes.tolist(), covariances, strict=True)):
        reach = _REACH * np.sqrt(covariance.diagonal().clip(min=0)) * [-1, -1, 1, 1] + [-1, -1, 1, 1]
        extent = np.add(box, reach) if found.mask_windows is None else found.mask_windows[index].cpu().numpy()
        left, top, right, bottom = np.clip(np.add(np.floor(extent), [0, 0, 1, 1]), 0, [width, height] * 2).astype(int)
        window, xs, ys = (slice(top, bottom), slice(left, right)), np.arange(left, right), np.arange(top, bottom)
        if found.mask_patches is not None:
            yield window, _cut(found.mask_of(index)[window].cpu().double().numpy())
        elif not covariance.any():
            across, down = (np.minimum(at + 1, box[n + 2]) - np.maximum(at, box[n]) for n, at in enumerate((xs, ys)))
            yield window, np.outer(down.clip(0, 1), across.clip(0, 1))
        else:
            near = _corner_probs(box[:2], covariance[:2, :2], xs + 1, ys + 1)
            # The far corner is the near one of the mirrored image.
            far = _corner_probs([width - box[2], height - box[3]], covariance[2:, 2:], width - xs, height - ys)
            yield window, _cut(near * far)


def _cut(probs: np.ndarray) -> np.ndarray:
    return np.where(probs < _CUT, 0, probs.clip(max=1))


def _corner_probs(mean: list[float], covariance: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """(ys, xs) chances that a Gaussian corner lies from 0 up to each point."""
    stds = np.sqrt(covariance.diagonal().clip(min=1e-12))
    # A coordinate with no spread lies just inside its pixel, as it would in a plain box.
    across, down = ((np.append(0, at) - mean[n] - 1e-4) / stds[n] for n, at in enumerate((xs, ys)))
    below = bivariate_cdf(across, down, float(np.clip(covariance[0, 1] / stds.prod(), -0.999, 0.999)))
    return _cut(below[1:, 1:] - below[:1, 1:] - below[1:, :1] + below[0, 0])


def bivariate_cdf(xs: np.ndarray, ys: np.ndarray, correlation: float) -> np.ndarray:
    """The (ys, xs) CDF of two standard normals, by Plackett's integral, which vanishes away from the centre.

    SciPy's takes one point at a time, and a detection has thousands.
    """
    from scipy.special import ndtr

    result = np.outer(ndtr(ys), ndtr(xs))
    rows, columns = (np.flatnonzero(np.abs(each) < _REACH + 1) for each in (ys, xs))
    x, y, limit = xs[None, columns], ys[rows, None], math.asin(correlation)
    for angle, weight in zip(limit * (_NODES + 1) / 2, _WEIGHTS * limit / (4 * math.pi), strict=True):
        exponent = (2 * math.sin(angle) * x * y - x**2 - y**2) / (2 * math.cos(angle) ** 2)
        result[np.ix_(rows, columns)] += weight * np.exp(exponent)
    return result
