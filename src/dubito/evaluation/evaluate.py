"""A predictor's metrics on labelled batches, alone or beside the plain model."""

from collections.abc import Iterable
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from dubito.core.batches import batches_of
from dubito.core.errors import DubitoError
from dubito.core.files import check_writable, keep_earlier
from dubito.evaluation.anomalies import evaluate_anomalies
from dubito.evaluation.comparison import Comparison
from dubito.evaluation.predictions import iter_predictions
from dubito.evaluation.scorecard import Scorecard
from dubito.predictor.predictor import Predictor
from dubito.video.smoothing import Smoothing


def evaluate(
    predictor: Predictor,
    loader: Iterable[Any],
    *,
    smooth: str | Smoothing = "none",
    fps: float | None = None,
    seed: int = 0,
    report: str | PathLike[str] | None = None,
    overwrite: bool = False,
    anomalies: bool = False,
) -> dict[str, Any]:
    """Metrics over batches of (images, targets), pooled over all labelled pixels. Rates are fractions.

    Args:
        smooth: As for ``start_stream``. The batches must then be frames, in order.
        fps: Treat the batches as a video at this rate, which adds ``flicker``.
        report: An HTML file to write the verdict to. That also runs the plain model, whose metrics are then
            under ``"plain"``, and with a temperature under ``"plain_calibrated"``.
        overwrite: Replace a file that is at ``report``. Otherwise it is kept under a numbered name.
        anomalies: The targets mark what is unknown: 1 for an anomaly, 0 for the normal and 255 to ignore. The result
            is then the ``ap``, ``fpr95`` and ``auroc`` of novelty, with those of the plain model under ``"plain"``.
    """
    if anomalies:
        if report is not None or smooth != "none" or fps is not None:
            raise DubitoError("Anomalies are judged image by image, with no report; leave report, smooth and fps out.")
        return evaluate_anomalies(predictor, loader, seed)
    if report is not None:
        check_writable(report := Path(report), "file")
        batches = batches_of(loader)
        comparison = Comparison(predictor, first := next(batches), seed, smooth, fps)
        comparison.add_all(chain([first], batches))
        result = comparison.result()
        if not overwrite:
            keep_earlier(report)
        comparison.write(report, predictor.describe())
        return result
    scorecard = Scorecard()
    for step in iter_predictions(predictor, loader, seed, smooth, fps):
        scorecard.add(step)
    return scorecard.result()
