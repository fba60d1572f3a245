"""What the calibrations of all tasks share."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.evidence import Evidence
from dubito.core.maps import Maps

Results = Iterable[tuple[Any, Evidence, Batch]]
"""Predictions for held-out batches, whose targets are lined up with them."""

LACKS_INPUTS = "The risk was learned with features that this call did not give; calibrate again."


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """``task.calibration()`` gives one that changes nothing. ``fit_scale`` and then ``completed`` learn the rest.

    Attributes:
        coverage: Of its conformal sets or intervals, if it has any.
        on_training_images: It was learned on images that the model may have trained on, and so promises nothing.
        learned_on: The fingerprints of the held-out images that it was learned on.
        observed: The same calibration with the risk that reads the observer, for use while that is on.
    """

    coverage: float | None = None
    on_training_images: bool = False
    learned_on: Tensor | None = field(default=None, repr=False, compare=False)
    observed: "Calibration | None" = field(default=None, repr=False, compare=False)

    @property
    def gives_risk(self) -> bool:
        return False

    @property
    def observer_weight(self) -> float:
        """The share that the observer, or the head that it taught, has in the risk."""
        return 0.0

    def before(self, decoded: Maps) -> Maps:
        """Applied to each group of draws."""
        return decoded

    def after(self, prediction: Any, evidence: Evidence) -> Any:
        """Applied to their summary."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def nll(self, draws: Maps, targets: Tensor) -> float:
        """Of the prediction from (S, 1, K, N) draws at sampled pixels. Only a task with a likelihood needs it."""
        raise NotImplementedError

    def fit_scale(self, draws: Maps, targets: Tensor) -> Self:
        """With the temperature or the variance that gives the least ``nll``."""
        raise NotImplementedError

    def completed(self, results: Results, coverage: float) -> tuple[Self, int]:
        """With what is learned from whole predictions, and the number of independent images or clips among them."""
        raise NotImplementedError

    def with_observation(self, results: Results) -> Self:
        """With its risk learned anew, from results that have an observation. Half of them are provoked."""
        raise NotImplementedError

    def without_risk(self) -> Self:
        """Without any risk that reads the signals."""
        return self

    def for_training_images(self) -> Self | None:
        """The part that still holds if the model had trained on the images."""
        return None


class WithRiskModel(Calibration):
    """Its field ``risk`` is None, or a learned model that has the observer's ``weight``."""

    risk: Any

    @property
    def gives_risk(self) -> bool:
        return self.risk is not None

    @property
    def observer_weight(self) -> float:
        return self.risk.weight if self.risk else 0.0

    def without_risk(self) -> Self:
        return replace(self, risk=None)  # type: ignore[call-arg]
