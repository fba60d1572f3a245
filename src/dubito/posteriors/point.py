"""The baseline: the model as it is, with dropout off."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from dubito.core.protocols import Posterior, Sampling


@dataclass(frozen=True)
class PointEstimate(Posterior):
    """One set of weights and no noise, so the epistemic uncertainty is zero."""

    name: ClassVar[str] = "none"
    stochastic: ClassVar[bool] = False

    @property
    def distinct_draws(self) -> int:
        return 1

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        return nullcontext()
