"""The probability that a predicted class is wrong, learned from the prediction and from whichever signals there are.

Its log odds are a line in those of the softmax, which may be mixed with the observer's. A small network sets that
line's offset and slope for each cell of pixels, which keeps edges sharp.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dubito.calibration.base import LACKS_INPUTS
from dubito.calibration.mixing import PROVOKED_WEIGHT, Weights, chance_loss, chosen_weights, distrust, unbiased
from dubito.calibration.network import Schedule, SmallNetwork, fit_network
from dubito.core.errors import DubitoError
from dubito.core.evidence import MOST_CLASSES, Cells, Evidence, error_log_odds, soft_log
from dubito.core.maps import nearest, resized
from dubito.core.prediction import ClassPrediction
from dubito.core.records import record
from dubito.core.reservoir import Reservoir, at_pixels, pick_pixels
from dubito.core.seeds import generator

SCHEDULE = Schedule(hidden=16, steps=500, batch_size=4096, learning_rate=0.02)
PIXELS_AN_IMAGE, PIXELS_KEPT = 4096, 300_000
ROWS_AN_IMAGE = 50
"""About how many of an image's pixels are independent."""
OBSERVER_INPUT = "observer"
# The level of the epistemic uncertainty moves this much with the seed, the number of draws and smoothing over time.
# Learning on each image at all these levels keeps the risk from following it.
_EPISTEMIC_FACTORS = (1 / 3, 1, 3)
_DECAY = 2.5e-3  # chosen on a drive that neither the model nor the risk had seen


@record("risk")
@dataclass(frozen=True)
class RiskModel:
    """``inputs`` names what the network reads, in order: all that the signals gave when it was learned.

    Attributes:
        weight: The observer's share in the probability that the line starts from. See ``mixing.Weights``.
    """

    network: SmallNetwork
    inputs: Sequence[str]
    weight: float = 0.0
    unfamiliar_weight: float = 0.0

    def __call__(self, prediction: ClassPrediction, evidence: Evidence) -> Tensor:
        inputs = _joined(_inputs(prediction, evidence), self.inputs)
        line = resized(self.network(inputs.movedim(1, -1)).movedim(-1, 1).contiguous(), prediction.shape[2:])
        usual = cautious = own = prediction.confidence
        if self.weight:
            agreement = _agreement(prediction, evidence)
            usual, cautious = own.lerp(agreement, self.weight), own.lerp(agreement, self.unfamiliar_weight)
        risk = _log_odds(line, error_log_odds(usual)).sigmoid_()
        if prediction.image_novelty is None:
            return risk
        # Little or nothing was learned about unfamiliar images, so for them the correction may not lower the risk.
        return risk.maximum((1 - cautious) * distrust(prediction.image_novelty, risk))


class RiskSamples:
    """Pixels to learn from, in fixed memory."""

    def __init__(self) -> None:
        self._rng = generator(0)
        self._reservoir = Reservoir(PIXELS_KEPT, self._rng)
        self._widths: dict[str, int] = {}
        self._targets = self._images = 0
        self._is_independent = False

    def add(
        self, prediction: ClassPrediction, evidence: Evidence, wrong: Tensor, labelled: Tensor, provoked: bool = False
    ) -> None:
        parts = prediction.confidence, _agreement(prediction, evidence), wrong, torch.full_like(wrong, provoked)
        outcomes = torch.stack([each.float() for each in parts], 1)
        for factor in _EPISTEMIC_FACTORS:
            named = _inputs(prediction, replace(evidence, epistemic=factor * prediction.epistemic))
            self._widths = self._widths or {name: each.shape[1] for name, each in named.items()}
            self._add(_joined(named, list(self._widths)), outcomes, labelled)
        self._targets += min(int(labelled.sum()), len(labelled) * PIXELS_AN_IMAGE)
        self._images += len(labelled)
        self._is_independent = bool(evidence.observation and evidence.observation.is_independent)

    def _add(self, inputs: Tensor, outcomes: Tensor, labelled: Tensor) -> None:
        images, pixels = pick_pixels(labelled, PIXELS_AN_IMAGE // len(_EPISTEMIC_FACTORS), self._rng)
        cells = torch.arange(inputs.shape[2:].numel(), device=labelled.device).view(1, 1, *inputs.shape[2:])
        if inputs.ndim > 2:
            cells = nearest(cells, labelled.shape[1:])
        at_cells = at_pixels(inputs, (images, cells.flatten()[pixels])).float()
        self._reservoir.add(at_cells, *at_pixels(outcomes, (images, pixels)).unbind(1))

    def fit(self) -> RiskModel:
        inputs, confidence, agreement, wrong, provoked = self._reservoir.columns()
        count, weights = min(self._targets, len(wrong)), Weights()

        def doubt_at(weight: float) -> Tensor:
            return error_log_odds(confidence.lerp(agreement, weight))

        if OBSERVER_INPUT in self._widths:
            independent = min(count, ROWS_AN_IMAGE * self._images)
            weights = chosen_weights(doubt_at, wrong, provoked.bool(), chance_loss, independent)
        # A taught head reads the model's own features, so on unfamiliar images it is fooled along with the model.
        weights = weights if self._is_independent else Weights(weights.familiar)
        named = dict(zip(self._widths, inputs.split(list(self._widths.values()), 1), strict=True))
        names = [name for name in named if weights.familiar or name != OBSERVER_INPUT]
        doubt, shares = doubt_at(weights.familiar), 1 - provoked * (1 - PROVOKED_WEIGHT)
        shares /= shares.mean()

        def loss(network: SmallNetwork, batch: Tensor, picks: np.ndarray) -> Tensor:
            each = chance_loss(_log_odds(network(batch), doubt[picks]), wrong[picks])
            return (each * shares[picks]).mean() + prior(network, count)

        network, real = fit_network(inputs := _joined(named, names), 2, loss, SCHEDULE, self._rng), provoked == 0
        if provoked.any():
            network = unbiased(network, _log_odds(network(inputs[real]), doubt[real]), wrong[real], chance_loss)
        return RiskModel(network, names, *weights)


def prior(network: SmallNetwork, count: int) -> Tensor:
    """It holds the risk at its first estimate, unless ``count`` rows hold enough errors to learn from."""
    return (_DECAY + 5 / count) * network.squared_weights() + network.bias.square().sum() / count


def _agreement(prediction: ClassPrediction, evidence: Evidence) -> Tensor:
    """(B, *) the observer's probability for the predicted class. Without one it is the model's own."""
    if (seen := evidence.observation) is None or seen.answers is None:
        return prediction.confidence
    probs = evidence.resized(seen.answers, evidence.stride, prediction.map_size)
    return probs.gather(1, prediction.labels[:, None])[:, 0]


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
        raise DubitoError(LACKS_INPUTS)
    return torch.cat([inputs[name].expand(-1, -1, *inputs["softmax"].shape[2:]) for name in names], 1)
