"""What a predictor learns in ``fit``: its posterior, and its signals."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dubito.calibration.conformal import units_needed
from dubito.calibration.seen import RecordedBatches, mostly_known, screened
from dubito.core.batches import Batch, batches_of, opening_of, repeatable
from dubito.core.errors import DubitoError, ModelError
from dubito.core.protocols import Posterior
from dubito.core.seeds import seeded
from dubito.engines.hooks import FeatureHook
from dubito.predictor.calibrating import check_labels
from dubito.predictor.features import feature_hooks, feature_stream
from dubito.predictor.fit_context import QUICK_VALUES, PredictorFitContext, Report
from dubito.predictor.observing import ObserverName, encoder_for, observer_learner, padded_images, unlabelled_sample
from dubito.predictor.pipeline import Pipeline
from dubito.predictor.tiling import TiledBatches
from dubito.signals import LEARNERS
from dubito.signals.feature_probe import FeatureProbeLearner
from dubito.signals.novelty import Novelty, check_false_alarm_rate
from dubito.signals.observer.learner import ObserverLearner


@dataclass(frozen=True)
class FitOptions:
    """Those of ``Predictor.fit``."""

    novelty: bool
    false_alarm_rate: float
    observer: ObserverName
    unlabelled: Iterable[Any] | None
    seed: int
    report: Report


def fitted(predictor: Pipeline, train: Iterable[Any], val: Iterable[Any] | None, options: FitOptions) -> Pipeline:
    """A new predictor."""
    check_false_alarm_rate(options.false_alarm_rate)
    learns, seed, report = predictor.posterior.learns(predictor.model), options.seed, options.report
    recorded, val = RecordedBatches(repeatable(train) if learns else train), None if val is None else repeatable(val)
    first = opening_of(rest := iter(recorded), QUICK_VALUES)
    opening = opening_of(iter(TiledBatches(first, predictor.tiles_for)), QUICK_VALUES)
    asked = options.observer if options.novelty else options.observer or False
    encoder = encoder_for(predictor, asked, opening[0].images)
    if options.unlabelled is not None and not encoder:
        raise DubitoError("Unlabelled images are for an observer to teach on; give observer=True, or leave them out.")
    hooks = _hooks(predictor, opening[0].images[:2], options, encoder is not None)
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
    if encoder and result.calibration:
        result.calibration = None
        result.notes.append("The earlier calibration did not know this observer, and is gone; calibrate again.")
    if hooks or encoder:
        observing = observer_learner(result.unfitted(), encoder, opening, hooks, report) if encoder else None
        _learn_signals(result, hooks, observing, recorded if learns else chain(first, rest), recorded, val, options)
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


def _hooks(predictor: Pipeline, images: Tensor, options: FitOptions, has_observer: bool) -> list[FeatureHook]:
    """An observer needs none, so with one the model's features are read only if they can be."""
    try:
        return feature_hooks(predictor, images) if options.novelty else []
    except DubitoError as error:
        if has_observer and not isinstance(error, ModelError):
            return []
        raise


def _learn_signals(
    predictor: Pipeline,
    hooks: list[FeatureHook],
    observing: ObserverLearner | None,
    train: Iterable[Batch],
    recorded: RecordedBatches,
    val: Iterable[Any] | None,
    options: FitOptions,
) -> None:
    bare, rate = predictor.unfitted(), options.false_alarm_rate
    # The head that an observer teaches does the work of the feature probe.
    learners = [each(hooks, rate) for each in LEARNERS if hooks and not (observing and each is FeatureProbeLearner)]
    for seen in feature_stream(bare, train, hooks):
        for learner in filter(None, [*learners, observing]):
            learner.add(seen)
    held_out: Iterable[Batch] = ()
    if val is not None:
        val = screened(val, recorded.record(predictor.trained_on))
        if not val.is_held_out:
            predictor.notes.append(f"{val.overlap()}, so val cannot set the novelty threshold.")
        # Frames of a few clips are too alike to set a threshold for other clips.
        elif not val.clips or val.clips + val.loose >= units_needed(1 - rate):
            held_out = val
    learned = [*filter(None, (learner.fitted(feature_stream(bare, held_out, hooks)) for learner in learners))]
    if observing:
        own = next((each.stricter_threshold for each in learned if isinstance(each, Novelty)), None)
        images = padded_images(bare, held_out) if held_out else ()
        learned.append(
            observing.fitted(images, unlabelled_sample(bare, observing.encoder, options.unlabelled), rate, own)
        )
    # A risk that is already learned goes on reading the classifiers that it was learned with.
    earlier = predictor.replacing_observer(threshold=None, is_on=False).signals if predictor.calibration else ()
    kept = [each for each in earlier if each.predicts_classes or each.knows_task]
    had_observer = predictor.observer is not None
    predictor.signals = list({each.name: each for each in (*bare.signals, *learned, *kept)}.values())
    if had_observer and not observing:
        fate = "now serves only the risk" if predictor.observer else "is gone"
        predictor.notes.append(f"The observer was fitted on other images, and {fate}; to renew it, give observer=True.")
    if predictor.observer and options.unlabelled is not None and not predictor.observer.student:
        predictor.notes.append("The model's features are not read, so no head was taught on the unlabelled images.")
