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
        if badness > 0 and (len(self._heap) < _SHOWN or Exhibit(badness, name, "") > self._heap[0]):
            picture = draw()
            self._add(Exhibit(float(badness), name, "" if picture is None else embedded(picture)))

    def merge(self, other: "Gallery") -> None:
        for exhibit in other._heap:
            self._add(exhibit)

    def _add(self, exhibit: Exhibit) -> None:
        (heapq.heappush if len(self._heap) < _SHOWN else heapq.heappushpop)(self._heap, exhibit)

    def worst_first(self) -> list[Exhibit]:
        return sorted(self._heap, reverse=True)
