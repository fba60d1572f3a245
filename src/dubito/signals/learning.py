"""How a signal is learned in ``fit``."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.prediction import Prediction
from dubito.core.protocols import Signal
from dubito.engines.hooks import FeatureHook
from dubito.signals.origins import Origin


@dataclass(frozen=True)
class TileFeatures:
    """The (B, D, *) features of tile ``number``, out of ``tiles``, of some images. A whole image is one tile.

    Attributes:
        images: As the model got them, with their padding. ``batch`` has them without, and ``prediction`` is for that.
        padded_size: Of the input that the features cover.
        labels: For a map of exclusive ``classes``, (B, *) ids without padding. Unlabelled images have the model's own.
    """

    features: Mapping[FeatureHook, Tensor]
    origins: Sequence[Origin]
    number: int
    tiles: int
    padded_size: Sequence[int]
    labels: Tensor | None
    classes: int
    images: Tensor
    batch: Batch
    prediction: Prediction


class Learner:
    """It sees each training image once. ``hooks`` are the head's input, if there is a head, then the encoder's maps."""

    def __init__(self, hooks: Sequence[FeatureHook], false_alarm_rate: float) -> None:
        self.hooks, self.false_alarm_rate = hooks, false_alarm_rate

    def add(self, seen: TileFeatures) -> None:
        raise NotImplementedError

    def fitted(self, held_out: Iterable[TileFeatures]) -> Signal | None:
        """None where the signal does not suit this model. ``held_out`` may be empty, and costs a pass to read."""
        raise NotImplementedError
