"""What the methods that train several sets of weights share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from torch import nn

from dubito.core.errors import DubitoError
from dubito.core.modules import copied
from dubito.core.protocols import FitContext
from dubito.posteriors.parts.trainer import Counts, Tensors, Trained, Trainer, fresh_leaves, sizes_of
from dubito.posteriors.parts.weights import WeightSets

MOST_MEMBERS = 1000


@dataclass(frozen=True, kw_only=True)
class Members(Trained):
    """Each draw is one of so many ``members``."""

    members: int = 5
    learned: WeightSets | None = field(default=None, repr=False)

    @property
    def distinct_draws(self) -> int | None:
        return len(self.learned) if self.learned else None

    def check(self, model: nn.Module) -> None:
        super().check(model)
        if not isinstance(self.members, int) or not 2 <= self.members <= MOST_MEMBERS:
            raise DubitoError(f"members is {self.members!r}; give a whole number from 2 to {MOST_MEMBERS:,}.")


@dataclass(frozen=True, kw_only=True)
class SeparateMembers(Members):
    """Each member trains alone, under a prior around where it starts that is as wide as the weights are large.

    Attributes:
        fresh: Start each from newly initialised layers, as in a classic deep ensemble, under a prior ten times as
            wide. It needs more ``steps``.
    """

    fresh: bool = False

    def fitted(self, fit: FitContext) -> Self:
        trainer, names = self.trainer(fit)
        return replace(self, learned=WeightSets.of([self._member(trainer, names, n) for n in range(self.members)]))

    def _member(self, trainer: Trainer, names: Sequence[str], number: int) -> Tensors:
        model, trainer = trainer.fit.model, replace(trainer, title=f"member {number + 1} of {self.members}")
        sizes, tensors = sizes_of(model, names), fresh_leaves(_reset(model, names) if self.fresh else model, names)
        counts = self.diversify(trainer, tensors, sizes, number)
        loss = trainer.anchored_loss(tensors, {name: size * (10 if self.fresh else 1) for name, size in sizes.items()})
        rates = trainer.rates(sizes, 0.1 if self.fresh else 0.02)
        trainer.minimise(tensors, rates, partial(loss, counts=counts), seed=number)
        return tensors

    def diversify(self, trainer: Trainer, start: Tensors, sizes: dict[str, float], number: int) -> Counts | None:
        """Set a member apart: move its ``start``, or return how often it takes each example."""
        raise NotImplementedError


def _reset(model: nn.Module, names: Sequence[str]) -> nn.Module:
    model = copied(model)
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in names):
        getattr(model.get_submodule(owner), "reset_parameters", lambda: None)()
    return model
