"""The observer sees flat pictures, so a volume becomes a few evenly spaced slices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_SPACING, _MOST = 4, 32


@dataclass(frozen=True)
class Slicing:
    """For inputs of (*) ``size``. It cuts across the shortest axis, and leaves flat images as they are."""

    size: Sequence[int]

    @property
    def count(self) -> int:
        """The pictures that one input makes."""
        return min(math.ceil(min(self.size) / _SPACING), _MOST) if len(self.size) == 3 else 1

    @property
    def picture_size(self) -> list[int]:
        return [side for axis, side in enumerate(self.size) if len(self.size) == 2 or axis != self._axis]

    def volume_size(self, picture_size: Sequence[int]) -> list[int]:
        """That of the maps which ``joined`` makes from pictures of that size."""
        return [*picture_size[: self._axis], *[self.count] * (len(self.size) - 2), *picture_size[self._axis :]]

    def cut(self, maps: Tensor) -> Tensor:
        """(B x count, K, h, w) from (B, K, *) maps over the input, at any scale."""
        if maps.ndim != 5:
            return maps
        places = [(2 * index + 1) * maps.shape[2 + self._axis] // (2 * self.count) for index in range(self.count)]
        return maps.movedim(2 + self._axis, 1).index_select(1, torch.tensor(places, device=maps.device)).flatten(0, 1)

    def joined(self, maps: Tensor) -> Tensor:
        return maps.unflatten(0, (-1, self.count)).movedim(1, 2 + self._axis) if len(self.size) == 3 else maps

    @property
    def _axis(self) -> int:
        return list(self.size).index(min(self.size))
