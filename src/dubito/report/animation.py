"""The GIF of ``dubito shift``: a few images as they get worse, titled right or wrong."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from dubito.report.panels import font

_PICTURE, _LINE, _GAP = (240, 180), 20, 8
_RIGHT, _WRONG = (20, 120, 50), (190, 30, 30)
_FRAME_MS = 700


@dataclass(frozen=True)
class Thumbnail:
    picture: np.ndarray
    title: str
    error: float
    is_right: bool


def shrunk(image: np.ndarray) -> np.ndarray:
    return np.asarray(ImageOps.contain(Image.fromarray(image), _PICTURE))


def contact_sheet(heading: str, rows: Mapping[str, Sequence[Thumbnail]]) -> Image.Image:
    """One row of thumbnails for each model."""
    step_x, step_y = _PICTURE[0] + _GAP, _PICTURE[1] + 2 * _LINE + _GAP
    sheet = Image.new("RGB", (step_x * max(map(len, rows.values())), step_y * len(rows)), "white")
    draw = ImageDraw.Draw(sheet)
    for row, (model, thumbnails) in enumerate(rows.items()):
        top = row * step_y
        draw.text((0, top), f"{heading}   {model[-60:]}", "black", font(14))
        for column, thumbnail in enumerate(thumbnails):
            word, colour = ("right", _RIGHT) if thumbnail.is_right else ("wrong", _WRONG)
            draw.text((column * step_x, top + _LINE), f"{word}: {thumbnail.title}", colour, font(14))
            sheet.paste(Image.fromarray(thumbnail.picture), (column * step_x, top + 2 * _LINE))
    return sheet


def animation(sheets: Sequence[Image.Image]) -> bytes:
    # Median cut would spend the whole palette on the photos, and lose the titles' red and green.
    first, *rest = (sheet.quantize(method=Image.Quantize.FASTOCTREE) for sheet in sheets)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=_FRAME_MS, loop=0)
    return file.getvalue()
