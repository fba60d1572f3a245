"""The engine of one video stream."""

from collections.abc import Iterator

from dubito.core.maps import Maps
from dubito.runners.fast import FastRunner
from dubito.runners.forward import Forward


class FrozenRunner:
    def __init__(self) -> None:
        self._fallback = FastRunner()

    def draws(self, forward: Forward) -> Iterator[Maps]:
        return self._fallback.draws(forward)

    def explain(self, forward: Forward) -> str:
        return self._fallback.explain(forward)
