"""How well a score ranks errors, as pure functions of histograms.

Every histogram runs from the lowest score (the surest) to the highest. Pixels in one bin are tied.
"""

from dataclasses import dataclass

import numpy as np
import torch

from dubito.metrics.tally import Floats, ratio

PERCENT_KEPT = np.arange(1, 101)


@dataclass(frozen=True)
class ErrorCurve:
    """The error of the surest pixels against the share of them that is kept, 0.01 to 1."""

    kept: Floats
    error: Floats


@dataclass(frozen=True)
class Sparsification:
    """The error left against the share removed, 0 to 0.99, relative to the error with none removed."""

    removed: Floats
    error: Floats  # the highest scores go first
    oracle: Floats  # the largest errors go first


@dataclass(frozen=True)
class PrecisionRecall:
    """Detection by flagging the highest scores, in order of rising recall."""

    recall: Floats
    precision: Floats


def kept_sums(counts: Floats, sums: Floats) -> Floats:
    """Total `sums` (..., bins) over the surest 1%, 2%, ... of `counts` (bins,): (..., 100).

    A bin that is cut gives its share, which is the mean over every order of its ties.
    """
    ends = counts.cumsum()
    kept = np.maximum(PERCENT_KEPT * int(ends[-1]) // 100, min(1, ends[-1]))
    cut = np.searchsorted(ends, kept)
    left_out = ratio(ends[cut] - kept, counts[cut])
    return sums.cumsum(axis=-1)[..., cut] - left_out * sums[..., cut]


def error_curve(counts: Floats, errors: Floats) -> ErrorCurve:
    """The mean error of the pixels kept, from each bin's count and summed error."""
    return ErrorCurve(PERCENT_KEPT / 100, ratio(kept_sums(counts, errors), kept_sums(counts, counts)))


def sparsification(by_score: ErrorCurve, by_error: ErrorCurve) -> Sparsification:
    """As in Gustafsson et al. (2020). Without any error both curves are 0."""
    whole = by_score.error[-1] or 1.0
    return Sparsification(1 - by_score.kept[::-1], by_score.error[::-1] / whole, by_error.error[::-1] / whole)


def ause(curve: Sparsification) -> float:
    """The area between a sparsification curve and its oracle."""
    return area(curve.error - curve.oracle, curve.removed)


def area(heights: Floats, positions: Floats) -> float:
    """The trapezoid rule, which NumPy 1 and 2 name differently."""
    return float((np.diff(positions) * (heights[1:] + heights[:-1])).sum() / 2)


def aurc(counts: Floats, errors: Floats) -> float:
    """The mean, over k = 1..N, of the error rate of the k surest pixels."""
    counts, errors = counts[counts > 0], errors[counts > 0]
    edges = np.concatenate([[0], counts.cumsum()])
    # Inside a bin the errors so far are a line in k, so the sum over k needs only harmonic numbers.
    intercepts = errors.cumsum() - errors / counts * edges[1:]
    harmonic = np.diff(torch.digamma(torch.from_numpy(edges + 1)).numpy())
    return float(ratio((errors + intercepts * harmonic).sum(), edges[-1]))


def auroc(negatives: Floats, positives: Floats) -> float:
    """The chance that a positive outscores a negative, a tie counting half."""
    beaten = negatives.cumsum() - negatives / 2
    return float(ratio((positives * beaten).sum(), positives.sum() * negatives.sum()))


def false_positive_rate(negatives: Floats, positives: Floats, recall: float) -> float:
    """At the highest threshold that finds that share of the positives."""
    enough = positives[::-1].cumsum() >= recall * positives.sum() - 1e-9
    return float(ratio(negatives[::-1].cumsum()[enough.argmax()], negatives.sum())) if positives.any() else np.nan


def precision_recall(negatives: Floats, positives: Floats) -> PrecisionRecall:
    """One point for each bin that holds a positive."""
    found, flagged = positives[::-1].cumsum(), (negatives + positives)[::-1].cumsum()
    steps = positives[::-1] > 0
    return PrecisionRecall(found[steps] / found[-1], found[steps] / flagged[steps])


def average_precision(curve: PrecisionRecall) -> float:
    """The area under precision against recall, by steps, as scikit-learn takes it."""
    if not len(curve.recall):
        return np.nan
    return float((np.diff(curve.recall, prepend=0) * curve.precision).sum())
