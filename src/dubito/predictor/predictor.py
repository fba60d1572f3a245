"""The predictor, as users call it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from dubito.data.frames import VideoSource, timed_frames
from dubito.data.images import ImageSource
from dubito.data.volumes import size_of
from dubito.predictor.calibrating import calibrated
from dubito.predictor.explain import describe, explain
from dubito.predictor.fit_context import Report
from dubito.predictor.fitting import FitOptions, fitted
from dubito.predictor.inputs import read_for, run_on
from dubito.predictor.observing import ObserverName
from dubito.predictor.pipeline import Pipeline
from dubito.predictor.request import Request
from dubito.predictor.saving import save
from dubito.predictor.stream import Stream
from dubito.signals.novelty import Novelty
from dubito.video.motion import Flow
from dubito.video.smoothing import Smoothing, smoothing_named


class Predictor(Pipeline):
    """A model with uncertainty. Make one with ``dubito.wrap`` or ``dubito.load``.

    Attributes:
        model: Your module, unchanged.
        task: What the output means, with what dubito has seen of the model. ``asked_task`` has only your options.
        preprocess: What ``predict`` does to an image before the model sees it.
        tile: The size of the overlapping tiles that a larger input is cut into.
        class_names: One name for each class, if they are known.
        palette: One RGB colour for each class, for overlays.
        label_numbering: How the model's library numbers the classes in files, where that is not the usual way:
            ``"natural"`` puts the folder class2 before class10, and ``"reduced"`` masks hold each class plus 1.
        calibration: What ``calibrate`` learned.
        signals: What it knows about errors beside its draws, such as the novelty score. ``fit`` adds to them.
        trained_on: Fingerprints of the images that ``fit`` was given, by which ``calibrate`` knows them.
        notes: What ``fit`` chose, and what it changed.
    """

    def fit(
        self,
        train: Iterable[Any],
        val: Iterable[Any] | None = None,
        *,
        observer: ObserverName = None,
        unlabelled: Iterable[Any] | None = None,
        novelty: bool = True,
        false_alarm_rate: float = 0.05,
        seed: int = 0,
        on_progress: Report = lambda title, done, total: None,
    ) -> Self:
        """Learn the method's weights, if it has any, and the novelty score. An error leaves the predictor as it was.

        Args:
            train: Batches of (images, targets). Images alone are enough for dropout, ``distill`` and given ensembles.
            val: Held-out batches, on which settings and the novelty threshold are chosen. By default part of ``train``.
            observer: True, or the name or folder of an encoder of timm or transformers. It gives a second opinion for
                the risk and the novelty, at the cost of its own pass. True is DINOv2-small. By default there is none,
                unless the predictor is using one already.
            unlabelled: Batches of further images of any kind, on which the observer teaches the one-pass head.
            novelty: Give False to leave the model's own features unread. With no observer, that saves a pass.
            false_alarm_rate: The share of familiar images that may pass the novelty threshold.
            seed: Fixes the noise of training.
            on_progress: Called with the name of each long step, the work done, and the total.
        """
        options = FitOptions(novelty, false_alarm_rate, observer, unlabelled, seed, on_progress)
        fresh = fitted(self._without_stale_parts(), train, val, options)
        if self.calibration and self.is_stale():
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
            held_out: Give False for images that the model may have trained on. They can only raise the uncertainty.
        """
        if self.is_fitted:
            self.check_model()
        vars(self).update(vars(calibrated(self._without_stale_parts(), val, coverage, held_out)))
        return self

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
            options: The options of ``start_stream``.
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
            flow: Your own optical flow, in place of OpenCV's DIS.
            samples: Draws for each smoothed frame. By default four if they are cheap, else about one.
        """
        return Stream(self, smoothing_named(smooth), fps, flow, Request(seed, samples, variance))

    def explain(self, images: Tensor | None = None) -> str:
        """Where the noise is, what runs once and what a draw costs, timed on ``images`` or the last input's shape."""
        return explain(self, images)

    def describe(self) -> str:
        """The settings and what has been learned, in one line."""
        return describe(self)

    def save(self, folder: str | PathLike[str], *, half: bool = False, encoder: bool = False) -> None:
        """Write the weights and settings, replacing an earlier save in one step.

        Args:
            half: Store the weight matrices as float16, for half the size and slightly different results.
            encoder: Store the observer's encoder too, for machines with no network. Otherwise its name is stored.
        """
        self.check_model()
        saved = self
        if encoder and self.observer:
            teacher = self.observer.teacher
            saved = self.replacing_observer(teacher=replace(teacher, encoder=teacher.encoder.holding_files()))
        save(saved, Path(folder), half)

    @property
    def novelty(self) -> Novelty | None:
        """The novelty score among its signals, once it is fitted."""
        return next((each for each in self.signals if isinstance(each, Novelty)), None)

    @property
    def gives_novelty(self) -> bool:
        """By the model's own features, or by an observer."""
        return bool(self.novelty or (self.observer and self.observer.is_on and self.observer.threshold is not None))

    def _without_stale_parts(self) -> Self:
        if not self.is_stale():
            return self
        posterior: Any = self.posterior
        return self.unfitted().variant(posterior=replace(posterior, learned=None) if posterior.learned else posterior)
