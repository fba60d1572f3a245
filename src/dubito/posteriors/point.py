"""The baseline: the model as it is, with dropout off."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from dubito.core.protocols import Posterior, Sampling, Site


@dataclass(frozen=True)
class PointEstimate:
    """One set of weights and no noise, so the epistemic uncertainty is zero."""

    name: ClassVar[str] = "none"
    stochastic: ClassVar[bool] = False

    def check(self, model: nn.Module) -> None:
        """Any model will do."""

    def placed(self, model: nn.Module, survey: Callable[[Posterior], Sequence[Site]]) -> Posterior:
        return self

    def alternatives(self, placed: Posterior) -> Sequence[Posterior]:
        return []

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        return nullcontext()
