"""What is learned from data once the draws are settled: spread, coverage, risk and novelty."""

from dubito.calibration.classes import ClassCalibration
from dubito.calibration.objects import ObjectCalibration
from dubito.calibration.regression import RegressionCalibration
from dubito.core.protocols import Task
from dubito.tasks.classes import ClassTask
from dubito.tasks.regression import Regression

Calibration = ClassCalibration | RegressionCalibration | ObjectCalibration


def blank_calibration(task: Task) -> ClassCalibration | RegressionCalibration:
    """One that changes nothing."""
    if isinstance(task, ClassTask):
        return ClassCalibration()
    assert isinstance(task, Regression)
    return RegressionCalibration(noise_shape=task.noise_shape)
