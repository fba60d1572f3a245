"""Hamiltonian Monte Carlo (Neal, 2011)."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.seeds import generator
from dubito.mcmc.adaptation import Tuning, run_chains
from dubito.mcmc.chains import Chains
from dubito.mcmc.target import LogProb, checked_start, evaluated, seeded_run

_ACCEPTANCE = 0.75


class State(NamedTuple):
    points: Tensor
    log_prob: Tensor
    gradient: Tensor


def state_at(log_prob: LogProb, points: Tensor) -> State:
    with torch.enable_grad():
        values = evaluated(log_prob, leaf := points.detach().requires_grad_())
        if not values.requires_grad:
            raise DubitoError("log_prob has no gradient; write it with torch operations, or use metropolis_hastings.")
        (gradient,) = torch.autograd.grad(values, leaf, torch.ones_like(values), materialize_grads=True)
    # Outside the support the gradient counts as 0. The path is still reversible, and only its end is judged.
    return State(points, values.detach(), gradient.nan_to_num(0, 0, 0))


def leapfrog(log_prob: LogProb, state: State, momentum: Tensor, tuning: Tuning, count: int) -> tuple[State, Tensor]:
    """Take ``count`` steps. The momentum is in whitened coordinates, where the mass is 1."""
    for number in range(count):
        momentum = momentum.add(tuning.whitened_gradient(state.gradient), alpha=tuning.step_size / (1 if number else 2))
        state = state_at(log_prob, state.points.add(tuning.coloured(momentum), alpha=tuning.step_size))
    return state, momentum.add(tuning.whitened_gradient(state.gradient), alpha=tuning.step_size / 2)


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
    """Sample a ``log_prob`` that torch can differentiate. The step size and the mass are tuned during the warm-up.

    Each path has a random length, which avoids resonance: up to half a period of a Gaussian of the measured spread.

    Args:
        init: (chains, D) starting points, best spread out. Many chains cost hardly more than one.
        until_mixed: Run up to 31 times as long until the chains agree, and raise ``NotMixedError`` if they never do.
    """
    state: State
    paths = generator(seed)

    def move(tuning: Tuning) -> tuple[Tensor, Tensor]:
        nonlocal state
        length, jitter = paths.random(2).tolist()
        count = math.ceil((0.25 + 0.75 * length) * min(max_leapfrogs, 0.8 * math.pi / tuning.step_size))
        momentum, jittered = noise.normal(state.points), Tuning(tuning.step_size * (0.8 + 0.4 * jitter), tuning.root)
        end, last = leapfrog(log_prob, state, momentum, jittered, count)
        moved = noise.accepts(end.log_prob - state.log_prob + (momentum.square() - last.square()).sum(1) / 2)
        points = end.points.where(moved[:, None], state.points)
        gradient = end.gradient.where(moved[:, None], state.gradient)
        state = State(points, end.log_prob.where(moved, state.log_prob), gradient)
        return points, moved

    with torch.inference_mode(False), torch.no_grad():
        points = checked_start(init, steps, warmup)
        with seeded_run(log_prob, points, seed, others_draw=False) as noise:
            state = state_at(log_prob, points)
            return run_chains(move, points, steps, warmup, step_size, _ACCEPTANCE, until_mixed)
