"""The probability that a prediction is wrong, learned from signals that are already at hand.

Its log odds are a line in those of the softmax's own doubt. A small network sets that line's offset and slope
for each 4x4 cell of pixels, which keeps edges sharp at a sixteenth of the cost.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.network import Schedule, SmallNetwork, fit_network
from dubito.core.errors import DubitoError
from dubito.core.maps import nearest, pooled, resized
from dubito.core.prediction import ClassPrediction
from dubito.core.records import record
from dubito.core.reservoir import Reservoir, at_pixels, pick_pixels
from dubito.core.seeds import generator

CELL = 4
SCHEDULE = Schedule(hidden=16, steps=500, batch_size=4096, learning_rate=0.02)
_NEIGHBOURHOODS = (2, 4, 16)  # in cells
_MOST_CLASSES = 32  # past this, which class it is would be learned from too few errors
_PIXELS_AN_IMAGE, _PIXELS_KEPT = 4096, 300_000
_FULLY_UNFAMILIAR = 0.25  # past the novelty threshold
_DECAY = 2.5e-3  # chosen on a drive that neither the model nor the risk had seen


@record("risk")
@dataclass(frozen=True)
class RiskModel:
    """It uses the novelty and the clues only if ``fit`` had provided them when it was learned."""

    network: SmallNetwork
    uses_novelty: bool
    uses_clues: bool

    def __call__(self, prediction: ClassPrediction) -> Tensor:
        signals = _signals(prediction, self.uses_novelty, self.uses_clues)
        line = resized(self.network(signals.movedim(1, -1)).movedim(-1, 1).contiguous(), prediction.shape[2:])
        risk = _log_odds(line, _doubt(prediction.confidence)).sigmoid_()
        if prediction.image_novelty is None:
            return risk
        # Nothing was learned about unfamiliar images, so for them the correction may not lower the risk.
        distrust = ((prediction.image_novelty - 1) / _FULLY_UNFAMILIAR).clamp(0, 1).view(-1, *[1] * (risk.ndim - 1))
        return risk.maximum(prediction.variation_ratio * distrust)


class RiskSamples:
    """Pixels to learn from, in fixed memory."""

    def __init__(self) -> None:
        self._rng = generator(0)
        self._reservoir = Reservoir(_PIXELS_KEPT, self._rng)
        self._uses: tuple[bool, bool] | None = None

    def add(self, prediction: ClassPrediction, wrong: Tensor, labelled: Tensor) -> None:
        self._uses = self._uses or (prediction.novelty is not None, prediction.clues is not None)
        signals, (images, pixels) = (
            _signals(prediction, *self._uses),
            pick_pixels(labelled, _PIXELS_AN_IMAGE, self._rng),
        )
        cells = torch.arange(signals.shape[2:].numel(), device=wrong.device).view(1, 1, *signals.shape[2:])
        if signals.ndim > 2:
            cells = nearest(cells, wrong.shape[1:])
        outcomes = at_pixels(torch.stack([_doubt(prediction.confidence), wrong], 1), (images, pixels))
        self._reservoir.add(at_pixels(signals, (images, cells.flatten()[pixels])).float(), *outcomes.float().unbind(1))

    def fit(self) -> RiskModel:
        assert self._uses is not None
        signals, doubt, wrong = self._reservoir.columns()

        def loss(network: SmallNetwork, batch: Tensor, picks: np.ndarray) -> Tensor:
            # The prior holds it at the softmax's own estimate unless there are enough errors to learn from.
            prior = (_DECAY + 5 / len(wrong)) * network.squared_weights() + network.bias.square().sum() / len(wrong)
            return F.binary_cross_entropy_with_logits(_log_odds(network(batch), doubt[picks]), wrong[picks]) + prior

        return RiskModel(fit_network(signals, 2, loss, SCHEDULE, self._rng), *self._uses)


def _log_odds(line: Tensor, doubt: Tensor) -> Tensor:
    return torch.addcmul(line[:, 0] + doubt, line[:, 1], doubt)


def _doubt(confidence: Tensor) -> Tensor:
    """The log odds of an error, by a probability alone."""
    return confidence.logit(1e-6).neg_()


def _signals(prediction: ClassPrediction, uses_novelty: bool, uses_clues: bool) -> Tensor:
    """(B, D, *) for each cell."""
    if (uses_novelty and prediction.novelty is None) or (uses_clues and prediction.clues is None):
        raise DubitoError("The risk was learned with features that this call did not give; calibrate again.")
    probs = pooled(prediction.probs, CELL // prediction.stride)
    scores = [prediction.total, prediction.epistemic, *([prediction.novelty] if uses_novelty else [])]
    doubts = pooled(torch.stack(scores, 1), CELL // prediction.stride)  # type: ignore[arg-type]
    best, labels = probs.max(1, keepdim=True)
    signals = [_log(doubts), _doubt(best), best - probs.scatter(1, labels, 0).amax(1, keepdim=True)]
    if probs.shape[1] <= _MOST_CLASSES:
        signals.append(probs.sqrt())
    if probs.ndim > 2:
        signals += _neighbourhood(probs, doubts, labels) + _whole_image(probs, doubts, labels)
    if uses_clues and prediction.clues is not None:
        opinion, strength = prediction.clues[:, :-1], prediction.clues[:, -1:]
        agreement, entropy = opinion.gather(1, labels), -(opinion * _log(opinion)).sum(1, keepdim=True)
        signals += [_doubt(agreement), _doubt((agreement + best) / 2), _log(entropy.abs_()), strength]
    return torch.cat([signal.expand(-1, -1, *probs.shape[2:]) for signal in signals], 1)


def _neighbourhood(probs: Tensor, doubts: Tensor, labels: Tensor) -> list[Tensor]:
    """How well the surroundings agree and how unsure they are, and in the widest, what they are."""
    signals, classes, around = [], probs.shape[1], torch.cat([probs, doubts[:, :2]], 1)
    for side in _NEIGHBOURHOODS:
        smooth = resized(pooled(around, side), probs.shape[2:])
        signals += [_doubt(smooth.gather(1, labels)), _log(smooth[:, classes:])]
    return [*signals, smooth[:, :classes].sqrt()] if classes <= _MOST_CLASSES else signals


def _whole_image(probs: Tensor, doubts: Tensor, labels: Tensor) -> list[Tensor]:
    """How unsure the image is, how unsure and how large the cell's class is in it, and the cell's height."""
    flat, spatial = labels.flatten(1), tuple(range(2, probs.ndim))
    areas, entropies = (
        probs.new_zeros(probs.shape[:2]).scatter_add_(1, flat, each.flatten(1) / flat.shape[1])
        for each in (torch.ones_like(doubts[:, 0]), doubts[:, 0])
    )
    of_class = [_log(each).gather(1, flat).view_as(labels) for each in (areas, entropies / (areas + 1e-6))]
    height = torch.linspace(-1, 1, probs.shape[2]).to(probs).view(1, 1, -1, *[1] * (probs.ndim - 3))
    return [_log(doubts.mean(spatial, keepdim=True)), *of_class, height.expand_as(labels)]


def _log(values: Tensor) -> Tensor:
    return (values + 1e-5).log_()
