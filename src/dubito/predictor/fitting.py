"""What a predictor learns from data: ``fit`` and ``calibrate``."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubito.calibration import Calibration, ObjectCalibration
from dubito.calibration.conformal import check_coverage, check_units, units_needed
from dubito.calibration.novelty import check_false_alarm_rate, fit_novelty, novelty_sample
from dubito.calibration.objects import AS_MEASURED, fit_objects
from dubito.calibration.opinion import OpinionSamples
from dubito.calibration.seen import RecordedBatches, mostly_known, screened
from dubito.core.batches import Batch, batches_of, opening_of, repeatable
from dubito.core.errors import DubitoError
from dubito.core.prediction import Prediction
from dubito.core.protocols import Posterior
from dubito.core.seeds import seeded
from dubito.engines.hooks import FeatureHook, choose_hooks
from dubito.metrics.matching import Matches, matched
from dubito.posteriors.dropout import Dropout
from dubito.predictor.features import feature_stream
from dubito.predictor.fit_context import QUICK_VALUES, PredictorFitContext, Report
from dubito.predictor.request import Request
from dubito.predictor.samples import sampled_draws
from dubito.predictor.tiling import TiledBatches
from dubito.tasks.objects import ObjectTask
from dubito.tasks.targets import LabelCheck, beside_truth, targets_at_working_size

if TYPE_CHECKING:
    from dubito.predictor.predictor import Predictor

_DEFAULT_COVERAGE = 0.9


def fit(
    predictor: "Predictor",
    train: Iterable[Any],
    val: Iterable[Any] | None,
    false_alarm_rate: float | None,
    seed: int,
    report: Report,
) -> None:
    """With no ``false_alarm_rate`` there is no novelty. The predictor changes only once all has gone well."""
    if false_alarm_rate is not None:
        check_false_alarm_rate(false_alarm_rate)
    learns = predictor.posterior.learns(predictor.model)
    recorded, val = RecordedBatches(repeatable(train) if learns else train), None if val is None else repeatable(val)
    first = opening_of(rest := iter(recorded), QUICK_VALUES)
    opening = opening_of(iter(TiledBatches(first, predictor.tiles_for)), QUICK_VALUES)
    taps = [] if false_alarm_rate is None else feature_hooks(predictor, opening[0].images[:2])
    if opening[0].targets is not None and predictor.task.has_likelihood:
        _check_labels(predictor.plain(), opening)
    posterior, notes = predictor.posterior, []
    if predictor.task.has_likelihood:
        # Only the start of the training images is known yet, which is enough to tell the same set given twice.
        start = None if val is None else screened(opening_of(batches_of(val), QUICK_VALUES), recorded.record(None))
        judged = TiledBatches(val, predictor.tiles_for) if val is not None and start and start.is_held_out else None
        context = PredictorFitContext(predictor, TiledBatches(recorded, predictor.tiles_for), opening, judged, report)
        posterior, notes = _fitted_posterior(predictor, context, opening[0].targets is not None, seed), context.notes
    fitted = (
        predictor.variant() if posterior is predictor.posterior else predictor.unfitted().variant(posterior=posterior)
    )
    if predictor.calibration and not fitted.calibration:
        notes.append("The earlier calibration held for other noise, and is gone; calibrate again.")
    if false_alarm_rate is not None:
        notes += _learn_novelty(
            fitted, taps, recorded if learns else chain(first, rest), recorded, val, false_alarm_rate
        )
    if fitted.calibration and mostly_known(fitted.calibration.learned_on, recorded.record(None)):
        fitted.calibration = _without_promises(fitted.calibration)
        notes.append("The earlier calibration was on these training images; calibrate again, on held-out ones.")
    vars(predictor).update(vars(fitted), notes=notes, trained_on=recorded.record(predictor.trained_on))


def _without_promises(calibration: Calibration) -> Calibration | None:
    """What training images can still show. For a detector that is nothing: its calibrated score is itself a risk."""
    return None if isinstance(calibration, ObjectCalibration) else calibration.for_training_images()


def _check_labels(plain: "Predictor", batches: Iterable[Batch]) -> None:
    """So that nothing is learned from labels that are numbered wrongly."""
    check = LabelCheck()
    for batch in batches:
        check.see(batch, plain(batch.images))
    check.finish()


def _learn_novelty(
    predictor: "Predictor",
    taps: list[FeatureHook],
    train: Iterable[Batch],
    recorded: RecordedBatches,
    val: Iterable[Any] | None,
    false_alarm_rate: float,
) -> list[str]:
    """With notes for the user."""
    bare, opinions, notes = predictor.unfitted(), OpinionSamples(taps), []
    sample, held_out = novelty_sample(taps, feature_stream(bare, train, taps, opinions)), None
    if val is not None:
        val = screened(val, recorded.record(predictor.trained_on))
        if not val.is_held_out:
            notes.append(f"{val.overlap()}, so val cannot set the novelty threshold.")
        # Frames of a few clips are too alike to set a threshold for other clips.
        elif not val.clips or val.clips + val.loose >= units_needed(1 - false_alarm_rate):
            held_out = feature_stream(bare, val, taps)
    predictor.novelty = fit_novelty(taps, sample, held_out, false_alarm_rate)
    # A risk that is already learned goes on reading the second opinion that it was learned with.
    if not (predictor.calibration and predictor.second_opinion):
        predictor.second_opinion = opinions.fit()
    return notes


def _fitted_posterior(predictor: "Predictor", context: PredictorFitContext, has_labels: bool, seed: int) -> Posterior:
    posterior = predictor.posterior
    learns = posterior.learns(predictor.model)
    if learns and posterior.needs_labels and not has_labels:
        if posterior.learned:
            return posterior
        raise DubitoError(f"The method {posterior.name!r} learns from labels; give batches of (images, targets).")
    if predictor.calibration and not learns:
        return posterior  # a calibration holds only for the noise that it was learned with
    with torch.inference_mode(False), seeded(seed):
        fitted = posterior.fitted(context)
    if learns and fitted is not posterior and fitted.name == posterior.name and context.has_labels:
        context.note(context.verdict(fitted))
    return fitted


def calibrate(predictor: "Predictor", val: Iterable[Any], coverage: float | None, is_held_out: bool = True) -> None:
    """Unless ``val`` is held out, as far as the caller and the predictor know, it gives no coverage and no risk."""
    check_coverage(coverage)
    if coverage is not None and not is_held_out:
        raise DubitoError("A coverage needs held-out images; leave it out, or calibrate on such images.")
    val, notes = repeatable(val), []
    if is_held_out and predictor.trained_on is not None:
        val = screened(val, predictor.trained_on)
        is_held_out = val.is_held_out
        if not is_held_out:
            context = f"{val.overlap()}, so they can give no coverage and no risk; calibrate on held-out images."
            if coverage is not None:
                raise DubitoError(context)
            warnings.warn(context, stacklevel=3)
        elif len(val.strays):
            notes.append(f"{val.overlap()}; calibrate left them out.")
    tiled = TiledBatches(recorded := RecordedBatches(val), predictor.tiles_for)
    calibration = _calibration(predictor, tiled, coverage) if is_held_out else _widening(predictor, tiled)
    if calibration and is_held_out:
        calibration = replace(calibration, learned_on=recorded.record(None))
    predictor.calibration, predictor.notes = calibration, [*predictor.notes, *notes]


def _calibration(predictor: "Predictor", val: Iterable[Batch], coverage: float | None) -> Calibration:
    calibration: Calibration
    level = coverage or _DEFAULT_COVERAGE
    if isinstance(predictor.task, ObjectTask):
        calibration, units = fit_objects(_matched(predictor.unfitted().variant(calibration=AS_MEASURED), val), level)
    else:
        spread = predictor.task.calibration().fit_scale(*sampled_draws(predictor, val))
        calibration, units = spread.completed(_labelled(predictor.variant(calibration=spread), val), level)
    if coverage is not None:
        check_units(coverage, units)
    return calibration


def _widening(predictor: "Predictor", seen: Iterable[Batch]) -> Calibration | None:
    if isinstance(predictor.task, ObjectTask):
        return None
    _check_labels(predictor.plain(), seen)
    return _without_promises(predictor.task.calibration().fit_scale(*sampled_draws(predictor, seen)))


def feature_hooks(predictor: "Predictor", images: Tensor) -> list[FeatureHook]:
    """Where to read this model's features."""
    if isinstance(predictor.model, torch.jit.ScriptModule):
        raise DubitoError("Features cannot be read inside a TorchScript model; pass the nn.Module it was made from.")
    images = next(iter(TiledBatches([images], predictor.tiles_for))).images
    head = None  # that of a detector reads proposals or queries, which are no map of the image
    if not isinstance(predictor.task, ObjectTask):
        at_head = predictor.unfitted().variant(posterior=Dropout(where="head"), samples=1)
        at_head(images)
        (head,) = at_head.placed.where  # type: ignore[attr-defined]
    return choose_hooks(predictor.model, head, lambda scout: predictor.plain().run(images, Request(capture=scout)))


def _matched(predictor: "Predictor", batches: Iterable[Batch]) -> Iterator[tuple[Matches, object]]:
    check = LabelCheck()
    for batch in batches:
        check.see(batch, prediction := predictor(batch.images))
        for index, (found, truth) in enumerate(beside_truth(prediction, batch)):
            yield matched(found, truth), batch.clips[index] if batch.clips else None
    check.finish()


def _labelled(predictor: "Predictor", batches: Iterable[Batch]) -> Iterator[tuple[Prediction, Batch]]:
    check = LabelCheck(getattr(predictor.calibration, "temperature", 1.0))
    for batch in batches:
        prediction = predictor(batch.images)
        check.see(batch, prediction)
        yield prediction, replace(batch, targets=targets_at_working_size(predictor.task, batch, prediction))
    check.finish()
