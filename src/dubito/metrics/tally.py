"""How metrics keep their state: in tables of counts and sums, which can be merged."""

from copy import deepcopy
from typing import Any, ClassVar, Self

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


class Mergeable:
    """Running figures, to which those of another part of the data can be added. A resumed run may load any subclass."""

    settings: ClassVar[tuple[str, ...]] = ()
    """The attributes that must be equal on both sides. All others are merged, joined or summed."""

    def merge(self, other: Self) -> Self:
        """Add what ``other`` has seen, leaving it as it is."""
        for name in self.settings:
            if (ours := getattr(self, name)) != (theirs := getattr(other, name)):
                raise DubitoError(f"cannot merge metrics of {ours} and {theirs} {name.removeprefix('num_')}")
        vars(self).update(_merged(vars(self), {k: v for k, v in vars(other).items() if k not in self.settings}))
        return self


def _merged(ours: Any, theirs: Any) -> Any:
    if ours is None or theirs is None:
        return ours if theirs is None else deepcopy(theirs)
    if isinstance(ours, dict):
        return ours | {name: _merged(ours.get(name), each) for name, each in theirs.items()}
    if hasattr(ours, "merge"):
        ours.merge(theirs)
        return ours
    return ours + theirs


class Tally(Mergeable):
    """For each cell of a table, how many pixels fell in it and the sums of their weights.

    The state is float64, so counts are exact up to 9e15. It follows its input to any device that has float64.
    """

    def __init__(self, num_rows: int, num_columns: int, num_weights: int = 0) -> None:
        # Ignored pixels fall in a spare first row, which costs less than filtering them out.
        self._state = torch.zeros(1 + num_weights, num_rows - IGNORE, num_columns, dtype=torch.float64)

    @torch.inference_mode()
    def add(self, rows: Tensor, columns: Tensor, *weights: Tensor) -> None:
        """Add tensors of one shape. `rows` and `columns` are in range, or the row is IGNORE."""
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
    def merge(self, other: Self) -> Self:
        self._state += other._state.to(self._state.device)
        return self

    def read(self) -> Floats:
        """A copy, (1 + weights, rows, columns): the counts, then each weight's sums."""
        return self._state[:, -IGNORE:].cpu().numpy().copy()
