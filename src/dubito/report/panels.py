"""The panels that an overlay is made of: an RGB picture over a caption, a key or a colour bar."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from dubito.core.opencv import cv2

Colour = tuple[int, int, int]

_HEIGHT = 62
_HEAT = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_INFERNO)[:, :, ::-1].copy()
"""(256, 1, 3) RGB, from sure (black) to unsure (yellow)."""

_PAPER, _INK, _MARGIN, _LINE = (24, 24, 28), (235, 235, 235), 8, 17
_PANEL_SIDE, _NARROWEST = (480, 640), 320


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
    colours = cv2.applyColorMap(cv2.resize(shades, picture.shape[1::-1]), _HEAT)
    ticks = tuple(f"{low + (high - low) * (step / 4) ** (2 if root else 1):.2g}" for step in range(5))
    bar = _colour_bar(_width(picture), title, ticks)
    return _above(cv2.addWeighted(colours, 0.9, greyed(picture), 0.2, 0), bar)


def captioned(picture: np.ndarray, *lines: str) -> np.ndarray:
    return _above(picture, _caption(_width(picture), *lines))


def with_key(picture: np.ndarray, classes: tuple[tuple[str, Colour], ...]) -> np.ndarray:
    return _above(picture, _class_key(_width(picture), classes))


def _width(picture: np.ndarray) -> int:
    return max(picture.shape[1], _NARROWEST)


def _above(picture: np.ndarray, strip: np.ndarray) -> np.ndarray:
    widened = cv2.copyMakeBorder(picture, 0, 0, 0, strip.shape[1] - picture.shape[1], cv2.BORDER_CONSTANT)
    return np.vstack([widened, strip])


@lru_cache(maxsize=64)
def _caption(width: int, *lines: str) -> np.ndarray:
    strip, draw = _strip(width, lines[0])
    for number, line in enumerate(lines[1:], 1):
        draw.text((_MARGIN, 5 + number * _LINE), line, _INK, font(12))
    return np.asarray(strip)


@lru_cache(maxsize=16)
def _colour_bar(width: int, title: str, ticks: tuple[str, ...]) -> np.ndarray:
    """``ticks`` are evenly spaced along the bar."""
    strip, draw = _strip(width, title)
    length = width - 2 * _MARGIN
    strip.paste(Image.fromarray(_HEAT.transpose(1, 0, 2)).resize((length, 12)), (_MARGIN, 26))
    for number, tick in enumerate(ticks):
        anchor = "la" if number == 0 else "ra" if number == len(ticks) - 1 else "ma"
        draw.text((_MARGIN + length * number / (len(ticks) - 1), 41), tick, _INK, font(12), anchor)
    return np.asarray(strip)


@lru_cache(maxsize=64)
def _class_key(width: int, classes: Sequence[tuple[str, Colour]]) -> np.ndarray:
    """As many of ``classes`` as fit on two lines."""
    strip, draw = _strip(width, "Prediction")
    left, top = float(_MARGIN), 7 + _LINE
    for text, colour in classes:
        name = " ".join(text.split())  # Pillow cannot measure several lines
        length = 13 + draw.textlength(name, font(12))
        if left + length > width:
            left, top = _MARGIN, top + _LINE
        if top + _LINE > _HEIGHT:
            break
        draw.rectangle((left, top + 3, left + 9, top + 12), colour)
        draw.text((left + 13, top), name, _INK, font(12))
        left += length + 9
    return np.asarray(strip)


def _strip(width: int, title: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    strip = Image.new("RGB", (width, _HEIGHT), _PAPER)
    draw = ImageDraw.Draw(strip)
    draw.text((_MARGIN, 4), title, _INK, font(14))
    return strip, draw


@cache
def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
