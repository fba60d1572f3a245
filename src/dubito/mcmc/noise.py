"""The random numbers of a run of chains, which depend on its seed alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.seeds import run_seeded, seeded, seeded_operations, torch_generator
from dubito.mcmc.target import LogProb, check_finite, evaluated


@dataclass(frozen=True)
class Noise:
    source: torch.Generator

    def normal(self, like: Tensor) -> Tensor:
        return self._drawn(torch.randn, like)

    def uniform(self, like: Tensor) -> Tensor:
        return self._drawn(torch.rand, like)

    def _drawn(self, draw: Callable[..., Tensor], like: Tensor) -> Tensor:
        return draw(like.shape, generator=self.source, dtype=like.dtype, device=like.device)


@contextmanager
def seeded_run(log_prob: LogProb | None, start: Tensor, seed: int, others_draw: bool) -> Iterator[Noise]:
    """Checks ``log_prob`` at the ``start``. The seed also covers its draws, and those of the user's other functions.

    Standing in for the global generator makes a step three times as slow, so it is done only if any of them draws.
    """
    with seeded_operations(run_seeded, seed) as generators:
        if log_prob:
            check_finite(evaluated(log_prob, start), "log_prob")
    with seeded(seed) if others_draw or generators.were_used else nullcontext():
        yield Noise(torch_generator(start.device, seed, 1))
