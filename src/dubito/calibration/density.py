"""How far a feature vector lies from those of the training images."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.maps import lengths

_CENTRES = 64
_ROWS_A_CENTRE = 50
_ROUNDS = 8


@dataclass(frozen=True)
class Density:
    """Gaussians that share one covariance, over directions. A distance is Mahalanobis, squared, to the nearest.

    Length is left out because unfamiliar input often gives weak features, which lie near every mean.
    """

    whitening: Tensor  # (D, D)
    centres: Tensor  # (K, D), whitened

    def distances(self, rows: Tensor) -> Tensor:
        """(...) for (..., D) features."""
        whitened, centres = _directions(rows) @ self.whitening.to(rows.device), self.centres.to(rows.device)
        nearest = F.linear(whitened, -2 * centres, centres.square().sum(1)).amin(-1)
        return nearest.add_(whitened.square_().sum(-1)).clamp_(min=0)

    @classmethod
    def fitted(cls, rows: Tensor, rng: np.random.Generator) -> "Density":
        rows = _directions(rows)
        count, width = rows.shape
        centres = rows[rng.choice(count, min(_CENTRES, math.ceil(count / _ROWS_A_CENTRE)), replace=False)]
        for _ in range(_ROUNDS):
            nearest = F.linear(rows, -2 * centres, centres.square().sum(1)).argmin(1)
            # A centre counts as one of its own rows, so that one with no others stays where it is.
            centres = centres.index_add(0, nearest, rows) / (nearest.bincount(minlength=len(centres))[:, None] + 1)
        residuals = rows - centres[nearest]
        variances, axes = torch.linalg.eigh((residuals.T @ residuals).double() / count)
        # With few rows for each dimension, the smallest variances are mostly chance.
        floor = variances.mean() * max(1e-3, width / count) + 1e-8
        whitening = (axes / (variances.clamp(min=0) + floor).sqrt()).float()
        return cls(whitening, centres @ whitening)


def _directions(rows: Tensor) -> Tensor:
    """A few features, as from a tiny model, have too little direction to go by."""
    return rows / lengths(rows, -1) if rows.shape[-1] >= 8 else rows
