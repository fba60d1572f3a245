"""A small classifier of each pixel that reads the encoder's coarse features alone.

A decoder can be sure of a region that the encoder reads as something else. Those are the confident errors that
the softmax cannot show.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from dubito.calibration.network import SmallNetwork
from dubito.calibration.opinion import ProbeSamples
from dubito.core.evidence import CELL, Cells, Evidence, error_log_odds, soft_log
from dubito.core.labels import IGNORE
from dubito.core.maps import cropped, has_aspect, lengths, nearest, padded_with, resized
from dubito.core.protocols import Signal
from dubito.core.records import record
from dubito.engines.hooks import FeatureHook
from dubito.signals.density import narrowed
from dubito.signals.learning import Learner, TileFeatures

_WIDEST = 192


@record("feature_probe")
@dataclass(frozen=True)
class FeatureProbe(Signal):
    """``hooks`` are the head's input, then the encoder's maps."""

    hooks: Sequence[FeatureHook]
    network: SmallNetwork

    name: ClassVar[str] = "feature probe"
    predicts_classes: ClassVar[bool] = True

    def probe_outputs(self, evidence: Evidence) -> Tensor:
        """(B, C + 1, *) for each cell: its probabilities, then the strength of the features that the head reads."""
        logits = self.network(_encoded(evidence.features, self.hooks).movedim(1, -1)).movedim(-1, 1).contiguous()
        strength = soft_log(lengths(evidence.features[self.hooks[0]], 1))
        padded, kept = ([math.ceil(side / CELL) for side in size] for size in (evidence.padded_size, evidence.size))
        return cropped(torch.cat([resized(logits, padded).softmax(1), resized(strength, padded)], 1), kept)

    def risk_inputs(self, cells: Cells, evidence: Evidence) -> dict[str, Tensor]:
        if not evidence.features.keys() >= set(self.hooks):
            return {}
        outputs = self.probe_outputs(evidence)
        probs, strength = outputs[:, :-1], outputs[:, -1:]
        agreement, entropy = probs.gather(1, cells.labels), (probs * soft_log(probs)).sum(1, keepdim=True).abs_()
        doubts = [error_log_odds(agreement), error_log_odds((agreement + cells.confidence) / 2), soft_log(entropy)]
        return {"feature_probe": torch.cat([*doubts, strength], 1)}


class FeatureProbeLearner(Learner):
    """A model with no encoder maps, or no map of classes, gets no probe."""

    def __init__(self, hooks: Sequence[FeatureHook], false_alarm_rate: float) -> None:
        super().__init__(hooks, false_alarm_rate)
        self._samples = ProbeSamples()

    def add(self, seen: TileFeatures) -> None:
        maps, labels = [seen.features.get(hook) for hook in self.hooks], seen.labels
        if labels is None or len(maps) < 2:
            return
        if all(m is not None and m.ndim == labels.ndim + 1 and has_aspect(m.shape[2:], seen.padded_size) for m in maps):
            padded, encoded = padded_with(labels, seen.padded_size, IGNORE), _encoded(seen.features, self.hooks)
            self._samples.add(encoded, nearest(padded, encoded.shape[2:]), seen.classes)

    def fitted(self, held_out: Iterable[TileFeatures]) -> FeatureProbe | None:
        network = self._samples.fit()
        return None if network is None else FeatureProbe(self.hooks, network)


def _encoded(features: Mapping[FeatureHook, Tensor], hooks: Sequence[FeatureHook]) -> Tensor:
    """(B, D, *) directions of the encoder's maps, side by side on the finest of their grids."""
    maps = [narrowed(features[hook].movedim(1, -1), _WIDEST).movedim(-1, 1) for hook in hooks[1:]]
    grid = max(each.shape[2:] for each in maps)
    return torch.cat([resized(each * (math.sqrt(each.shape[1]) / lengths(each, 1)), grid) for each in maps], 1)
