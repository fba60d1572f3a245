"""Made-up predictions, and slow twins of the ranking metrics that sort every pixel."""

import numpy as np
import pytest
import torch
from scipy.integrate import trapezoid

from dubito.core.labels import IGNORE


def _class_batch(shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = 4 * torch.randn(shape, generator=generator)
    targets = (logits + 1.5 * torch.randn(shape, generator=generator)).argmax(dim=1)
    targets[torch.rand(targets.shape, generator=generator) < 0.1] = IGNORE
    probs = logits.softmax(dim=1)
    total = torch.special.entr(probs).sum(dim=1)
    noise = torch.rand(total.shape, generator=generator)
    wide = 10 ** (14 * (total / total.max() + noise) / 2 - 8)
    return probs, targets, {"total": total, "wide": wide}


def _mean_kept(errors, scores):
    ordered = np.asarray(errors, dtype=float)[np.argsort(scores)]
    return np.array([ordered[: max(1, percent * len(ordered) // 100)].mean() for percent in range(1, 101)])


def _sorted_ause(errors, scores, finish=lambda mean: mean):
    actual, oracle = finish(_mean_kept(errors, scores)), finish(_mean_kept(errors, errors))
    return trapezoid(actual - oracle, dx=0.01) / actual[-1]


@pytest.fixture(scope="session")
def class_batch():
    return _class_batch


@pytest.fixture(scope="session")
def mean_kept():
    return _mean_kept


@pytest.fixture(scope="session")
def sorted_ause():
    return _sorted_ause
