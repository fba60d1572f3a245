"""The predictor."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.maps import Maps
from dubito.core.prediction import Prediction
from dubito.core.protocols import Posterior, Site, Task
from dubito.data.preprocess import Preprocess
from dubito.predictor.padding import Padder
from dubito.runners.fast import FastRunner
from dubito.runners.forward import Forward, NoNoise
from dubito.runners.plain import PlainRunner
from dubito.runners.survey import survey

MAX_SAMPLES = 10_000
RUNNERS: dict[str, type[FastRunner | PlainRunner]] = {"fast": FastRunner, "plain": PlainRunner}
PRECISIONS = ("float32", "bfloat16")

ImageSource = str | PathLike[str] | Image | np.ndarray


class Predictor:
    """A model with uncertainty. Make one with ``dubito.wrap`` or ``dubito.load``.

    Attributes:
        model: The plain module.
        preprocess: What ``predict`` does to an image before the model sees it.
        class_names: One name for each class, if they are known.
        palette: One RGB colour for each class, for overlays.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        posterior: Posterior,
        *,
        samples: int,
        preprocess: Preprocess,
        class_names: Sequence[str] | None = None,
        palette: Sequence[Sequence[int]] | None = None,
        runner: str = "fast",
        precision: str = "float32",
    ) -> None:
        for name, value, allowed in (("runner", runner, RUNNERS), ("precision", precision, PRECISIONS)):
            if value not in allowed:
                raise DubitoError(f"{name} is {value!r}; use {' or '.join(map(repr, allowed))}.")
        posterior.check(model)
        self.model, self.task, self.posterior = model, task, posterior
        self.samples = self._checked(samples)
        self.preprocess, self.class_names, self.palette = preprocess, class_names, palette
        self.precision = precision
        self.runner = RUNNERS[runner]()
        self._padder = Padder()
        self._placement: tuple[Posterior, Posterior] | None = None
        self._last_shape: tuple[int, ...] | None = None

    def __call__(
        self,
        images: Tensor,
        *,
        seed: int = 0,
        samples: int | None = None,
        variance: bool = False,
        draws: bool = False,
    ) -> Any:
        """Predict for a batch, as a ``ClassPrediction`` or a ``RegressionPrediction``.

        Args:
            images: The tensor that the model itself takes.
            seed: Fixes the noise. An image's result does not depend on the rest of its batch.
            samples: The number of draws for this call.
            variance: For classes, also give ``out.class_variance`` and ``out.variance``.
            draws: Also keep every draw, in ``out.draws``. Memory then grows with their number.
        """
        images = self._on_device(images)
        count = self.samples if samples is None else self._checked(samples)
        self._last_shape = tuple(images.shape)

        def compute(padded: Tensor) -> tuple[Prediction, Sequence[int] | None]:
            prediction, map_size = self._summarise(padded, seed, count, variance, draws)
            if map_size and padded is not images:
                crop: list[Any] = [slice(length) for length in images.shape[2:]]
                prediction = prediction.map(lambda maps: maps[..., *crop].contiguous())
            return prediction, map_size

        prediction = self._padder.run(images, compute)
        if not prediction.total.sum(dtype=torch.float64).isfinite():
            culprit = "its weights" if images.isfinite().all() else "the input, which holds NaN or infinity too"
            raise DubitoError(f"The model's output holds NaN or infinity; check {culprit}.")
        return prediction

    def predict(self, image: ImageSource, *, seed: int = 0) -> Any:
        """Predict for a path, a PIL image or an HxWx3 RGB array: a batch of one, at the image's own size."""
        from dubito.data.images import read_image

        pixels = read_image(Path(image) if isinstance(image, PathLike) else image)
        return self(self.prepare(pixels), seed=seed).resized(pixels.shape[:2])

    def stream(self, source: str | PathLike[str] | Iterable[ImageSource], *, seed: int = 0) -> Iterator[Any]:
        """``predict`` for each frame of a video file, or of an iterable of frames. Frames are independent."""
        from dubito.data.video import VideoReader

        if isinstance(source, (str, PathLike)):
            with VideoReader(Path(source)) as video:
                yield from (self.predict(frame.image, seed=seed) for frame in video)
        else:
            yield from (self.predict(frame, seed=seed) for frame in source)

    def prepare(self, pixels: np.ndarray) -> Tensor:
        """The model's input, a batch of one, for an HxWx3 RGB array."""
        return self.preprocess(pixels).to(self.dtype).contiguous()

    def explain(self, images: Tensor | None = None) -> str:
        """Where the noise is, what runs once and what a draw costs, timed on ``images`` or the last input's shape."""
        from dubito.predictor.explain import explain

        return explain(self, images, self._last_shape)

    def save(self, folder: str | PathLike[str], *, half: bool = False) -> None:
        """Write the weights and settings, replacing an earlier save in one step.

        Args:
            half: Store the weight matrices as float16, for half the size and slightly different results.
        """
        from dubito.predictor.saving import save

        save(self, Path(folder), half)

    @property
    def device(self) -> torch.device | None:
        """The model's device, or None for a model with no tensors."""
        return next((each.device for part in (self.model.parameters(), self.model.buffers()) for each in part), None)

    @property
    def dtype(self) -> torch.dtype:
        return next((each.dtype for each in self.model.parameters() if each.is_floating_point()), torch.float32)

    def forward_for(
        self, images: Tensor, seed: int = 0, samples: int | None = None, *, afresh: bool = False
    ) -> Forward:
        """The draws of one call, with the noise placed: where it was for earlier inputs, unless ``afresh``."""
        bfloat16 = self.precision == "bfloat16"
        forward = Forward(self.model, self.task, self.posterior, images, seed, samples or self.samples, bfloat16)

        def sites(candidate: Posterior) -> list[Site]:
            return survey(replace(forward, posterior=candidate))

        if afresh:
            return replace(forward, posterior=self.posterior.placed(self.model, sites))
        if self._placement is None or self._placement[0] is not self.posterior:
            self._placement = self.posterior, self.posterior.placed(self.model, sites)
        return replace(forward, posterior=self._placement[1])

    def _summarise(
        self, images: Tensor, seed: int, samples: int, variance: bool, draws: bool
    ) -> tuple[Prediction, Sequence[int] | None]:
        def attempt(afresh: bool) -> tuple[Prediction, Sequence[int] | None]:
            forward = self.forward_for(images, seed, samples, afresh=afresh)
            return summarise(self.runner.draws(forward), self.task, images.shape, variance, draws)

        try:
            return attempt(afresh=False)
        except NoNoise:
            return attempt(afresh=True)  # this input took a branch around the usual sites

    def _on_device(self, images: Tensor) -> Tensor:
        if not isinstance(images, Tensor):
            raise DubitoError(
                f"A predictor is called on a tensor, not a {type(images).__name__}; for a path, a PIL image "
                "or an array, use .predict()."
            )
        if images.ndim == 0 or images.numel() == 0:
            raise DubitoError(f"The input has shape {tuple(images.shape)}; give a batch of at least one image.")
        return images.detach().to(self.device)

    def _checked(self, samples: int) -> int:
        if not isinstance(samples, (int, np.integer)) or not 1 <= samples <= MAX_SAMPLES:
            raise DubitoError(f"samples is {samples!r}; give a whole number from 1 to {MAX_SAMPLES:,}.")
        return int(samples) if self.posterior.stochastic else 1


def summarise(
    groups: Iterable[Maps],
    task: Task,
    images_shape: Sequence[int],
    variance: bool = False,
    draws: bool = False,
) -> tuple[Prediction, Sequence[int] | None]:
    """The prediction from groups of draws, and the size of the model's own maps if it makes any."""
    summary, map_size, kept = None, None, []
    for maps in groups:
        if task.is_dense(maps.shape[1:], images_shape):
            map_size = maps.shape[3:]
            maps = maps.resized(images_shape[2:])
        maps = task.decode(maps)
        summary = summary or task.summary(maps, variance)
        summary.add(maps)
        if draws:
            kept.append(task.each_draw(maps))
        del maps  # so that one group is gone before the next is computed
    assert summary is not None
    return replace(summary.result(), draws=torch.cat(kept) if draws else None), map_size
