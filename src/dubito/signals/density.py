"""How far a feature vector lies from those of the training images."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.maps import lengths
from dubito.core.records import record

_CENTRES = 64
_ROWS_A_CENTRE = 50
_ROUNDS = 8
_FARTHEST = 4  # times the residual that nine rows in ten stay within


@record("density")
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
    def fitted(cls, rows: Tensor, rng: np.random.Generator, share: float = 1.0) -> "Density":
        """``rows`` may be a ``share`` of a set, as in cross-validation. Distances then keep the whole's scale."""
        rows = _directions(rows)
        (count, width), whole = rows.shape, len(rows) / share
        centres = rows[rng.choice(count, min(_CENTRES, math.ceil(whole / _ROWS_A_CENTRE), count), replace=False)]
        for _ in range(_ROUNDS):
            nearest = F.linear(rows, -2 * centres, centres.square().sum(1)).argmin(1)
            # A centre counts as one of its own rows, so that one with no others stays where it is.
            pulls = torch.zeros_like(centres).index_add_(0, nearest, _bounded(rows - centres[nearest]))
            centres = centres + pulls / (nearest.bincount(minlength=len(centres))[:, None] + 1)
        residuals = _bounded(rows - centres[nearest])
        variances, axes = torch.linalg.eigh((residuals.T @ residuals).double() / count)
        # With few rows for each dimension, the smallest variances are mostly chance.
        floor = variances.mean() * max(1e-3, width / whole) + 1e-8
        whitening = (axes / (variances.clamp(min=0) + floor).sqrt()).float()
        return cls(whitening, centres @ whitening)


def _directions(rows: Tensor) -> Tensor:
    """A few features, as from a tiny model, have too little direction to go by."""
    return rows / lengths(rows, -1) if rows.shape[-1] >= 8 else rows


def _bounded(residuals: Tensor) -> Tensor:
    """With the few far outliers shortened, which would otherwise drag a centre and make up the covariance."""
    norms = residuals.norm(dim=1, keepdim=True)
    longest = _FARTHEST * norms.quantile(0.9, interpolation="lower")
    return residuals * (longest / norms.clamp(min=longest)) if longest > 0 else residuals


def narrowed(rows: Tensor, width: int) -> Tensor:
    """At most ``width`` values a row, by a fixed random projection, which nearly keeps distances."""
    return rows if rows.shape[-1] <= width else rows @ _projection(rows.shape[-1], width, rows.device)


@lru_cache(maxsize=8)
def _projection(source: int, width: int, device: torch.device) -> Tensor:
    # The legacy generator is the one whose stream NumPy promises never to change, and saved densities rely on it.
    return (
        torch.from_numpy(np.random.RandomState(0).standard_normal((source, width)) / math.sqrt(width))
        .float()
        .to(device)
    )
