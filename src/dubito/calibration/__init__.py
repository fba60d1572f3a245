"""What is learned from data once the draws are settled: spread, coverage, risk and novelty."""

from dubito.calibration.classes import ClassCalibration
from dubito.calibration.objects import ObjectCalibration, with_usual_spread
from dubito.calibration.regression import RegressionCalibration
from dubito.core.objects import ObjectPrediction
from dubito.core.prediction import Prediction

Calibration = ClassCalibration | RegressionCalibration | ObjectCalibration


def finished(prediction: Prediction, calibration: Calibration | None) -> Prediction:
    """As users get it."""
    if calibration:
        return calibration.after(prediction)
    return with_usual_spread(prediction) if isinstance(prediction, ObjectPrediction) else prediction
