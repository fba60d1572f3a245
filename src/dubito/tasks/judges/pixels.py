"""A sample of the labelled pixels, with what our predictor and the plain model say of each."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.reservoir import Reservoir, at_pixels
from dubito.core.seeds import generator
from dubito.metrics.tally import Mergeable

_PIXELS_AN_IMAGE, _PIXELS_KEPT, _VALUES_KEPT = 8192, 200_000, 4_000_000

Pick = Callable[[Tensor], Tensor]
"""From (N, C, *) maps to their (pixels, C) values at the sampled pixels."""


class PixelSample(Mergeable):
    """Every labelled pixel of a data set is as likely to be in it as any other."""

    def __init__(self) -> None:
        self._kept = Reservoir(_VALUES_KEPT)

    def add(self, labelled: Tensor, units: Sequence[int], seed: int, read: Callable[[Pick], Sequence[Tensor]]) -> None:
        """Sample the (N, *) ``labelled`` pixels, and keep the columns that ``read`` gives for them.

        Each image has one of ``units``, and may have several maps in a row.
        """
        rng, places = generator(seed, 1), np.flatnonzero(labelled.cpu().numpy())
        if not len(places):
            return
        chosen = rng.choice(places, min(len(places), _PIXELS_AN_IMAGE * len(units)), replace=False)
        maps, pixels = (torch.from_numpy(each).to(labelled.device) for each in divmod(chosen, labelled[0].numel()))
        columns = read(lambda values: at_pixels(values, (maps, pixels)))
        size = max(_VALUES_KEPT // _PIXELS_KEPT, sum(each.shape[1:].numel() for each in columns))
        # These are distributed as the lowest keys would be if every pixel had one.
        keys = rng.random(len(chosen)) * (len(chosen) / len(places))
        self._kept.add(torch.tensor(units)[maps.cpu() * len(units) // len(labelled)], *columns, keys=keys, sizes=size)

    def columns(self) -> list[np.ndarray]:
        """The units and then the columns, in an order that does not depend on which process saw which image."""
        if not self._kept:
            raise DubitoError("No labelled pixel is left at the model's working size; give denser labels, or --size.")
        return [
            (each.double() if each.is_floating_point() else each).numpy() for each in self._kept.columns(by_key=True)
        ]
