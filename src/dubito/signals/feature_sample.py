"""A sample of the training images' features, and its folds. Neither depends on the order of the images."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dubito.core.reservoir import Reservoir
from dubito.core.seeds import generator
from dubito.signals.learning import TileFeatures
from dubito.signals.origins import Origin

FOLDS = 5
_ROWS_A_TILE, _LEAST_ROWS_A_TILE, _ROWS_AN_IMAGE = 128, 16, 512
_ROWS_KEPT, _TILES_KEPT = 60_000, 20_000
_NEIGHBOURS, _NEAR = 8, 0.6


@dataclass(frozen=True)
class Sampled:
    """One tile of one image, with (N, D) ``rows`` for each hook."""

    origin: Origin
    number: int
    rows: Sequence[Tensor]


class RowSample:
    """Some cells of the images with the lowest keys."""

    def __init__(self) -> None:
        self._kept = Reservoir(_ROWS_KEPT)

    def add(self, seen: TileFeatures, cells: Sequence[Tensor]) -> None:
        """``cells`` are (B, cells, D) for each hook."""
        most = max(min(_ROWS_AN_IMAGE // seen.tiles, _ROWS_A_TILE), _LEAST_ROWS_A_TILE)
        for index, origin in enumerate(seen.origins):
            if float(origin.key) < self._kept.cut:
                rows = [_some(each[index], most, origin.key, seen.number) for each in cells]
                size = max(_ROWS_KEPT // _TILES_KEPT, *map(len, rows))
                self._kept.add([Sampled(origin, seen.number, rows)], keys=[float(origin.key)], sizes=size)

    def in_order(self) -> list[Sampled]:
        return sorted(self._kept.columns()[0] if self._kept else [], key=lambda each: (each.origin.key, each.number))


def folds_of(sample: Sequence[Sampled]) -> np.ndarray:
    """The fold of each. A clip, the tiles of an image and near copies stay together, so that none judges its like.

    A group that is too large for one fold is cut along the direction in which its images change most.
    """
    thumbnails = torch.stack([each.origin.thumbnail for each in sample]).double()
    loose = [index for index, each in enumerate(sample) if each.origin.clip is None and each.number == 0]
    runs = dict(zip((sample[index].origin.key for index in loose), _near_copies(thumbnails[loose]), strict=True))
    groups = defaultdict(list)
    for index, each in enumerate(sample):
        origin = each.origin
        groups[("run", runs.get(origin.key)) if origin.clip is None else ("clip", origin.clip)].append(index)
    pieces, largest = [], math.ceil(len(sample) / FOLDS)
    for members in map(np.array, groups.values()):
        if len(members) > largest:
            centred = thumbnails[members] - thumbnails[members].mean(0)
            members = members[(centred @ torch.linalg.eigh(centred.T @ centred)[1][:, -1]).argsort(stable=True)]
        pieces += np.array_split(members, math.ceil(len(members) / largest))
    folds, sizes = np.zeros(len(sample), int), np.zeros(FOLDS)
    for piece in sorted(pieces, key=len, reverse=True):
        folds[piece] = sizes.argmin()
        sizes[sizes.argmin()] += len(piece)
    return folds


def _near_copies(thumbnails: Tensor) -> list[int]:
    """A group for each. Frames lie far nearer to the next than to the eighth nearest; photos of a class do not."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(thumbnails)
    if count <= _NEIGHBOURS:
        return list(range(count))
    nearest = [torch.cdist(part, thumbnails).topk(_NEIGHBOURS + 1, largest=False) for part in thumbnails.split(256)]
    distances, others = (torch.cat(parts).numpy() for parts in zip(*nearest, strict=True))
    reach = _NEAR * distances[:, -1] - 1e-5 * float(thumbnails.abs().max())  # rounding must not link many copies
    own, places = np.nonzero(distances < np.minimum(reach[:, None], reach[others]))
    links = coo_array((np.ones(len(own)), (own, others[own, places])), (count, count))
    return connected_components(links, directed=False)[1].tolist()


def _some(cells: Tensor, most: int, *key: int) -> Tensor:
    picked = cells if len(cells) <= most else cells[generator(*key).permutation(len(cells))[:most]]
    return picked.to("cpu", copy=True)
