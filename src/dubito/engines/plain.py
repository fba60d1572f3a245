"""What an engine is, and the reference for all of them: the whole model, once for every draw."""

from collections.abc import Iterator
from typing import Protocol

import torch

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

    Seeding a model's own numbers means intercepting every operation, which a fast device has to wait for. So the
    other models run freely, unless one of torch's global generators shows that a later draw did take from it.
    """
    device = forward.images.device
    intercept = used_generator or device.type not in ("cpu", "cuda")
    for draw in range(1, forward.samples):
        before = _generator_states(device)
        output = forward(draw, intercept=intercept)
        if not intercept and not _generator_states(device).equal(before):
            output, intercept = forward(draw), True
        yield Maps(output[None])


def _generator_states(device: torch.device) -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])])
