"""A video's uncertainty over time, laid out for an SVG of 1000 by 100 units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_WIDTH, _HEIGHT, _POINTS = 1000, 100, 500


@dataclass(frozen=True)
class Timeline:
    """``marks`` are the x, y and number of each of its frames that the report shows."""

    source: str
    seconds: float
    highest: float
    points: str
    marks: list[tuple[float, float, int]]


def timeline(source: str, rows: Sequence[Mapping[str, Any]], card_numbers: Mapping[int, int]) -> Timeline:
    """``card_numbers`` are by frame. A long video keeps the peak of each stretch, so no bad moment is lost."""
    seconds, highest = rows[-1]["time"], max(row["total"] for row in rows)

    def place(row: Mapping[str, Any]) -> tuple[float, float]:
        return round(_WIDTH * row["time"] / (seconds or 1), 1), round(_HEIGHT * (1 - row["total"] / (highest or 1)), 1)

    step = -(-len(rows) // _POINTS)
    peaks = (max(rows[start : start + step], key=lambda row: row["total"]) for start in range(0, len(rows), step))
    points = " ".join("{},{}".format(*place(row)) for row in peaks)
    marks = [(*place(row), card_numbers[row["frame"]]) for row in rows if row["frame"] in card_numbers]
    return Timeline(source, seconds, highest, points, marks)
