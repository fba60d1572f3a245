"""Conformal risk control (Angelopoulos et al.), of which split conformal prediction is the one-pixel case.

The loss of a unit is the share of its pixels whose truth is left out. A unit is an image, or a whole clip:
pixels and neighbouring frames are not exchangeable, and no guarantee holds over them.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import DubitoError

_BINS, _LOWEST, _HIGHEST = 8192, -20.0, 20.0
_UNMERGED = 64

_Histogram = tuple[np.ndarray, np.ndarray]
"""The cells that hold anything, in order, and their weights. A classifier may have thousands of rows."""


def check_coverage(coverage: float | None) -> None:
    if coverage is not None and not 0 < coverage < 1:
        raise DubitoError(f"coverage is {coverage}; give a share between 0 and 1, such as 0.9.")


def check_units(coverage: float, units: int) -> None:
    if units < units_needed(coverage):
        raise DubitoError(
            f"A coverage of {coverage:g} needs at least {units_needed(coverage)} independent images or clips, and "
            f"there are {units}; give more, or ask for less."
        )


def units_needed(coverage: float) -> int:
    return math.ceil(round(coverage / (1 - coverage), 9))


class Misses:
    """Scores of the truth, higher where it is harder to cover, in histograms that give each unit a weight of 1.

    Each of ``rows`` is a guarantee of its own. Bins round up, so they can only add coverage.
    """

    def __init__(self, rows: int = 1) -> None:
        self._rows = rows
        self._units: list[_Histogram] = []
        self._clips: dict[object, _Histogram] = {}

    def add(self, scores: Tensor, rows: Tensor, clips: Sequence[object] | None) -> None:
        """``scores`` are (B, *) on a log scale; ``rows`` says where each counts, or is negative."""
        bins = ((scores - _LOWEST) * (_BINS - 1) / (_HIGHEST - _LOWEST)).ceil_().clamp_(0, _BINS).long()
        cells = (rows * (_BINS + 1) + bins).reshape(len(bins), -1).cpu().numpy()
        for image, clip in zip(cells, clips or [None] * len(cells), strict=True):
            found = np.unique(image[image >= 0], return_counts=True)
            if clip is None:
                self._units.append(_as_unit(*found))
            else:
                self._clips[clip] = _merged([self._clips[clip], found]) if clip in self._clips else found
        if len(self._units) > _UNMERGED:
            self._units = [_merged(self._units)]

    def units(self) -> list[int]:
        cells, weights = self._histogram()
        return np.bincount(cells // (_BINS + 1), weights, self._rows).round().astype(int).tolist()

    def limits(self, coverage: float) -> list[float | None]:
        """For each row, the least score limit with (losses + 1) / (units + 1) <= 1 - coverage, if there is one."""
        cells, weights = self._histogram()
        edges = [*np.linspace(_LOWEST, _HIGHEST, _BINS).tolist(), torch.finfo(torch.float32).max]
        starts, limits = np.searchsorted(cells, np.arange(1, self._rows) * (_BINS + 1)), []
        for bins, own in zip(np.split(cells % (_BINS + 1), starts), np.split(weights, starts), strict=True):
            within = own.sum() - own.cumsum() + 1 <= (1 - coverage) * (own.sum() + 1) + 1e-9
            limits.append(edges[bins[within.argmax()]] if within.any() else None)
        return limits

    def _histogram(self) -> _Histogram:
        empty = np.zeros(0, int), np.zeros(0)
        return _merged([empty, *self._units, *(_as_unit(*found) for found in self._clips.values())])


def _as_unit(cells: np.ndarray, counts: np.ndarray) -> _Histogram:
    rows = cells // (_BINS + 1)
    return cells, counts / np.bincount(rows, counts)[rows]


def _merged(parts: Sequence[_Histogram]) -> _Histogram:
    cells, counts = map(np.concatenate, zip(*parts, strict=True))
    distinct, places = np.unique(cells, return_inverse=True)
    return distinct, np.bincount(places, counts)
