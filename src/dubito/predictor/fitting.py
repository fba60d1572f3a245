"""What a predictor learns in ``fit``: its posterior, and its signals."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch

from dubito.calibration.conformal import units_needed
from dubito.calibration.seen import RecordedBatches, mostly_known, screened
from dubito.core.batches import Batch, batches_of, opening_of, repeatable
from dubito.core.errors import DubitoError
from dubito.core.protocols import Posterior
from dubito.core.seeds import seeded
from dubito.engines.hooks import FeatureHook
from dubito.predictor.calibrating import check_labels
from dubito.predictor.features import feature_hooks, feature_stream
from dubito.predictor.fit_context import QUICK_VALUES, PredictorFitContext, Report
from dubito.predictor.pipeline import Pipeline
from dubito.predictor.tiling import TiledBatches
from dubito.signals import LEARNERS
from dubito.signals.novelty import check_false_alarm_rate


def fitted(
    predictor: Pipeline,
    train: Iterable[Any],
    val: Iterable[Any] | None,
    false_alarm_rate: float | None,
    seed: int,
    report: Report,
) -> Pipeline:
    """A new predictor. With no ``false_alarm_rate``, only the posterior is learned."""
    if false_alarm_rate is not None:
        check_false_alarm_rate(false_alarm_rate)
    learns = predictor.posterior.learns(predictor.model)
    recorded, val = RecordedBatches(repeatable(train) if learns else train), None if val is None else repeatable(val)
    first = opening_of(rest := iter(recorded), QUICK_VALUES)
    opening = opening_of(iter(TiledBatches(first, predictor.tiles_for)), QUICK_VALUES)
    hooks = [] if false_alarm_rate is None else feature_hooks(predictor, opening[0].images[:2])
    result = predictor.variant(notes=[])
    if predictor.task.has_likelihood:
        if has_labels := opening[0].targets is not None:
            check_labels(predictor.plain(), opening)
        # Only the start of the training images is known yet, which is enough to tell the same set given twice.
        start = None if val is None else screened(opening_of(batches_of(val), QUICK_VALUES), recorded.record(None))
        judged = TiledBatches(val, predictor.tiles_for) if val is not None and start and start.is_held_out else None
        context = PredictorFitContext(predictor, TiledBatches(recorded, predictor.tiles_for), opening, judged, report)
        if (posterior := _fitted_posterior(predictor, context, has_labels, seed)) is not predictor.posterior:
            result = predictor.unfitted().variant(posterior=posterior)
        result.notes += context.notes
    if predictor.calibration and not result.calibration:
        result.notes.append("The earlier calibration held for other noise, and is gone; calibrate again.")
    if false_alarm_rate is not None:
        _learn_signals(result, hooks, recorded if learns else chain(first, rest), recorded, val, false_alarm_rate)
    if result.calibration and mostly_known(result.calibration.learned_on, recorded.record(None)):
        result.calibration = result.calibration.for_training_images()
        result.notes.append("The earlier calibration was on these training images; calibrate again, on held-out ones.")
    return result.variant(trained_on=recorded.record(predictor.trained_on))


def _fitted_posterior(predictor: Pipeline, context: PredictorFitContext, has_labels: bool, seed: int) -> Posterior:
    posterior = predictor.posterior
    learns = posterior.learns(predictor.model)
    if learns and posterior.needs_labels and not has_labels:
        if posterior.learned:
            return posterior
        raise DubitoError(f"The method {posterior.name!r} learns from labels; give batches of (images, targets).")
    if predictor.calibration and not learns:
        return posterior  # a calibration holds only for the noise that it was learned with
    with torch.inference_mode(False), seeded(seed):
        learned = posterior.fitted(context)
    if learns and learned is not posterior and learned.name == posterior.name and context.has_labels:
        context.note(context.verdict(learned))
    return learned


def _learn_signals(
    predictor: Pipeline,
    hooks: list[FeatureHook],
    train: Iterable[Batch],
    recorded: RecordedBatches,
    val: Iterable[Any] | None,
    false_alarm_rate: float,
) -> None:
    bare, learners = predictor.unfitted(), [each(hooks, false_alarm_rate) for each in LEARNERS]
    for seen in feature_stream(bare, train, hooks):
        for learner in learners:
            learner.add(seen)
    held_out: Iterable[Batch] = ()
    if val is not None:
        val = screened(val, recorded.record(predictor.trained_on))
        if not val.is_held_out:
            predictor.notes.append(f"{val.overlap()}, so val cannot set the novelty threshold.")
        # Frames of a few clips are too alike to set a threshold for other clips.
        elif not val.clips or val.clips + val.loose >= units_needed(1 - false_alarm_rate):
            held_out = val
    learned = filter(None, (learner.fitted(feature_stream(bare, held_out, hooks)) for learner in learners))
    # A risk that is already learned goes on reading the classifiers that it was learned with.
    kept = [each for each in predictor.signals if predictor.calibration and each.predicts_classes]
    predictor.signals = list({each.name: each for each in (*bare.signals, *learned, *kept)}.values())
