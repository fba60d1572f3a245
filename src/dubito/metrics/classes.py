"""Every metric for classification and segmentation, in one pass."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.metrics import curves
from dubito.metrics.calibration import CalibrationHistogram, Reliability
from dubito.metrics.confusion import ClassCounts, GroupedCounts, class_mean
from dubito.metrics.grading import brier_score, grade, widen
from dubito.metrics.patches import PatchHistogram
from dubito.metrics.scores import Rankings, log_bins, num_log_bins
from dubito.metrics.tally import Floats, Mergeable, Tally, image_sums, ratio

CONFIDENT = 0.9
_MAX_CLASS_BITS = 6
_MAX_CLASS_BINS = 300_000  # classes times bins, at 48 bytes each


@dataclass(frozen=True)
class ClassImageSums:
    """Sums over each image's labelled pixels, (B,)."""

    valid: Floats
    wrong: Floats
    confidently_wrong: Floats
    uncertainty: Floats  # the lead score


@dataclass(frozen=True)
class QualityCurve:
    """The quality of the surest pixels, by the lead score, against the share kept, 0.01 to 1."""

    kept: Floats
    accuracy: Floats
    miou: Floats


@dataclass(frozen=True)
class ClassTable:
    """One value for each true class, (C,); NaN where the class gives nothing to divide by."""

    iou: Floats
    accuracy: Floats
    frequency: Floats
    uncertainty: Floats  # the mean of the lead score


def confident_quality(unsure: ClassCounts, confident: ClassCounts) -> dict[str, float]:
    """The four measures of VQ-BNN (Park et al. 2021), whose mIoU counts only classes in the targets."""
    num_confident, unsure_misses = confident.support.sum(), unsure.misses.sum()
    return {
        "acc_90": float(confident.accuracy),
        "iou_90": float(class_mean(confident.iou[confident.support > 0])),
        "unc_90": float(ratio(unsure_misses, unsure_misses + confident.misses.sum())),
        "freq_90": float(ratio(num_confident, num_confident + unsure.support.sum())),
    }


class ClassMetrics(Mergeable):
    """Accuracy, calibration and how well uncertainty scores find errors, pooled over all labelled pixels.

    The lead score is the first of `scores`, or 1 - confidence if there are none. PAvPU, `quality` and
    `class_table` use it alone.

    >>> metrics = ClassMetrics(num_classes=2)
    >>> probs, targets = torch.tensor([[0.9, 0.1], [0.6, 0.4]]), torch.tensor([0, 1])
    >>> sums = metrics.update(probs, targets, {"total": torch.tensor([0.33, 0.67])})
    >>> metrics.result()["auroc_total"]
    1.0
    """

    settings = ("num_classes", "_class_bits")

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self._rankings = Rankings(num_rows=2)  # first, since a merge that it refuses must change nothing
        affordable = _MAX_CLASS_BINS // (num_classes * num_log_bins(0))
        self._class_bits = min(max(affordable.bit_length() - 1, 0), _MAX_CLASS_BITS)
        self._classes = GroupedCounts(num_classes, 2 * num_log_bins(self._class_bits))
        self._lead_sums = Tally(num_classes, 1, num_weights=1)
        self._calibration = CalibrationHistogram()
        self._patches = PatchHistogram()

    @property
    def score_names(self) -> list[str]:
        return self._rankings.names

    @torch.inference_mode()
    def update(
        self,
        probs: Tensor,
        targets: Tensor,
        scores: Mapping[str, Tensor],
        labels: Tensor | None = None,
        confidence: Tensor | None = None,
    ) -> ClassImageSums:
        """Add a batch. One that is refused changes nothing.

        Args:
            probs: (B, C, *) probabilities, with any number of spatial axes.
            targets: (B, *) class ids, IGNORE where unlabelled.
            scores: Non-negative (B, *) maps, higher where less sure, with the same names in every batch.
            labels: The argmax of `probs`, if known.
            confidence: The max of `probs`, if known.
        """
        if probs.shape[1:2] != (self.num_classes,):
            raise DubitoError(f"found probs of shape {tuple(probs.shape)}; expected (batch, {self.num_classes}, ...)")
        graded = grade(probs, targets, labels, confidence)
        self._rankings.add(graded.wrong, brier_score(probs, graded.target_prob), scores)
        self._calibration.add(graded)

        labelled = (graded.wrong - IGNORE).clamp_(max=1)
        wrong = graded.wrong.clamp(min=0)
        confident = (graded.confidence > CONFIDENT).int()
        lead = widen(next(iter(scores.values()))) if scores else 1 - graded.confidence
        lead = (lead * labelled).nan_to_num_(0)
        self._classes.add(graded, confident.add(log_bins(lead, self._class_bits), alpha=2))
        self._lead_sums.add(graded.targets, torch.zeros_like(wrong), lead)
        self._patches.add(labelled, wrong, lead)
        return ClassImageSums(*map(image_sums, (labelled, wrong, wrong * confident, lead)))

    def result(self) -> dict[str, float]:
        """Every metric by its key. Rates are fractions, and what is undefined is NaN."""
        by_confidence = self._class_counts().sum(axis=2)
        count, lead_sum = self._lead_sums.read().sum(axis=(1, 2))
        result = {
            **ClassCounts(*by_confidence.sum(axis=2)).result(),
            **self._calibration.result(),
            "brier": float(self._rankings.mean_loss().error[-1]),
            **confident_quality(ClassCounts(*by_confidence[..., 0]), ClassCounts(*by_confidence[..., 1])),
            "pavpu": self._patches.pavpu(threshold=float(ratio(lead_sum, count))),
        }
        for name in self.score_names:
            right, wrong = self._rankings.counts(name)
            result[f"auroc_{name}"] = curves.auroc(right, wrong)
            result[f"aupr_{name}"] = curves.average_precision(self.precision_recall(name))
            result[f"ause_{name}"] = curves.ause(self.sparsification(name))
            result[f"aurc_{name}"] = curves.aurc(right + wrong, wrong)
        return result

    def reliability(self) -> Reliability:
        return self._calibration.reliability()

    def sparsification(self, name: str) -> curves.Sparsification:
        """The Brier score left as the score `name` removes pixels."""
        return curves.sparsification(self._rankings.mean_loss(name), self._rankings.mean_loss())

    def precision_recall(self, name: str) -> curves.PrecisionRecall:
        """How well the score `name` detects wrong pixels."""
        return curves.precision_recall(*self._rankings.counts(name))

    def risk_coverage(self, name: str) -> curves.ErrorCurve:
        """The error rate of the pixels that the score `name` keeps."""
        right, wrong = self._rankings.counts(name)
        return curves.error_curve(right + wrong, wrong)

    def quality(self) -> QualityCurve:
        """Accuracy and mIoU against the share kept, from bins that are coarser with more classes."""
        by_bin = self._class_counts().sum(axis=3)
        kept = curves.kept_sums(ClassCounts(*by_bin).support.sum(axis=0), by_bin)
        counts = ClassCounts(*kept.swapaxes(1, 2))
        return QualityCurve(curves.PERCENT_KEPT / 100, counts.accuracy, class_mean(counts.iou))

    def class_table(self) -> ClassTable:
        counts = ClassCounts(*self._class_counts().sum(axis=(2, 3)))
        support, lead_sums = self._lead_sums.read()[..., 0]
        return ClassTable(counts.iou, counts.recall, ratio(support, support.sum()), ratio(lead_sums, support))

    def _class_counts(self) -> Floats:
        """(the 3 fields of `ClassCounts`, C, bins of the lead score, unsure or confident)."""
        return self._classes.read().reshape(3, self.num_classes, -1, 2)
