"""Whether confidence matches accuracy."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dubito.metrics.grading import Graded, grade, log_loss
from dubito.metrics.tally import Floats, Mergeable, Tally, ratio


@dataclass(frozen=True)
class Reliability:
    """A reliability diagram, one value a bin. Confidence and accuracy are NaN in an empty bin."""

    edges: Floats  # one more than there are bins
    count: Floats
    confidence: Floats
    accuracy: Floats


class CalibrationHistogram(Mergeable):
    """ECE over equal bins [low, high) of the top probability, the last one closed, and NLL.

    torchmetrics keeps every confidence and sums them in float32, which goes wrong on large sets.
    """

    settings = ("num_bins",)

    def __init__(self, num_bins: int = 10) -> None:
        self.num_bins = num_bins
        self._tally = Tally(2, num_bins, num_weights=2)

    def update(
        self, probs: Tensor, targets: Tensor, labels: Tensor | None = None, confidence: Tensor | None = None
    ) -> None:
        """Add `probs` (B, C, *) and `targets` (B, *), with the argmax and max if they are known."""
        self.add(grade(probs, targets, labels, confidence))

    def add(self, graded: Graded) -> None:
        """`update` for a batch that is already graded."""
        bins = (graded.confidence * self.num_bins).int().clamp_(0, self.num_bins - 1)
        self._tally.add(graded.wrong, bins, graded.confidence, log_loss(graded.target_prob))

    def reliability(self) -> Reliability:
        (right, wrong), confidence, _ = self._tally.read()
        count = right + wrong
        edges = np.linspace(0, 1, self.num_bins + 1)
        return Reliability(edges, count, ratio(confidence.sum(axis=0), count), ratio(right, count))

    def result(self) -> dict[str, float]:
        """`nll` in nats, and `ece`: the gap between accuracy and confidence, averaged over bins by count."""
        count, _, nats = self._tally.read().sum(axis=(1, 2))
        diagram = self.reliability()
        gaps = np.nansum(diagram.count * np.abs(diagram.accuracy - diagram.confidence))
        return {"nll": float(ratio(nats, count)), "ece": float(ratio(gaps, count))}
