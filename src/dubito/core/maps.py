"""Stacks of maps whose resizing is put off until they are read, one cache-sized tile at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.summary import Region

_TILE_VALUES = {"cpu": 600_000}
_ACCELERATOR_TILE_VALUES = 32_000_000
_CPU_TILE_WIDTH = 128
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


@dataclass(frozen=True)
class Resize:
    """One call of ``F.interpolate``. ``scale`` is set where the call gave factors in place of a size."""

    size: tuple[int, ...]
    mode: str
    align_corners: bool | None = False
    scale: tuple[float, ...] | None = None

    def __call__(self, maps: Tensor) -> Tensor:
        return F.interpolate(
            maps, None if self.scale else self.size, self.scale, self.mode, self.align_corners
        )

    def matrix(self, axis: int, length: int) -> Tensor:
        """The (new, ``length``) weights of a 2-D resize along one axis."""
        along = replace(self, size=(self.size[axis], 1), scale=self.scale and (self.scale[axis], 1.0))
        return along(torch.eye(length)[:, None, :, None])[:, 0, :, 0].T


@dataclass(frozen=True)
class Maps:
    """(S, B, K, *) values, and the resizes that are still to be applied to them."""

    values: Tensor
    resizes: tuple[Resize, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape once resized."""
        return (*self.values.shape[:3], *self.resizes[-1].size) if self.resizes else tuple(self.values.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the tiles: statistics are never kept in less than float32."""
        return torch.promote_types(self.values.dtype, torch.float32)

    def resized(self, size: Sequence[int]) -> "Maps":
        if self.shape[3:] == tuple(size):
            return self
        return Maps(self.values, (*self.resizes, Resize(tuple(size), _LINEAR_MODES[len(size)])))

    def whole(self) -> Tensor:
        """Everything at once: the plain twin of ``tiles``."""
        maps = self.values.to(self.dtype).flatten(0, 1)
        for resize in self.resizes:
            maps = resize(maps)
        return maps.unflatten(0, self.values.shape[:2])

    def tiles(self) -> Iterator[tuple[Region, Tensor]]:
        """Regions that cover (B, K, *), each with a new (S, b, K, *) tensor of its resized values."""
        budget = _TILE_VALUES.get(self.values.device.type, _ACCELERATOR_TILE_VALUES)
        if self.values.ndim == 3:
            return iter([((), self.values.to(self.dtype, copy=True))])
        if self.values.ndim == 5 and self.resizes:
            return self._resized_tiles(budget)
        return _bands(self.whole(), budget)

    def _resized_tiles(self, budget: int) -> Iterator[tuple[Region, Tensor]]:
        # Resizing is linear and separable, so a tile is two small matrix products over all draws and classes.
        draws, batch, channels, height, width = self.values.shape
        tile_width = _CPU_TILE_WIDTH if self.values.is_cpu else self.shape[4]
        tile_height = (
            min(48, max(1, budget // (draws * channels * tile_width))) if self.values.is_cpu else 128
        )
        row_spans = _spans(self.resizes, 0, height, tile_height, self.values.device, self.dtype)
        column_spans = _spans(self.resizes, 1, width, tile_width, self.values.device, self.dtype)
        for image, (columns, source_columns, across) in product(range(batch), column_spans):
            source = self.values[:, image, :, :, source_columns].permute(2, 0, 1, 3)
            strip = (source.contiguous().to(self.dtype) @ across.T).flatten(1)
            for rows, source_rows, down in row_spans:
                tile = (down @ strip[source_rows]).view(len(down), draws, 1, channels, -1)
                yield (slice(image, image + 1), slice(None), rows, columns), tile.permute(1, 2, 3, 0, 4)


def _bands(maps: Tensor, budget: int) -> Iterator[tuple[Region, Tensor]]:
    draws, batch, channels, height, *rest = maps.shape
    band_height = max(1, budget // (draws * channels * math.prod(rest)))
    images = max(1, band_height // height)
    for first, top in product(range(0, batch, images), range(0, height, band_height)):
        region = (slice(first, first + images), slice(None), slice(top, top + band_height))
        yield region, maps[:, *region].clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=32)
def _spans(
    resizes: tuple[Resize, ...], axis: int, length: int, step: int, device: torch.device, dtype: torch.dtype
) -> list[tuple[slice, slice, Tensor]]:
    """Even stretches of one resized axis, each with the source stretch that it reads and the weights."""
    matrix = resizes[0].matrix(axis, length)
    for resize in resizes[1:]:
        matrix = resize.matrix(axis, len(matrix)) @ matrix
    spans, start = [], 0
    for weights in matrix.chunk(math.ceil(len(matrix) / step)):
        read = weights.any(0).nonzero()
        source = slice(int(read[0]), int(read[-1]) + 1)
        spans.append(
            (slice(start, start + len(weights)), source, weights[:, source].contiguous().to(device, dtype))
        )
        start += len(weights)
    return spans
