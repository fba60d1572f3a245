"""A bounded bank of the training images' features, and how far new ones lie from it."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.maps import lengths
from dubito.core.records import record
from dubito.core.seeds import generator

_MOST_VALUES = 2048 * 384  # more centres found unknown objects no better
_ROWS_FITTED, _ROWS_A_CENTRE, _ROUNDS = 40_000, 8, 3


@record("bank")
@dataclass(frozen=True)
class Bank:
    """``centres`` are (K, D) directions from k-means, in float16."""

    centres: Tensor

    def distances(self, rows: Tensor) -> Tensor:
        """(...) cosine distances from (..., D) features to the nearest centre."""
        return 1 - F.linear(directions(rows), self.centres.to(rows.device).float()).amax(-1)

    @classmethod
    def fitted(cls, rows: Tensor) -> "Bank":
        rows = directions(rows[generator(0).permutation(len(rows))[:_ROWS_FITTED]])
        centres = rows[: min(math.ceil(len(rows) / _ROWS_A_CENTRE), _MOST_VALUES // rows.shape[1])]
        for _ in range(_ROUNDS):
            nearest = torch.cat([F.linear(part, centres).argmax(1) for part in rows.split(4096)])
            centres = directions(centres.index_add(0, nearest, rows))
        return cls(centres.half())


def directions(rows: Tensor) -> Tensor:
    return (rows := rows.float()) / lengths(rows, -1)
