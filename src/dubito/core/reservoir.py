"""An even sample of a stream of rows, in fixed memory."""

import math
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


class Reservoir:
    """Keeps the rows with the lowest keys, as many as fit in ``capacity`` and at least one.

    What it keeps depends on the keys alone: not on their order, nor on how they were shared among merged reservoirs.

    Args:
        rng: Draws the keys of rows that come without any, so that each row is as likely to be kept as any other.
        slack: The share by which it may pass its capacity between two sortings.
    """

    def __init__(self, capacity: int, rng: np.random.Generator | None = None, slack: float = 0.5) -> None:
        self._capacity, self._rng, self._slack = capacity, rng, slack
        self._parts: list[list[Any]] = []  # each is keys, sizes and then the columns
        self._held = 0
        self.cut = math.inf  # no row with this key or a higher one will be kept

    def add(self, *columns: Tensor | list[Any], keys: ArrayLike | None = None, sizes: ArrayLike = 1) -> None:
        """Each column has an entry for each row. A row takes up its size of the capacity."""
        keys = np.asarray(self._rng.random(len(columns[0])) if self._rng and keys is None else keys, float)
        part = _rows([keys, np.broadcast_to(np.asarray(sizes, float), keys.shape), *columns], keys < self.cut)
        if len(part[0]) or not self._parts:
            self._parts.append(part)
        self._held += int(part[1].sum())
        if self._held > (1 + self._slack) * self._capacity:
            self._shrunk()

    def merge(self, other: "Reservoir") -> None:
        self._parts += other._parts
        self._held, self.cut = self._held + other._held, min(self.cut, other.cut)

    def columns(self, by_key: bool = False) -> list[Any]:
        """In the order in which the rows came, or else ``by_key``. Something must have been added."""
        keys, _, *columns = self._shrunk()
        return _rows(columns, keys.argsort(kind="stable")) if by_key else columns

    def __len__(self) -> int:
        return len(self._shrunk()[0]) if self._parts else 0

    def _shrunk(self) -> list[Any]:
        keys, sizes, *_ = joined = [_joined(each) for each in zip(*self._parts, strict=True)]
        if sizes.sum() > self._capacity:
            order = keys.argsort()
            too_many = keys[order[np.searchsorted(sizes[order].cumsum(), self._capacity, side="right")]]
            self.cut = min(self.cut, max(float(too_many), math.nextafter(keys.min(), math.inf)))
        kept = _rows(joined, keys < self.cut)
        self._parts, self._held = [kept], int(kept[1].sum())
        return kept


def _rows(columns: list[Any], picked: np.ndarray) -> list[Any]:
    """``picked`` holds truth values or indices. Tensors move to the CPU."""
    indices = np.flatnonzero(picked) if picked.dtype == bool else picked
    on_cpu = (each.cpu() if isinstance(each, Tensor) else each for each in columns)
    return [[each[index] for index in indices] if isinstance(each, list) else each[indices] for each in on_cpu]


def _joined(parts: tuple[Any, ...]) -> Any:
    if isinstance(parts[0], list):
        return list(chain(*parts))
    return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def pick_pixels(valid: Tensor, most: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Image and flat pixel indices of up to ``most`` random pixels an image, among those ``valid`` (B, *)."""
    flat = valid.reshape(len(valid), -1)
    pixels = torch.arange(flat.shape[1], device=valid.device).expand_as(flat)
    if flat.shape[1] > most:
        pixels = torch.from_numpy(rng.integers(flat.shape[1], size=(len(flat), most))).to(valid.device)
    images, places = flat.gather(1, pixels).nonzero(as_tuple=True)
    return images, pixels[images, places]


def at_pixels(maps: Tensor, picked: tuple[Tensor, Tensor]) -> Tensor:
    """The (N, C) values of (B, C, *) maps at picked pixels."""
    return maps.reshape(*maps.shape[:2], -1)[picked[0], :, picked[1]]
