"""Calibration for objects: the score, the risk, and the spread of the boxes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.base import Calibration, Results
from dubito.calibration.conformal import Misses
from dubito.calibration.regression import fit_variance
from dubito.core.boxes import box_sides
from dubito.core.errors import DubitoError
from dubito.core.evidence import Evidence
from dubito.core.noise_shapes import GAUSSIAN
from dubito.core.objects import ObjectPrediction
from dubito.core.records import record
from dubito.metrics.matching import Matches, matched

USUAL_BOX_STD = 0.1
"""Of a box's side. It was chosen so that 90% intervals hold that share of DETR's coordinates on COCO."""


@record("object_calibration")
@dataclass(frozen=True)
class ObjectCalibration(Calibration):
    """A detection is right if it finds an object of its class at an IoU of 0.5.

    Attributes:
        score_weights: Of a logistic regression on 1 and the score's log odds, which keeps the order of detections.
        risk_weights: The same with the spatial and count scores too.
        box_scale: On the covariance. Each variance also gains ``box_noise`` times the square of the box's side.
    """

    score_weights: Sequence[float]
    risk_weights: Sequence[float]
    box_scale: float
    box_noise: float
    interval_stds: float | None = None

    @property
    def gives_risk(self) -> bool:
        return True

    def after(self, prediction: ObjectPrediction, evidence: Evidence) -> ObjectPrediction:
        inputs, old = _risk_inputs(prediction), prediction.confidence[:, None]
        new = (inputs[:, :2] @ inputs.new_tensor(self.score_weights)).sigmoid()[:, None]
        # The other classes shrink with the best, or with the room that it leaves.
        others = prediction.probs * torch.minimum(new / old, (1 - new) / (1 - old).clamp(min=1e-6))
        return replace(
            prediction,
            probs=others.scatter(1, prediction.labels[:, None], new),
            risk=(-inputs @ inputs.new_tensor(self.risk_weights)).sigmoid(),
            box_covariance=self.box_scale * prediction.box_covariance + _of_sides(prediction, self.box_noise),
            interval_stds=self.interval_stds,
        )

    def describe(self) -> str:
        return f"risk, box variance times {self.box_scale:.3g}, plus ({self.box_noise**0.5:.1%} of a side)^2"

    def completed(self, results: Results, coverage: float) -> tuple["ObjectCalibration", int]:
        def images() -> Iterator[tuple[Matches, object]]:
            for prediction, _, batch in results:
                for index, truth in enumerate(batch.objects or ()):
                    yield matched(prediction[index].resized(truth.size), truth), batch.clips and batch.clips[index]

        return fit_objects(images(), coverage)


AS_MEASURED = ObjectCalibration((0.0, 1.0), (0.0, 1.0, 0.0, 0.0), box_scale=1.0, box_noise=0.0)
"""It leaves the scores and the spread between draws as they are, for another calibration to be fitted on."""


def with_usual_spread(found: ObjectPrediction) -> ObjectPrediction:
    """Draws agree far better with each other than with the truth, so their spread alone would promise too much."""
    if found.predicts_spread:
        return found
    return replace(found, box_covariance=found.box_covariance + _of_sides(found, USUAL_BOX_STD**2))


def fit_objects(results: Iterable[tuple[Matches, object]], coverage: float) -> tuple[ObjectCalibration, int]:
    """From each image's matches and its clip. With the number of independent units that the intervals rest on."""
    images = [(replace(each, found=replace(each.found, mask_patches=None)), clip) for each, clip in results]
    rights = [each.found.only(each.is_right) for each, _ in images]
    if not sum(len(each.boxes) for each in rights):
        raise DubitoError(
            "No detection matches an object; check that the labels have the model's classes, or give more."
        )
    inputs, is_right = (
        torch.cat([_risk_inputs(each.found) for each, _ in images]),
        torch.cat([each.is_right for each, _ in images]),
    )
    sides = torch.cat([box_sides(each.boxes) for each in rights]).flatten()
    errors = torch.cat([each.errors for each, _ in images]).flatten() / sides
    spreads = torch.cat([each.box_std for each in rights]).flatten() / sides
    calibration = ObjectCalibration(
        fit_scores(inputs[:, 1], is_right),
        _logistic(inputs, is_right),
        *fit_variance(errors.square(), spreads.square(), False, GAUSSIAN),
    )
    misses = Misses()
    for right, (matches, clip) in zip(rights, images, strict=True):
        if len(right.boxes):
            stds = (matches.errors.abs() / calibration.after(right, Evidence()).box_std.clamp(min=1e-12)).reshape(1, -1)
            misses.add(stds.log(), torch.zeros_like(stds, dtype=torch.long), [clip])
    if (limit := misses.limits(coverage)[0]) is not None:
        calibration = replace(calibration, coverage=coverage, interval_stds=math.exp(min(limit, 80)))
    return calibration, misses.units()[0]


def fit_scores(log_odds: Tensor, is_right: Tensor) -> list[float]:
    """The offset and the slope for the scores' log odds."""
    intercept, slope = _logistic(torch.stack([torch.ones_like(log_odds), log_odds], 1), is_right)
    return [intercept, max(slope, 0.01)]


def _of_sides(found: ObjectPrediction, share: float) -> Tensor:
    """A covariance of that share of the squared sides."""
    return torch.diag_embed(share * box_sides(found.boxes).square())


def _risk_inputs(found: ObjectPrediction) -> Tensor:
    doubt = (1.01 - found.spatial).log() - math.log(0.01)
    return torch.stack([torch.ones_like(doubt), found.confidence.logit(1e-6), doubt, 1 - found.count], 1)


def _logistic(inputs: Tensor, is_right: Tensor) -> list[float]:
    """Under a standard normal prior around leaving the score as it is."""
    inputs, start = inputs.double(), F.one_hot(torch.tensor(1), inputs.shape[1]).double()
    weights = start
    for _ in range(200):
        # This bound on the curvature makes every step go downhill.
        gradient = inputs.T @ ((inputs @ weights).sigmoid() - is_right.double()) + weights - start
        weights = weights - torch.linalg.solve(inputs.T @ inputs / 4 + torch.eye(len(start)), gradient)
    return weights.tolist()
