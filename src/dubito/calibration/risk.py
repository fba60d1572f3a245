"""The probability that a prediction is wrong, learned from signals that are already at hand.

Its log odds are a line in those of the softmax's own doubt. A small network sets that line's offset and slope
for each 4x4 cell of pixels, which keeps edges sharp at a sixteenth of the cost.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.maps import Maps
from dubito.core.prediction import ClassPrediction
from dubito.core.reservoir import Reservoir, at_pixels, pick_pixels
from dubito.core.seeds import generator

_CELL, _NEIGHBOURHOODS = 4, (2, 4, 16)
_MOST_CLASSES = 32
_PIXELS_AN_IMAGE, _PIXELS_KEPT = 4096, 300_000
_HIDDEN, _STEPS, _BATCH = 16, 600, 4096
_DECAY = 3e-4


@dataclass(frozen=True)
class RiskModel:
    """Two layers over standardised signals. ``uses_novelty`` says whether the last signal is that score."""

    hidden_weight: Tensor
    hidden_bias: Tensor
    weight: Tensor
    bias: Tensor
    uses_novelty: bool

    def __call__(self, prediction: ClassPrediction) -> Tensor:
        line = self.line(_signals(prediction, self.uses_novelty).movedim(1, -1)).movedim(-1, 1)
        offset, slope = Maps(line.contiguous()[None]).resized(prediction.shape[2:]).whole()[0].unbind(1)
        return torch.addcmul(offset, slope, _doubt(prediction.confidence)).sigmoid_()

    def line(self, signals: Tensor) -> Tensor:
        """(..., 2) offsets and slopes for (..., D) signals."""
        first, first_bias, second, bias = (
            each.to(signals) for each in (self.hidden_weight, self.hidden_bias, self.weight, self.bias)
        )
        return F.linear(F.linear(signals, first, first_bias).tanh(), second, bias)


class RiskSamples:
    """Pixels to learn from, in fixed memory."""

    def __init__(self) -> None:
        self._rng = generator(0)
        self._reservoir = Reservoir(_PIXELS_KEPT, self._rng)
        self._uses_novelty = False
        self._images = 0

    def add(self, prediction: ClassPrediction, wrong: Tensor, labelled: Tensor) -> None:
        self._uses_novelty = prediction.novelty is not None
        self._images += len(wrong)
        picked = pick_pixels(labelled, _PIXELS_AN_IMAGE, self._rng)
        signals = _signals(prediction, self._uses_novelty)
        cells = torch.arange(signals.shape[2:].numel(), device=wrong.device).view(1, 1, *signals.shape[2:])
        if signals.ndim > 2:
            cells = F.interpolate(cells.double(), wrong.shape[1:], mode="nearest-exact").long()
        doubt, is_wrong = (at_pixels(each[:, None], picked)[:, 0] for each in (_doubt(prediction.confidence), wrong))
        self._reservoir.add(
            at_pixels(signals, (picked[0], cells.flatten()[picked[1]])).float(), doubt.float(), is_wrong.float()
        )

    @torch.enable_grad()
    def fit(self) -> RiskModel:
        signals, doubt, wrong = self._reservoir.columns()
        mean, std = signals.mean(0), signals.std(0, correction=0).clamp(min=0.25)
        signals = (signals - mean) / std
        start = self._rng.standard_normal((_HIDDEN, signals.shape[1])) / math.sqrt(signals.shape[1])
        # It starts as the softmax's own estimate, and a prior holds it there unless there are errors to learn from.
        identity = torch.tensor([0.0, 1.0])
        tensors = [torch.from_numpy(start).float(), torch.zeros(_HIDDEN), torch.zeros(2, _HIDDEN), identity.clone()]
        first, first_bias, second, bias = (each.requires_grad_() for each in tensors)
        model = RiskModel(first, first_bias, second, bias, self._uses_novelty)
        optimizer = torch.optim.Adam(tensors, 0.02)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
        for _ in range(_STEPS):
            rows = self._rng.integers(len(wrong), size=_BATCH) if len(wrong) > _BATCH else np.arange(len(wrong))
            offset, slope = model.line(signals[rows]).unbind(1)
            loss = F.binary_cross_entropy_with_logits(offset + slope * doubt[rows], wrong[rows])
            loss = loss + (_DECAY + 5 / len(wrong)) * (first.square().sum() + second.square().sum())
            optimizer.zero_grad()
            (loss + (bias - identity).square().sum() / len(wrong)).backward()
            optimizer.step()
            schedule.step()
        first, first_bias, second, bias = (each.detach() for each in tensors)
        return replace(
            model, hidden_weight=first / std, hidden_bias=first_bias - first @ (mean / std), weight=second, bias=bias
        )


def _doubt(confidence: Tensor) -> Tensor:
    """The log odds of an error, by the softmax alone."""
    return confidence.logit(1e-6).neg_()


def _signals(prediction: ClassPrediction, uses_novelty: bool) -> Tensor:
    """(B, D, *) for each cell: the uncertainties, the margin, the class, the neighbourhood and the novelty."""
    probs = _pooled(prediction.probs, _CELL)
    entropies = _pooled(torch.stack([prediction.total, prediction.epistemic], 1), _CELL)
    best, labels = probs.max(1, keepdim=True)
    runner_up = probs.scatter(1, labels, 0).amax(1, keepdim=True)
    signals = [_log(entropies), _doubt(best), best - runner_up]
    if probs.shape[1] <= _MOST_CLASSES:
        signals.append(probs.sqrt())
    for side in _NEIGHBOURHOODS if probs.ndim > 2 else ():
        around = Maps(_pooled(torch.cat([probs, entropies], 1), side)[None]).resized(probs.shape[2:]).whole()[0]
        signals += [_doubt(around.gather(1, labels)), _log(around[:, -2:])]
    if uses_novelty:
        assert prediction.novelty is not None
        signals.append(_log(_pooled(prediction.novelty[:, None], _CELL)))
    return torch.cat(signals, 1)


def _pooled(maps: Tensor, side: int) -> Tensor:
    if maps.ndim == 2:
        return maps
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[maps.ndim - 3]
    return pool(maps, [min(side, length) for length in maps.shape[2:]], ceil_mode=True)


def _log(values: Tensor) -> Tensor:
    return (values + 1e-5).log_()
