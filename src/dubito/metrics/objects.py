"""Every metric for detections and instances, in one pass."""

import numpy as np
import torch
from torch import Tensor

from dubito.core.boxes import box_sides
from dubito.core.noise_shapes import GAUSSIAN
from dubito.core.objects import SURE, ObjectPrediction, Objects
from dubito.metrics.coco import MeanAveragePrecision
from dubito.metrics.matching import Matches, matched
from dubito.metrics.pdq import PDQ
from dubito.metrics.regression import ZERO_VARIANCE, RegressionMetrics
from dubito.metrics.scores import ScoreHistogram
from dubito.metrics.tally import Mergeable

_BINS = 10
_SCORES = ("confidence", "hybrid", "spatial", "risk")


class ObjectMetrics(Mergeable):
    """Unlike the other metrics it keeps a few numbers for each detection, as COCO's mAP must."""

    def __init__(self) -> None:
        self.pdq, self.precision = PDQ(), MeanAveragePrecision()
        self._columns: dict[str, list[Tensor]] = {}

    def update(self, found: ObjectPrediction, truth: Objects, unit: int | None = None) -> Matches:
        """Add one image, at the size of its truth. Images that are not independent of each other share a ``unit``."""
        matches = matched(found, truth)
        self.precision.update(found, truth)
        self.pdq.update(found.only(found.confidence >= SURE), truth)
        counted, right, errors = matches.found, matches.found.only(matches.is_right), matches.errors.abs()
        columns = {name: values for name in _SCORES if (values := getattr(counted, name)) is not None}
        columns |= {"is_right": matches.is_right, "error": errors, "spread": right.box_std}
        columns["size"] = box_sides(right.boxes)
        unit = len(self._columns.get("image_unit", ())) if unit is None else unit
        counts = {"unit": len(counted.boxes), "object_unit": int((~truth.crowd).sum()), "image_unit": 1}
        columns |= {name: torch.full([count], unit) for name, count in counts.items()}
        if right.interval_stds is not None and len(errors):
            columns["covered"] = (errors <= right.interval_stds * right.box_std).float().mean()
        for name, values in columns.items():
            self._columns.setdefault(name, []).append(values.flatten().cpu())
        return matches

    def column(self, name: str) -> np.ndarray:
        """One of these, joined over all images.

        - ``confidence``, ``hybrid``, ``spatial``, any ``risk``, ``is_right`` and ``unit`` for each detection.
        - ``error``, ``spread`` and ``size`` for each side of a right one.
        - ``object_unit`` for each true object, and ``image_unit`` for each image.
        """
        return torch.cat(self._columns[name]).numpy()

    @property
    def boxes(self) -> RegressionMetrics:
        """The sides of the right detections as a regression, in pixels."""
        error, spread = (torch.cat(self._columns[name]) for name in ("error", "spread"))
        (metrics := RegressionMetrics()).update(error, spread.square(), torch.zeros_like(error), {})
        return metrics

    def relative_errors(self) -> tuple[Tensor, Tensor]:
        """The squared error and the variance of each side of a right detection, in units of the box's size."""
        error, spread, size = (torch.from_numpy(self.column(name)).double() for name in ("error", "spread", "size"))
        return (error / size).square(), (spread / size).square()

    def reliability(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each bin of confidence that has any: its share of the detections, their mean, and their precision."""
        confidence, is_right = self.column("confidence"), self.column("is_right")
        bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
        counts, sums, right = (np.bincount(bins, each, _BINS) for each in (None, confidence, is_right))
        used = counts > 0
        return counts[used] / max(len(bins), 1), sums[used] / counts[used], right[used] / counts[used]

    def result(self) -> dict[str, float]:
        from scipy.stats import spearmanr  # slow to import

        sure, is_right = self.column("confidence") >= SURE, self.column("is_right")
        shares, confidence, precision = self.reliability()
        result = self.precision.result() | self.pdq.result()
        result |= {"true_positives": int((sure & is_right).sum()), "false_positives": int((sure & ~is_right).sum())}
        result["objects"] = len(self.column("object_unit"))
        result["ece"] = float(shares @ np.abs(confidence - precision)) if len(shares) else np.nan
        for name in self._columns.keys() & _SCORES if len(is_right) else ("confidence", "hybrid"):
            scores, histogram = torch.cat(self._columns[name]), ScoreHistogram()
            histogram.update((scores if name == "risk" else 1 - scores).clamp(min=0), torch.from_numpy(~is_right))
            result[f"auroc_{name}"] = histogram.result()["auroc"]
        boxes = self.boxes.result()
        result |= {f"box_{name}": boxes[name] for name in ("mae", "auce", "coverage_90")}
        squared, variance = self.relative_errors()
        result["box_nll"] = float(GAUSSIAN.nll(squared, variance.clamp(min=ZERO_VARIANCE)).mean())
        for name in ("spread", "size"):
            pair = self.column(name), self.column("error")
            both_vary = all(len(np.unique(each)) > 1 for each in pair)
            result[f"box_error_by_{name}"] = float(spearmanr(*pair)[0]) if both_vary else np.nan
        if "covered" in self._columns:
            result["conformal_coverage"] = float(self.column("covered").mean(dtype=float))
        return dict(sorted(result.items())) | {"images": len(self.column("image_unit"))}
