"""Random changes of scale, position and light, applied alike to an image and its mask."""

import cv2
import numpy as np

from dubito.core.labels import IGNORE

_ZOOM = (0.7, 1.7)
_STRETCH = 1.25


def augment(
    image: np.ndarray, labels: np.ndarray, crop: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A ``crop``-sized view of an (H, W, 3) float32 image in 0..1 and of its (H, W) labels."""
    height, width = crop
    warp = _random_view(labels.shape, crop, rng)
    image = cv2.warpAffine(image, warp, (width, height), borderValue=(0.4, 0.4, 0.4))
    labels = cv2.warpAffine(
        labels.astype(np.int16), warp, (width, height), flags=cv2.INTER_NEAREST, borderValue=(IGNORE,)
    )
    return _random_light(image, rng), labels.astype(np.int64)


def _random_view(size: tuple[int, ...], crop: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    zoom = np.exp(rng.uniform(*np.log(_ZOOM))) * _STRETCH ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
    # Reaching a little past the borders keeps them from being rarer in crops than the middle is.
    slack = np.array(size[::-1]) * zoom - crop[::-1]
    shift = (zoom - 1) / 2 - np.clip(rng.uniform(-0.15, 1.15, 2), 0, 1) * slack
    warp = np.column_stack([np.diag(zoom), shift])
    if rng.random() < 0.5:
        warp[0] = -warp[0] + (0, 0, crop[1] - 1)
    return warp


def _random_light(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    saturation, contrast, gain, gamma = np.exp(rng.uniform(-0.35, 0.35, 4)).tolist()
    mix = saturation * np.eye(3) + (1 - saturation) / 3
    mix *= gain * contrast * np.exp(rng.uniform(-0.08, 0.08, (3, 1)))
    lift = np.full(3, gain * (1 - contrast) * image.mean())
    image = cv2.transform(image, np.column_stack([mix, lift]))
    if rng.random() < 0.15:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1.2))
    return image.clip(0, 1) ** gamma
