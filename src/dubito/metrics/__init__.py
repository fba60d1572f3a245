"""Streaming, mergeable metrics. They read tensors, never models, and their state has a fixed size."""

from dubito.metrics.calibration import CalibrationHistogram, Reliability
from dubito.metrics.classes import ClassImageSums, ClassMetrics, ClassTable, QualityCurve
from dubito.metrics.confusion import ConfusionMatrix
from dubito.metrics.curves import ErrorCurve, PrecisionRecall, Sparsification
from dubito.metrics.frames import kendall_tau, ranking_iou
from dubito.metrics.regression import CoverageCurve, RegressionImageSums, RegressionMetrics
from dubito.metrics.scores import ScoreHistogram

__all__ = [
    "CalibrationHistogram",
    "ClassImageSums",
    "ClassMetrics",
    "ClassTable",
    "ConfusionMatrix",
    "CoverageCurve",
    "ErrorCurve",
    "PrecisionRecall",
    "QualityCurve",
    "RegressionImageSums",
    "RegressionMetrics",
    "Reliability",
    "ScoreHistogram",
    "Sparsification",
    "kendall_tau",
    "ranking_iou",
]
