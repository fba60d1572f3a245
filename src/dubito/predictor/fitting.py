"""What a predictor learns from data: ``fit`` and ``calibrate``."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dubito.calibration.classes import ClassCalibration
from dubito.calibration.conformal import units_needed
from dubito.calibration.novelty import Features, fit_novelty
from dubito.calibration.opinion import OpinionSamples
from dubito.calibration.regression import RegressionCalibration
from dubito.core.batches import Batch, batches_of, repeatable
from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.core.maps import Maps, cropped
from dubito.core.prediction import ClassPrediction, Prediction
from dubito.core.protocols import Task
from dubito.core.reservoir import Reservoir, at_pixels, pick_pixels
from dubito.core.seeds import generator
from dubito.posteriors.dropout import Dropout
from dubito.predictor.request import Request
from dubito.predictor.targets import BinaryMaskCheck, targets_at_working_size
from dubito.runners.taps import Capture, Tap, choose_taps
from dubito.tasks.classes import ClassTask

if TYPE_CHECKING:
    from dubito.predictor.predictor import Predictor

Calibration = ClassCalibration | RegressionCalibration

_DEFAULT_COVERAGE = 0.9
_PIXELS_AN_IMAGE, _VALUES_KEPT = 2048, 24_000_000
_CHOICE_VALUES = 16_000_000  # of the images on which alternatives are compared


def calibration_type(task: Task) -> type[Calibration]:
    return ClassCalibration if isinstance(task, ClassTask) else RegressionCalibration


def fit(predictor: "Predictor", train: Iterable[Any], val: Iterable[Any] | None, false_alarm_rate: float) -> None:
    train, val = batches_of(train), None if val is None else repeatable(val)
    opening = _opening(train)
    chosen, notes = _choose_posterior(predictor, opening if val is None else _opening(batches_of(val)))
    taps = feature_taps(chosen, opening[0].images[:2])
    held_out = None if val is None else _features(chosen, batches_of(val), taps)
    opinions = OpinionSamples(taps)
    novelty = fit_novelty(_features(chosen, chain(opening, train), taps, opinions), held_out, false_alarm_rate)
    # A risk that is already learned goes on reading the second opinion that it was learned with.
    if not (predictor.calibration and predictor.second_opinion):
        predictor.second_opinion = opinions.fit()
    predictor.posterior, predictor.novelty, predictor.notes = chosen.posterior, novelty, notes


def calibrate(predictor: "Predictor", val: Iterable[Any], coverage: float | None) -> None:
    if coverage is not None and not 0 < coverage < 1:
        raise DubitoError(f"coverage is {coverage}; give a share between 0 and 1, such as 0.9.")
    val, level = repeatable(val), coverage or _DEFAULT_COVERAGE
    spread = calibration_type(predictor.task)().with_spread(*_sample_draws(predictor, batches_of(val)))
    tempered = predictor.variant(calibration=spread)
    calibration, units = spread.completed(_labelled(tempered, batches_of(val)), level)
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
    at_head = predictor.unfitted().variant(posterior=Dropout(where="head"), samples=1)
    at_head(images)
    (head,) = at_head.placed.where  # type: ignore[attr-defined]
    return choose_taps(predictor.model, head, lambda scout: predictor.plain().run(images, Request(capture=scout)))


def _labelled(predictor: "Predictor", batches: Iterable[Batch]) -> Iterator[tuple[Prediction, Batch]]:
    check = BinaryMaskCheck()
    for batch in batches:
        prediction = predictor(batch.images)
        check.see(batch, prediction)
        yield prediction, replace(batch, targets=targets_at_working_size(predictor.task, batch, prediction))
    check.finish()


def _sample_draws(predictor: "Predictor", batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
    """(N, S, K) decoded draws and (N, C) targets, at an even sample of the labelled pixels."""
    rng, reservoir = generator(0), None
    bare = predictor.unfitted()
    for batch in batches:
        draws, targets = _sample_batch(bare, batch, rng)
        known = targets.isfinite().any(1) if targets.is_floating_point() else targets[:, 0] != IGNORE
        if reservoir is None:
            reservoir = Reservoir(_VALUES_KEPT // draws[0].numel(), rng)
        reservoir.add(draws[known], targets[known])
    if not reservoir:
        raise DubitoError("Every target is ignored or missing; check ignore_index, or give labelled data.")
    draws, targets = reservoir.columns()
    return draws, targets


def _sample_batch(predictor: "Predictor", batch: Batch, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    picked, each_draw = None, []

    def sample(maps: Maps) -> None:
        nonlocal picked
        is_dense = predictor.task.is_dense(maps.shape[1:], batch.images.shape)
        size = batch.images.shape[2:] if is_dense else ()
        for values in maps.values:
            draw = cropped(replace(maps, values=values[None]).whole()[0], size)
            picked = picked or pick_pixels(torch.ones_like(draw[:, 0], dtype=torch.bool), _PIXELS_AN_IMAGE, rng)
            each_draw.append(at_pixels(draw, picked).float())

    prediction = predictor.run(batch.images, Request(on_draws=sample))
    targets = targets_at_working_size(predictor.task, batch, prediction)
    assert picked is not None
    targets = at_pixels(targets if targets.is_floating_point() else targets[:, None], picked)
    return torch.stack(each_draw[-predictor.samples :], 1), targets


def _opening(batches: Iterator[Batch]) -> list[Batch]:
    """The first batches of a stream, which goes on from there."""
    opening, values = [], 0
    for batch in batches:
        opening.append(batch.copy())
        values += batch.images.numel()
        if values >= _CHOICE_VALUES:
            break
    return opening


def _choose_posterior(predictor: "Predictor", batches: list[Batch]) -> tuple["Predictor", list[str]]:
    current = predictor.unfitted()
    current(batches[0].images[:2], samples=1)
    alternatives = predictor.posterior.alternatives(current.placed)
    # A calibration holds only for the noise that it was learned with.
    if not alternatives or batches[0].targets is None or predictor.calibration:
        return current, []
    candidates = [current.variant(posterior=posterior) for posterior in alternatives]
    nlls = [
        calibration_type(predictor.task)().nll(*_sample_draws(each, batches))
        for each in (predictor.plain(), *candidates)
    ]
    best = min(range(len(candidates)), key=lambda index: nlls[index + 1])
    before, after = (asdict(each) for each in (predictor.posterior, alternatives[best]))  # type: ignore[call-overload]
    changes = ", ".join(f"{name} {value}" for name, value in after.items() if value != before[name])
    note = (
        f"fit chose {changes}: NLL {nlls[best + 1]:.4f}, against {nlls[1]:.4f} before and {nlls[0]:.4f} with no noise."
    )
    return candidates[best], [note]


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
