"""Stacks of maps whose resizing is put off until they are read, and plain operations on maps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Region = tuple[slice, ...]
"""Part of a (B, K, *) tensor. It spans all of K; the empty tuple is the whole tensor."""

_CPU_TILE_VALUES, _ACCELERATOR_TILE_VALUES = 800_000, 32_000_000
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


@dataclass(frozen=True)
class Resize:
    """One call of ``F.interpolate``. ``scale`` is set where the call gave factors in place of a size."""

    size: tuple[int, ...]
    mode: str
    align_corners: bool | None = False
    scale: tuple[float, ...] | None = None

    def __call__(self, maps: Tensor) -> Tensor:
        return F.interpolate(maps, None if self.scale else self.size, self.scale, self.mode, self.align_corners)

    def matrix(self, axis: int, length: int) -> Tensor:
        """The (new, ``length``) weights of a 2-D resize along one axis."""
        along = replace(self, size=(self.size[axis], 1), scale=self.scale and (self.scale[axis], 1.0))
        return along(torch.eye(length)[:, None, :, None])[:, 0, :, 0].T


@dataclass(frozen=True)
class Maps:
    """(S, B, K, *) values, and the resizes that are still to be applied to them.

    With a (C, R) ``basis``, one entry of S is a whole Gaussian: C means, then the standard deviations along the
    basis's R columns.
    """

    values: Tensor
    resizes: tuple[Resize, ...] = ()
    basis: Tensor | None = None

    @property
    def channels(self) -> int:
        """Without any standard deviations."""
        return self.values.shape[2] if self.basis is None else len(self.basis)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape once resized."""
        return (*self.values.shape[:3], *self.resizes[-1].size) if self.resizes else tuple(self.values.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the tiles: statistics are never kept in less than float32."""
        return torch.promote_types(self.values.dtype, torch.float32)

    @property
    def tile_values(self) -> int:
        """About how many values a tile holds."""
        return _CPU_TILE_VALUES if self.values.is_cpu else _ACCELERATOR_TILE_VALUES

    def like(self) -> Tensor:
        """An empty tensor on the device and of the type of the tiles."""
        return self.values.new_empty(0, dtype=self.dtype)

    def resized(self, size: Sequence[int]) -> "Maps":
        if self.shape[3:] == tuple(size):
            return self
        return replace(self, resizes=(*self.resizes, Resize(tuple(size), _LINEAR_MODES[len(size)])))

    def whole(self) -> Tensor:
        """The values once resized."""
        maps = self.values.to(self.dtype).flatten(0, 1)
        for resize in self.resizes:
            maps = resize(maps)
        return maps.unflatten(0, self.values.shape[:2])

    def at(self, grid: Sequence[slice]) -> Tensor:
        """``whole`` at one slice of each spatial axis, for the cost of those pixels alone."""
        if self.values.ndim != 5 or not self.resizes:
            return on_grid(self.whole(), grid)
        down, across = (
            resize_matrix(self.resizes, axis, self.values.shape[3 + axis])[grid[axis]].to(self.like())
            for axis in (0, 1)
        )
        # Channels stay innermost, as convolutions leave them.
        rows = down @ self.values.to(self.dtype).movedim(2, -1).flatten(3)
        return (across @ rows.unflatten(3, (-1, self.shape[2]))).movedim(-1, 2)

    def tiles(self) -> Iterator[tuple[Region, Tensor]]:
        """Regions that cover (B, K, *), each with its (S, b, K, *) values, to use up before the next."""
        maps = self.whole()
        if maps.ndim == 3 or maps.requires_grad:
            yield (), maps.clone()
            return
        draws, batch, channels, height, *rest = maps.shape
        band_height = max(1, self.tile_values // (draws * channels * math.prod(rest)))
        images = max(1, band_height // height)
        for first, top in product(range(0, batch, images), range(0, height, band_height)):
            region = (slice(first, first + images), slice(None), slice(top, top + band_height))
            yield region, maps[:, *region].clone(memory_format=torch.contiguous_format)

    def add_softmaxes(self, probs: Tensor, entropy: Tensor, squares: Tensor | None) -> bool:
        """An engine's maps may have a faster way to add to the sums of ``ClassSummary``. True if they have."""
        return False

    def add_sigmoids(self, probs: Tensor, entropy: Tensor) -> bool:
        """The same, for a sigmoid on each channel."""
        return False


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    """(B, K, *) maps at ``size``, by linear interpolation."""
    return maps if maps.shape[2:] == tuple(size) else Resize(tuple(size), _LINEAR_MODES[len(size)])(maps)


def nearest(targets: Tensor, size: Sequence[int]) -> Tensor:
    """With the last axes at ``size``, and no value that was not there before."""
    rest, own = targets.shape[: targets.ndim - len(size)], targets.shape[targets.ndim - len(size) :]
    if own == tuple(size):
        return targets
    flat = F.interpolate(targets.reshape(1, -1, *own).float(), tuple(size), mode="nearest-exact")
    return flat.view(*rest, *size).to(targets.dtype)


def pooled(maps: Tensor, side: int) -> Tensor:
    """Means of (B, K, *) maps over cells of that ``side``. Those at the far edges may be smaller."""
    if maps.ndim == 2:
        return maps
    if maps.ndim == 4 and maps.is_contiguous() and maps.shape[2] % side == maps.shape[3] % side == 0:
        # Adding whole rows and columns is twice as fast as torch's pooling is in this layout.
        rows = reduce(torch.add, (maps[:, :, start::side] for start in range(side)))
        return reduce(torch.add, (rows[..., start::side] for start in range(side))) / side**2
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[maps.ndim - 3]
    # There is no padding, but older ONNX Runtimes would count a window's overhang as such.
    return pool(maps, [min(side, length) for length in maps.shape[2:]], ceil_mode=True, count_include_pad=False)


def sampled_for(targets: Tensor, padded_size: Sequence[int], size: Sequence[int], missing: float) -> Tensor:
    """Targets that are padded with ``missing``, at twice ``size``. ``pooled`` by 2 then gives their shares."""
    return nearest(padded_with(targets, padded_size, missing), [2 * side for side in size]) if size else targets


def padded_with(maps: Tensor, size: Sequence[int], value: float) -> Tensor:
    """At the far ends of the last axes."""
    margins = [full - own for full, own in zip(size, maps.shape[-len(size) :], strict=True)]
    return F.pad(maps, [amount for margin in reversed(margins) for amount in (0, margin)], value=value)


def lengths(maps: Tensor, axis: int) -> Tensor:
    """Of the vectors along ``axis``, never 0. torch's own norm is slow unless that axis is innermost in memory."""
    return maps.square().sum(axis, keepdim=True).sqrt_().clamp_(min=1e-12)


def cropped(maps: Tensor, size: Sequence[int]) -> Tensor:
    """The corner of the last axes that was there before padding."""
    for axis, length in enumerate(size, -len(size)):
        maps = maps.narrow(axis, 0, length)
    return maps


def result_size(map_size: Sequence[int], input_size: Sequence[int]) -> tuple[int, ...]:
    """A map is brought to its input's size, unless it is larger than rounding explains: then it keeps its detail."""
    is_larger = all(own >= 1.2 * given for own, given in zip(map_size, input_size, strict=True))
    return tuple(map_size if is_larger else input_size)


def unpadded_size(map_size: Sequence[int], padded: Sequence[int], size: Sequence[int]) -> list[int]:
    """The part of a map over a ``padded`` input that lies over the input of ``size``."""
    return [-(-own * length // whole) for own, whole, length in zip(map_size, padded, size, strict=True)]


def has_aspect(size: Sequence[int], of: Sequence[int]) -> bool:
    """Whether ``size`` is ``of`` at some scale, allowing for the rounding of strides."""
    return max((new - 1) / old for new, old in zip(size, of, strict=True)) <= 1.1 * min(
        (new + 1) / old for new, old in zip(size, of, strict=True)
    )


def on_grid(maps: Tensor, grid: Sequence[slice]) -> Tensor:
    """One slice of each of the last axes."""
    return maps[(slice(None),) * (maps.ndim - len(grid)) + tuple(grid)]


def sparse_grid(size: Sequence[int], points: int, rng: np.random.Generator) -> tuple[slice, ...]:
    """At most about so many evenly spaced ``points`` of a map of ``size``, from a random start."""
    step = math.ceil((math.prod(size) / points) ** (1 / len(size))) if size else 1
    return tuple(slice(int(rng.integers(min(step, length))), length, step) for length in size)


@lru_cache(maxsize=32)
def resize_matrix(resizes: tuple[Resize, ...], axis: int, length: int) -> Tensor:
    with torch.inference_mode(False):  # it outlives the call, and may serve in training
        matrix = resizes[0].matrix(axis, length)
        for resize in resizes[1:]:
            matrix = resize.matrix(axis, len(matrix)) @ matrix
        return matrix
