"""What ``fit`` and ``calibrate`` learned, as JSON settings and named tensors."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from dubito.calibration.classes import ClassCalibration
from dubito.calibration.density import Density
from dubito.calibration.network import SmallNetwork
from dubito.calibration.novelty import Novelty
from dubito.calibration.objects import ObjectCalibration
from dubito.calibration.opinion import SecondOpinion
from dubito.calibration.regression import RegressionCalibration
from dubito.calibration.risk import RiskModel
from dubito.posteriors.bbb import WeightGaussians
from dubito.posteriors.concrete import LearnedRates
from dubito.posteriors.distill import Student
from dubito.posteriors.parts.kronecker import Factors
from dubito.posteriors.parts.layer_gaussians import LayerGaussians
from dubito.posteriors.parts.weights import WeightSets
from dubito.predictor.predictor import Predictor
from dubito.predictor.probe import Probe
from dubito.runners.taps import Tap

PARTS = ("novelty", "second_opinion", "calibration")
LEARNED = (*PARTS, "posterior")
# These names, and the field names of these classes, are part of the saved format.
_KINDS: dict[str, type] = {
    "class_calibration": ClassCalibration,
    "density": Density,
    "network": SmallNetwork,
    "novelty": Novelty,
    "object_calibration": ObjectCalibration,
    "regression_calibration": RegressionCalibration,
    "risk": RiskModel,
    "second_opinion": SecondOpinion,
    "tap": Tap,
    "probe": Probe,
    "factors": Factors,
    "layer_gaussians": LayerGaussians,
    "learned_rates": LearnedRates,
    "student": Student,
    "weight_gaussians": WeightGaussians,
    "weight_sets": WeightSets,
}


def learned_by(predictor: Predictor) -> dict[str, Any]:
    return {part: getattr(predictor, part) for part in PARTS} | {"posterior": predictor.posterior.learned}


def flattened(parts: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Each tensor's place in the settings holds its name."""
    tensors: dict[str, Tensor] = {}

    def flatten(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value
            return {"tensor": name}
        if is_dataclass(value):
            kind = next(kind for kind, each in _KINDS.items() if type(value) is each)
            return {"kind": kind} | {f.name: flatten(getattr(value, f.name), f"{name}.{f.name}") for f in fields(value)}
        if isinstance(value, (list, tuple)):
            return [flatten(part, f"{name}.{index}") for index, part in enumerate(value)]
        return value

    return {part: flatten(value, part) for part, value in parts.items()}, tensors


def rebuilt(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [rebuilt(part, tensors) for part in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    return _KINDS[value["kind"]](**{name: rebuilt(part, tensors) for name, part in value.items() if name != "kind"})
