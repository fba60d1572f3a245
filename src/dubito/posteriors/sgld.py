"""Stochastic-gradient MCMC over the last layers, from the trained weights on."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from torch import nn

from dubito.core.errors import DubitoError
from dubito.core.protocols import FitContext
from dubito.optim import PSGLD, SGHMC, SGLD, Collector, CyclicalSchedule
from dubito.optim.descent import descend
from dubito.posteriors.parts.members import Members
from dubito.posteriors.parts.trainer import Tensors, Trainer, fresh_leaves, sizes_of
from dubito.posteriors.parts.weights import WeightSets

_SAMPLERS = {"sgld": SGLD, "psgld": PSGLD, "sghmc": SGHMC}
_BURN_IN, _EXPLORATION = 0.2, 0.5  # shares of the run, and of a cycle


@dataclass(frozen=True, kw_only=True)
class Langevin(Members):
    """The prior is around the trained weights, and as wide as they are large.

    Attributes:
        sampler: ``"sgld"``, ``"psgld"`` (preconditioned) or ``"sghmc"`` (with momentum).
        cycles: Of the step size. 0 keeps it constant, and passes over the first fifth of the steps.
        temperature: Below 1, the posterior is narrower.
    """

    sampler: str = "sghmc"
    cycles: int = 0
    temperature: float = 1.0
    members: int = 16
    steps: int = 1000

    name: ClassVar[str] = "sgld"
    positive_options: ClassVar = (*Members.positive_options, "temperature")

    def check(self, model: nn.Module) -> None:
        super().check(model)
        if self.sampler not in _SAMPLERS or self.cycles < 0:
            raise DubitoError(
                f"sampler is {self.sampler!r} and cycles is {self.cycles}; use {', '.join(_SAMPLERS)}, and at least 0."
            )
        if self.steps < 4 * max(self.members, self.cycles):
            raise DubitoError(f"{self.steps} steps are too few; give at least 4 for each member and for each cycle.")

    def fitted(self, fit: FitContext) -> Self:
        trainer, names = self.trainer(fit)
        sizes, tensors = sizes_of(fit.model, names), fresh_leaves(fit.model, names)
        chain = nn.ParameterList(tensors.values())
        tensors = dict(zip(names, chain, strict=True))
        optimizer = _SAMPLERS[self.sampler](
            self._groups(trainer, tensors, sizes),
            1.0,
            trainer.observations,
            prior_std=math.inf,
            temperature=self.temperature,
        )
        schedule = CyclicalSchedule(optimizer, self.steps // self.cycles, _EXPLORATION) if self.cycles else None
        burn_in = 0 if schedule else int(_BURN_IN * self.steps)
        usable = self.cycles * int(schedule.cycle * (1 - _EXPLORATION)) if schedule else self.steps - burn_in
        collector = Collector(chain, burn_in, max(1, usable // self.members))
        for _ in descend(optimizer, trainer.picks(0), trainer.anchored_loss(tensors, sizes), self.name, schedule):
            collector.step(schedule is None or schedule.sampling)
        members = [dict(zip(names, each.values(), strict=True)) for each in collector.samples[-self.members :]]
        return replace(self, learned=WeightSets.of(members))

    def _groups(self, trainer: Trainer, tensors: Tensors, sizes: dict[str, float]) -> list[dict[str, Any]]:
        """Small batches ask for a wide margin to the steps that are unstable, more so with momentum."""
        steepest = trainer.steepest_curvature(tensors, sizes)
        if self.sampler != "psgld":
            rate = self.learning_rate or (0.2 if self.sampler == "sghmc" else 0.5) / steepest
            return [{"params": list(tensors.values()), "lr": rate}]
        # At a trained optimum the gradient is nearly 0, so only the damping bounds the first steps.
        rates = trainer.rates(sizes, 0.005).items()
        return [{"params": [tensors[name]], "lr": rate, "damping": rate * steepest / 10} for name, rate in rates]
