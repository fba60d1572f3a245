"""The table of counts and sums that every metric keeps its state in."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.float64 import near_float64
from dubito.core.labels import IGNORE

Floats = NDArray[np.float64]


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """A quotient in which 0/0 is NaN without a warning."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.divide(numerator, denominator, dtype=np.float64)


def image_sums(values: Tensor) -> Floats:
    """(B, *) to (B,), summed in float64."""
    return near_float64(values).unsqueeze(-1).flatten(1).sum(dim=1, dtype=torch.float64).cpu().numpy()


class Tally:
    """For each cell of a table, how many pixels fell in it and the sums of their weights.

    The state is float64, so counts are exact up to 9e15. It follows its input to any device that has float64.
    """

    def __init__(self, num_rows: int, num_columns: int, num_weights: int = 0) -> None:
        # Ignored pixels fall in a spare first row, which costs less than filtering them out.
        self._state = torch.zeros(1 + num_weights, num_rows - IGNORE, num_columns, dtype=torch.float64)

    @torch.inference_mode()
    def add(self, rows: Tensor, columns: Tensor, *weights: Tensor) -> None:
        """All of one shape. `rows` and `columns` are in range, or the row is IGNORE."""
        num_columns = self._state.shape[2]
        cells = torch.add(columns.int(), rows.int(), alpha=num_columns).sub_(IGNORE * num_columns).flatten()
        cells = near_float64(cells)
        self._state = self._state.to(cells.device)
        counts, *sums = self._state.flatten(1)
        if len(counts) <= len(cells):  # `bincount` is the faster, but builds a whole table each time
            counts += torch.bincount(cells, minlength=len(counts))
        else:
            sums, weights = [counts, *sums], (torch.ones_like(cells, dtype=torch.float64), *weights)
        if weights:
            cells = cells.long()
        for total, weight in zip(sums, weights, strict=True):
            total.scatter_add_(0, cells, near_float64(weight).flatten().double())

    @torch.inference_mode()
    def merge(self, other: "Tally") -> None:
        if self._state.shape != other._state.shape:
            raise DubitoError("cannot merge metrics with different numbers of classes or bins")
        self._state += other._state.to(self._state.device)

    def read(self) -> Floats:
        """A copy, (1 + weights, rows, columns): the counts, then each weight's sums."""
        return self._state[:, -IGNORE:].cpu().numpy().copy()
