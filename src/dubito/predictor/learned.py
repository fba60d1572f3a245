"""What ``fit`` and ``calibrate`` learned, as JSON settings and named tensors."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from dubito.calibration.density import Density
from dubito.calibration.novelty import Novelty
from dubito.calibration.risk import RiskModel
from dubito.predictor.fitting import calibration_type
from dubito.predictor.predictor import Predictor
from dubito.runners.taps import Tap


def flattened(predictor: Predictor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Each tensor's place in the settings holds its name."""
    tensors: dict[str, Tensor] = {}

    def flatten(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value
            return {"tensor": name}
        if isinstance(value, dict):
            return {key: flatten(part, f"{name}.{key}") for key, part in value.items()}
        if isinstance(value, (list, tuple)):
            return [flatten(part, f"{name}.{index}") for index, part in enumerate(value)]
        return value

    calibration, novelty = predictor.calibration, predictor.novelty
    parts = {
        "calibration": calibration and asdict(calibration),
        "novelty": novelty
        and {
            "false_alarm_rate": novelty.false_alarm_rate,
            "densities": [{"tap": asdict(tap), "density": asdict(each)} for tap, each in novelty.densities.items()],
        },
    }
    return {name: flatten(part, name) for name, part in parts.items()}, tensors


def restore_learned(predictor: Predictor, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    def filled(options: Mapping[str, Any]) -> dict[str, Any]:
        return {name: tensors[each["tensor"]] if isinstance(each, dict) else each for name, each in options.items()}

    if novelty := settings["novelty"]:
        densities = {Tap(**each["tap"]): Density(**filled(each["density"])) for each in novelty["densities"]}
        predictor.novelty = Novelty(densities, novelty["false_alarm_rate"])
    if calibration := settings["calibration"]:
        risk = {"risk": RiskModel(**filled(calibration["risk"]))} if calibration.get("risk") else {}
        predictor.calibration = calibration_type(predictor.task)(**calibration | risk)
