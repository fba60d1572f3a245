"""The few worst images of a stream, drawn only when they make the list."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from dubito.report.page import embedded

_SHOWN = 6


@dataclass(frozen=True, order=True)
class Exhibit:
    badness: float
    name: str
    picture: str = field(compare=False)


class Gallery:
    def __init__(self) -> None:
        self._heap: list[Exhibit] = []

    def offer(self, badness: float, name: str, draw: Callable[[], np.ndarray | None]) -> None:
        full = len(self._heap) == _SHOWN
        if badness > (self._heap[0].badness if full else 0):
            picture = draw()
            exhibit = Exhibit(badness, name, "" if picture is None else embedded(picture))
            (heapq.heapreplace if full else heapq.heappush)(self._heap, exhibit)

    def worst_first(self) -> list[Exhibit]:
        return sorted(self._heap, reverse=True)
