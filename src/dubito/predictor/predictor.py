"""The predictor."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dubito.calibration import Calibration, finished
from dubito.calibration.novelty import Novelty
from dubito.calibration.opinion import FeatureProbe
from dubito.core.errors import DubitoError, ModelError
from dubito.core.limits import MAX_SAMPLES
from dubito.core.maps import cropped, unpadded_size
from dubito.core.memory import naming_lack_of_memory
from dubito.core.modules import dtype_of
from dubito.core.prediction import Prediction
from dubito.core.protocols import Posterior, Task
from dubito.data.frames import VideoSource, timed_frames
from dubito.data.images import ImageSource
from dubito.data.preprocess import Preprocess
from dubito.data.volumes import size_of
from dubito.engines.fast import FastEngine
from dubito.engines.forward import Forward, NoNoise
from dubito.engines.hooks import FeatureCapture
from dubito.engines.plain import PlainEngine
from dubito.posteriors.point import PointEstimate
from dubito.predictor import fitting
from dubito.predictor.checks import check_input, check_output
from dubito.predictor.explain import describe, explain
from dubito.predictor.fit_context import Report
from dubito.predictor.inputs import read_for, run_on
from dubito.predictor.padding import Padder
from dubito.predictor.planner import Placement, Planner
from dubito.predictor.request import Request, summarise
from dubito.predictor.staleness import ModelStamp
from dubito.predictor.stream import Stream
from dubito.predictor.tiling import Tile, checked_tile, stitched, tiles_over, usual_tile, within
from dubito.video.motion import Flow
from dubito.video.smoothing import Smoothing, smoothing_named

DEFAULT_SAMPLES = 30
ENGINES: dict[str, type[FastEngine | PlainEngine]] = {"fast": FastEngine, "plain": PlainEngine}
PRECISIONS = ("float32", "bfloat16")
_FITTED = ("posterior", "calibration", "novelty", "second_opinion")


class Predictor:
    """A model with uncertainty. Make one with ``dubito.wrap`` or ``dubito.load``.

    Attributes:
        model: The plain module.
        asked_task: The task with the options that were given; ``task`` adds what the model itself shows.
        preprocess: What ``predict`` does to an image before the model sees it.
        tile: The size of the overlapping tiles that a larger input is cut into.
        class_names: One name for each class, if they are known.
        palette: One RGB colour for each class, for overlays.
        label_numbering: How the model's library numbers the classes in files, where that is not the usual way:
            ``"natural"`` puts the folder class2 before class10, and ``"reduced"`` masks hold each class plus 1.
        calibration: What ``calibrate`` learned.
        novelty: What ``fit`` learned, beside ``second_opinion``.
        trained_on: Fingerprints of the images that ``fit`` was given, by which ``calibrate`` knows them.
        notes: What ``fit`` chose, and what it changed.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        posterior: Posterior,
        *,
        samples: int | None,
        preprocess: Preprocess,
        tile: Sequence[int] | None = None,
        class_names: Sequence[str] | None = None,
        palette: Sequence[Sequence[int]] | None = None,
        label_numbering: str | None = None,
        runner: str = "fast",
        precision: str = "float32",
    ) -> None:
        for name, value, allowed in (("runner", runner, ENGINES), ("precision", precision, PRECISIONS)):
            if value not in allowed:
                raise DubitoError(f"{name} is {value!r}; use {' or '.join(map(repr, allowed))}.")
        posterior.check(model)
        self._stamp: ModelStamp | None = None
        self.model, self.asked_task, self.posterior = model, task, posterior.for_model(model)
        if self.posterior.learns(model) and not task.has_likelihood:
            raise DubitoError(
                f"The method {posterior.name!r} learns from a likelihood, which a model for {task.name} does not have; "
                "use dropout, a list of models, or a model that was trained with Bayes or concrete layers."
            )
        self.samples, self.tile = samples, checked_tile(tile, task)
        self.preprocess, self.class_names, self.palette = preprocess, class_names, palette
        self.label_numbering, self.precision = label_numbering, precision
        self.engine = ENGINES[runner]()
        self.calibration: Calibration | None = None
        self.novelty: Novelty | None = None
        self.second_opinion: FeatureProbe | None = None
        self.trained_on: Tensor | None = None
        self.notes: list[str] = []
        self._padder, self._planner = Padder(), Planner()
        self._placement: Placement | None = None
        self._takes_longer_tiles: dict[tuple[int, ...], bool] = {}
        self._last_shape: tuple[int, ...] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        """The model is stamped when the first fitted part arrives, and the stamp goes with the last."""
        super().__setattr__(name, value)
        if name in _FITTED:
            parts = (self.posterior.learned, *(vars(self).get(each) for each in _FITTED[1:]))
            self._stamp = None if all(each is None for each in parts) else self._stamp or ModelStamp(self.model)

    def __call__(
        self,
        images: Tensor,
        *,
        seed: int = 0,
        samples: int | None = None,
        variance: bool = False,
        draws: bool = False,
    ) -> Any:
        """Predict for a batch, as a ``ClassPrediction``, a ``RegressionPrediction`` or an ``ObjectPrediction``.

        Args:
            images: The tensor that the model itself takes.
            seed: Fixes the noise. An image's result does not depend on the rest of its batch.
            samples: The number of draws for this call.
            variance: For classes, also give ``out.class_variance`` and ``out.variance``.
            draws: Also keep every draw, in ``out.draws``. Memory then grows with their number.
        """
        return self.run(images, Request(seed, samples, variance, draws))

    def run(self, images: Tensor, request: Request) -> Prediction:
        check_input(images)
        if not (request.turn or torch.compiler.is_compiling()):  # a stream watches the model itself
            self.check_model()

        def predict(tile: Tile, request: Request) -> Prediction:
            return self._run_whole(within(tile, images), request)

        with naming_lack_of_memory(images.shape):
            tiles = self.tiles_for(images)
            return stitched(images.shape[2:], tiles, predict, request) if tiles else self._run_whole(images, request)

    def check_model(self) -> None:
        """Refuse a model that has changed since ``fit`` or ``calibrate``."""
        if self._is_stale():
            steps = "calibrate" if self.posterior.learned is None and self.novelty is None else "fit and calibrate"
            raise DubitoError(f"The model's weights or code have changed since they were fitted on; {steps} again.")

    def tiles_for(self, images: Tensor) -> list[Tile]:
        """Empty where one pass will do."""
        size = images.shape[2:]
        tile = self.tile or (usual_tile(size) if self.task.name == "segmentation" else None)
        tiles = tiles_over(size, tile) if tile else []
        if tile and any(part.stop - part.start > side for part, side in zip(tiles[-1].region, tile, strict=True)):
            tiles = tiles if not self.tile or self._takes_more_than(tile, images) else tiles_over(size, tile, False)
        return tiles if len(tiles) > 1 else []

    def _takes_more_than(self, tile: Sequence[int], images: Tensor) -> bool:
        """A model of one fixed size cannot take the longer tiles at the edges."""
        if tuple(tile) not in self._takes_longer_tiles:
            blank = torch.zeros(1, images.shape[1], *(side + 1 for side in tile), dtype=images.dtype)
            try:
                self.plain()._run_whole(blank, Request())
                self._takes_longer_tiles[tuple(tile)] = True
            except DubitoError as error:
                self._takes_longer_tiles[tuple(tile)] = not isinstance(error, ModelError)
        return self._takes_longer_tiles[tuple(tile)]

    def _run_whole(self, images: Tensor, request: Request) -> Prediction:
        images = self._on_device(images)
        self._last_shape = tuple(images.shape)
        prediction = self._padder.run(images, lambda padded: self._predict_padded(padded, images.shape[2:], request))
        check_output(prediction, images, self.class_names)
        return finished(prediction, self.calibration)

    def fit(
        self,
        train: Iterable[Any],
        val: Iterable[Any] | None = None,
        *,
        novelty: bool = True,
        false_alarm_rate: float = 0.05,
        seed: int = 0,
        on_progress: Report = lambda title, done, total: None,
    ) -> Self:
        """Learn the posterior and the novelty score. The model stays as it is, and on an error so does the predictor.

        Args:
            train: Batches of (images, targets). Images alone are enough for dropout, ``distill`` and given ensembles.
            val: Held-out batches for every choice; without them, a slice of ``train`` serves.
            novelty: Without it, the posterior alone is learned, which saves a pass over the data.
            false_alarm_rate: The share of familiar images that may pass the novelty threshold.
            seed: Fixes the noise of training.
            on_progress: Told the name of each long step, and how much of it is done.
        """
        fresh = self._without_stale_parts()
        fitting.fit(fresh, train, val, false_alarm_rate if novelty else None, seed, on_progress)
        if self.calibration and self._is_stale():
            fresh.notes.append("The earlier calibration held for other weights, and is gone; calibrate again.")
        vars(self).update(vars(fresh))
        return self

    def calibrate(self, val: Iterable[Any], *, coverage: float | None = None, held_out: bool = True) -> Self:
        """Learn the temperature or variance scale, the risk and the conformal limits. Call it after ``fit``.

        Args:
            val: Batches of (images, targets) that the model was not trained on. Images that ``fit`` was given yield no
                coverage and no risk.
            coverage: For conformal sets, masks and intervals. A set too small for it is refused. By default
                it is 0.9, or there are none if the set is too small.
            held_out: False for images that the model may have trained on. They can only add to the doubt.
        """
        if self.posterior.learned is not None or self.novelty:
            self.check_model()
        fresh = self._without_stale_parts()
        fitting.calibrate(fresh, val, coverage, is_held_out=held_out)
        vars(self).update(vars(fresh))
        return self

    def _is_stale(self) -> bool:
        return self._stamp is not None and not self._stamp.fits(self.model)

    def _without_stale_parts(self) -> Self:
        if not self._is_stale():
            return self.variant()
        posterior: Any = self.posterior
        return self.unfitted().variant(posterior=replace(posterior, learned=None) if posterior.learned else posterior)

    def variant(self, **attributes: Any) -> Self:
        """A predictor on the same model, with these attributes replaced."""
        other = copy.copy(self)
        for name, value in attributes.items():
            setattr(other, name, value)
        if other.posterior is not self.posterior:
            other.engine = type(self.engine)()
        return other

    def unfitted(self) -> Self:
        """This predictor without what ``fit`` and ``calibrate`` add to its results."""
        return self.variant(calibration=None, novelty=None, second_opinion=None, notes=[])

    def plain(self) -> Self:
        """The baseline: one pass with dropout off, and nothing learned."""
        return self.unfitted().variant(posterior=PointEstimate(), samples=1)

    def predict(self, image: ImageSource, *, seed: int = 0) -> Any:
        """Predict for a path, a PIL image, an HxWx3 RGB array or a volume: a batch of one, at its own size."""
        pixels = read_for(self, image)
        prediction = run_on(self, pixels, Request(seed))
        return prediction.resized(prediction.size_for(size_of(pixels)))

    def stream(self, source: VideoSource, *, fps: float = 30, **options: Any) -> Iterator[Any]:
        """``predict`` for each frame of a video, smoothed over time.

        Args:
            source: A video file, a camera's number, or an iterable of frames.
            fps: The rate of an iterable. Files and cameras have their own times.
            options: Those of ``start_stream``.
        """
        stream = self.start_stream(fps=fps, **options)
        if isinstance(source, int):  # reading ahead would make a live picture late
            return (stream.push(image, time) for image, time in timed_frames(source, self.preprocess.pixel_range))
        return stream.push_all(timed_frames(source, self.preprocess.pixel_range))

    def start_stream(
        self,
        *,
        smooth: str | Smoothing = "flow",
        fps: float = 30,
        flow: Flow | None = None,
        samples: int | None = None,
        variance: bool = False,
        seed: int = 0,
    ) -> Stream:
        """A stream for your own loop: call its ``push(frame, time=None)`` with each frame.

        Args:
            smooth: ``"flow"``, ``"rta"``, ``"ta"``, ``"ema"``, ``"none"``, or a ``Smoothing``.
            fps: For frames that come without a time.
            flow: In place of OpenCV's DIS.
            samples: Draws for each smoothed frame. By default four if they are cheap, else about one.
        """
        return Stream(self, smoothing_named(smooth), fps, flow, Request(seed, samples, variance))

    def prepare(self, pixels: np.ndarray) -> Tensor:
        """The model's input, a batch of one, for an HxWx3 RGB array."""
        return self.preprocess(pixels).to(self.dtype).contiguous()

    def explain(self, images: Tensor | None = None) -> str:
        """Where the noise is, what runs once and what a draw costs, timed on ``images`` or the last input's shape."""
        return explain(self, images, self._last_shape)

    def describe(self) -> str:
        """The settings and what has been learned, in one line."""
        return describe(self)

    def save(self, folder: str | PathLike[str], *, half: bool = False) -> None:
        """Write the weights and settings, replacing an earlier save in one step.

        Args:
            half: Store the weight matrices as float16, for half the size and slightly different results.
        """
        from dubito.predictor.saving import save

        self.check_model()
        save(self, Path(folder), half)

    @property
    def task(self) -> Task:
        return self._planner.task(self.asked_task)

    @task.setter
    def task(self, task: Task) -> None:
        self.asked_task, self._planner = task, Planner()

    @property
    def samples(self) -> int:
        """The draws of a call: those asked for, or 30, but of an ensemble at most and by default all its members."""
        return self._draws(self.asked_samples)

    @samples.setter
    def samples(self, samples: int | None) -> None:
        self._draws(samples)
        self.asked_samples = samples and int(samples)

    @property
    def is_ready(self) -> bool:
        """Whether it can predict: some methods need ``fit`` first."""
        return self.posterior.learned is not None or not self.posterior.learns(self.model)

    @property
    def device(self) -> torch.device | None:
        """The model's device, or None for a model with no tensors."""
        return next((each.device for part in (self.model.parameters(), self.model.buffers()) for each in part), None)

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.model)

    @property
    def placed(self) -> Posterior:
        """The posterior with its sites decided, once there has been a call."""
        return self._placement.placed if self._placement else self.posterior

    def padded(self, images: Tensor) -> Tensor:
        """As the model gets them, once there has been a call on their size."""
        return self._padder.padded(self._on_device(images))

    def forward_for(
        self, images: Tensor, seed: int = 0, samples: int | None = None, *, afresh: bool = False
    ) -> Forward:
        """The draws of one call, with the noise placed: where it was for earlier inputs, unless ``afresh``."""
        if not self.is_ready:
            raise DubitoError(
                f"The method {self.posterior.name!r} has to learn from data first; call fit(train_loader), or run "
                "dubito fit."
            )
        bfloat16 = self.precision == "bfloat16"
        forward = self._planner.planned(
            Forward(self.model, self.asked_task, self.posterior, images, seed, samples or self.samples, bfloat16)
        )
        if afresh:
            return Placement(forward, whole_batch=True).applied_to(forward)
        if (placement := self._placement) is None or placement.posterior is not self.posterior:
            self._placement = placement = Placement(forward, whole_batch=False)
        return placement.applied_to(forward)

    def _predict_padded(
        self, images: Tensor, size: Sequence[int], request: Request
    ) -> tuple[Prediction, Sequence[int] | None]:
        samples = self._draws(self.asked_samples if request.samples is None else request.samples)
        taps = [tap for learned in (self.novelty, self.second_opinion) if learned for tap in learned.taps]
        own = FeatureCapture(taps)
        captures = [own, request.capture] if request.capture else [own]
        adjust = self.calibration.before if self.calibration else lambda maps: maps

        def attempt(afresh: bool) -> tuple[Prediction, Sequence[int] | None]:
            forward = replace(self.forward_for(images, request.seed, samples, afresh=afresh), captures=captures)
            if taps and request.turn and samples < (self.posterior.distinct_draws or 0):
                # Members take turns, but novelty knows the features of the first alone.
                forward(0)
                forward = replace(forward, captures=())
            forward = replace(forward, turn=request.turn)
            outcome = summarise(self.engine.draws(forward), forward, request, adjust, size)
            for capture in captures if forward.margins else ():
                capture.features = {
                    tap: forward.margins.features_over(each, images.shape[2:])  # type: ignore[union-attr]
                    for tap, each in capture.features.items()
                }
            return outcome

        try:
            prediction, map_size = attempt(afresh=False)
        except NoNoise:
            prediction, map_size = attempt(afresh=True)  # this input took a branch around the usual sites
        if self.novelty:
            prediction = self.novelty.added_to(prediction, own.features)
        kept = unpadded_size(prediction.map_size, images.shape[2:], size) if map_size else size
        for capture in captures if prediction.is_enlarged else ():
            capture.input_size = prediction.map_size
        if map_size and images.shape[2:] != size:
            prediction = prediction.map(lambda maps: cropped(maps, kept).contiguous())
        if self.second_opinion:
            clues = self.second_opinion.clues(own, kept if prediction.is_enlarged else size)
            prediction = replace(prediction, clues=clues)
        return prediction, map_size

    def _on_device(self, images: Tensor) -> Tensor:
        """A subclass of tensor, such as MONAI's, would carry its own rules into every later step."""
        is_plain = type(images) is Tensor or torch.compiler.is_compiling()
        return (images if is_plain else images.as_subclass(Tensor)).detach().to(self.device)

    def _draws(self, asked: int | None) -> int:
        if asked is not None and not (isinstance(asked, (int, np.integer)) and 1 <= asked <= MAX_SAMPLES):
            raise DubitoError(f"samples is {asked!r}; give a whole number from 1 to {MAX_SAMPLES:,}.")
        distinct = self.posterior.distinct_draws
        return min(int(asked or distinct or DEFAULT_SAMPLES), distinct or MAX_SAMPLES)
