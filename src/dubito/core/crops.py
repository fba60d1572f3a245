"""An object's mask, kept at the size of its box. Hundreds of masks of a whole image would fill the memory."""

from dataclasses import dataclass
from typing import Self

import numpy as np

Window = tuple[slice, slice]


@dataclass(frozen=True)
class Crop:
    """(h, w) truth values whose first pixel lies at ``top`` and ``left``. No edge of theirs is empty."""

    top: int
    left: int
    pixels: np.ndarray

    @classmethod
    def of(cls, mask: np.ndarray, top: int = 0, left: int = 0) -> Self:
        """From a mask that starts at that place in the image."""
        rows, columns = np.flatnonzero(mask.any(1)).tolist(), np.flatnonzero(mask.any(0)).tolist()
        if not rows:
            return cls(0, 0, np.zeros((0, 0), bool))
        kept = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return cls(top + rows[0], left + columns[0], kept.astype(bool, order="C"))

    @classmethod
    def filled(cls, top: int, left: int, height: int, width: int) -> Self:
        return cls(top, left, np.broadcast_to(np.True_, (height, width)))

    @property
    def box(self) -> tuple[int, int, int, int]:
        """x1, y1, x2, y2."""
        return self.left, self.top, self.left + self.pixels.shape[1], self.top + self.pixels.shape[0]

    @property
    def window(self) -> Window:
        left, top, right, bottom = self.box
        return slice(top, bottom), slice(left, right)

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    def whole(self, size: tuple[int, int]) -> np.ndarray:
        mask = np.zeros(size, bool)
        mask[self.window] = self.pixels
        return mask

    def sum_of(self, values: np.ndarray, top: int = 0, left: int = 0) -> float:
        """Over the object's pixels, of a map that starts at that place in the image."""
        down, across = self.top - top, self.left - left
        pixels, values = self.pixels[max(-down, 0) :, max(-across, 0) :], values[max(down, 0) :, max(across, 0) :]
        height, width = map(min, pixels.shape, values.shape)
        return float(values[:height, :width].sum(where=pixels[:height, :width]))
