"""The novelty score: feature density at a few depths of the network, in units of its alarm threshold."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from dubito.calibration.density import Density
from dubito.core.errors import DubitoError
from dubito.core.maps import has_aspect, pooled, resized
from dubito.core.objects import ObjectPrediction
from dubito.core.prediction import Prediction
from dubito.core.reservoir import Reservoir
from dubito.core.seeds import generator
from dubito.runners.taps import Tap

Features = Mapping[Tap, Tensor]

_WIDEST, _MOST_CELLS = 256, 4096
_ROWS_AN_IMAGE, _ROWS_KEPT, _ROWS_FITTED = 128, 60_000, 25_000
_FOLDS = 5


@dataclass(frozen=True)
class Novelty:
    """One density for each tap, scaled so that ``false_alarm_rate`` of familiar images have a mean above 1."""

    taps: Sequence[Tap]
    densities: Sequence[Density]
    false_alarm_rate: float

    def added_to(self, prediction: Prediction, features: Features) -> Prediction:
        pairs = zip(self.taps, self.densities, strict=True)
        maps = [density.distances(_cells(features[tap])) for tap, density in pairs if tap in features]
        if not maps:
            raise DubitoError("This input went past none of the layers that novelty reads; fit on inputs like it.")
        for_images = torch.stack([each.reshape(len(each), -1).mean(1) for each in maps]).mean(0)
        if isinstance(prediction, ObjectPrediction):
            return replace(prediction, image_novelty=for_images)
        shape, spatial = prediction.total.shape, prediction.map_size
        on_grid = [
            each[:, None]
            for each in maps
            if spatial and each.ndim == len(spatial) + 1 and has_aspect(each.shape[1:], spatial)
        ]
        if on_grid:
            finest = max(each.shape[2:] for each in on_grid)
            novelty = resized(torch.stack([resized(each, finest) for each in on_grid]).mean(0), spatial)
            novelty = novelty if len(shape) == novelty.ndim else novelty[:, 0]
        else:
            novelty = for_images.view(-1, *[1] * (len(shape) - 1))
        return replace(prediction, novelty=novelty.expand(shape).contiguous(), image_novelty=for_images)


def check_false_alarm_rate(false_alarm_rate: float) -> None:
    if not 0 < false_alarm_rate < 1:
        raise DubitoError(f"false_alarm_rate is {false_alarm_rate}; give a share between 0 and 1, such as 0.05.")


def fit_novelty(train: Iterable[Features], held_out: Iterable[Features] | None, false_alarm_rate: float) -> Novelty:
    """Without ``held_out`` images, each fifth of the training stream in turn stands in for them.

    The fifths are unbroken stretches, so that a video frame is not judged by its neighbours.
    """
    rng = generator(0)
    samples = _sample(train, rng)
    count = len(next(iter(samples.values())))
    if count < 2:
        raise DubitoError("Novelty cannot be learned from one image; give at least two, and better hundreds.")
    densities = {tap: _fitted(rows, rng) for tap, rows in samples.items()}
    if held_out is None:
        folds = torch.arange(count) * min(_FOLDS, count) // count
        distances = [_cross_distances(rows, folds, rng) for rows in samples.values()]
    else:
        by_batch = [
            [densities[tap].distances(_rows(each[tap])).mean(1).cpu() for tap in densities]
            for each in held_out
            if each.keys() >= densities.keys()
        ]
        distances = [torch.cat(parts) for parts in zip(*by_batch, strict=True)]
    typical = torch.stack(distances).mean(1).clamp(min=1e-6)
    scores = (torch.stack(distances) / typical[:, None]).mean(0)
    # The rank that a new familiar image passes with the stated chance. A small set can only promise a larger one.
    rank = min(len(scores), math.ceil(round((len(scores) + 1) * (1 - false_alarm_rate), 9)))
    scales = (typical * scores.kthvalue(max(rank, 1)).values.clamp(min=1e-6)).rsqrt()
    pairs = zip(densities.values(), scales, strict=True)
    scaled = [Density(density.whitening * scale, density.centres * scale) for density, scale in pairs]
    return Novelty(list(densities), scaled, max(false_alarm_rate, 1 / (len(scores) + 1)))


def _sample(stream: Iterable[Features], rng: np.random.Generator) -> dict[Tap, Tensor]:
    """(images, rows, D) for each tap, from an even sample of the images and of the cells of each."""
    reservoir = None
    counts: dict[Tap, int] = {}
    for features in stream:
        rows = {tap: _rows(values) for tap, values in features.items()}
        counts = counts or {tap: min(each.shape[1], _ROWS_AN_IMAGE) for tap, each in rows.items()}
        if reservoir is None:
            reservoir = Reservoir(_ROWS_KEPT // max(counts.values()), rng)
        if rows.keys() >= counts.keys():
            reservoir.add(
                *(rows[tap][:, np.resize(rng.permutation(rows[tap].shape[1]), n)] for tap, n in counts.items())
            )
    assert reservoir is not None
    return dict(zip(counts, reservoir.columns(), strict=True))


def _fitted(rows: Tensor, rng: np.random.Generator) -> Density:
    rows = rows.flatten(0, 1)
    return Density.fitted(rows[rng.permutation(len(rows))[:_ROWS_FITTED]], rng)


def _cross_distances(rows: Tensor, folds: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.cat(
        [_fitted(rows[folds != fold], rng).distances(rows[folds == fold]).mean(1) for fold in folds.unique()]
    )


def _cells(features: Tensor) -> Tensor:
    """(B, *, D) from (B, D, *), pooled and narrowed so that scoring stays cheap."""
    spatial = features.shape[2:]
    if len(spatial) in (2, 3) and spatial.numel() > _MOST_CELLS:
        features = pooled(features, math.ceil((spatial.numel() / _MOST_CELLS) ** (1 / len(spatial))))
    return narrowed(features.movedim(1, -1), _WIDEST)


def _rows(features: Tensor) -> Tensor:
    cells = _cells(features)
    return cells.reshape(len(cells), -1, cells.shape[-1])


def narrowed(rows: Tensor, width: int) -> Tensor:
    """At most ``width`` values a row, by a fixed random projection, which nearly keeps distances."""
    return rows if rows.shape[-1] <= width else rows @ _projection(rows.shape[-1], width, rows.device)


@lru_cache(maxsize=8)
def _projection(source: int, width: int, device: torch.device) -> Tensor:
    # The legacy generator is the one whose stream NumPy promises never to change, and saved densities rely on it.
    return (
        torch.from_numpy(np.random.RandomState(0).standard_normal((source, width)) / math.sqrt(width))
        .float()
        .to(device)
    )
