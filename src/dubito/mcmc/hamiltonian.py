"""Hamiltonian Monte Carlo (Neal, 2011)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.seeds import generator
from dubito.mcmc.adaptation import Tuning, run_chains
from dubito.mcmc.chains import Chains
from dubito.mcmc.noise import seeded_run
from dubito.mcmc.target import LogProb, chance_of, checked_start, evaluated

_ACCEPTANCE = 0.75


class Place(NamedTuple):
    points: Tensor
    log_prob: Tensor
    gradient: Tensor


def leapfrog(
    at: Callable[[Tensor], Place], place: Place, momentum: Tensor, tuning: Tuning, count: int
) -> tuple[Place, Tensor]:
    """The momentum is in whitened coordinates, where the mass is 1."""
    for number in range(count):
        momentum = momentum.add(tuning.whitened_gradient(place.gradient), alpha=tuning.step_size / (1 if number else 2))
        place = at(place.points.add(tuning.coloured(momentum), alpha=tuning.step_size))
    return place, momentum.add(tuning.whitened_gradient(place.gradient), alpha=tuning.step_size / 2)


def hmc(
    log_prob: LogProb,
    init: Any,
    steps: int = 1000,
    *,
    seed: int = 0,
    warmup: int = 300,
    step_size: float = 0.5,
    max_leapfrogs: int = 16,
    until_mixed: bool = True,
) -> Chains:
    """With the step size and the mass tuned during the warm-up. ``log_prob`` must be differentiable by torch.

    A path lasts up to half a period of a Gaussian of the measured spread, at random, which avoids resonance.

    Args:
        init: (chains, D) starting points, best spread out. Many chains cost hardly more than one.
        until_mixed: Run up to 31 times as long until the chains agree, and raise ``NotMixedError`` if they never do.
    """

    place: Place
    paths = generator(seed)

    def at(points: Tensor) -> Place:
        with torch.enable_grad():
            values = evaluated(log_prob, leaf := points.detach().requires_grad_())
            if not values.requires_grad:
                raise DubitoError(
                    "log_prob has no gradient; write it with torch operations, or use metropolis_hastings."
                )
            (gradient,) = torch.autograd.grad(values, leaf, torch.ones_like(values), materialize_grads=True)
        # Outside the support a path coasts. It is still reversible, and only its end is judged.
        return Place(points, values.detach(), gradient.nan_to_num(0, 0, 0))

    def move(tuning: Tuning) -> tuple[Tensor, Tensor]:
        nonlocal place
        length, jitter = paths.random(2).tolist()
        count = math.ceil((0.25 + 0.75 * length) * min(max_leapfrogs, 0.8 * math.pi / tuning.step_size))
        momentum = noise.normal(place.points)
        end, last = leapfrog(at, place, momentum, Tuning(tuning.step_size * (0.8 + 0.4 * jitter), tuning.root), count)
        gain = end.log_prob - place.log_prob + (momentum.square() - last.square()).sum(1) / 2
        moved = noise.uniform(gain) < chance_of(gain)
        place = Place(
            *(new.where(moved.view(-1, *[1] * (new.ndim - 1)), old) for new, old in zip(end, place, strict=True))
        )
        return place.points, moved

    with torch.inference_mode(False), torch.no_grad():
        points = checked_start(init, steps, warmup)
        with seeded_run(log_prob, points, seed, others_draw=False) as noise:
            place = at(points)
            return run_chains(move, points, steps, warmup, step_size, _ACCEPTANCE, until_mixed)
