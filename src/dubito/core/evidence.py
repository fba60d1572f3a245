"""What one call leaves for the signals, and the coarse view of a prediction that the risk reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubito.core.maps import pooled
from dubito.core.prediction import ClassPrediction

if TYPE_CHECKING:
    from dubito.core.protocols import Signal

CELL = 4
"""The risk is corrected for each square of this many pixels a side, at a sixteenth of the cost of every pixel."""
MOST_CLASSES = 32
"""With more classes, the risk does not read which is which: it would learn that from too few errors."""


@dataclass(frozen=True)
class Evidence:
    """The signals of a predictor, with the features that they read in one call.

    Attributes:
        features: (B, D, *) for each hook that the first draw went by. They cover ``padded_size``.
        size: Of the maps without padding, in pixels.
        stride: How many of those pixels lie along one side of a pixel of the prediction.
        epistemic: For the risk to read in place of the prediction's own, which smoothing over time inflates.
    """

    signals: Sequence["Signal"] = ()
    features: Mapping[Any, Tensor] = field(default_factory=dict)
    padded_size: Sequence[int] = ()
    size: Sequence[int] = ()
    stride: int = 1
    epistemic: Tensor | None = None

    def risk_inputs(self, cells: "Cells") -> dict[str, Tensor]:
        return {name: each for signal in self.signals for name, each in signal.risk_inputs(cells, self).items()}


class Cells:
    """Means of a prediction over cells, each (B, D, *). For a classifier, each image is one cell.

    Attributes:
        entropies: The total and the epistemic uncertainty.
        confidence: The highest of ``probs``, which is that of ``labels``.
    """

    def __init__(self, prediction: ClassPrediction, evidence: Evidence) -> None:
        self.prediction, self._side = prediction, CELL // evidence.stride
        epistemic = (
            prediction.epistemic if evidence.epistemic is None else evidence.epistemic.reshape(prediction.total.shape)
        )
        self.probs = self.pooled(prediction.probs)
        self.entropies = self.pooled(torch.stack([prediction.total, epistemic], 1))
        self.confidence, self.labels = self.probs.max(1, keepdim=True)

    def pooled(self, maps: Tensor) -> Tensor:
        return pooled(maps, self._side)

    @cached_property
    def nothing(self) -> Tensor:
        """An input with no channels."""
        return self.probs[:, :0]

    def image_mean(self, values: Tensor) -> Tensor:
        """A classifier's one cell has that mean already, so it gets ``nothing``."""
        return values.mean(tuple(range(2, values.ndim)), keepdim=True) if values.ndim > 2 else self.nothing


def error_log_odds(confidence: Tensor) -> Tensor:
    """By a probability alone."""
    return confidence.logit(1e-6).neg_()


def soft_log(values: Tensor) -> Tensor:
    return (values + 1e-5).log_()
