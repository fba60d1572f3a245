"""Choosing a method on held-out data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from dubito.core.errors import DubitoError
from dubito.core.protocols import FitContext, Posterior, Score
from dubito.posteriors.bbb import BayesByBackprop
from dubito.posteriors.bootstrap import Bootstrap
from dubito.posteriors.concrete import Concrete
from dubito.posteriors.dropout import Dropout
from dubito.posteriors.ensemble import Ensemble
from dubito.posteriors.laplace import Laplace
from dubito.posteriors.point import PointEstimate
from dubito.posteriors.sgld import Langevin
from dubito.posteriors.swag import SWAG

_CANDIDATES: dict[str, Posterior] = {
    each.name: each
    for each in (Laplace(), Dropout(), Concrete(), BayesByBackprop(), Ensemble(), Bootstrap(), Langevin(), SWAG())
}


@dataclass(frozen=True)
class Auto(Posterior):
    """Fits each of ``methods`` with its defaults, and is replaced by the one with the least NLL after calibration.

    A method counts only if it is no worse than the plain model before calibration. SWAG is tried only if it is
    named, because it adds time and has not beaten the others.
    """

    methods: Sequence[str] = tuple(name for name in _CANDIDATES if name != SWAG.name)

    name: ClassVar[str] = "auto"

    def check(self, model: nn.Module) -> None:
        if isinstance(self.methods, str) or not self.methods or not set(self.methods) <= _CANDIDATES.keys():
            raise DubitoError(f"methods is {self.methods!r}; give a list from {', '.join(_CANDIDATES)}.")
        Dropout().check(model)

    def learns(self, model: nn.Module) -> bool:
        return True

    def fitted(self, fit: FitContext) -> Posterior:
        trial = fit.apart()
        plain = trial.score(PointEstimate())
        scores: dict[str, tuple[Posterior, Score]] = {"none": (PointEstimate(), plain)}
        skipped = []
        for name in self.methods:
            try:
                fitted = _CANDIDATES[name].fitted(trial)
                scores[name] = fitted, trial.score(fitted)
            except DubitoError as error:
                skipped.append(f"{name} does not suit this model: {error}")
        eligible = [name for name, (_, score) in scores.items() if name != "none" and score.nll <= plain.nll]
        best = min(eligible, key=lambda name: scores[name][1].calibrated_nll, default="none")
        lines = [f"{'Method':<10} {'NLL':>9} {'Calibrated':>11} {'Passes':>7}"]
        for name, (_, score) in scores.items():
            figures = f"{score.nll:>9.4f} {score.calibrated_nll:>11.4f} {score.seconds / plain.seconds:>7.1f}"
            lines.append(f"{name:<10} {figures}" + ("  chosen" if name == best else ""))
        if best == "none":
            skipped.append(
                "No method matched the plain model on the held-out data, so there is no epistemic uncertainty. Name a "
                "method to have it all the same, or hold out data that the model was not trained on."
            )
        fit.note("\n".join([*lines, *skipped]))
        return scores[best][0]
