"""Giving a model its input in training as prediction gives it: padded to a size that it takes, or mirrored."""

from collections.abc import Callable

import torch
from torch import Tensor

from dubito.core.maps import cropped, resized, result_size, unpadded_size
from dubito.engines.margins import Margins
from dubito.predictor.predictor import Predictor


class Framing:
    """For a model that gives maps. ``predictor`` finds out what each size of input needs."""

    def __init__(self, predictor: Predictor) -> None:
        self._plain = predictor.plain()
        self._found: dict[torch.Size, tuple[bool, Margins | None]] = {}

    def margins(self, images: Tensor) -> Margins | None:
        return self._needs(images)[1]

    def __call__(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The model's input, and a function that aligns its (B, K, *) output maps with ``images``."""
        is_padded, margins = self._needs(images)
        padded = self._plain.padded(images) if is_padded else images

        def laid_over(maps: Tensor) -> Tensor:
            maps = margins.over(maps, padded.shape[2:]) if margins else maps
            if not is_padded:
                return maps
            maps = resized(maps, result_size(maps.shape[2:], padded.shape[2:]))
            return cropped(maps, unpadded_size(maps.shape[2:], padded.shape[2:], images.shape[2:]))

        return margins.mirrored(padded) if margins else padded, laid_over

    def _needs(self, images: Tensor) -> tuple[bool, Margins | None]:
        if (size := images.shape[2:]) not in self._found:
            self._found[size], one = (False, None), images[:1]
            if not self._plain.tiles_for(one) and self._plain(one).map_size:
                padded = self._plain.padded(one)
                self._found[size] = padded.shape != one.shape, self._plain.forward_for(padded).margins
        return self._found[size]
