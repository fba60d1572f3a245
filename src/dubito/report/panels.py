"""The panels that an overlay is made of: an RGB picture over a caption, a key or a colour bar."""

import numpy as np
from torch import Tensor

from dubito.core.opencv import cv2
from dubito.report import legend

_PANEL_SIDE = (480, 640)
_NARROWEST = 320


def fitted(image: np.ndarray) -> np.ndarray:
    """A uint8 image at the size of a panel."""
    longest = max(image.shape[:2])
    scale = np.clip(longest, *_PANEL_SIDE) / longest
    size = [max(1, round(length * scale)) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)


def greyed(picture: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def heat(
    picture: np.ndarray, values: Tensor, title: str, high: float, *, low: float = 0, root: bool = False
) -> np.ndarray:
    """(H, W) ``values`` in colour over the dimmed picture. ``root`` spreads the small ones out."""
    levels = ((values - low) / (high - low)).clamp_(0, 1)
    shades = ((levels.sqrt_() if root else levels) * 255).byte().cpu().numpy()
    colours = cv2.applyColorMap(cv2.resize(shades, picture.shape[1::-1]), legend.HEAT)
    ticks = tuple(f"{low + (high - low) * (step / 4) ** (2 if root else 1):.2g}" for step in range(5))
    bar = legend.colour_bar(_width(picture), title, ticks)
    return _above(cv2.addWeighted(colours, 0.9, greyed(picture), 0.2, 0), bar)


def captioned(picture: np.ndarray, *lines: str) -> np.ndarray:
    return _above(picture, legend.caption(_width(picture), *lines))


def with_key(picture: np.ndarray, classes: tuple[tuple[str, legend.Colour], ...]) -> np.ndarray:
    return _above(picture, legend.class_key(_width(picture), classes))


def _width(picture: np.ndarray) -> int:
    return max(picture.shape[1], _NARROWEST)


def _above(picture: np.ndarray, strip: np.ndarray) -> np.ndarray:
    widened = cv2.copyMakeBorder(picture, 0, 0, 0, strip.shape[1] - picture.shape[1], cv2.BORDER_CONSTANT)
    return np.vstack([widened, strip])
