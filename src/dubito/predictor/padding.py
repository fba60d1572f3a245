"""Inputs whose size a network cannot take are padded, and the maps cropped back."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

from dubito.core.errors import ModelError

Result = TypeVar("Result")

# The strides of convolutional networks, then that of patch-14 transformers.
_MULTIPLES = (32, 64, 128, 28)


class Padder:
    """Finds, once for each input size, the least padding that the model needs."""

    def __init__(self) -> None:
        self._multiples: dict[tuple[int, ...], int] = {}

    def run(self, images: Tensor, compute: Callable[[Tensor], tuple[Result, Sequence[int] | None]]) -> Result:
        """``compute`` also gives the size of the model's own map, or None where its output is no map."""
        size = tuple(images.shape[2:])
        if size in self._multiples:
            return compute(_padded(images, self._multiples[size]))[0]
        try:
            result, map_size = compute(images)
        except ModelError:
            if (padded := self._first_that_fits(images, compute, _MULTIPLES)) is None:
                raise
            return padded
        self._multiples[size] = 1
        if map_size and _lost_edge(map_size, size):
            return self._first_that_fits(images, compute, _MULTIPLES[:1]) or result
        return result

    def padded(self, images: Tensor) -> Tensor:
        """As ``run`` pads them, once it has met their size."""
        return _padded(images, self._multiples[tuple(images.shape[2:])])

    def _first_that_fits(
        self,
        images: Tensor,
        compute: Callable[[Tensor], tuple[Result, Sequence[int] | None]],
        multiples: Sequence[int],
    ) -> Result | None:
        for multiple in multiples if images.ndim in (4, 5) and images.is_floating_point() else ():
            padded = _padded(images, multiple)
            if padded is images:
                continue
            try:
                result, map_size = compute(padded)
            except ModelError:
                continue
            if map_size and not _lost_edge(map_size, padded.shape[2:]):
                self._multiples[tuple(images.shape[2:])] = multiple
                return result
        return None


def _padded(images: Tensor, multiple: int) -> Tensor:
    padding = [amount for length in reversed(images.shape[2:]) for amount in (0, -length % multiple)]
    return F.pad(images, padding, mode="replicate") if any(padding) else images


def _lost_edge(map_size: Sequence[int], size: Sequence[int]) -> bool:
    """A map nearly the input's size was rounded by the strides; stretching it back would shift it."""
    return tuple(map_size) != tuple(size) and all(
        0.8 < new / old < 1.2 for new, old in zip(map_size, size, strict=True)
    )
