"""Conformal risk control (Angelopoulos et al.), of which split conformal prediction is the one-pixel case.

The loss of a unit is the share of its pixels whose truth is left out. A unit is an image, or a whole clip:
pixels and neighbouring frames are not exchangeable, and no guarantee holds over them.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_BINS, _LOWEST, _HIGHEST = 8192, -20.0, 20.0


def units_needed(coverage: float) -> int:
    return math.ceil(round(coverage / (1 - coverage), 9))


class Misses:
    """Scores of the truth, higher where it is harder to cover, in histograms that give each unit a weight of 1.

    Each of ``rows`` is a guarantee of its own. Bins round up, so they can only add coverage.
    """

    def __init__(self, rows: int = 1) -> None:
        self._weights = np.zeros((rows, _BINS + 1))
        self._clips: dict[object, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, scores: Tensor, rows: Tensor, clips: Sequence[object] | None) -> None:
        """``scores`` are (B, *) on a log scale; ``rows`` says where each counts, or is negative."""
        bins = ((scores - _LOWEST) * (_BINS - 1) / (_HIGHEST - _LOWEST)).ceil_().clamp_(0, _BINS).long()
        cells = (rows * (_BINS + 1) + bins).reshape(len(bins), -1).cpu().numpy()
        for image, clip in zip(cells, clips or [None] * len(cells), strict=True):
            found = np.unique(image[image >= 0], return_counts=True)
            if clip is None:
                _add_unit(self._weights, *found)
            else:
                self._clips[clip] = _merged([self._clips[clip], found]) if clip in self._clips else found

    def units(self) -> list[int]:
        return self._all_weights().sum(1).round().astype(int).tolist()

    def limits(self, coverage: float) -> list[float | None]:
        """For each row, the least score limit with (losses + 1) / (units + 1) <= 1 - coverage, if there is one."""
        weights = self._all_weights()
        units = weights.sum(1, keepdims=True)
        within = units - weights.cumsum(1) + 1 <= (1 - coverage) * (units + 1) + 1e-9
        edges = [*np.linspace(_LOWEST, _HIGHEST, _BINS).tolist(), torch.finfo(torch.float32).max]
        return [edges[row.argmax()] if row.any() else None for row in within]

    def _all_weights(self) -> np.ndarray:
        weights = self._weights.copy()
        for found in self._clips.values():
            _add_unit(weights, *found)
        return weights


def _add_unit(weights: np.ndarray, cells: np.ndarray, counts: np.ndarray) -> None:
    rows = cells // (_BINS + 1)
    weights.flat[cells] += counts / np.bincount(rows, counts)[rows]


def _merged(parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    cells, counts = map(np.concatenate, zip(*parts, strict=True))
    distinct, places = np.unique(cells, return_inverse=True)
    return distinct, np.bincount(places, counts)
