"""Batches of functions to learn from: 1-D Gaussian processes, and images as functions of their pixels' places."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.seeds import generator

_KERNELS = ("rbf", "matern", "periodic")
_NOISE = 0.02


@dataclass(frozen=True)
class Episode:
    """(B, N, ·) points of B functions. The first ``context`` are given, and the rest are the targets."""

    x: Tensor
    y: Tensor
    context: int


def _correlations(kernel: str, distances: np.ndarray, lengths: np.ndarray, periods: np.ndarray) -> np.ndarray:
    if kernel == "rbf":
        return np.exp(-((distances / lengths) ** 2) / 2)
    if kernel == "periodic":
        return np.exp(-2 * (np.sin(np.pi * distances / periods) / lengths) ** 2)
    scaled = math.sqrt(5) * distances / lengths
    return (1 + scaled + scaled**2 / 3) * np.exp(-scaled)


def function_episodes(
    kernel: str = "rbf", batch_size: int = 16, *, t_noise: bool = False, seed: int = 0
) -> Iterator[Episode]:
    """Endless Gaussian processes as in Lee et al. (2020): up to 49 points from -2 to 2, optionally with t noise."""
    if kernel not in _KERNELS:
        raise DubitoError(f"kernel is {kernel!r}; use {', '.join(map(repr, _KERNELS))}.")
    rng = generator(seed)
    while True:
        context, count = _sizes(rng, 50)
        x = rng.uniform(-2, 2, (batch_size, count, 1))
        lengths, amplitudes, periods = (rng.uniform(0.1, most, (batch_size, 1, 1)) for most in (0.6, 1.0, 0.5))
        covariance = amplitudes**2 * _correlations(kernel, np.abs(x - x.transpose(0, 2, 1)), lengths, periods)
        y = np.linalg.cholesky(covariance + _NOISE**2 * np.eye(count)) @ rng.standard_normal(x.shape)
        y += t_noise * rng.uniform(0, 0.15, x.shape) * rng.standard_t(2.1, x.shape)
        yield Episode(torch.from_numpy(x).float(), torch.from_numpy(y).float(), context)


def image_episodes(images: Tensor, batch_size: int = 16, *, points: int = 200, seed: int = 0) -> Iterator[Episode]:
    """Endless batches of random pixels of (N, C, H, W) images in 0..1."""
    rng, places = generator(seed), pixel_places(images.shape[2:])
    while True:
        context, count = _sizes(rng, min(points, len(places)))
        picked = images[rng.integers(len(images), size=batch_size)].flatten(2).mT
        pixels = torch.from_numpy(rng.random((batch_size, len(places))).argsort(1)[:, :count])
        yield Episode(places[pixels], picked.take_along_dim(pixels[..., None].to(picked.device), 1), context)


def pixel_places(size: Sequence[int]) -> Tensor:
    """The (H * W, 2) coordinates of the pixels, from -1 to 1."""
    return torch.cartesian_prod(*(torch.linspace(-1, 1, length) for length in size))


def _sizes(rng: np.random.Generator, limit: int) -> tuple[int, int]:
    context = int(rng.integers(3, limit - 3))
    return context, context + int(rng.integers(3, limit - context))
