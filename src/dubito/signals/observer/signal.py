"""The observer as a signal: what it adds to the novelty, and what the risk reads of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.risk import OBSERVER_INPUT
from dubito.core.evidence import Cells, Evidence, Observation, error_log_odds, soft_log
from dubito.core.maps import pooled, resized
from dubito.core.prediction import Prediction
from dubito.core.protocols import Signal
from dubito.core.records import record
from dubito.engines.hooks import FeatureHook
from dubito.signals.observer.slices import Slicing
from dubito.signals.observer.student import Student
from dubito.signals.observer.teacher import Teacher

# Chosen on the validation images of SegmentMeIfYouCan.
_OWN_WEIGHT, _BACKGROUND_WEIGHT = 1.0, 0.5
_USUAL_NOVELTY, _SPREADS_A_UNIT = 0.6, 6.0
_IMAGE_OFFSET = 3.0  # in spreads. It sets how fast an image's novelty grows past the threshold
_NEIGHBOURHOOD = 4  # cells


@record("observer")
@dataclass(frozen=True)
class Observer(Signal):
    """It comes after the model's own novelty, and joins that with its own.

    Attributes:
        is_on: Run the teacher, which costs a pass of its encoder. Otherwise the student stands in, if there is one.
        threshold: The teacher's score that counts as unfamiliar, or None once novelty is fitted on other images.
        own_threshold: The same for the model's own image novelty. The two share the ``false_alarm_rate``.
    """

    teacher: Teacher
    student: Student | None
    threshold: float | None
    own_threshold: float
    false_alarm_rate: float
    is_on: bool = True

    name: ClassVar[str] = "observer"
    knows_task: ClassVar[bool] = True

    @property
    def hooks(self) -> Sequence[FeatureHook]:  # type: ignore[override]
        return self.student.hooks if self.student else ()

    def describe(self) -> str:
        name = self.teacher.encoder.name
        name += " (for the risk only)" * (self.threshold is None)
        return f"observer {name}" if self.is_on else f"a one-pass head taught by {name}" if self.student else ""

    def observe(self, evidence: Evidence) -> Observation | None:
        assert evidence.images is not None
        if self.is_on:
            return self.teacher(evidence.images, evidence.bfloat16)
        if self.student and evidence.features.keys() >= set(self.hooks):
            return self.student(evidence.features, Slicing(evidence.images.shape[2:]))
        return None

    def added_to(self, prediction: Prediction, evidence: Evidence) -> Prediction:
        if (seen := evidence.observation) is None or self.threshold is None:
            return prediction
        for_images = own = prediction.image_novelty
        if seen.image_novelty is not None:
            for_images = ((seen.image_novelty + _IMAGE_OFFSET) / (self.threshold + _IMAGE_OFFSET)).clamp(min=0)
            for_images = for_images if own is None else for_images.maximum(own / self.own_threshold)
        if for_images is None:
            return prediction
        if not self.teacher.gives_maps:
            return prediction.with_novelty(for_images, None)
        return prediction.with_novelty(for_images, _joined(seen.novelty, prediction))

    def risk_inputs(self, cells: Cells, evidence: Evidence) -> dict[str, Tensor]:
        if (seen := evidence.observation) is None or seen.answers is None:
            return {}
        probs = evidence.on_cells(seen.answers)
        agreement, around = probs.gather(1, cells.labels), cells.nothing
        if probs.ndim > 2:
            around = resized(pooled(agreement, _NEIGHBOURHOOD), agreement.shape[2:])
        doubts = torch.cat([agreement, (agreement + cells.confidence) / 2, probs.amax(1, keepdim=True), around], 1)
        entropy = (probs * soft_log(probs)).sum(1, keepdim=True).abs_()
        of_image = seen.mean_novelty if seen.image_novelty is None else seen.image_novelty
        novelty = [of_image.view(-1, *[1] * (probs.ndim - 1)).expand_as(entropy)]
        novelty += [evidence.on_cells(seen.novelty)] if probs.ndim > 2 else []
        return {
            OBSERVER_INPUT: torch.cat([error_log_odds(doubts), soft_log(entropy), torch.cat(novelty, 1).asinh()], 1)
        }


def _joined(scores: Tensor, prediction: Prediction) -> Tensor:
    """The (B, 1, *) novelty of each place, from the observer's ``scores``, which are in spreads."""
    size = prediction.map_size or scores.shape[2:]
    coarse = [-(-side // 4) for side in size] if prediction.map_size else size
    scores = resized(scores, coarse)
    if prediction.novelty is not None and prediction.map_size:
        own = prediction.novelty.reshape(len(scores), -1, *size)[:, :1]
        scores = scores + _OWN_WEIGHT * soft_log(pooled(own, 4) / _USUAL_NOVELTY).clamp(min=-1)
    # A foreign scene raises every score. Part of that comes off, so that a foreign object stands out in any scene.
    axes = tuple(range(2, scores.ndim))
    background = scores.minimum(scores.mean(axes, keepdim=True)).mean(axes, keepdim=True).clamp(min=0)
    scores = (scores - _BACKGROUND_WEIGHT * background) / _SPREADS_A_UNIT
    return resized((1 + F.elu(scores)).square() * _USUAL_NOVELTY, size)
