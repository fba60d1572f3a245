"""Adapting a classifier to a new domain with labels that it gives itself (Feng et al., 2019)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dubito.calibration.seen import screened
from dubito.core.batches import batches_of, repeatable
from dubito.core.errors import DubitoError
from dubito.core.labels import known
from dubito.core.prediction import ClassPrediction
from dubito.core.seeds import generator
from dubito.predictor.predictor import Predictor


def entropy_threshold(predictor: Predictor, val: Iterable[Any], accuracy: float = 0.95) -> float:
    """The highest total uncertainty up to which the predictions on ``val`` are this accurate.

    Under a shift that ``val`` does not share, the accepted labels are less accurate than that.
    """
    if predictor.trained_on is not None and not (val := screened(repeatable(val), predictor.trained_on)).is_held_out:
        raise DubitoError(f"{val.overlap()}, so their accuracy says nothing of new ones; give held-out images.")
    doubts, hits = [], []
    for batch in batches_of(val):
        prediction = _classified(predictor, batch.images)
        targets = predictor.task.checked_targets(batch, prediction)
        doubts.append(prediction.total[known(targets)])
        hits.append((prediction.labels == targets)[known(targets)])
    levels, order = torch.cat(doubts).sort()
    accuracies = torch.cat(hits)[order].cumsum(0) / torch.arange(1, len(order) + 1, device=order.device)
    is_cut = torch.cat([levels[1:] > levels[:-1], levels[-1:] >= 0])  # a threshold cannot part equal values
    if not (good := is_cut & (accuracies >= accuracy)).any():
        raise DubitoError(f"No threshold makes the predictions {accuracy:.0%} accurate; ask for less, or train longer.")
    return float(levels[good][-1])


def self_labelled(
    predictor: Predictor, images: Iterable[Any], threshold: float, balance: bool = True
) -> list[tuple[Tensor, Tensor]]:
    """The images whose total uncertainty is at most ``threshold``, each with its predicted class, for ``dubito.train``.

    Args:
        balance: Repeat those of rare classes, since sure predictions bunch in a few.
    """
    by_class: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for batch in batches_of(images):
        prediction = _classified(predictor, batch.images)
        for index in (prediction.total <= threshold).nonzero()[:, 0].tolist():
            label = int(prediction.labels[index])
            by_class.setdefault(label, []).append((batch.images[index].clone(), torch.tensor(label)))
    most, rng = max(map(len, by_class.values()), default=0), generator(0)
    extra = [own[n] for own in by_class.values() for n in rng.integers(len(own), size=(most - len(own)) * balance)]
    return [pair for own in by_class.values() for pair in own] + extra


def _classified(predictor: Predictor, images: Tensor) -> ClassPrediction:
    if predictor.task.label_kind != "classification":
        raise DubitoError(f"Self-labelling is for classification, and the task is {predictor.task.name}.")
    return predictor(images)
