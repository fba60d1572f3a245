"""Calibration for classes: a temperature inside every draw, then conformal limits and the risk model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from dubito.calibration.base import Results, WithRiskModel
from dubito.calibration.conformal import Misses
from dubito.calibration.risk import RiskModel, RiskSamples
from dubito.calibration.seen import NO_PROMISE
from dubito.core.batches import Batch
from dubito.core.evidence import Evidence
from dubito.core.float64 import near_float64
from dubito.core.labels import IGNORE
from dubito.core.maps import Maps
from dubito.core.prediction import ClassPrediction, nonconformity
from dubito.core.records import record
from dubito.core.summary import ClassSummary

_TEMPERATURES = (0.05, 50.0)


@record("class_calibration")
@dataclass(frozen=True)
class ClassCalibration(WithRiskModel):
    """The temperature divides each draw's logits, so total = aleatoric + epistemic still holds."""

    temperature: float = 1.0
    set_limit: float | None = None
    mask_limits: Sequence[float | None] = ()
    risk: RiskModel | None = None

    def before(self, decoded: Maps) -> Maps:
        return replace(decoded, values=decoded.values.to(decoded.dtype) / self.temperature)

    def after(self, prediction: ClassPrediction, evidence: Evidence) -> ClassPrediction:
        risk = self.risk(prediction, evidence) if self.risk else None
        return prediction.with_added(risk=risk, set_limit=self.set_limit, mask_limits=self.mask_limits)

    def describe(self) -> str:
        return (
            f"temperature {self.temperature:.3g}"
            + (", risk" if self.risk else "")
            + NO_PROMISE * self.on_training_images
        )

    def for_training_images(self) -> Self:
        """A model is right too often on those, so they can show that it is too sure, but never the opposite."""
        return type(self)(max(self.temperature, 1.0), on_training_images=True)

    def nll(self, draws: Maps, targets: Tensor) -> float:
        """Of the mean probabilities, for (S, 1, C, N) logits and (1, N) ids."""
        summary = ClassSummary((1, draws.channels, targets.shape[1]), draws.like())
        summary.add(self.before(draws))
        true = summary.probs.gather(1, targets[:, None]) / summary.weight
        return float(-near_float64(true).clamp_(min=1e-38).double().log().mean())

    def fit_scale(self, draws: Maps, targets: Tensor) -> Self:
        """With the temperature of least NLL."""
        from scipy.optimize import minimize_scalar

        def cost(log_temperature: float) -> float:
            # A standard normal prior: without a single error, the NLL alone would fall for ever.
            prior = log_temperature**2 / 2 / targets.numel()
            return type(self)(math.exp(log_temperature)).nll(draws, targets) + prior

        bounds = tuple(map(math.log, _TEMPERATURES))
        return type(self)(math.exp(minimize_scalar(cost, bounds=bounds, options={"xatol": 1e-3}).x))

    def completed(self, results: Results, coverage: float) -> tuple[Self, int]:
        sets, masks, samples = Misses(), None, RiskSamples()
        for prediction, evidence, batch in results:
            targets, masks = batch.labels(), masks or Misses(prediction.shape[1])
            true_probs = prediction.probs.gather(1, targets.clamp(min=0)[:, None])[:, 0]
            sets.add(prediction.set_scores(targets), targets.clamp(max=0), batch.clips)
            masks.add(nonconformity(true_probs), targets, batch.clips)
            self.add_errors(samples, prediction, evidence, batch)
        return self.with_learned(sets, masks, samples, coverage)

    def with_observation(self, results: Results) -> Self:
        samples = RiskSamples()
        for each in results:
            self.add_errors(samples, *each)
        return replace(self, risk=samples.fit())

    def add_errors(self, samples: RiskSamples, prediction: Any, evidence: Evidence, batch: Batch) -> None:
        targets = batch.labels()
        samples.add(prediction, evidence, prediction.labels != targets, targets != IGNORE, batch.is_provoked)

    def with_learned(
        self, sets: Misses, masks: Misses | None, samples: RiskSamples, coverage: float
    ) -> tuple[Self, int]:
        limit, mask_limits = sets.limits(coverage)[0], masks.limits(coverage) if masks else ()
        learned = replace(self, set_limit=limit, mask_limits=mask_limits, risk=samples.fit())
        return replace(learned, coverage=None if limit is None else coverage), sets.units()[0]
