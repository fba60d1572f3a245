"""RGBA textures that are drawn in metres and sampled without aliasing."""

import math

import numpy as np
from numpy.typing import ArrayLike

from dubito.core.opencv import cv2

Point = tuple[float, float]


def noise(rng: np.random.Generator, shape: tuple[int, ...], *cell_sizes: float) -> np.ndarray:
    """(H, W) smooth noise of about unit variance, with one octave per cell size in texels."""
    total = np.zeros(shape[:2], np.float32)
    for cell in cell_sizes:
        coarse = rng.standard_normal((int(shape[0] / cell) + 2, int(shape[1] / cell) + 2), np.float32)
        total += cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)
    return total / math.sqrt(len(cell_sizes))


class Texture:
    """Drawing coordinates are metres from the bottom left corner. Draw first, then sample."""

    def __init__(self, width: float, height: float, density: float, colour: ArrayLike, *, cutout: bool = False) -> None:
        self.width, self.height, self.density, self.cutout = width, height, density, cutout
        self.texels = np.empty((round(height * density), round(width * density), 4), np.uint8)
        # A cutout starts transparent but tinted, since filtering bleeds that colour into its outline.
        cv2.rectangle(self.texels, (0, 0), self.texels.shape[1::-1], _rgba(colour, 0 if cutout else 255), -1)
        self._levels: dict[tuple[int, int], np.ndarray] = {(0, 0): self.texels}

    def box(self, left: float, bottom: float, width: float, height: float, colour: ArrayLike) -> None:
        corners = self._texel((left, bottom)), self._texel((left + width, bottom + height))
        cv2.rectangle(self.texels, *corners, _rgba(colour), -1)

    def polygon(self, colour: ArrayLike, *points: Point) -> None:
        cv2.fillPoly(self.texels, [np.array([self._texel(point) for point in points])], _rgba(colour))

    def stroke(self, colour: ArrayLike, thickness: float, *points: Point) -> None:
        path = np.array([self._texel(point) for point in points])
        cv2.polylines(self.texels, [path], False, _rgba(colour), max(1, round(thickness * self.density)))

    def oval(self, x: float, y: float, radius_x: float, radius_y: float, colour: ArrayLike) -> None:
        radii = round(radius_x * self.density), round(radius_y * self.density)
        cv2.ellipse(self.texels, self._texel((x, y)), radii, 0, 0, 360, _rgba(colour), -1)

    def shade(self, gain: np.ndarray) -> None:
        """Multiply the colour by anything that broadcasts to (H, W)."""
        gain = np.broadcast_to(gain, self.texels.shape[:2]).astype(np.float32)
        gains = cv2.merge([gain, gain, gain, np.ones_like(gain)])
        cv2.multiply(self.texels, gains, dst=self.texels, dtype=cv2.CV_8U)

    def weather(self, rng: np.random.Generator, strength: float, *cell_sizes: float) -> None:
        self.shade(1 + strength * noise(rng, self.texels.shape, *cell_sizes))

    def fade_down(self, top: float, bottom: float) -> None:
        self.shade(np.linspace(top, bottom, len(self.texels))[:, None])

    def emboss(self, radius: float) -> None:
        """Light a silhouette from the top left, as if its edges were rounded."""
        bulge = cv2.GaussianBlur(self.texels[..., 3] / np.float32(255), (0, 0), radius * self.density)
        down, right = np.gradient(bulge)
        self.shade(0.45 + 0.6 * bulge + 0.8 * radius * self.density * (down + right))

    def shrunk_to(self, columns: float, rows: float) -> np.ndarray:
        """The texels, halved along each axis separately until about one falls on each pixel."""
        height, width = self.texels.shape[:2]
        across = max(0, int(math.log2(width / max(columns, 1)) + 0.6))
        down = max(0, int(math.log2(height / max(rows, 1)) + 0.6))
        return self._level(across, down)

    def _level(self, across: int, down: int) -> np.ndarray:
        if (across, down) not in self._levels:
            finer = self._level(max(across - 1, 0), max(down - 1, 0))
            height, width = self.texels.shape[:2]
            size = max(1, width >> across), max(1, height >> down)
            self._levels[across, down] = cv2.resize(finer, size, interpolation=cv2.INTER_AREA)
        return self._levels[across, down]

    def _texel(self, point: Point) -> tuple[int, int]:
        return round(point[0] * self.density), round((self.height - point[1]) * self.density)


def _rgba(colour: ArrayLike, alpha: float = 255) -> list[float]:
    channels = np.asarray(colour, float).ravel().tolist()
    return [*(channels * 3)[:3], alpha]
