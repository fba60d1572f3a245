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


class ObjectMetrics(Mergeable):
    """It keeps a few numbers for each detection, as COCO's mAP must."""

    def __init__(self) -> None:
        self.pdq, self.precision, self.boxes = PDQ(), MeanAveragePrecision(), RegressionMetrics()
        self._uncertainties: dict[str, ScoreHistogram] = {name: ScoreHistogram() for name in ("confidence", "hybrid")}
        self._columns: dict[str, list[Tensor]] = {}
        self._objects = self._images = 0

    def update(self, found: ObjectPrediction, truth: Objects, unit: int | None = None) -> Matches:
        """One image, at the size of its truth. Images that are not independent of each other share a ``unit``."""
        unit, objects = self._images if unit is None else unit, int((~truth.crowd).sum())
        matches = matched(found, truth)
        self.precision.update(found, truth)
        self.pdq.update(found.only(found.confidence >= SURE), truth)
        self._objects, self._images = self._objects + objects, self._images + 1
        counted, right = matches.found, matches.found.only(matches.is_right)
        uncertainties = {name: 1 - getattr(counted, name) for name in ("confidence", "hybrid", "spatial")}
        for name, values in (uncertainties | ({} if counted.risk is None else {"risk": counted.risk})).items():
            if len(values):
                self._uncertainties.setdefault(name, ScoreHistogram()).update(
                    values.clamp(min=0), (~matches.is_right).long()
                )
        if len(right.boxes):
            self.boxes.update(matches.errors, right.box_std.square(), matches.errors * 0, {"total": right.box_std})
        columns = {"confidence": counted.confidence, "is_right": matches.is_right, "error": matches.errors.abs()}
        counts = {"unit": len(counted.boxes), "object_unit": objects, "image_unit": 1}
        columns |= {name: torch.full([count], unit) for name, count in counts.items()} | {"hybrid": counted.hybrid}
        if right.interval_stds is not None and len(right.boxes):
            columns["covered"] = (matches.errors.abs() <= right.interval_stds * right.box_std).float().mean()
        for name, values in (columns | {"spread": right.box_std, "size": box_sides(right.boxes)}).items():
            self._columns.setdefault(name, []).append(values.flatten().cpu())
        return matches

    def column(self, name: str) -> np.ndarray:
        """One of these, for all images.

        - ``confidence``, ``hybrid``, ``is_right`` and ``unit`` for each detection.
        - ``error``, ``spread`` and ``size`` for each side of a right one.
        - ``object_unit`` for each true object, and ``image_unit`` for each image.
        """
        return torch.cat(self._columns[name]).numpy()

    def relative_errors(self) -> tuple[Tensor, Tensor]:
        """The squared error and the variance of each side of a right detection, in units of the box's size."""
        error, spread, size = (torch.from_numpy(self.column(name)).double() for name in ("error", "spread", "size"))
        return (error / size).square(), (spread / size).square()

    def reliability(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each bin of confidence that has any: its share of the detections, their mean, and their precision."""
        bins = np.minimum(self.column("confidence") * _BINS, _BINS - 1).astype(int)
        counts, confidence, right = (
            np.bincount(bins, each, _BINS) for each in (None, self.column("confidence"), self.column("is_right"))
        )
        used = counts > 0
        return counts[used] / max(len(bins), 1), confidence[used] / counts[used], right[used] / counts[used]

    def result(self) -> dict[str, float]:
        from scipy.stats import spearmanr  # slow to import

        sure, is_right = self.column("confidence") >= SURE, self.column("is_right")
        shares, confidence, precision = self.reliability()
        result = self.precision.result() | self.pdq.result()
        result |= {"true_positives": int((sure & is_right).sum()), "false_positives": int((sure & ~is_right).sum())}
        result |= {
            "objects": self._objects,
            "ece": float(shares @ np.abs(confidence - precision)) if len(shares) else np.nan,
        }
        result |= {f"auroc_{name}": histogram.result()["auroc"] for name, histogram in self._uncertainties.items()}
        boxes = self.boxes.result() if is_right.any() else {}
        result |= {f"box_{name}": boxes.get(name, np.nan) for name in ("mae", "auce", "coverage_90")}
        squared, variance = self.relative_errors()
        result["box_nll"] = float(GAUSSIAN.nll(squared, variance.clamp(min=ZERO_VARIANCE)).mean())
        for name in ("spread", "size"):
            pair = self.column(name), self.column("error")
            both_vary = all(len(np.unique(each)) > 1 for each in pair)
            result[f"box_error_by_{name}"] = float(spearmanr(*pair)[0]) if both_vary else np.nan
        if "covered" in self._columns:
            result["conformal_coverage"] = float(self.column("covered").mean(dtype=float))
        return dict(sorted(result.items())) | {"images": self._images}
