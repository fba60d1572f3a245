"""What a predictor learns from data: ``fit`` and ``calibrate``."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubito.calibration import Calibration, blank_calibration
from dubito.calibration.conformal import units_needed
from dubito.calibration.novelty import Features, check_false_alarm_rate, fit_novelty
from dubito.calibration.objects import fit_objects
from dubito.calibration.opinion import OpinionSamples
from dubito.core.batches import Batch, batches_of, opening_of, repeatable
from dubito.core.errors import DubitoError
from dubito.core.prediction import ClassPrediction, Prediction
from dubito.core.protocols import Posterior
from dubito.core.seeds import borrowed_generators
from dubito.metrics.matching import Matches, matched
from dubito.posteriors.dropout import Dropout
from dubito.predictor.mosaic import TiledBatches
from dubito.predictor.problem import QUICK_VALUES, FitProblem, Report
from dubito.predictor.request import Request
from dubito.predictor.samples import sampled_draws
from dubito.predictor.targets import BinaryMaskCheck, beside_truth, targets_at_working_size
from dubito.runners.taps import Capture, Tap, choose_taps
from dubito.tasks.objects import ObjectTask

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
    train, val = repeatable(train) if learns else train, None if val is None else repeatable(val)
    train, val = (
        TiledBatches(train, predictor.tiles_for),
        None if val is None else TiledBatches(val, predictor.tiles_for),
    )
    rest = batches_of(train)
    opening = opening_of(rest, QUICK_VALUES)
    taps = [] if false_alarm_rate is None else feature_taps(predictor, opening[0].images[:2])
    posterior, notes = predictor.posterior, []
    if predictor.task.has_likelihood:
        problem = FitProblem(predictor, train, opening, val, report)
        posterior, notes = _fitted_posterior(predictor, problem, opening[0].targets is not None, seed), problem.notes
    fitted = (
        predictor.variant() if posterior is predictor.posterior else predictor.unfitted().variant(posterior=posterior)
    )
    if predictor.calibration and not fitted.calibration:
        notes.append("The earlier calibration held for other noise, and is gone; calibrate again.")
    if false_alarm_rate is not None:
        _learn_novelty(fitted, taps, batches_of(train) if learns else chain(opening, rest), val, false_alarm_rate)
    vars(predictor).update(vars(fitted), notes=notes)


def _learn_novelty(
    predictor: "Predictor", taps: list[Tap], train: Iterable[Batch], val: Iterable[Any] | None, false_alarm_rate: float
) -> None:
    bare, opinions = predictor.unfitted(), OpinionSamples(taps)
    # Frames of a clip are too alike to set a threshold for other clips.
    is_clip = val is not None and any(next(batches_of(val)).clips or ())
    held_out = None if val is None or is_clip else _features(bare, batches_of(val), taps)
    predictor.novelty = fit_novelty(_features(bare, train, taps, opinions), held_out, false_alarm_rate)
    # A risk that is already learned goes on reading the second opinion that it was learned with.
    if not (predictor.calibration and predictor.second_opinion):
        predictor.second_opinion = opinions.fit()


def _fitted_posterior(predictor: "Predictor", problem: FitProblem, has_labels: bool, seed: int) -> Posterior:
    posterior = predictor.posterior
    learns = posterior.learns(predictor.model)
    if learns and posterior.needs_labels and not has_labels:
        if posterior.learned:
            return posterior
        raise DubitoError(f"The method {posterior.name!r} learns from labels; give batches of (images, targets).")
    if predictor.calibration and not learns:
        return posterior  # a calibration holds only for the noise that it was learned with
    with torch.inference_mode(False), borrowed_generators(predictor.device or torch.device("cpu"), seed):
        fitted = posterior.fitted(problem)
    if learns and fitted is not posterior and fitted.name == posterior.name and problem.has_labels:
        problem.note(problem.verdict(fitted))
    return fitted


def calibrate(predictor: "Predictor", val: Iterable[Any], coverage: float | None) -> None:
    if coverage is not None and not 0 < coverage < 1:
        raise DubitoError(f"coverage is {coverage}; give a share between 0 and 1, such as 0.9.")
    val, level = TiledBatches(repeatable(val), predictor.tiles_for), coverage or _DEFAULT_COVERAGE
    calibration: Calibration
    if isinstance(predictor.task, ObjectTask):
        calibration, units = fit_objects(_matched(predictor.unfitted(), batches_of(val)), level)
    else:
        spread = blank_calibration(predictor.task).with_spread(*sampled_draws(predictor, batches_of(val)))
        calibration, units = spread.completed(_labelled(predictor.variant(calibration=spread), batches_of(val)), level)
    if calibration.coverage is None and coverage is not None:
        raise DubitoError(
            f"A coverage of {coverage:g} needs at least {units_needed(coverage)} independent images or clips, and "
            f"there are {units}; give more, or ask for less."
        )
    predictor.calibration = calibration


def feature_taps(predictor: "Predictor", images: Tensor) -> list[Tap]:
    """Where to read this model's features."""
    if isinstance(predictor.model, torch.jit.ScriptModule):
        raise DubitoError("Features cannot be read inside a TorchScript model; pass the nn.Module it was made from.")
    images = next(iter(TiledBatches([images], predictor.tiles_for))).images
    head = None  # that of a detector reads proposals or queries, which are no map of the image
    if not isinstance(predictor.task, ObjectTask):
        at_head = predictor.unfitted().variant(posterior=Dropout(where="head"), samples=1)
        at_head(images)
        (head,) = at_head.placed.where  # type: ignore[attr-defined]
    return choose_taps(predictor.model, head, lambda scout: predictor.plain().run(images, Request(capture=scout)))


def _matched(predictor: "Predictor", batches: Iterable[Batch]) -> Iterator[tuple[Matches, object]]:
    for batch in batches:
        for index, (found, truth) in enumerate(beside_truth(predictor(batch.images), batch)):
            yield matched(found, truth), batch.clips[index] if batch.clips else None


def _labelled(predictor: "Predictor", batches: Iterable[Batch]) -> Iterator[tuple[Prediction, Batch]]:
    check = BinaryMaskCheck()
    for batch in batches:
        prediction = predictor(batch.images)
        check.see(batch, prediction)
        yield prediction, replace(batch, targets=targets_at_working_size(predictor.task, batch, prediction))
    check.finish()


def _features(
    predictor: "Predictor", batches: Iterable[Batch], taps: list[Tap], opinions: OpinionSamples | None = None
) -> Iterator[Features]:
    for seed, batch in enumerate(batches):
        prediction = predictor.run(batch.images, Request(seed, samples=1, capture=(capture := Capture(taps))))
        if opinions and isinstance(prediction, ClassPrediction) and prediction.map_size:
            known = batch.targets is not None
            labels = targets_at_working_size(predictor.task, batch, prediction) if known else prediction.labels
            opinions.add(capture, labels, prediction.shape[1])
        yield capture.features
