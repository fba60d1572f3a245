"""Which image some features are from, told by its content and not by its place in a loader."""

from collections import Counter
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.seen import fingerprints
from dubito.core.batches import Batch
from dubito.signals.density import narrowed

_THUMBNAIL_SIDE, _THUMBNAIL_VALUES = 8, 64
_GOLDEN = 0x9E3779B97F4A7C15  # its multiples spread evenly over 64 bits


@dataclass(frozen=True)
class Origin:
    """One image. Its ``key`` is as good as random, but comes from its content, as does the ``thumbnail``."""

    key: int
    clip: object
    thumbnail: Tensor


class Origins:
    """Copies of an image get keys of their own, so that they count as often as they come."""

    def __init__(self) -> None:
        self._met: Counter[int] = Counter()

    def of(self, batch: Batch) -> list[Origin]:
        keys = []
        for fingerprint in fingerprints(batch.images).tolist():
            keys.append((fingerprint + _GOLDEN * self._met[fingerprint]) % 2**64)
            self._met[fingerprint] += 1
        clips = batch.clips or [None] * len(keys)
        return [Origin(*each) for each in zip(keys, clips, _thumbnails(batch.images), strict=True)]


def _thumbnails(images: Tensor) -> Tensor:
    """(B, D). Rows of a table have none: they lie close together without being copies."""
    if images.ndim not in (4, 5):
        return torch.zeros(len(images), 1)
    small = F.interpolate(images.detach().cpu().float(), _THUMBNAIL_SIDE, mode="area")
    return narrowed(small.flatten(1), _THUMBNAIL_VALUES)
