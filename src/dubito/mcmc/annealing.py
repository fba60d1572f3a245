"""Simulated annealing (Kirkpatrick et al., 1983): Metropolis steps while the temperature falls."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from dubito.core.errors import DubitoError
from dubito.core.seeds import generator

State = TypeVar("State")


@dataclass(frozen=True)
class Annealed(Generic[State]):
    """The best state that was seen, its energy, and the share of the moves that were accepted."""

    state: State
    energy: float
    acceptance: float


def anneal(
    energy: Callable[[State], float],
    init: State,
    propose: Callable[[State, np.random.Generator], State],
    *,
    steps: int = 1000,
    temperature: float = 1.0,
    cooling: float | None = None,
    seed: int = 0,
) -> Annealed[State]:
    """Look for the state of least ``energy``. A move to one of NaN or infinite energy is refused.

    Args:
        propose: Returns a new state near the given one, which it must not change.
        cooling: The temperature is multiplied by it at each step. By default it falls a thousandfold over the run.

    Example:
        >>> anneal(lambda x: (x - 7) ** 2, 0, lambda x, rng: x + int(rng.choice([-1, 1]))).state
        7
    """
    cooling = 1e-3 ** (1 / max(steps, 1)) if cooling is None else cooling
    if steps < 0 or not temperature > 0 or not 0 < cooling <= 1:
        raise DubitoError(
            f"steps is {steps}, temperature {temperature} and cooling {cooling}; give at least 0, more than 0, and a "
            "share above 0."
        )
    state, current = init, float(energy(init))
    if not math.isfinite(current):
        raise DubitoError(f"The energy at the start is {current}; start where it is finite.")
    rng, best, least, accepted = generator(seed), state, current, 0
    for step in range(steps):
        proposed = float(energy(candidate := propose(state, rng)))
        if math.isfinite(proposed) and proposed - current <= temperature * cooling**step * rng.exponential():
            state, current, accepted = candidate, proposed, accepted + 1
            if current < least:
                best, least = state, current
    return Annealed(best, least, accepted / max(steps, 1))
