"""The probability that a predicted class is wrong, learned from the prediction and from whichever signals there are.

Its log odds are a line in those of the softmax. A small network sets that line's offset and slope for each cell of
pixels, which keeps edges sharp.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.network import Schedule, SmallNetwork, fit_network
from dubito.core.errors import DubitoError
from dubito.core.evidence import MOST_CLASSES, Cells, Evidence, error_log_odds, soft_log
from dubito.core.maps import nearest, resized
from dubito.core.prediction import ClassPrediction
from dubito.core.records import record
from dubito.core.reservoir import Reservoir, at_pixels, pick_pixels
from dubito.core.seeds import generator

SCHEDULE = Schedule(hidden=16, steps=500, batch_size=4096, learning_rate=0.02)
_PIXELS_AN_IMAGE, _PIXELS_KEPT = 4096, 300_000
# The level of the epistemic uncertainty moves this much with the seed, the number of draws and smoothing over time.
# Learning on each image at all these levels keeps the risk from following it.
_EPISTEMIC_FACTORS = (1 / 3, 1, 3)
_FULLY_UNFAMILIAR = 0.25  # past the novelty threshold
_DECAY = 2.5e-3  # chosen on a drive that neither the model nor the risk had seen


@record("risk")
@dataclass(frozen=True)
class RiskModel:
    """``inputs`` names what the network reads, in order: all that the signals gave when it was learned."""

    network: SmallNetwork
    inputs: Sequence[str]

    def __call__(self, prediction: ClassPrediction, evidence: Evidence) -> Tensor:
        inputs = _joined(_inputs(prediction, evidence), self.inputs)
        line = resized(self.network(inputs.movedim(1, -1)).movedim(-1, 1).contiguous(), prediction.shape[2:])
        risk = _log_odds(line, error_log_odds(prediction.confidence)).sigmoid_()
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
        self._names: list[str] = []
        self._targets = 0

    def add(self, prediction: ClassPrediction, evidence: Evidence, wrong: Tensor, labelled: Tensor) -> None:
        for factor in _EPISTEMIC_FACTORS:
            named = _inputs(prediction, replace(evidence, epistemic=factor * prediction.epistemic))
            self._names = self._names or list(named)
            self._add(_joined(named, self._names), prediction, wrong, labelled)
        self._targets += min(int(labelled.sum()), len(labelled) * _PIXELS_AN_IMAGE)

    def _add(self, inputs: Tensor, prediction: ClassPrediction, wrong: Tensor, labelled: Tensor) -> None:
        images, pixels = pick_pixels(labelled, _PIXELS_AN_IMAGE // len(_EPISTEMIC_FACTORS), self._rng)
        cells = torch.arange(inputs.shape[2:].numel(), device=wrong.device).view(1, 1, *inputs.shape[2:])
        if inputs.ndim > 2:
            cells = nearest(cells, wrong.shape[1:])
        outcomes = at_pixels(torch.stack([error_log_odds(prediction.confidence), wrong], 1), (images, pixels))
        self._reservoir.add(at_pixels(inputs, (images, cells.flatten()[pixels])).float(), *outcomes.float().unbind(1))

    def fit(self) -> RiskModel:
        inputs, doubt, wrong = self._reservoir.columns()
        count = min(self._targets, len(wrong))

        def loss(network: SmallNetwork, batch: Tensor, picks: np.ndarray) -> Tensor:
            # The prior holds it at the softmax's own estimate unless there are enough errors to learn from.
            prior = (_DECAY + 5 / count) * network.squared_weights() + network.bias.square().sum() / count
            return F.binary_cross_entropy_with_logits(_log_odds(network(batch), doubt[picks]), wrong[picks]) + prior

        return RiskModel(fit_network(inputs, 2, loss, SCHEDULE, self._rng), self._names)


def _log_odds(line: Tensor, doubt: Tensor) -> Tensor:
    return torch.addcmul(line[:, 0] + doubt, line[:, 1], doubt)


def _inputs(prediction: ClassPrediction, evidence: Evidence) -> dict[str, Tensor]:
    """Each is (B, D, *) over the cells, or one value for all the cells of an image."""
    cells = Cells(prediction, evidence)
    margin = cells.confidence - cells.probs.scatter(1, cells.labels, 0).amax(1, keepdim=True)
    classes = cells.probs.sqrt() if cells.probs.shape[1] <= MOST_CLASSES else cells.nothing
    softmax = torch.cat([error_log_odds(cells.confidence), margin, classes], 1)
    return {"entropies": soft_log(cells.entropies), "softmax": softmax} | evidence.risk_inputs(cells)


def _joined(inputs: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    if not inputs.keys() >= set(names):
        raise DubitoError("The risk was learned with features that this call did not give; calibrate again.")
    return torch.cat([inputs[name].expand(-1, -1, *inputs["softmax"].shape[2:]) for name in names], 1)
