"""A sample of the labelled pixels, with what our predictor and the plain model say of each."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.labels import known
from dubito.core.maps import nearest
from dubito.core.prediction import ClassPrediction, Prediction, RegressionPrediction
from dubito.core.reservoir import KeyedSample, at_pixels
from dubito.core.seeds import generator

SOFTENING = 32.0
"""A temperature under which the probabilities of a far too sure model no longer round to 0."""

_PIXELS_AN_IMAGE, _PIXELS_KEPT, _VALUES_KEPT = 8192, 200_000, 4_000_000
_STRETCH_SECONDS = 10
_LEAST_LOG = -87.0  # of a normal float32


def units_of(batch: Batch, first_number: int) -> list[int]:
    """For each image, a number that it shares with those that it is not independent of, in any process."""
    units = []
    for index in range(len(batch.images)):
        clip, time = batch.clips[index] if batch.clips else None, batch.times[index] if batch.times else None
        digest = hashlib.sha256(repr((clip, None if time is None else int(time // _STRETCH_SECONDS))).encode())
        units.append(first_number + index if clip is None else -1 - int.from_bytes(digest.digest()[:7]))
    return units


class PixelSample:
    """Its columns are the unit, the target and the plain model's outputs, and then ours.

    For classes those are the plain logits, and our probability of the target, confidence, success and lead score.
    For values they are the mean and the variance of each, all (N, C).
    """

    def __init__(self) -> None:
        self._sample: KeyedSample | None = None

    def add(
        self,
        units: list[int],
        targets: Tensor,
        ours: Prediction,
        plain: Prediction,
        softened: Callable[[], ClassPrediction],
        key: int,
    ) -> None:
        """At the working size, where a temperature acts. ``softened`` is the plain model under ``SOFTENING``."""
        rng, targets, ours = generator(key, 1), nearest(targets, plain.map_size), ours.resized(plain.map_size)
        is_values = isinstance(plain, RegressionPrediction)
        labelled = known(targets).any(1) if is_values else known(targets)
        picked, share = _picked(labelled, rng)
        if not share:
            return
        if isinstance(ours, RegressionPrediction) and isinstance(plain, RegressionPrediction):
            columns = [at_pixels(each, picked) for each in (targets, plain.mean, plain.total, ours.mean, ours.total)]
        else:
            assert isinstance(ours, ClassPrediction) and isinstance(plain, ClassPrediction)
            truth, lead = (at_pixels(each[:, None], picked) for each in (targets, next(iter(ours.scores().values()))))
            probs, logits = at_pixels(ours.probs, picked), at_pixels(plain.probs, picked).log()
            if (logits < _LEAST_LOG).float().mean() > 0.01:
                logits = at_pixels(softened().probs, picked).log().clamp(min=_LEAST_LOG) * SOFTENING
            logits = logits.nan_to_num(neginf=_LEAST_LOG)
            own = probs.gather(1, truth)[:, 0], probs.amax(1), probs.argmax(1) == truth[:, 0], lead[:, 0]
            columns = [truth[:, 0], logits, *own]
        width = sum(each.shape[1:].numel() for each in columns)
        self._sample = self._sample or KeyedSample(min(_PIXELS_KEPT, _VALUES_KEPT // width))
        keys = rng.random(len(picked[0])) * share  # as if every pixel had a key, and these were the lowest
        self._sample.add_keyed(torch.from_numpy(keys), torch.tensor(units)[picked[0].cpu()], *columns)

    def merge(self, other: "PixelSample") -> None:
        if self._sample and other._sample:
            self._sample.merge(other._sample)
        self._sample = self._sample or other._sample

    def columns(self) -> list[np.ndarray]:
        """In an order that does not depend on which process saw which image."""
        if not self._sample:
            raise DubitoError("No labelled pixel is left at the model's working size; give denser labels, or --size.")
        order = self._sample.keys().argsort(stable=True)
        columns = (each[order] for each in self._sample.columns())
        return [(each.double() if each.is_floating_point() else each).numpy() for each in columns]


def _picked(labelled: Tensor, rng: np.random.Generator) -> tuple[tuple[Tensor, Tensor], float]:
    """Image and flat pixel indices of some of the (B, *) ``labelled``, and the share of those that they are."""
    places = np.flatnonzero(labelled.cpu().numpy())
    chosen = rng.choice(places, min(len(places), _PIXELS_AN_IMAGE * len(labelled)), replace=False)
    images, pixels = (torch.from_numpy(each).to(labelled.device) for each in divmod(chosen, labelled[0].numel()))
    return (images, pixels), len(chosen) / max(len(places), 1)
