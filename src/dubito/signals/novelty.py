"""The novelty score: feature density at a few depths of the network, in units of its alarm threshold."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from dubito.calibration.conformal import units_needed
from dubito.core.errors import DubitoError
from dubito.core.evidence import Cells, Evidence, soft_log
from dubito.core.maps import has_aspect, pooled, resized
from dubito.core.prediction import Prediction
from dubito.core.protocols import Signal
from dubito.core.records import record
from dubito.core.seeds import generator
from dubito.engines.hooks import FeatureHook
from dubito.signals.density import Density, narrowed
from dubito.signals.feature_sample import RowSample, Sampled, folds_of
from dubito.signals.learning import Learner, TileFeatures

_WIDEST, _MOST_CELLS = 256, 4096
_ROWS_FITTED = 25_000
_TAIL = 8  # the highest scores, which show how steeply scores rise


@record("novelty")
@dataclass(frozen=True)
class Novelty(Signal):
    """One density for each hook, scaled so that ``false_alarm_rate`` of familiar images have a mean above 1.

    Attributes:
        on_training_images: The threshold was set on them, for want of others. A model treats its own training
            images more alike than new ones, so the rate is no promise then.
        stricter_threshold: The score that half as many familiar images pass.
    """

    hooks: Sequence[FeatureHook]
    densities: Sequence[Density]
    false_alarm_rate: float
    on_training_images: bool = False
    stricter_threshold: float = 1.0

    name: ClassVar[str] = "novelty"

    def describe(self) -> str:
        if self.on_training_images:
            return f"novelty with a threshold that {self.false_alarm_rate:.1%} of the training images pass"
        return f"novelty at {self.false_alarm_rate:.1%} false alarms"

    def added_to(self, prediction: Prediction, evidence: Evidence) -> Prediction:
        pairs, features = zip(self.hooks, self.densities, strict=True), evidence.features
        maps = [density.distances(_cells(features[hook])) for hook, density in pairs if hook in features]
        if not maps:
            raise DubitoError("This input went past none of the layers that novelty reads; fit on inputs like it.")
        for_images, size = (
            torch.stack([each.reshape(len(each), -1).mean(1) for each in maps]).mean(0),
            prediction.map_size,
        )
        on_grid = [
            each[:, None] for each in maps if size and each.ndim == len(size) + 1 and has_aspect(each.shape[1:], size)
        ]
        if not on_grid:
            return prediction.with_novelty(for_images, None)
        finest = max(each.shape[2:] for each in on_grid)
        return prediction.with_novelty(
            for_images, resized(torch.stack([resized(each, finest) for each in on_grid]).mean(0), size)
        )

    def risk_inputs(self, cells: Cells, evidence: Evidence) -> dict[str, Tensor]:
        assert cells.prediction.novelty is not None
        novelty = cells.pooled(cells.prediction.novelty[:, None])
        return {"novelty": soft_log(novelty), "image_novelty": soft_log(cells.image_mean(novelty))}


def check_false_alarm_rate(false_alarm_rate: float) -> None:
    if not 0 < false_alarm_rate < 1:
        raise DubitoError(f"false_alarm_rate is {false_alarm_rate}; give a share between 0 and 1, such as 0.05.")


class NoveltyLearner(Learner):
    def __init__(self, hooks: Sequence[FeatureHook], false_alarm_rate: float) -> None:
        super().__init__(hooks, false_alarm_rate)
        self._sample = RowSample()

    def add(self, seen: TileFeatures) -> None:
        if rows := self._rows(seen):
            self._sample.add(seen, rows)

    def fitted(self, held_out: Iterable[TileFeatures]) -> Novelty:
        """Without ``held_out`` images, each fold of the training images is scored by densities fitted on the rest."""
        sample, rate = self._sample.in_order(), self.false_alarm_rate
        if len(sample) < 2:
            raise DubitoError("Novelty cannot be learned from one image; give at least two, and better hundreds.")
        densities, keys, parts = _fitted(sample), [], []
        for seen in held_out:
            if rows := self._rows(seen):
                keys += [origin.key for origin in seen.origins]
                parts.append(_mean_distances(densities, rows))
        distances = torch.cat(parts) if parts else _cross_distances(sample)
        distances = _by_image(distances, keys or [each.origin.key for each in sample], rate)
        typical = distances.quantile(0.5, 0).clamp(min=1e-6)
        usual, stricter = (alarm_threshold((distances / typical).mean(1), each) for each in (rate, rate / 2))
        scales = (typical * usual).rsqrt()
        pairs = zip(densities, scales, strict=True)
        scaled = [Density(density.whitening * scale, density.centres * scale) for density, scale in pairs]
        return Novelty(
            list(self.hooks), scaled, max(rate, 1 / (len(distances) + 1)), not parts, float(stricter / usual)
        )

    def _rows(self, seen: TileFeatures) -> list[Tensor]:
        """(B, cells, D) for each hook, or nothing for images that took a branch around one."""
        if not seen.features.keys() >= set(self.hooks):
            return []
        return [each.reshape(len(each), -1, each.shape[-1]) for each in (_cells(seen.features[h]) for h in self.hooks)]


def alarm_threshold(scores: Tensor, false_alarm_rate: float) -> Tensor:
    """The score that a new familiar image passes with the stated chance. A small set can only promise a larger one."""
    scores, count = scores.clamp(min=1e-6).sort().values, len(scores)
    rank = max(math.ceil(round((count + 1) * (1 - false_alarm_rate), 9)), 1)
    if rank < count:
        return scores[rank - 1]
    # The highest is an outlier, and left out, if it lies far beyond where the rise of those below it would lead.
    rise = scores[-2] / scores[max(count - _TAIL, (count - 1) // 2)]
    return scores[-1] if scores[-1] <= scores[-2] * max(float(rise) ** 1.5, 1 + 4 / count) else scores[-2]


def _by_image(distances: Tensor, keys: Sequence[int], false_alarm_rate: float) -> Tensor:
    """An image's score is the mean over its tiles. Where images are too few for the rate, the tiles stand in."""
    _, images, tiles = np.unique(np.array(keys, np.uint64), return_inverse=True, return_counts=True)
    if len(tiles) < units_needed(1 - false_alarm_rate):
        return distances
    sums = distances.new_zeros(len(tiles), distances.shape[1]).index_add_(0, torch.from_numpy(images), distances)
    return sums / torch.from_numpy(tiles)[:, None]


def _fitted(sample: Sequence[Sampled]) -> list[Density]:
    rng, by_hook = generator(0), map(torch.cat, zip(*(each.rows for each in sample), strict=True))
    return [Density.fitted(rows[rng.permutation(len(rows))[:_ROWS_FITTED]], rng) for rows in by_hook]


def _mean_distances(densities: Sequence[Density], rows: Sequence[Tensor]) -> Tensor:
    """(..., hooks) for (..., cells, D) of each hook."""
    return torch.stack([each.distances(own).mean(-1) for each, own in zip(densities, rows, strict=True)], -1).cpu()


def _cross_distances(sample: Sequence[Sampled]) -> Tensor:
    folds = folds_of(sample).tolist()
    densities = {
        fold: _fitted([each for each, own in zip(sample, folds, strict=True) if own != fold]) for fold in set(folds)
    }
    return torch.stack([_mean_distances(densities[fold], each.rows) for each, fold in zip(sample, folds, strict=True)])


def _cells(features: Tensor) -> Tensor:
    """(B, *, D) from (B, D, *), pooled and narrowed so that scoring stays cheap."""
    spatial = features.shape[2:]
    if len(spatial) in (2, 3) and spatial.numel() > _MOST_CELLS:
        features = pooled(features, math.ceil((spatial.numel() / _MOST_CELLS) ** (1 / len(spatial))))
    return narrowed(features.movedim(1, -1), _WIDEST)
