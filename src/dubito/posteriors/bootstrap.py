"""Bootstrap ensembles (Efron, 1979): each member learns from its own resample of the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from dubito.core.seeds import generator
from dubito.posteriors.parts.members import SeparateMembers
from dubito.posteriors.parts.trainer import Tensors, Trainer


@dataclass(frozen=True, kw_only=True)
class Bootstrap(SeparateMembers):
    """A member's resample is of whole examples, and fixed for its whole run."""

    name: ClassVar[str] = "bootstrap"

    def diversify(self, trainer: Trainer, start: Tensors, sizes: dict[str, float], number: int) -> Sequence[Tensor]:
        return resampled(trainer.sizes, generator(number, sum(trainer.sizes)))


def resampled(sizes: Sequence[int], rng: np.random.Generator) -> Sequence[Tensor]:
    """How often each example is drawn, in as many draws with replacement as there are examples."""
    total = sum(sizes)
    return torch.from_numpy(np.bincount(rng.integers(total, size=total), minlength=total)).split(list(sizes))
