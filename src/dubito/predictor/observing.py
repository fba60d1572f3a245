"""Giving a predictor its observer in ``fit``, and teaching its risk to read it in ``calibrate``."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from torch import Tensor

from dubito.calibration.base import Calibration, Results
from dubito.calibration.provoking import provoked
from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.levels import Levels
from dubito.core.reservoir import Reservoir
from dubito.core.seeds import generator
from dubito.engines.hooks import FeatureCapture, FeatureHook
from dubito.predictor.fit_context import Report
from dubito.predictor.pipeline import Pipeline
from dubito.predictor.request import Request
from dubito.predictor.tiling import TiledBatches
from dubito.signals.observer.encoder import Encoder
from dubito.signals.observer.encoder_files import DEFAULT_ENCODER
from dubito.signals.observer.learner import ObserverLearner
from dubito.signals.observer.slices import Slicing

ObserverName = bool | str | PathLike[str] | None

_LEAST_PATCHES, _LEAST_PATCHES_FOR_MAPS = 144, 400
_PATCHES_JUDGED, _PATCHES_TAUGHT, _BYTES_KEPT, _IMAGES_AT_ONCE = 300_000, 1_000_000, 2**31, 64


def encoder_for(predictor: Pipeline, asked: ObserverName, images: Tensor) -> Encoder | None:
    """By default a predictor whose observer is on keeps that encoder, and any other gets none."""
    if (own := predictor.observer) and (asked is True or (asked is None and own.is_on)):
        return own.teacher.encoder
    if asked is None or asked is False:
        return None
    if not isinstance(asked, (bool, str, PathLike)):
        raise DubitoError(f"observer is {asked!r}; give True, an encoder's name, or its folder.")
    if images.ndim not in (4, 5):
        raise DubitoError(f"The observer looks at images and volumes, not at {tuple(images.shape)}; leave it out.")
    least = _LEAST_PATCHES_FOR_MAPS if _gives_maps(predictor, images) else _LEAST_PATCHES
    return Encoder.named(DEFAULT_ENCODER if isinstance(asked, bool) else asked, least)


def observer_learner(
    predictor: Pipeline, encoder: Encoder, opening: Sequence[Batch], hooks: Sequence[FeatureHook], report: Report
) -> ObserverLearner:
    """``opening`` holds the first training batches, on which the encoder is tried before any long work."""
    preprocess, images = predictor.preprocess, opening[0].images[:1]
    levels = Levels.of([each.images for each in opening], preprocess.mean, preprocess.std, preprocess.bgr)
    encoder(levels.rgb(Slicing(images.shape[2:]).cut(predictor.on_device(images)))[:1], bfloat16=True)

    def features_of(images: Tensor) -> tuple[Tensor, Mapping[FeatureHook, Tensor]]:
        predictor.run(images, Request(samples=1, capture=(capture := FeatureCapture(hooks))))
        return predictor.padded(images), capture.features

    return ObserverLearner(encoder, levels, predictor.task, _gives_maps(predictor, images), features_of, report)


def unlabelled_sample(predictor: Pipeline, encoder: Encoder, batches: Iterable[Any] | None) -> list[Tensor]:
    """Batches of one."""
    tiled = () if batches is None else TiledBatches(batches, predictor.tiles_for)
    images = (Batch(each.images.cpu()) for each in tiled)
    return [image for each in _sample(predictor, encoder, images, _PATCHES_TAUGHT) for image in each.images.split(1)]


def _sample(predictor: Pipeline, encoder: Encoder, batches: Iterable[Batch], patches: int) -> list[Batch]:
    """A random part of the batches, with at most so many patches, and in bounded memory."""
    kept = Reservoir(patches, generator(0), slack=0.1)
    for batch in batches:
        slicing, count = Slicing(batch.images.shape[2:]), len(batch.images)
        own = slicing.count * math.prod(encoder.grid_for(slicing.picture_size, predictor.device))
        held = sum(each.nbytes for each in (batch.images, batch.targets, batch.depth) if each is not None) // count
        for start in range(0, count, _IMAGES_AT_ONCE):
            part = batch.subset(range(start, min(start + _IMAGES_AT_ONCE, count)))
            kept.add([part], sizes=len(part.images) * max(own, held * patches // _BYTES_KEPT))
    return kept.columns()[0] if kept else []


def with_observed_risk(predictor: Pipeline, calibration: Calibration, batches: Iterable[Batch]) -> Calibration:
    """``calibration`` with a risk that reads the student, and with another, ``observed``, that reads the teacher."""
    observer = predictor.observer
    if observer is None or observer.teacher.probe is None:
        return calibration
    teacher = observer.teacher
    sample = _sample(predictor, teacher.encoder, batches, _PATCHES_JUDGED)

    def results(is_on: bool) -> Results:
        form, rng = predictor.variant(calibration=calibration).with_observer(is_on), generator(1)
        for batch in sample:
            for each in (batch, replace(batch, images=provoked(batch.images, teacher.levels, rng), is_provoked=True)):
                prediction, evidence = form.with_evidence(each.images, Request(quick_observer=True))
                prediction = form.calibrated(prediction, evidence)
                yield prediction, evidence, form.task.lined_up(each, prediction)

    one_pass = calibration.with_observation(results(False)) if observer.student else calibration
    return replace(one_pass, observed=calibration.with_observation(results(True)))


def padded_images(predictor: Pipeline, batches: Iterable[Batch]) -> Iterator[Tensor]:
    return (predictor.padded(batch.images) for batch in TiledBatches(batches, predictor.tiles_for))


def _gives_maps(predictor: Pipeline, images: Tensor) -> bool:
    return predictor.task.finds_objects or predictor.plan_for(images).gives_maps
