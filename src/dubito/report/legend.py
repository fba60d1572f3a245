"""The captions and keys under an overlay's panels."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dubito.core.opencv import cv2

Colour = tuple[int, int, int]

HEIGHT = 62
HEAT = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_INFERNO)[:, :, ::-1].copy()
"""(256, 1, 3) RGB, from sure (black) to unsure (yellow)."""

_PAPER, _INK, _MARGIN, _LINE = (24, 24, 28), (235, 235, 235), 8, 17


@lru_cache(maxsize=64)
def caption(width: int, *lines: str) -> np.ndarray:
    strip, draw = _strip(width, lines[0])
    for number, line in enumerate(lines[1:], 1):
        draw.text((_MARGIN, 5 + number * _LINE), line, _INK, font(12))
    return np.asarray(strip)


@lru_cache(maxsize=16)
def colour_bar(width: int, title: str, ticks: tuple[str, ...]) -> np.ndarray:
    """``ticks`` are evenly spaced along the bar."""
    strip, draw = _strip(width, title)
    length = width - 2 * _MARGIN
    strip.paste(Image.fromarray(HEAT.transpose(1, 0, 2)).resize((length, 12)), (_MARGIN, 26))
    for number, tick in enumerate(ticks):
        anchor = "la" if number == 0 else "ra" if number == len(ticks) - 1 else "ma"
        draw.text((_MARGIN + length * number / (len(ticks) - 1), 41), tick, _INK, font(12), anchor)
    return np.asarray(strip)


@lru_cache(maxsize=64)
def class_key(width: int, classes: Sequence[tuple[str, Colour]]) -> np.ndarray:
    """As many of ``classes`` as fit on two lines."""
    strip, draw = _strip(width, "Prediction")
    left, top = float(_MARGIN), 7 + _LINE
    for text, colour in classes:
        name = " ".join(text.split())  # Pillow cannot measure several lines
        length = 13 + draw.textlength(name, font(12))
        if left + length > width:
            left, top = _MARGIN, top + _LINE
        if top + _LINE > HEIGHT:
            break
        draw.rectangle((left, top + 3, left + 9, top + 12), colour)
        draw.text((left + 13, top), name, _INK, font(12))
        left += length + 9
    return np.asarray(strip)


def _strip(width: int, title: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    strip = Image.new("RGB", (width, HEIGHT), _PAPER)
    draw = ImageDraw.Draw(strip)
    draw.text((_MARGIN, 4), title, _INK, font(14))
    return strip, draw


@cache
def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
