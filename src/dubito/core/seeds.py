"""Randomness that is passed in, and leaves the caller's generators as they were."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def generator(*key: int) -> np.random.Generator:
    """A generator that depends on ``key`` alone, so it is the same for every device."""
    return np.random.default_rng([len(key), *(part % 2**64 for part in key)])


@contextmanager
def borrowed_generators(device: torch.device, *key: int) -> Iterator[Callable[[], bool]]:
    """Seed torch's global generators from ``key`` for a while. Yields a check of whether they were used."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    saved = [each.get_state() for each in generators]
    seeded = [each.manual_seed(int(generator(*key).integers(2**63))).get_state() for each in generators]
    try:
        yield lambda: any(not each.get_state().equal(state) for each, state in zip(generators, seeded, strict=True))
    finally:
        for each, state in zip(generators, saved, strict=True):
            each.set_state(state)
