"""Telling held-out images from those that a model was trained on, by their content."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from dubito.core.batches import Batch, batches_of

NO_PROMISE = " on images that the model may have trained on, so with no coverage and no risk"
_STRAY_COPIES = 0.05  # real data sets have a few images in both splits
# A loader that augments never gives the same pixels twice, so it is known by what it gave to ``fit``.
_GIVEN: WeakKeyDictionary[DataLoader, np.ndarray] = WeakKeyDictionary()


def fingerprints(images: Tensor) -> np.ndarray:
    """(B,) int64, the same for an image in any batch and on any device."""
    rows = images.detach().cpu().float().contiguous().numpy().reshape(len(images), -1)
    return np.frombuffer(b"".join(hashlib.sha256(row.data).digest()[:8] for row in rows), np.int64)


def count_known(images: Tensor, *records: Tensor | None) -> list[int]:
    """How many of ``images`` are in each record of sorted fingerprints."""
    found = fingerprints(images) if any(each is not None for each in records) else np.zeros(0, np.int64)
    known = (np.zeros(0, np.int64) if each is None else each.cpu().numpy() for each in records)
    return [int((each.searchsorted(found, "right") > each.searchsorted(found)).sum()) for each in known]


def mostly_known(images: Tensor | None, record: Tensor) -> bool:
    """Whether over half of these fingerprints are in ``record``, or the other way round."""
    return images is not None and 2 * int(torch.isin(images.cpu(), record).sum()) > min(len(images), len(record))


def joined(records: Iterable[Tensor | None]) -> Tensor | None:
    """One sorted record. An image is there as often as in the first record that has it."""
    found = None
    for record in (each.cpu() for each in records if each is not None):
        found = record if found is None else torch.cat([found, record[~torch.isin(record, found)]])
    return None if found is None else found.sort().values


def is_training_set(shared: float, count: int, trained: int) -> bool:
    """Whether a set of ``count`` images has so many of the ``trained`` ones that the rest are in doubt too."""
    return shared > _STRAY_COPIES * count or shared > trained / 2


class RecordedBatches:
    """A loader's batches, with a record of the images that were read."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader, self._is_whole = loader, False
        self._passes: list[list[np.ndarray]] = []

    def __iter__(self) -> Iterator[Batch]:
        self._passes.append(found := [])
        for batch in batches_of(self._loader):
            if not self._is_whole:
                found.append(fingerprints(batch.images)[~is_blank(batch.images)])
            yield batch
        self._is_whole = True

    def record(self, earlier: Tensor | None) -> Tensor:
        """The fingerprints so far, with those ``earlier``. An image that came twice in one pass is there twice."""
        found = np.concatenate(max(self._passes, key=len))
        if isinstance(self._loader, DataLoader):
            _GIVEN[self._loader] = found
        record = joined([torch.from_numpy(found), earlier])
        assert record is not None
        return record


@dataclass(frozen=True)
class Screened:
    """A loader that is meant to be held out. Going through it gives its batches, less any stray training images.

    Attributes:
        shared: How many of its ``count`` images are known to be training images.
        clips: The number of its clips, and ``loose`` that of its images that are in none.
    """

    loader: Iterable[Any]
    is_held_out: bool
    count: int
    shared: int
    clips: int
    loose: int
    strays: np.ndarray

    def overlap(self) -> str:
        return f"{self.shared:,} of the {self.count:,} images in val were given to fit as training images"

    def __iter__(self) -> Iterator[Batch]:
        for batch in batches_of(self.loader):
            is_stray = np.isin(fingerprints(batch.images), self.strays) if len(self.strays) else np.zeros(1, bool)
            if not is_stray.all():
                yield batch.subset(torch.from_numpy(~is_stray)) if is_stray.any() else batch


def screened(loader: Iterable[Any], trained_on: Tensor) -> Screened:
    """It reads ``loader`` once."""
    parts, clips, loose, is_table = [], set(), 0, False
    for batch in batches_of(loader):
        parts.append(fingerprints(batch.images))
        named = [clip for clip in batch.clips or () if clip is not None]
        clips.update(named)
        loose, is_table = loose + len(batch.images) - len(named), batch.images.ndim <= 2
    found, (known, times) = np.concatenate(parts), np.unique(trained_on.cpu().numpy(), return_counts=True)
    copies = found[np.isin(found, known)]
    if isinstance(loader, DataLoader) and loader in _GIVEN and np.isin(_GIVEN[loader], known).any():
        copies = found
    # Rows of a table recur by chance, as often in new data as they do within the training set (Good, 1953).
    chance = times[times > 1].sum() / max(times.sum(), 1) if is_table else 0
    beyond_chance = len(copies) - chance * len(found) - 3 * math.sqrt(2 * chance * (1 - chance) * len(found))
    is_held_out = not is_training_set(beyond_chance, len(found), int(times.sum()))
    strays = copies if is_held_out and not chance else copies[:0]
    return Screened(loader, is_held_out, len(found), len(copies), len(clips), loose, strays)


def is_blank(images: Tensor) -> np.ndarray:
    """Empty slices and black frames are in every split of a data set, and tell nothing."""
    if images.ndim < 4:
        return np.zeros(len(images), bool)
    planes = images.detach().flatten(2)
    return (planes == planes[:, :, :1]).flatten(1).all(1).cpu().numpy()
