"""Bootstrap ensembles (Efron, 1979): each member learns from its own resample of the data."""

from dataclasses import dataclass
from typing import ClassVar

from dubito.core.seeds import generator
from dubito.posteriors.parts.members import SeparateMembers
from dubito.posteriors.parts.trainer import Counts, Tensors, Trainer


@dataclass(frozen=True, kw_only=True)
class Bootstrap(SeparateMembers):
    """A member's resample is of whole examples, and fixed for its whole run."""

    name: ClassVar[str] = "bootstrap"

    def diversify(self, trainer: Trainer, start: Tensors, sizes: dict[str, float], number: int) -> Counts:
        return trainer.resampled(range(len(trainer.sizes)), generator(number, sum(trainer.sizes)))
