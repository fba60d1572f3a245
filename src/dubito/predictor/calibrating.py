"""What a predictor learns in ``calibrate``."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dubito.calibration.base import Calibration, Results
from dubito.calibration.conformal import check_coverage, check_units
from dubito.calibration.seen import RecordedBatches, screened
from dubito.core.batches import Batch, repeatable
from dubito.core.errors import DubitoError
from dubito.predictor.observing import with_observed_risk
from dubito.predictor.pipeline import Pipeline
from dubito.predictor.sampled_draws import sampled_draws
from dubito.predictor.tiling import TiledBatches
from dubito.report.verdict import NO_WEIGHT
from dubito.tasks.label_check import LabelCheck

_DEFAULT_COVERAGE = 0.9


def calibrated(predictor: Pipeline, val: Iterable[Any], coverage: float | None, is_held_out: bool) -> Pipeline:
    """Unless ``val`` is held out, as far as the caller and the predictor know, it gives no coverage and no risk."""
    check_coverage(coverage)
    if coverage is not None and not is_held_out:
        raise DubitoError("A coverage needs held-out images; leave it out, or calibrate on such images.")
    val, notes = repeatable(val), list(predictor.notes)
    if is_held_out and predictor.trained_on is not None:
        val = screened(val, predictor.trained_on)
        if not (is_held_out := val.is_held_out):
            problem = f"{val.overlap()}, so they can give no coverage and no risk; calibrate on held-out images."
            if coverage is not None:
                raise DubitoError(problem)
            warnings.warn(problem, stacklevel=3)
        elif len(val.strays):
            notes.append(f"{val.overlap()}; calibrate left them out.")
    tiled = TiledBatches(recorded := RecordedBatches(val), predictor.tiles_for)
    if not is_held_out:
        check_labels(predictor.plain(), tiled)
        return predictor.variant(calibration=_scaled(predictor, tiled).for_training_images(), notes=notes)
    scaled = _scaled(predictor, tiled)
    results = _results(predictor.with_observer(False).variant(calibration=scaled), tiled)
    calibration, units = scaled.completed(results, coverage or _DEFAULT_COVERAGE)
    if coverage is not None:
        check_units(coverage, units)
    calibration = with_observed_risk(predictor, replace(calibration, learned_on=recorded.record(None)), tiled)
    notes = [each for each in notes if each != NO_WEIGHT]
    notes += [NO_WEIGHT] if calibration.observed and not calibration.observed.observer_weight else []
    return predictor.variant(calibration=calibration, notes=notes)


def check_labels(plain: Pipeline, batches: Iterable[Batch]) -> None:
    """So that nothing is learned from labels that are numbered wrongly."""
    check = LabelCheck()
    for batch in batches:
        check.see(batch, plain(batch.images))
    check.finish()


def _scaled(predictor: Pipeline, batches: Iterable[Batch]) -> Calibration:
    blank = predictor.task.calibration()
    return blank.fit_scale(*sampled_draws(predictor, batches)) if predictor.task.has_likelihood else blank


def _results(predictor: Pipeline, batches: Iterable[Batch]) -> Results:
    check = LabelCheck(getattr(predictor.calibration, "temperature", 1.0))
    for batch in batches:
        prediction, evidence = predictor.with_evidence(batch.images)
        check.see(batch, prediction := predictor.calibrated(prediction, evidence))
        yield prediction, evidence, predictor.task.lined_up(batch, prediction)
    check.finish()
