"""An even sample of a stream of rows, in fixed memory."""

import numpy as np
import torch
from torch import Tensor


class KeyedSample:
    """Keeps the ``capacity`` rows with the lowest keys, in their order."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._parts: list[tuple[Tensor, ...]] = []
        self._held, self._cut = 0, 1.0

    def add_keyed(self, keys: Tensor, *columns: Tensor) -> None:
        """Each of ``columns`` has one entry for each of ``keys``, which run from 0 to 1."""
        kept = keys <= self._cut
        self._parts.append(tuple(column.cpu()[kept] for column in (keys, *columns)))
        self._held += int(kept.sum())
        if self._held > 1.5 * self._capacity:
            self._shrink()

    def merge(self, other: "KeyedSample") -> None:
        for part in other._parts:
            self.add_keyed(*part)

    def keys(self) -> Tensor:
        self._shrink()
        return self._parts[0][0]

    def columns(self) -> tuple[Tensor, ...]:
        self._shrink()
        return self._parts[0][1:]

    def __len__(self) -> int:
        return min(self._held, self._capacity)

    def _shrink(self) -> None:
        keys, *columns = (torch.cat(parts) for parts in zip(*self._parts, strict=True))
        if len(keys) > self._capacity:
            self._cut = float(keys.kthvalue(self._capacity).values)
        kept = keys <= self._cut
        self._parts, self._held = [tuple(column[kept] for column in (keys, *columns))], int(kept.sum())


class Reservoir(KeyedSample):
    """Each row is as likely to be kept as any other."""

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        super().__init__(capacity)
        self._rng = rng

    def add(self, *columns: Tensor) -> None:
        self.add_keyed(torch.from_numpy(self._rng.random(len(columns[0]))), *columns)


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
