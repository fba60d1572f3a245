"""What one call leaves for the signals, and the coarse view of a prediction that the risk reads."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubito.core.maps import cropped, pooled, resized
from dubito.core.prediction import ClassPrediction

if TYPE_CHECKING:
    from dubito.core.protocols import Signal

CELL = 4
"""The risk is corrected for each square of this many pixels a side, at a sixteenth of the cost of every pixel."""
MOST_CLASSES = 32
"""With more classes, the risk does not read which is which: it would learn that from too few errors."""


@dataclass(frozen=True)
class Observation:
    """What the observer, or the head that it taught, makes of a batch. Maps cover the padded input, at any scale.

    Attributes:
        answers: (B, C, *) its own probabilities or values, if the task has a ``probe_link``.
        novelty: (B, 1, *) in spreads of that of familiar places.
        image_novelty: (B,) the same for whole images. The taught head gives none.
    """

    answers: Tensor | None
    novelty: Tensor
    image_novelty: Tensor | None = None

    @property
    def is_independent(self) -> bool:
        """Whether it is the observer's own, and not the taught head's."""
        return self.image_novelty is not None

    @property
    def mean_novelty(self) -> Tensor:
        return self.novelty.flatten(1).mean(1)

    def moved(self, warp: Callable[[Tensor], Tensor]) -> "Observation":
        """For the next frame of a video. A coarse map would soon blur, so the novelty takes the grid of the answers."""
        novelty = self.novelty if self.answers is None else resized(self.novelty, self.answers.shape[2:])
        return replace(self, answers=None if self.answers is None else warp(self.answers), novelty=warp(novelty))


@dataclass(frozen=True)
class Evidence:
    """The signals of a predictor, with the features that they read in one call.

    Attributes:
        features: (B, D, *) for each hook that the first draw went by. They cover ``padded_size``.
        size: Of the maps without padding, in pixels.
        stride: How many of those pixels lie along one side of a pixel of the prediction.
        epistemic: For the risk to read in place of the prediction's own, which smoothing over time inflates.
        images: As the model got them, with their padding.
        bfloat16: Whether a signal's own network may run in that type.
    """

    signals: Sequence["Signal"] = ()
    features: Mapping[Any, Tensor] = field(default_factory=dict)
    padded_size: Sequence[int] = ()
    size: Sequence[int] = ()
    stride: int = 1
    epistemic: Tensor | None = None
    images: Tensor | None = None
    bfloat16: bool = False
    observation: Observation | None = None

    def resized(self, maps: Tensor, side: int, size: Sequence[int]) -> Tensor:
        """(B, K, *) maps over the padded input, with one value for each ``side`` pixels, and cropped to ``size``."""
        if maps.ndim == 2:
            return maps
        return cropped(resized(maps, [math.ceil(each / side) for each in self.padded_size]), size)

    def on_cells(self, maps: Tensor) -> Tensor:
        return self.resized(maps, CELL, [math.ceil(side / CELL) for side in self.size])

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
