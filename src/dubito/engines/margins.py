"""Models whose map covers only the middle of their input, as convolutions without padding leave it.

The input is mirrored until the map covers all of it: the overlap-tile strategy (Ronneberger et al., 2015).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from dubito.core.maps import resized

Size = Sequence[int]

_GRID = 32  # the coarsest stride of most networks: moving by it keeps every pooling window where it was
_STEP = 64


@dataclass(frozen=True)
class Margins:
    """For each spatial axis.

    Attributes:
        widths: The pixels of input on either side that the map leaves out.
        strides: The pixels of input to a cell of the map.
    """

    widths: tuple[int, ...]
    strides: tuple[Fraction, ...]

    def mirrored(self, images: Tensor) -> Tensor:
        for axis, (before, after) in enumerate(self._padding, 2):
            if after:
                places = np.pad(np.arange(images.shape[axis]), (before, after), "reflect")
                images = images.index_select(axis, torch.as_tensor(places, device=images.device))
        return images

    def over(self, maps: Tensor, size: Size) -> Tensor:
        """The part of the model's (B, K, *) maps for a mirrored input that lies over the input of ``size``."""
        zooms = [max(1 / stride, Fraction(1)) for stride in self.strides]
        maps = resized(maps, [int(n * s * z) for n, s, z in zip(maps.shape[2:], self.strides, zooms, strict=True)])
        for axis, (length, width, (before, _), zoom) in enumerate(
            zip(size, self.widths, self._padding, zooms, strict=True), 2
        ):
            start = int((before - width) * zoom)
            maps = maps[*[slice(None)] * axis, start : start + int(length * zoom)]
        return maps

    def features_over(self, features: Tensor, size: Size) -> Tensor:
        """The same for inner maps, to the nearest cell. Their stride is taken to be a power of two."""
        if features.ndim != len(size) + 2:
            return features
        for axis, (length, (before, after)) in enumerate(zip(size, self._padding, strict=True), 2):
            cells, padded = features.shape[axis], before + length + after
            stride = 2 ** math.floor(math.log2(padded / cells))
            kept = min(cells, max(1, round(length / stride)))
            start = round((before - (padded - cells * stride) / 2) / stride)
            features = features.narrow(axis, min(max(start, 0), cells - kept), kept)
        return features

    @property
    def _padding(self) -> list[tuple[int, int]]:
        """There is more at the far side, where a stride may drop the last pixels."""
        sides = (max(math.ceil((width + 1) / _GRID), 0) * _GRID for width in self.widths)
        return [(side, side + _GRID * (stride > 1)) for side, stride in zip(sides, self.strides, strict=True)]


def stride_of(size: Size, map_size: Size) -> list[Fraction] | None:
    """If a whole stride or a whole enlargement explains ``map_size``, give or take a cell."""
    pairs = list(zip(size, map_size, strict=True))
    strides = [Fraction(round(n / m)) if n >= m else Fraction(1, round(m / n)) for n, m in pairs]
    return strides if all(abs(n / s - m) <= 1 for (n, m), s in zip(pairs, strides, strict=True)) else None


def measure_margins(size: Size, map_size: Size, map_size_for: Callable[[Size], Size | None]) -> Margins | None:
    """From how the map grows with the input. ``map_size_for`` runs the model, and gives None where that fails."""
    if tuple(size) == tuple(map_size):
        return None
    # Most maps are a fixed share of any input, which a small one is enough to show.
    small = [_STEP if max(size) > 1.5 * _STEP else 2 * _STEP] * len(size)
    if (found := map_size_for(small)) and _same_share(size, map_size, small, found):
        return None
    strides = _steady_strides(size, map_size, map_size_for)
    if not strides or _spans(size, map_size, strides):
        return None
    whole = [math.ceil(length / _STEP) * _STEP for length in size]
    if (found := map_size_for(whole)) and _spans(whole, found, strides):
        return None  # what was missing was rounded away, and padding brings it back
    return Margins(tuple(int((n - m * s) // 2) for n, m, s in zip(size, map_size, strides, strict=True)), strides)


def _spans(size: Size, map_size: Size, strides: Sequence[Fraction]) -> bool:
    return all(abs(n / s - m) < 2 for n, m, s in zip(size, map_size, strides, strict=True))


def _same_share(size: Size, map_size: Size, other: Size, other_map: Size) -> bool:
    pairs = zip(size, map_size, other, other_map, strict=True)
    return all((n2 % m2 == 0 or m2 % n2 == 0) and abs(n * m2 / n2 - m) <= 1 for n, m, n2, m2 in pairs)


def _steady_strides(
    size: Size, map_size: Size, map_size_for: Callable[[Size], Size | None]
) -> tuple[Fraction, ...] | None:
    """If two steps in size each add the same number of cells, at a whole stride or enlargement."""
    first = map_size_for([length + _STEP for length in size])
    growth = [new - old for new, old in zip(first, map_size, strict=True)] if first else [0]
    if not all(each > 0 and (_STEP % each == 0 or each % _STEP == 0) for each in growth):
        return None
    second = map_size_for([length + 2 * _STEP for length in size])
    is_steady = second and all(new - old == 2 * each for new, old, each in zip(second, map_size, growth, strict=True))
    return tuple(Fraction(_STEP, each) for each in growth) if is_steady else None
