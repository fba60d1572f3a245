"""What the samplers share: checked calls of the user's log density, and random numbers that depend on a seed alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import DubitoError, first_line
from dubito.core.seeds import run_seeded, seeded, seeded_operations, torch_generator

LogProb = Callable[[Tensor], Tensor]
"""Maps (chains, D) points to (chains,) log densities, up to a constant. It is minus infinity outside the support."""


def checked_start(init: Any, steps: int, warmup: int) -> Tensor:
    points = torch.as_tensor(init).detach()
    if points.ndim != 2 or not points.numel() or not points.isfinite().all():
        raise DubitoError(f"init has shape {tuple(points.shape)}; give finite values of shape (chains, dimensions).")
    if steps < 1 or warmup < 0:
        raise DubitoError(f"steps is {steps} and warmup is {warmup}; give at least 1 and at least 0.")
    return points.clone() if points.is_floating_point() else points.float()


def evaluated(log_prob: LogProb, points: Tensor) -> Tensor:
    try:
        values = torch.as_tensor(log_prob(points))
    except DubitoError:
        raise
    except (ValueError, RuntimeError, IndexError) as error:
        raise DubitoError(
            f"log_prob failed on points of shape {tuple(points.shape)} ({first_line(error)}); it must take a row for "
            "each chain, and give minus infinity outside its support rather than raise."
        ) from error
    if values.shape != points.shape[:1]:
        raise DubitoError(
            f"log_prob gave shape {tuple(values.shape)} for points of shape {tuple(points.shape)}; give one value "
            "for each row, as by .sum(-1)."
        )
    return values


@dataclass(frozen=True)
class Noise:
    source: torch.Generator

    def normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.source, dtype=like.dtype, device=like.device)

    def uniform(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=self.source, dtype=like.dtype, device=like.device)

    def accepts(self, log_ratio: Tensor) -> Tensor:
        """The Metropolis test. A move to a NaN or infinite density is rejected, as one outside the support is."""
        return self.uniform(log_ratio) < log_ratio.nan_to_num(-1e3, -1e3, -1e3).exp_()


@contextmanager
def seeded_run(log_prob: LogProb | None, start: Tensor, seed: int, others_draw: bool) -> Iterator[Noise]:
    """Check that ``log_prob`` is finite at the ``start``, and seed the sampler and the user's functions.

    Seeding those functions makes a step three times as slow, so it is done only if one of them draws random numbers.
    """
    with seeded_operations(run_seeded, seed) as generators:
        if log_prob and not (values := evaluated(log_prob, start)).isfinite().all():
            chain = int((~values.isfinite()).nonzero()[0])
            raise DubitoError(
                f"log_prob is {values[chain].item()} at the start of chain {chain}; start every chain where it is "
                "finite."
            )
    with seeded(seed) if others_draw or generators.were_used else nullcontext():
        yield Noise(torch_generator(start.device, seed, 1))
