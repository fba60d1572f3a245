"""Metropolis-Hastings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dubito.mcmc.adaptation import Tuning, run_chains
from dubito.mcmc.chains import Chains
from dubito.mcmc.target import LogProb, checked_start, evaluated, seeded_run


@torch.no_grad()
def metropolis_hastings(
    log_prob: LogProb,
    init: Any,
    steps: int = 2000,
    *,
    seed: int = 0,
    warmup: int = 500,
    step_size: float | None = None,
    propose: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None,
    until_mixed: bool = True,
) -> Chains:
    """Sample by a Gaussian random walk whose size and covariance are tuned during the warm-up.

    Args:
        init: (chains, D) starting points, best spread out. Many chains cost hardly more than one.
        step_size: Where the tuning starts. With ``warmup=0`` it is the standard deviation of every step.
        propose: Replaces the walk. It takes points x, and returns new points y and ln q(x | y) - ln q(y | x) for each.
        until_mixed: Run up to 31 times as long until the chains agree, and raise ``NotMixedError`` if they never do.
    """
    points = checked_start(init, steps, warmup)
    current: Tensor

    def move(tuning: Tuning) -> tuple[Tensor, Tensor]:
        nonlocal points, current
        if propose:
            proposals, correction = propose(points)
        else:
            proposals = torch.add(points, tuning.coloured(noise.normal(points)), alpha=tuning.step_size)
        proposed = evaluated(log_prob, proposals)
        moved = noise.accepts(proposed - current + correction if propose else proposed - current)
        points, current = proposals.where(moved[:, None], points), proposed.where(moved, current)
        return points, moved

    with seeded_run(log_prob, points, seed, others_draw=bool(propose)) as noise:
        current = evaluated(log_prob, points)
        # The best size and rate for a Gaussian target (Gelman, Roberts and Gilks, 1996).
        size, acceptance = step_size or 2.38 / points.shape[1] ** 0.5, 0.234 + 0.206 / points.shape[1]
        return run_chains(move, points, steps, warmup, size, acceptance, until_mixed)
