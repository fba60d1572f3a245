"""One pass over a loader for the features that novelty and the second opinion learn from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from dubito.calibration.feature_sample import Origins, TileFeatures
from dubito.calibration.opinion import OpinionSamples
from dubito.core.batches import Batch
from dubito.core.prediction import ClassPrediction, Prediction
from dubito.engines.hooks import FeatureCapture, FeatureHook
from dubito.predictor.request import Request
from dubito.predictor.tiling import TiledBatches
from dubito.tasks.targets import LabelCheck, targets_at_working_size

if TYPE_CHECKING:
    from dubito.predictor.predictor import Predictor

_SEEDS = 16


def feature_stream(
    predictor: "Predictor",
    batches: Iterable[Batch],
    taps: Sequence[FeatureHook],
    opinions: OpinionSamples | None = None,
) -> Iterator[TileFeatures]:
    """Where noise reaches the features, an image's content chooses its seed, and not its place in the loader."""
    origins, check, seeds = Origins(), LabelCheck(), None
    for batch in batches:
        of_batch, tiles = origins.of(batch), list(TiledBatches([batch], predictor.tiles_for))
        seeds = seeds or (_SEEDS if _are_noisy(predictor, tiles[0].images[:2], taps) else 1)
        by_seed = defaultdict(list)
        for index, origin in enumerate(of_batch):
            by_seed[origin.key % seeds].append(index)
        for seed, indices in by_seed.items():
            for number, tile in enumerate(tiles):
                part = tile if len(by_seed) == 1 else tile.subset(indices)
                prediction, capture = _captured(predictor, part.images, taps, seed)
                check.see(part, prediction)
                if opinions and isinstance(prediction, ClassPrediction) and prediction.map_size:
                    known = part.targets is not None
                    labels = targets_at_working_size(predictor.task, part, prediction) if known else prediction.labels
                    opinions.add(capture, labels, prediction.shape[1])
                yield TileFeatures(capture.features, [of_batch[index] for index in indices], number, len(tiles))
    check.finish()


def _are_noisy(predictor: "Predictor", images: Tensor, taps: Sequence[FeatureHook]) -> bool:
    first, *others = (_captured(predictor, images, taps, seed)[1].features for seed in range(3))
    return any(
        tap in other and not values.allclose(other[tap], 1e-3, 1e-5)
        for other in others
        for tap, values in first.items()
    )


def _captured(
    predictor: "Predictor", images: Tensor, taps: Sequence[FeatureHook], seed: int
) -> tuple[Prediction, FeatureCapture]:
    capture = FeatureCapture(taps)
    return predictor.run(images, Request(seed, samples=1, capture=capture)), capture
