"""Where to read a model's features, and one pass over a loader for those that the signals learn from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.prediction import Prediction
from dubito.engines.hooks import FeatureCapture, FeatureHook, choose_hooks
from dubito.posteriors.dropout import Dropout
from dubito.predictor.pipeline import Pipeline
from dubito.predictor.request import Request
from dubito.predictor.tiling import TiledBatches
from dubito.signals.learning import TileFeatures
from dubito.signals.origins import Origins
from dubito.tasks.label_check import LabelCheck

_SEEDS = 16


def feature_hooks(predictor: Pipeline, images: Tensor) -> list[FeatureHook]:
    """The head's input, then the encoder's coarsest maps."""
    if isinstance(predictor.model, torch.jit.ScriptModule):
        raise DubitoError("Features cannot be read inside a TorchScript model; give novelty=False, or its nn.Module.")
    images = next(iter(TiledBatches([images], predictor.tiles_for))).images
    head = None  # that of a detector reads proposals or queries, which are no map of the image
    if not predictor.task.finds_objects:
        (head,) = predictor.plain().variant(posterior=Dropout(where="head")).forward_for(images).posterior.where  # type: ignore[attr-defined]
    return choose_hooks(predictor.model, head, lambda scout: predictor.plain().run(images, Request(capture=scout)))


def feature_stream(
    predictor: Pipeline, batches: Iterable[Batch], hooks: Sequence[FeatureHook]
) -> Iterator[TileFeatures]:
    """Where noise reaches the features, an image's content chooses its seed, and not its place in the loader."""
    origins, check, seeds = Origins(), LabelCheck(), None
    for batch in batches:
        of_batch, tiles = origins.of(batch), list(TiledBatches([batch], predictor.tiles_for))
        seeds = seeds or (_SEEDS if _are_noisy(predictor, tiles[0].images[:2], hooks) else 1)
        by_seed = defaultdict(list)
        for index, origin in enumerate(of_batch):
            by_seed[origin.key % seeds].append(index)
        for seed, indices in by_seed.items():
            for number, tile in enumerate(tiles):
                part, own = tile if len(by_seed) == 1 else tile.subset(indices), [of_batch[each] for each in indices]
                prediction, capture = _captured(predictor, part.images, hooks, seed)
                check.see(part, prediction)
                labels, classes = predictor.task.class_map(part, prediction), prediction.shape[1]
                about = own, number, len(tiles), capture.input_size, labels, classes
                yield TileFeatures(capture.features, *about, predictor.padded(part.images), part, prediction)
    check.finish()


def _are_noisy(predictor: Pipeline, images: Tensor, hooks: Sequence[FeatureHook]) -> bool:
    first, *others = (_captured(predictor, images, hooks, seed)[1].features for seed in range(3))
    return any(
        hook in other and not values.allclose(other[hook], 1e-3, 1e-5)
        for other in others
        for hook, values in first.items()
    )


def _captured(
    predictor: Pipeline, images: Tensor, hooks: Sequence[FeatureHook], seed: int
) -> tuple[Prediction, FeatureCapture]:
    capture = FeatureCapture(hooks)
    return predictor.run(images, Request(seed, samples=1, capture=capture)), capture
