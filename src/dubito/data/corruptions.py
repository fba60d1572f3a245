"""Ways for an image to get worse, each with a strength from 0 (unchanged) to its ``most``."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dubito.core.labels import IGNORE
from dubito.core.opencv import cv2

Change = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Corruption:
    """``change`` takes an (H, W, 3) float32 image in 0..1. ``move`` does the same to a map of targets."""

    unit: str
    most: float
    change: Change
    move: Callable[[np.ndarray, float], np.ndarray] = lambda targets, strength: targets


def _noisy(image: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    is_grey = (image[..., 0] == image[..., 1]).all()
    noise = rng.standard_normal((*image.shape[:2], 1 if is_grey else 3), np.float32)
    return (image + np.float32(std) * noise).clip(0, 1)


def _blurred(image: np.ndarray, percent: float, rng: np.random.Generator) -> np.ndarray:
    # Small images get the blur of a 200-pixel one: a share of their side would be too little to see.
    return (
        cv2.GaussianBlur(image, (0, 0), percent / 100 * max(200, min(image.shape[:2]))).clip(0, 1) if percent else image
    )


def _darkened(image: np.ndarray, stops: float, rng: np.random.Generator) -> np.ndarray:
    return image * np.float32(2**-stops)


def _rotated(pixels: np.ndarray, degrees: float, interpolation: int, fill: float) -> np.ndarray:
    height, width = pixels.shape[:2]
    turn = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    return cv2.warpAffine(
        pixels.astype(np.float32), turn, (width, height), flags=interpolation, borderValue=(fill,) * 3
    )


def _rotated_image(image: np.ndarray, degrees: float, rng: np.random.Generator) -> np.ndarray:
    return _rotated(image, degrees, cv2.INTER_LINEAR, 0).clip(0, 1)


def _rotated_targets(targets: np.ndarray, degrees: float) -> np.ndarray:
    missing = np.nan if targets.dtype.kind == "f" else IGNORE
    return _rotated(targets, degrees, cv2.INTER_NEAREST, missing).astype(targets.dtype)


CORRUPTIONS = {
    "noise": Corruption("standard deviation, on the 0..1 scale", 0.4, _noisy),
    "rotation": Corruption("degrees", 180, _rotated_image, _rotated_targets),
    "blur": Corruption("standard deviation, in % of the shorter side", 2, _blurred),
    "darkness": Corruption("stops (halvings of the pixel values)", 6, _darkened),
}
