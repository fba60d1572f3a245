"""What an engine is, and the reference for all of them: the whole model, once for every draw."""

from collections.abc import Iterator
from typing import Protocol

from dubito.core.maps import Maps
from dubito.engines.forward import Forward


class Engine(Protocol):
    """How draws are computed. Every engine gives what ``PlainEngine`` gives, to within rounding.

    One prediction may call it several times, with inputs of different shapes.
    """

    def draws(self, forward: Forward) -> Iterator[Maps]:
        """The outputs of all draws, in order and in groups. Draw 0 fills ``forward.captures``."""

    def explain(self, forward: Forward) -> str:
        """What it does with such a call, in a sentence or two for users."""


class PlainEngine:
    def draws(self, forward: Forward, first: int = 0) -> Iterator[Maps]:
        """The outputs of the draws from ``first`` on, in order."""
        for draw in range(first, forward.samples):
            yield Maps(forward(draw)[None])

    def explain(self, forward: Forward) -> str:
        return "The plain loop runs the whole model for every draw."
