"""A predictor's metrics on labelled batches, alone or beside the plain model."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from dubito.core.batches import Batch, batches_of
from dubito.core.prediction import Prediction
from dubito.evaluation.scorecard import Scorecard
from dubito.predictor.predictor import Predictor
from dubito.predictor.targets import checked_targets


def evaluate(
    predictor: Predictor, loader: Iterable[Any], *, seed: int = 0, report: str | PathLike[str] | None = None
) -> dict[str, Any]:
    """Metrics over batches of (images, targets), pooled over all labelled pixels. Rates are fractions.

    Args:
        report: An HTML file to write the verdict to. That also runs the plain model, whose metrics are then
            under ``"plain"``.
    """
    if report is not None:
        from dubito.evaluation.comparison import compare

        comparison = compare(predictor, loader, seed)
        comparison.write(Path(report), predictor.describe())
        return comparison.result()
    scorecard = Scorecard()
    for batch in batches_of(loader):
        scorecard.add(*predicted(predictor, batch, seed))
    return scorecard.result()


def predicted(predictor: Predictor, batch: Batch, seed: int, **options: Any) -> tuple[Prediction, Tensor]:
    """A prediction and its targets, at the size of the targets."""
    prediction = predictor(batch.images, seed=seed, **options)
    targets = checked_targets(predictor.task, batch, prediction)
    return prediction.resized(targets.shape[-2:]) if len(prediction.map_size) == 2 else prediction, targets
