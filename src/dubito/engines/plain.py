"""The reference: the whole model, once for every draw."""

from collections.abc import Iterator

from dubito.core.maps import Maps
from dubito.engines.forward import Forward


class PlainEngine:
    def draws(self, forward: Forward, first: int = 0) -> Iterator[Maps]:
        """The outputs of the draws from ``first`` on, in order."""
        for draw in range(first, forward.samples):
            yield Maps(forward(draw)[None])

    def explain(self, forward: Forward) -> str:
        return "The plain loop runs the whole model for every draw."
