"""Dropout masks that are fixed by (seed, site, draw). Making one only copies from a table, and none is stored.

Every unit follows one pattern of kept and dropped draws, read from a table at a random start. In any one
draw the units are therefore ordinary independent dropout, while over all draws each unit is dropped in
its exact share of them (to the nearest draw).
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from dubito.core.seeds import generator

_POOL = 2**14
_WINDOW = 256
_SMALL_SITE_PATTERNS = 128


@dataclass(frozen=True)
class Masks:
    """The masks of one dropout site. Values are 0 or 1 / (1 - ``rate``), or in between with a ``temperature``."""

    shape: tuple[int, ...]
    rate: float
    seed: int
    site: int
    samples: int
    stratified: bool = True
    device: torch.device | None = None
    dtype: torch.dtype = torch.float32
    temperature: float = 0.0

    def sample(self, draws: range) -> Tensor:
        """(len(draws), *shape) masks. Those of images and volumes lie channels-last in memory."""
        units = math.prod(self.shape)
        # Each unit of a small site weighs more, so two of them must hardly ever share a pattern and a start.
        count = max(math.ceil(_POOL / self.samples), _SMALL_SITE_PATTERNS if units <= _POOL else 1)
        table = _patterns(
            self.seed, self.rate, count, self.samples, self.stratified, self.temperature, self.device, self.dtype
        )
        starts, windows = _starts(self.seed, self.site, units, count, self.samples, self.device)
        masks = table.new_empty(len(draws), units if windows is None else len(windows) * _WINDOW)
        for mask, draw in zip(masks, draws, strict=True):
            if windows is None:
                torch.index_select(table[draw:], 0, starts, out=mask)
            else:
                pool = table[draw:].index_select(0, starts)
                torch.index_select(pool.unfold(0, _WINDOW, 1), 0, windows, out=mask.view(-1, _WINDOW))
        masks = masks[:, :units]
        if len(self.shape) < 4:
            return masks.unflatten(1, self.shape)
        return masks.unflatten(1, (self.shape[0], *self.shape[2:], self.shape[1])).movedim(-1, 2)


def relaxed_masks(uniform: Tensor, rate_logit: Tensor, temperature: float) -> Tensor:
    """The concrete relaxation of dropout, which is differentiable in the rate."""
    return (-(rate_logit + uniform.logit(1e-7)) / temperature).sigmoid() / (-rate_logit).sigmoid()


@lru_cache(maxsize=16)
def _patterns(
    seed: int,
    rate: float,
    count: int,
    samples: int,
    stratified: bool,
    temperature: float,
    device: torch.device | None,
    dtype: torch.dtype,
) -> Tensor:
    """``count`` patterns of ``samples`` draws, each laid out twice so that it can be read from any start."""
    rng = generator(seed, samples)
    if temperature:
        quantiles = (np.arange(samples) + (np.arange(count)[:, None] + 0.5) / count) / samples
        uniform = torch.from_numpy(np.tile(rng.permuted(quantiles, axis=1 if stratified else None), 2).ravel())
        return relaxed_masks(uniform, torch.tensor(rate).logit(), temperature).to(dtype).to(device)
    # Where rate * samples is no whole number, the right share of the patterns rounds it up.
    drops = np.floor(rate * samples + (np.arange(count) + 0.5) / count)
    kept = rng.permuted(np.arange(samples) >= drops[:, None], axis=1 if stratified else None)
    return torch.from_numpy(np.tile(kept, 2).ravel() / (1 - rate)).to(dtype).to(device)


@lru_cache(maxsize=256)
def _starts(
    seed: int, site: int, units: int, count: int, samples: int, device: torch.device | None
) -> tuple[Tensor, Tensor | None]:
    """Where each unit starts in the table. A large site gets a pool of all starts, and random windows into it."""
    rng = generator(seed, samples, site)
    choices = count * samples
    if units <= _POOL:
        picks, windows = rng.integers(choices, size=units), None
    else:
        picks = np.resize(rng.permutation(choices), choices + _WINDOW)
        windows = torch.tensor(rng.integers(choices, size=math.ceil(units / _WINDOW)), device=device)
    return torch.tensor(picks + picks // samples * samples, dtype=torch.int32, device=device), windows
