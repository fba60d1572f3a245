"""A video's uncertainty over time, laid out for an SVG of 1000 by 100 units."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

_WIDTH, _HEIGHT, _POINTS = 1000, 100, 500


@dataclass(frozen=True)
class Timeline:
    """``marks`` are the x, y and number of each of its frames that the report shows."""

    source: str
    seconds: float
    highest: float
    points: str
    marks: list[tuple[float, float, int]]


def timeline(source: str, frames: np.ndarray, card_numbers: Mapping[int, int]) -> Timeline:
    """From each frame's time and total uncertainty, (N, 2). A long video keeps the peak of each stretch."""
    seconds, highest = frames.max(0).tolist()
    places = np.abs(frames / (seconds or 1, highest or 1) - (0, 1)) * (_WIDTH, _HEIGHT)
    peaks = (stretch[stretch[:, 1].argmin()] for stretch in np.array_split(places, min(len(places), _POINTS)))
    marks = [
        (round(places[frame, 0], 1), round(places[frame, 1], 1), card_numbers[frame]) for frame in sorted(card_numbers)
    ]
    return Timeline(source, seconds, highest, " ".join(f"{x:.1f},{y:.1f}" for x, y in peaks), marks)
