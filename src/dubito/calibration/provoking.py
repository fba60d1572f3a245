"""Changes that provoke a model's errors, and leave the labels true. Each takes (1, channels, *) values in 0..1."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dubito.core.levels import Levels
from dubito.core.maps import pooled, resized

Rng = np.random.Generator


def provoked(images: Tensor, levels: Levels, rng: Rng) -> Tensor:
    """Each image with one or two random changes, a third of them in random regions only."""
    changed = []
    for image in levels.to_unit(images.cpu()).split(1):
        other = image
        for index in rng.choice(len(_CHANGES), rng.integers(1, 3), replace=False):
            other = _CHANGES[index](other, rng.uniform(0.2, 1), rng).clamp(0, 1)
        changed.append(image.lerp(other, random_regions(image, 0.5, rng)) if rng.random() < 1 / 3 else other)
    return levels.from_unit(torch.cat(changed)).to(images)


def random_regions(like: Tensor, share: float, rng: Rng) -> Tensor:
    """A (1, 1, *) mask of a few blobs, which cover about that ``share``."""
    field = resized(_normal((1, 1, *[int(rng.integers(3, 9))] * (like.ndim - 2)), rng), like.shape[2:])
    return (field > np.quantile(field.numpy(), 1 - share)).float()


def _normal(shape: tuple[int, ...], rng: Rng) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def _noisy(image: Tensor, strength: float, rng: Rng) -> Tensor:
    return image + 0.2 * strength**2 * _normal(image.shape, rng)


def _blurred(image: Tensor, strength: float, rng: Rng) -> Tensor:
    return resized(pooled(image, 2 + int(strength * min(8, max(image.shape[2:]) / 40))), image.shape[2:])


def _relit(image: Tensor, strength: float, rng: Rng) -> Tensor:
    gamma, contrast = np.exp(strength * rng.uniform(-1.2, 1.2, 2)).tolist()
    image = image.clamp(min=0) ** gamma
    return image.mean().lerp(image, contrast)


def _recoloured(image: Tensor, strength: float, rng: Rng) -> Tensor:
    grey, channels = image.mean(1, keepdim=True), image.shape[1]
    mix = torch.eye(channels) + 1.5 * strength * _normal((channels, channels), rng)
    tint = 0.1 * strength * _normal((channels,), rng)
    return grey + ((image - grey).movedim(1, -1) @ mix + tint).movedim(-1, 1)


def _grey(image: Tensor, strength: float, rng: Rng) -> Tensor:
    return image.lerp(image.mean(1, keepdim=True), min(1.0, 2 * strength))


def _posterised(image: Tensor, strength: float, rng: Rng) -> Tensor:
    steps = round(7 - 5 * strength)
    return (image * steps).round() / steps


def _outlined(image: Tensor, strength: float, rng: Rng) -> Tensor:
    edges = (image - _blurred(image, rng.uniform(0, 0.5), rng)).abs().mean(1, keepdim=True)
    return image.lerp(1 - (edges / (5 * edges.mean() + 1e-6)).clamp(max=1), min(1.0, 1.3 * strength))


_CHANGES: tuple[Callable[[Tensor, float, Rng], Tensor], ...] = (
    *(_noisy, _blurred, _relit, _recoloured),
    *(_grey, _posterised, _outlined),
)
