"""Histograms of non-negative scores on a logarithmic scale, which stand in for sorting every pixel."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.float64 import near_float64
from dubito.metrics import curves
from dubito.metrics.checks import check_ids, check_range
from dubito.metrics.tally import Floats, Mergeable, Tally

FINE_BITS = 10  # 1024 bins an octave: scores that differ by 0.1% never tie
_LOWEST_EXPONENT, _OCTAVES = -40, 72  # 9e-13 to 4e9; beyond that, scores tie with the nearer end
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # of float32


def num_log_bins(bits: int = FINE_BITS) -> int:
    return _OCTAVES << bits


def log_bins(scores: Tensor, bits: int = FINE_BITS) -> Tensor:
    """Each score's bin, int32, with 2**bits bins an octave. Positive floats sort as their bits do."""
    first = (_LOWEST_EXPONENT + _EXPONENT_BIAS) << bits
    leading = scores.float().view(torch.int32) >> (_MANTISSA_BITS - bits)
    return leading.sub_(first).clamp_(0, num_log_bins(bits) - 1)


class ScoreHistogram(Mergeable):
    """How well a non-negative score detects something: errors, or unfamiliar input."""

    def __init__(self) -> None:
        self._tally = Tally(2, num_log_bins())

    def update(self, scores: Tensor, positive: Tensor | bool) -> None:
        """Add `scores` of any shape. `positive` is one bool for all, or 1, 0 or IGNORE for each."""
        if isinstance(positive, bool):
            positive = torch.full_like(scores, positive, dtype=torch.int32)
        check_ids("positive", positive, 2)
        check_range("scores", scores, positive)
        self._tally.add(positive, log_bins(scores))

    def precision_recall(self) -> curves.PrecisionRecall:
        return curves.precision_recall(*self._tally.read()[0])

    def result(self) -> dict[str, float]:
        """`auroc` and `aupr`."""
        return {
            "auroc": curves.auroc(*self._tally.read()[0]),
            "aupr": curves.average_precision(self.precision_recall()),
        }

    def detection(self) -> dict[str, float]:
        """As benchmarks of anomalies name them: `ap`, `fpr95` and `auroc`."""
        result, (negatives, positives) = self.result(), self._tally.read()[0]
        rate = curves.false_positive_rate(negatives, positives, 0.95)
        return {"ap": result["aupr"], "fpr95": rate, "auroc": result["auroc"]}


class Rankings(Mergeable):
    """Pixel counts and summed losses, ordered by each named score and by the loss itself.

    The first batch fixes the names. Pixels are split into `num_rows` kinds, such as right and wrong.
    """

    settings = ("_num_rows",)

    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows
        self._by_loss = Tally(num_rows, num_log_bins(), num_weights=1)
        self._by_score: dict[str, Tally] | None = None

    @property
    def names(self) -> list[str]:
        return list(self._by_score or ())

    def add(self, rows: Tensor, losses: Tensor, scores: Mapping[str, Tensor]) -> None:
        """Add tensors of one shape. `losses` are squared errors. Bad scores are refused before anything changes."""
        for name, values in scores.items():
            check_range(f"score {name!r}", values, rows)
        tallies = self._tallies(list(scores))
        weights = near_float64(losses).double()
        # The root keeps the order and halves the span of exponents.
        self._by_loss.add(rows, log_bins(losses.sqrt()), weights)
        for name, values in scores.items():
            tallies[name].add(rows, log_bins(values), weights)

    def merge(self, other: Self) -> Self:
        if other._by_score is not None:
            self._tallies(other.names)  # it refuses other names
        return super().merge(other)

    def counts(self, name: str) -> Floats:
        """(rows, bins) pixels by the score `name`."""
        return self._tally(name).read()[0]

    def mean_loss(self, name: str | None = None) -> curves.ErrorCurve:
        """The mean loss of the pixels kept by the score `name`, or by the oracle."""
        tally = self._by_loss if name is None else self._tally(name)
        return curves.error_curve(*tally.read().sum(axis=1))

    def _tallies(self, names: list[str]) -> dict[str, Tally]:
        if self._by_score is None:
            self._by_score = {name: Tally(self._num_rows, num_log_bins(), num_weights=1) for name in names}
        if names != self.names:
            raise DubitoError(f"found scores {names}; expected {self.names}, in that order, as before")
        return self._by_score

    def _tally(self, name: str) -> Tally:
        if not self._by_score or name not in self._by_score:
            raise DubitoError(f"no score is named {name!r}; expected one of {self.names}")
        return self._by_score[name]
