"""What a predictor holds: its parts, what was fitted, and what it has found out about its model."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dubito.calibration.base import Calibration
from dubito.core.errors import DubitoError
from dubito.core.float64 import moved
from dubito.core.limits import MAX_SAMPLES
from dubito.core.modules import dtype_of
from dubito.core.protocols import Posterior, Signal, Task
from dubito.core.records import with_tensors
from dubito.data.preprocess import Preprocess
from dubito.engines.fast import FastEngine
from dubito.engines.forward import Forward
from dubito.engines.hooks import FeatureHook
from dubito.engines.plain import PlainEngine
from dubito.posteriors.point import PointEstimate
from dubito.predictor.placement import Placement
from dubito.predictor.planner import Plan, Planner, padded
from dubito.predictor.staleness import ModelStamp
from dubito.predictor.tiling import Tile, checked_tile, tiles_over, usual_tile
from dubito.signals import UNFITTED
from dubito.signals.observer.signal import Observer

DEFAULT_SAMPLES = 30
ENGINES: dict[str, type[FastEngine | PlainEngine]] = {"fast": FastEngine, "plain": PlainEngine}
PRECISIONS = ("float32", "bfloat16")


class PredictorState:
    """The base of ``Pipeline`` and ``Predictor``, whose docstring describes the attributes."""

    calibration: Calibration | None = None
    signals: Sequence[Signal] = UNFITTED
    trained_on: Tensor | None = None
    last_shape: tuple[int, ...] | None = None
    _stamp: ModelStamp | None = None
    _placement: Placement | None = None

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
        self.model, self.task, self.posterior = model, task, posterior.for_model(model)
        if self.posterior.learns(model) and not task.has_likelihood:
            raise DubitoError(
                f"The method {posterior.name!r} learns from a likelihood, which a model for {task.name} does not have; "
                "use dropout, a list of models, or a model that was trained with Bayes or concrete layers."
            )
        self.samples, self.tile = samples, checked_tile(tile, task)
        self.preprocess, self.class_names, self.palette = preprocess, class_names, palette
        self.label_numbering, self.precision = label_numbering, precision
        self.engine = ENGINES[runner]()
        self.notes: list[str] = []

    def __setattr__(self, name: str, value: Any) -> None:
        """The model is stamped when the first fitted part arrives, and the stamp goes with the last."""
        super().__setattr__(name, value)
        if name in ("posterior", "signals", "calibration"):
            self._stamp = (self._stamp or ModelStamp(self.model)) if self.is_fitted or self.calibration else None

    @property
    def task(self) -> Task:
        return self._planner.task(self.asked_task)

    @task.setter
    def task(self, task: Task) -> None:
        self.asked_task, self._planner = task, Planner()

    @property
    def samples(self) -> int:
        """The draws of a call: those asked for, or 30, but of an ensemble at most and by default all its members."""
        return self.draw_count(None)

    @samples.setter
    def samples(self, samples: int | None) -> None:
        _check_samples(samples)
        self.asked_samples = samples and int(samples)

    @property
    def is_ready(self) -> bool:
        """Whether it can predict: some methods need ``fit`` first."""
        return self.posterior.learned is not None or not self.posterior.learns(self.model)

    @property
    def is_fitted(self) -> bool:
        return self.posterior.learned is not None or tuple(self.signals) != UNFITTED

    @property
    def hooks(self) -> list[FeatureHook]:
        """Where its signals read the model's features."""
        return [hook for signal in self.signals for hook in signal.hooks]

    @property
    def observer(self) -> Observer | None:
        """The observer among its signals, if it was fitted with one. It may be switched off."""
        return next((each for each in self.signals if isinstance(each, Observer)), None)

    @property
    def calibration_in_use(self) -> Calibration | None:
        """The one that reads the observer, while that is on."""
        observed = self.calibration and self.calibration.observed
        return observed if observed and self.observer and self.observer.is_on else self.calibration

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

    def variant(self, **attributes: Any) -> Self:
        """A predictor on the same model, with these attributes replaced."""
        other = copy.copy(self)
        for name, value in attributes.items():
            setattr(other, name, value)
        if other.posterior is not self.posterior:
            other.engine = type(self.engine)()
        return other

    def with_observer(self, is_on: bool) -> Self:
        """This predictor with its observer running, or else in its one-pass form."""
        if self.observer:
            return self.replacing_observer(is_on=is_on)
        if is_on:
            raise DubitoError(
                "This predictor has no observer, or lost it with its other fitted parts; give it one with "
                "fit(train, observer=True), or dubito fit --observer."
            )
        return self

    def replacing_observer(self, **fields: Any) -> Self:
        return self.variant(signals=[replace(x, **fields) if isinstance(x, Observer) else x for x in self.signals])

    def take_learned(self, learned: object) -> None:
        """Give the posterior what ``fit`` learned, on the model's device."""
        there = with_tensors(learned, lambda each: moved(each, self.device))
        self.posterior = replace(self.posterior, learned=there)  # type: ignore[type-var]

    def unfitted(self) -> Self:
        """This predictor without what ``fit`` and ``calibrate`` add to its results."""
        return self.variant(calibration=None, signals=UNFITTED, notes=[])

    def plain(self) -> Self:
        """The baseline: one pass with dropout off, and nothing learned."""
        return self.unfitted().variant(posterior=PointEstimate(), samples=1)

    def is_stale(self) -> bool:
        """Whether the model has changed since ``fit`` or ``calibrate``."""
        return self._stamp is not None and not self._stamp.fits(self.model)

    def check_model(self) -> None:
        if self.is_stale():
            steps = "fit and calibrate" if self.is_fitted else "calibrate"
            raise DubitoError(f"The model's weights or code have changed since they were fitted on; {steps} again.")

    def draw_count(self, asked: int | None) -> int:
        _check_samples(asked)
        distinct = self.posterior.distinct_draws
        return min(int(asked or self.asked_samples or distinct or DEFAULT_SAMPLES), distinct or MAX_SAMPLES)

    def prepare(self, pixels: np.ndarray) -> Tensor:
        """The model's input, a batch of one, for an HxWx3 RGB array."""
        return self.preprocess(pixels).to(self.dtype).contiguous()

    def on_device(self, images: Tensor) -> Tensor:
        """As a plain tensor: a subclass, such as MONAI's, would carry its own rules into every later step."""
        return (images if type(images) is Tensor else images.as_subclass(Tensor)).detach().to(self.device)

    def tiles_for(self, images: Tensor) -> list[Tile]:
        """Empty where one pass will do."""
        size = images.shape[2:]
        if not (tile := self.tile or (usual_tile(size) if self.task.tiles_large_inputs else None)):
            return []
        tiles = tiles_over(size, tile)
        is_longer = any(part.stop - part.start > side for part, side in zip(tiles[-1].region, tile, strict=True))
        if self.tile and is_longer:
            blank = torch.zeros((), dtype=images.dtype).expand(1, images.shape[1], *(side + 1 for side in tile))
            tiles = tiles if self.takes(blank) else tiles_over(size, tile, aligned=False)
        return tiles if len(tiles) > 1 else []

    def takes(self, images: Tensor) -> bool:
        """Whether the model runs on this shape."""
        return self._planner.takes(self._noiseless(images))

    def plan_for(self, images: Tensor) -> Plan:
        return self._planner.plan(self._noiseless(images))

    def padded(self, images: Tensor) -> Tensor:
        """As the model gets them."""
        return padded(self.on_device(images), self.plan_for(images).padded_size)

    def forward_for(self, images: Tensor, seed: int = 0, samples: int | None = None) -> Forward:
        """The draws of one call on the padded images, with the noise where it was for earlier inputs."""
        if not self.is_ready:
            raise DubitoError(
                f"The method {self.posterior.name!r} has to learn from data first; call fit(train_loader), or run "
                "dubito fit."
            )
        forward = self._planner.plan(plain := self._noiseless(images)).applied_to(plain)
        forward = replace(forward, posterior=self.posterior, seed=seed, samples=samples or self.samples)
        if (placement := self._placement) is None or placement.posterior is not self.posterior:
            self._placement = placement = Placement(forward, whole_batch=False)
        return placement.applied_to(forward)

    def placed_afresh(self, forward: Forward) -> Forward:
        """With the noise placed for this very batch."""
        return Placement(replace(forward, posterior=self.posterior, captures=()), whole_batch=True).applied_to(forward)

    def _noiseless(self, images: Tensor) -> Forward:
        bfloat16 = self.precision == "bfloat16"
        return Forward(self.model, self.asked_task, PointEstimate(), self.on_device(images), 0, 1, bfloat16)


def _check_samples(asked: int | None) -> None:
    if asked is not None and not (isinstance(asked, (int, np.integer)) and 1 <= asked <= MAX_SAMPLES):
        raise DubitoError(f"samples is {asked!r}; give a whole number from 1 to {MAX_SAMPLES:,}.")
