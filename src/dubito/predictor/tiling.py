"""One prediction from those for overlapping tiles of a large image, or for the slices of a volume."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.core.batches import Batch, batches_of
from dubito.core.errors import DubitoError
from dubito.core.limits import check_classes, check_size
from dubito.core.maps import nearest, on_grid
from dubito.core.prediction import Prediction
from dubito.core.protocols import Task
from dubito.predictor.request import Request

MOST_IN_ONE_PASS = 9_000_000  # pixels or voxels: a 4K frame still fits
_USUAL_SIDE = {2: 2048, 3: 160}
_ALIGNMENT = 32  # the coarsest stride of most networks


@dataclass(frozen=True)
class Tile:
    """``weights`` are its share along each axis. Over all tiles, their products add up to 1 at every pixel."""

    region: tuple[slice, ...]
    weights: Sequence[Tensor] = ()


def checked_tile(tile: Sequence[int] | None, task: Task) -> list[int] | None:
    if tile is None:
        return None
    if not task.takes_tiles:
        raise DubitoError(f"Tiles are joined as maps, which a model for {task.name} does not give; leave tile out.")
    if np.shape(tile) not in ((2,), (3,)) or not all(isinstance(side, int) and side > 0 for side in tile):
        raise DubitoError(f"tile is {tile!r}; give a positive (height, width), or three lengths for volumes.")
    check_size(tile, "tile")
    return list(tile)


def usual_tile(size: Sequence[int]) -> list[int] | None:
    """For an input that is too large for one pass: the least tile that covers it in as few steps as the largest."""
    if len(size) not in _USUAL_SIDE or math.prod(size) <= MOST_IN_ONE_PASS:
        return None
    counts = [len(_starts(length, _USUAL_SIDE[len(size)], 1)) for length in size]
    sides = (length / (1 + 0.75 * (count - 1)) for length, count in zip(size, counts, strict=True))
    return [math.ceil(side / (4 * _ALIGNMENT)) * 4 * _ALIGNMENT if side > 256 else math.ceil(side) for side in sides]


def tiles_over(size: Sequence[int], tile: Sequence[int], aligned: bool = True) -> list[Tile]:
    """Tiles that overlap by at least a quarter.

    Args:
        aligned: Start them on the network's own grid, so that neighbours agree. The last is then a little longer.
    """
    if len(size) != len(tile):
        raise DubitoError(f"tile is {tuple(tile)} and the input {tuple(size)}; give a length for each of its axes.")
    axes = [_stretches(length, side, aligned) for length, side in zip(size, tile, strict=True)]
    return [Tile(*zip(*parts, strict=True)) for parts in product(*axes)]


def stitched(
    size: Sequence[int], tiles: Sequence[Tile], predict: Callable[[Tile, Request], Prediction], request: Request
) -> Prediction:
    """Blending is linear, so total = aleatoric + epistemic. Any features are those of the middle tile."""
    sums: dict[str, Tensor] = {}
    for number, tile in enumerate(tiles):
        part = predict(tile, request if number == len(tiles) // 2 else replace(request, capture=None))
        if len(part.map_size) != len(size):
            raise DubitoError("The model gives one answer for an image, and only maps can be joined from parts.")
        if part.is_enlarged:
            raise DubitoError("The model's maps are larger than its input, and cannot be joined from tiles or slices.")
        check_classes(part.shape[1], size)
        weight = math.prod(each.view(-1, *[1] * axis) for axis, each in enumerate(reversed(tile.weights)))
        weight = torch.as_tensor(weight).to(part.aleatoric)
        for name, values in _tensors(part):
            if name == "image_novelty":
                share = weight.expand(part.map_size).sum() / math.prod(size)
                sums[name] = sums.get(name, 0) + values * share
                continue
            if name not in sums:
                sums[name] = values.new_zeros(*values.shape[: -len(size)], *size)
            on_grid(sums[name], tile.region).addcmul_(values, weight)
    return replace(part, **sums)  # type: ignore[arg-type]


def slices_along(size: Sequence[int], axis: int) -> list[Tile]:
    before, after = (slice(None),) * axis, (slice(None),) * (len(size) - axis - 1)
    return [Tile((*before, slice(index, index + 1), *after)) for index in range(size[axis])]


@dataclass(frozen=True)
class TiledBatches:
    """A loader's batches, cut up as they will be for predicting."""

    loader: Iterable[Any]
    tiles_for: Callable[[Tensor], Sequence[Tile]]

    def __iter__(self) -> Iterator[Batch]:
        for number, batch in enumerate(batches_of(self.loader)):
            tiles = self.tiles_for(batch.images)
            yield from _cut(batch, tiles, number) if tiles else [batch]


def _cut(batch: Batch, tiles: Sequence[Tile], number: int) -> Iterator[Batch]:
    if batch.sources:
        batch = batch.map(partial(nearest, size=batch.images.shape[2:]), images=batch.images)
    # The tiles of one image are no more independent than the frames of a clip.
    given = enumerate(batch.clips or [None] * len(batch.images))
    clips = [(number, index) if clip is None else clip for index, clip in given]
    for tile in tiles:
        yield batch.map(partial(within, tile), clips=clips, times=None)


def within(tile: Tile, maps: Tensor) -> Tensor:
    return on_grid(maps, tile.region).contiguous()


def _tensors(prediction: Prediction) -> Iterator[tuple[str, Tensor]]:
    values = ((each.name, getattr(prediction, each.name)) for each in fields(prediction))
    return ((name, value) for name, value in values if isinstance(value, Tensor))


def _starts(length: int, side: int, grid: int) -> list[int]:
    spare, step = max(length - side, 0) // grid, max((side - side // 4) // grid, 1)
    gaps = math.ceil(spare / step)
    return [number * spare // max(gaps, 1) * grid for number in range(gaps + 1)]


def _stretches(length: int, side: int, aligned: bool) -> list[tuple[slice, Tensor]]:
    """A tile gives way to the next over the middle third of their overlap. Its rim, which lacks context, counts 0."""
    grid = min(_ALIGNMENT, 1 << max(side // 8, 1).bit_length() - 1) if aligned else 1
    starts = _starts(length, side, grid)
    ends = [*(start + side for start in starts[:-1]), length]
    centres = torch.arange(length) + 0.5
    handovers = [
        ((centres - start) / max(end - start, 1e-3) * 3 - 1).clamp(0, 1)
        for start, end in zip(starts[1:], ends, strict=False)
    ]
    begun = [torch.ones(length), *handovers, torch.zeros(length)]
    return [
        (slice(start, end), (begun[number] - begun[number + 1])[start:end])
        for number, (start, end) in enumerate(zip(starts, ends, strict=True))
    ]
