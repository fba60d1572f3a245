"""A second opinion on each pixel's class, from the encoder's coarse features alone.

A decoder can be sure of a region that the encoder reads as something else. Those are the confident errors that
the softmax cannot show, so ``risk`` learns from this.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.density import narrowed
from dubito.calibration.network import Schedule, SmallNetwork, fit_network
from dubito.calibration.risk import CELL
from dubito.core.labels import IGNORE
from dubito.core.maps import cropped, has_aspect, lengths, resized
from dubito.core.records import record
from dubito.core.reservoir import Reservoir, at_pixels, pick_pixels
from dubito.core.seeds import generator
from dubito.engines.hooks import FeatureCapture, FeatureHook

SCHEDULE = Schedule(hidden=128, steps=1500, batch_size=1024, learning_rate=5e-3)
_WIDEST, _CELLS_AN_IMAGE, _CELLS_KEPT, _DROPOUT = 192, 512, 80_000, 0.5


@record("second_opinion")
@dataclass(frozen=True)
class FeatureProbe:
    """``taps`` are the head's input, then the encoder's maps."""

    taps: Sequence[FeatureHook]
    network: SmallNetwork

    def clues(self, capture: FeatureCapture, size: Sequence[int]) -> Tensor | None:
        """(B, C + 1, *) on the risk's cells for an input of unpadded ``size``: probabilities, then feature strength."""
        if not capture.features.keys() >= set(self.taps):
            return None
        logits = self.network(_encoded(capture, self.taps).movedim(1, -1)).movedim(-1, 1).contiguous()
        strength = lengths(capture.features[self.taps[0]], 1).add_(1e-5).log_()
        cells = [math.ceil(length / CELL) for length in capture.input_size]
        clues = torch.cat([resized(logits, cells).softmax(1), resized(strength, cells)], 1)
        return cropped(clues, [math.ceil(length / CELL) for length in size])


class OpinionSamples:
    """Cells to learn from, in fixed memory."""

    def __init__(self, taps: Sequence[FeatureHook]) -> None:
        self._taps, self._classes, self._rng = taps, 0, generator(0)
        self._reservoir = Reservoir(_CELLS_KEPT, self._rng)

    def add(self, capture: FeatureCapture, labels: Tensor, classes: int) -> None:
        """``labels`` are (B, *) at the unpadded size. A model with no encoder maps adds nothing."""
        maps = [capture.features.get(tap) for tap in self._taps]
        if len(maps) < 2 or not all(
            m is not None and m.ndim == labels.ndim + 1 and has_aspect(m.shape[2:], capture.input_size) for m in maps
        ):
            return
        self._classes, encoded = classes, _encoded(capture, self._taps)
        margins = [full - own for full, own in zip(capture.input_size, labels.shape[1:], strict=True)]
        padded = F.pad(labels, [amount for margin in reversed(margins) for amount in (0, margin)], value=IGNORE)
        on_grid = F.interpolate(padded[:, None].float(), encoded.shape[2:], mode="nearest-exact").long()
        picked = pick_pixels(on_grid != IGNORE, _CELLS_AN_IMAGE, self._rng)
        self._reservoir.add(at_pixels(encoded, picked), at_pixels(on_grid, picked)[:, 0])

    def fit(self) -> FeatureProbe | None:
        if not self._reservoir:
            return None
        rows, labels = self._reservoir.columns()

        def loss(network: SmallNetwork, batch: Tensor, picks: np.ndarray) -> Tensor:
            kept = torch.from_numpy(self._rng.random(batch.shape, np.float32)) > _DROPOUT
            return F.cross_entropy(network(batch * kept / (1 - _DROPOUT)), labels[picks])

        return FeatureProbe(self._taps, fit_network(rows, self._classes, loss, SCHEDULE, self._rng))


def _encoded(capture: FeatureCapture, taps: Sequence[FeatureHook]) -> Tensor:
    """(B, D, *) directions of the encoder's maps, side by side on the finest of their grids."""
    maps = [narrowed(capture.features[tap].movedim(1, -1), _WIDEST).movedim(-1, 1) for tap in taps[1:]]
    grid = max(each.shape[2:] for each in maps)
    return torch.cat([resized(each * (math.sqrt(each.shape[1]) / lengths(each, 1)), grid) for each in maps], 1)
