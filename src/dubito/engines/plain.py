"""What an engine is, and the reference for all of them: the whole model, once for every draw."""

from collections.abc import Iterator
from typing import Protocol

from dubito.core.maps import Maps
from dubito.engines.forward import Forward, Observer


class Engine(Protocol):
    """How draws are computed. Every engine gives what ``PlainEngine`` gives, to within rounding.

    One prediction may call it several times, with inputs of different shapes.
    """

    def draws(self, forward: Forward) -> Iterator[Maps]:
        """The outputs of all draws, in order and in groups. Draw 0 fills ``forward.captures``."""

    def explain(self, forward: Forward) -> str:
        """What it does with such a call, in a sentence or two for users."""


class PlainEngine:
    def draws(self, forward: Forward) -> Iterator[Maps]:
        yield Maps(forward(0, first := Observer())[None])
        yield from further_draws(forward, first.used_generator)

    def explain(self, forward: Forward) -> str:
        return "The plain loop runs the whole model for every draw."


def further_draws(forward: Forward, used_generator: bool) -> Iterator[Maps]:
    """Those after draw 0, through the whole model. ``used_generator`` if it drew random numbers of its own in that.

    Seeding such numbers for certain, even inside TorchScript, means intercepting every operation, which a fast device
    has to wait for. For other models it is enough to watch the random functions that Python calls.
    """
    for draw in range(1, forward.samples):
        yield Maps(forward(draw, intercept=used_generator)[None])
