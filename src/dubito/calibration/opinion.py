"""Training a classifier of cells on any map of features, which then gives a second opinion on a segmenter."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.network import Schedule, SmallNetwork, fit_network
from dubito.core.labels import IGNORE
from dubito.core.reservoir import Reservoir, at_pixels, pick_pixels
from dubito.core.seeds import generator

SCHEDULE = Schedule(hidden=128, steps=1500, batch_size=1024, learning_rate=5e-3)
_CELLS_AN_IMAGE, _CELLS_KEPT, _DROPOUT = 512, 80_000, 0.5


class ProbeSamples:
    """Cells to learn from, in fixed memory."""

    def __init__(self) -> None:
        self._classes, self._rng = 0, generator(0)
        self._reservoir = Reservoir(_CELLS_KEPT, self._rng)

    def add(self, features: Tensor, labels: Tensor, classes: int) -> None:
        """(B, D, *) features, and (B, *) ids on the same grid."""
        self._classes, picked = classes, pick_pixels(labels != IGNORE, _CELLS_AN_IMAGE, self._rng)
        self._reservoir.add(at_pixels(features, picked), at_pixels(labels[:, None], picked)[:, 0])

    def fit(self) -> SmallNetwork | None:
        if not self._reservoir:
            return None
        rows, labels = self._reservoir.columns()

        def loss(network: SmallNetwork, batch: Tensor, picks: np.ndarray) -> Tensor:
            kept = torch.from_numpy(self._rng.random(batch.shape, np.float32)) > _DROPOUT
            return F.cross_entropy(network(batch * kept / (1 - _DROPOUT)), labels[picks])

        return fit_network(rows, self._classes, loss, SCHEDULE, self._rng)
