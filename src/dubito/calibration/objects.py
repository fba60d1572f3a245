"""Calibration for objects: the score, the risk, and the spread of the boxes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.base import LACKS_INPUTS, Calibration, Results
from dubito.calibration.conformal import Misses
from dubito.calibration.mixing import chance_loss
from dubito.calibration.regression import fit_variance
from dubito.core.boxes import box_sides
from dubito.core.errors import DubitoError
from dubito.core.evidence import Evidence
from dubito.core.noise_shapes import GAUSSIAN
from dubito.core.objects import ObjectPrediction
from dubito.core.records import record
from dubito.metrics.matching import Matches, matched

_OWN_INPUTS, _FOLDS, _LEAST_NATS = 4, 4, 4.0
USUAL_BOX_STD = 0.1
"""Of a box's side. It was chosen so that 90% intervals hold that share of DETR's coordinates on COCO."""


@record("object_calibration")
@dataclass(frozen=True)
class ObjectCalibration(Calibration):
    """A detection is right if it finds an object of its class at an IoU of 0.5.

    Attributes:
        score_weights: Of a logistic regression on 1 and the score's log odds, which keeps the order of detections.
        risk_weights: The same with the spatial and count scores too.
        observer_weights: For what the observer says of a box, as further terms of the risk. Empty if it does not help.
        box_scale: On the covariance. Each variance also gains ``box_noise`` times the square of the box's side.
    """

    score_weights: Sequence[float]
    risk_weights: Sequence[float]
    box_scale: float
    box_noise: float
    interval_stds: float | None = None
    observer_weights: Sequence[float] = ()

    @property
    def observer_weight(self) -> float:
        shares = [abs(each) for each in (*self.observer_weights[:1], self.risk_weights[1])]
        return shares[0] / sum(shares) if self.observer_weights else 0.0

    @property
    def gives_risk(self) -> bool:
        return True

    def after(self, prediction: ObjectPrediction, evidence: Evidence) -> ObjectPrediction:
        if (seen := evidence.observation) and seen.answers is not None:
            prediction = replace(
                prediction, support=prediction.box_means(seen.answers[prediction.images, prediction.labels])
            )
        inputs, old = _risk_inputs(prediction, bool(self.observer_weights)), prediction.confidence[:, None]
        new = (inputs[:, :2] @ inputs.new_tensor(self.score_weights)).sigmoid()[:, None]
        # The other classes shrink with the best, or with the room that it leaves.
        others = prediction.probs * torch.minimum(new / old, (1 - new) / (1 - old).clamp(min=1e-6))
        return replace(
            prediction,
            probs=others.scatter(1, prediction.labels[:, None], new),
            risk=(-inputs @ inputs.new_tensor([*self.risk_weights, *self.observer_weights])).sigmoid(),
            box_covariance=self.box_scale * prediction.box_covariance + _of_sides(prediction, self.box_noise),
            interval_stds=self.interval_stds,
        )

    def describe(self) -> str:
        return f"risk, box variance times {self.box_scale:.3g}, plus ({self.box_noise**0.5:.1%} of a side)^2"

    def completed(self, results: Results, coverage: float) -> tuple["ObjectCalibration", int]:
        return fit_objects(_matches(results), coverage)

    def with_observation(self, results: Results) -> "ObjectCalibration":
        """The observer's terms are kept only if they lower the loss on images that they were not fitted on."""
        images = [(_risk_inputs(each.found, True), each.is_right) for each, _ in _matches(results)]
        inputs, is_right = (torch.cat(each) for each in zip(*images, strict=True))
        # Runs of images make the folds, which keeps most provoked copies with their originals.
        folds = torch.cat(
            [torch.full([len(x)], number * _FOLDS // len(images)) for number, (x, _) in enumerate(images)]
        )
        own, both = (_held_out_loss(each, is_right, folds) for each in (inputs[:, :_OWN_INPUTS], inputs))
        if both > own - max(_LEAST_NATS, 0.01 * own):
            return self
        weights = _logistic(inputs, is_right)
        return replace(self, risk_weights=weights[:_OWN_INPUTS], observer_weights=weights[_OWN_INPUTS:])


def _matches(results: Results) -> Iterator[tuple[Matches, object]]:
    """With each image's clip."""
    for prediction, _, batch in results:
        for index, truth in enumerate(batch.objects or ()):
            yield matched(prediction[index].resized(truth.size), truth), batch.clips and batch.clips[index]


def _held_out_loss(inputs: Tensor, is_right: Tensor, folds: Tensor) -> float:
    loss = 0.0
    for is_out in (folds == fold for fold in range(_FOLDS)):
        weights = inputs.new_tensor(_logistic(inputs[~is_out], is_right[~is_out]))
        loss += float(chance_loss(inputs[is_out] @ weights, is_right[is_out].float()).sum())
    return loss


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


def _risk_inputs(found: ObjectPrediction, with_observer: bool = False) -> Tensor:
    doubt = (1.01 - found.spatial).log() - math.log(0.01)
    inputs = [torch.ones_like(doubt), found.confidence.logit(1e-6), doubt, 1 - found.count]
    if with_observer:
        if found.support is None:
            raise DubitoError(LACKS_INPUTS)
        novelty = torch.zeros_like(doubt) if found.novelty is None else found.novelty.log().clamp(-1, 2)
        inputs += [found.support.logit(1e-3), novelty]
    return torch.stack(inputs, 1)


def _logistic(inputs: Tensor, is_right: Tensor) -> list[float]:
    """Under a standard normal prior around leaving the score as it is."""
    inputs, start = inputs.double(), F.one_hot(torch.tensor(1), inputs.shape[1]).double()
    weights = start
    for _ in range(200):
        # This bound on the curvature makes every step go downhill.
        gradient = inputs.T @ ((inputs @ weights).sigmoid() - is_right.double()) + weights - start
        weights = weights - torch.linalg.solve(inputs.T @ inputs / 4 + torch.eye(len(start)), gradient)
    return weights.tolist()
