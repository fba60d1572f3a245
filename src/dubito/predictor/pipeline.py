"""One call, from a batch to its prediction: tile, pad, draw, summarise, add the signals, and calibrate."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dubito.core.augmentation import Augmentation
from dubito.core.errors import DubitoError
from dubito.core.evidence import Evidence
from dubito.core.limits import check_size
from dubito.core.maps import Maps, cropped, result_size, unpadded_size
from dubito.core.memory import naming_lack_of_memory
from dubito.core.prediction import Prediction
from dubito.core.summary import Summary
from dubito.engines.forward import Forward, NoNoise
from dubito.engines.hooks import FeatureCapture
from dubito.predictor.planner import padded
from dubito.predictor.request import Request
from dubito.predictor.state import PredictorState
from dubito.predictor.tiling import stitched, within

_USUAL = Request()


@dataclass(frozen=True)
class Call:
    """A call on one tile, once it is planned.

    Attributes:
        images: Without padding. ``forward`` has them with it.
        augmentations: One for each draw, where the posterior varies the input.
        captures: The signals' own, then that of the request.
    """

    images: Tensor
    request: Request
    forward: Forward
    augmentations: Sequence[Augmentation]
    captures: Sequence[FeatureCapture]

    @property
    def padded_size(self) -> torch.Size:
        return self.forward.images.shape[2:]


class Pipeline(PredictorState):
    """``run`` takes the steps in order. Streams and ``calibrate`` take the same steps, with their own in between."""

    def __call__(
        self,
        images: Tensor,
        *,
        seed: int = 0,
        samples: int | None = None,
        variance: bool = False,
        draws: bool = False,
    ) -> Any:
        """Predict for a batch. The result is the task's kind of ``Prediction``, such as a ``ClassPrediction``.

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
        self.check_model()
        with naming_lack_of_memory(images.shape):
            if tiles := self.tiles_for(images):
                return stitched(images.shape[2:], tiles, lambda t, own: self._run(within(t, images), own), request)
            return self._run(images, request)

    def _run(self, images: Tensor, request: Request) -> Prediction:
        call = self.plan(images, request)
        groups = list(self.draw(call)) if request.draws else self.draw(call)
        prediction = self.summarise(call, groups).result()
        if request.draws:
            prediction = replace(prediction, draws=torch.cat([self.task.each_draw(maps) for maps in groups]))
        return self.calibrated(*self.with_signals(call, prediction))

    def plan(self, images: Tensor, request: Request = _USUAL) -> Call:
        """Pad the images and place the noise. Only the first call on a shape has to try the model for that."""
        images, samples = self.on_device(images), self.draw_count(request.samples)
        self.last_shape = tuple(images.shape)
        captures = [FeatureCapture(self.hooks), *filter(None, [request.capture])]
        forward = replace(self.forward_for(images, request.seed, samples), captures=captures)
        if request.draws and forward.posterior.basis is not None:
            raise DubitoError("A closed form has no draws to give; for Laplace, wrap the model with closed_form=False.")
        if augmentations := self.posterior.augmentations[:samples]:
            forward = replace(forward, samples=1)
        return Call(images, request, forward, augmentations, captures)

    def draw(self, call: Call, stride: int = 1) -> Iterator[Maps]:
        """Groups of decoded draws over the padded input, each with the temperature.

        Args:
            stride: Make maps this much smaller than the input, if the model's own are no larger than that.
        """
        groups = self._augmented(call) if call.augmentations else self._decoded(call.forward, stride)
        return map(self.calibration.before, groups) if self.calibration else groups

    def summarise(self, call: Call, groups: Iterable[Maps]) -> Summary:
        summary, shape = None, None
        for maps in groups:
            if shape not in (None, maps.shape[1:3]):
                raise DubitoError(
                    f"The draws differ in shape, {shape} and {maps.shape[1:3]}; give models with the same outputs."
                )
            summary, shape = summary or call.forward.task.summary(maps, call.request.variance), maps.shape[1:3]
            summary.add(maps)
            del maps  # so that one group is gone before the next is computed
        assert summary is not None
        return summary

    def with_signals(self, call: Call, prediction: Prediction) -> tuple[Prediction, Evidence]:
        """The signals add their scores, and the padding comes off."""
        size, padded_size, map_size = call.images.shape[2:], call.padded_size, prediction.map_size
        is_dense = call.forward.task.is_dense(prediction.shape, call.forward.images.shape)
        is_enlarged = is_dense and math.prod(map_size) > padded_size.numel()
        stride = max(round(n / m) for n, m in zip(padded_size, map_size, strict=True)) if is_dense else 1
        kept = unpadded_size(map_size, padded_size, size) if is_dense else size
        for capture in call.captures:
            _line_up(capture, call.forward, map_size if is_enlarged else padded_size)
        own = call.captures[0]
        evidence = Evidence(self.signals, own.features, own.input_size, kept if is_enlarged else size, max(stride, 1))
        for signal in self.signals:
            prediction = signal.added_to(prediction, evidence)
        if is_dense and size != padded_size:
            prediction = prediction.map(lambda maps: cropped(maps, kept).contiguous())
        prediction = prediction.with_added(is_enlarged=is_enlarged) if map_size else prediction.resized(size)
        _check_finite(prediction, call.images)
        self.task.check(prediction, self.class_names)
        return prediction, evidence

    def calibrated(self, prediction: Prediction, evidence: Evidence) -> Prediction:
        return self.calibration.after(prediction, evidence) if self.calibration else self.task.uncalibrated(prediction)

    def _decoded(self, forward: Forward, stride: int = 1) -> Iterator[Maps]:
        def decoded(maps: Maps) -> Maps:
            if forward.task.is_dense(maps.shape[1:], forward.images.shape):
                maps = maps.resized(_summary_size(maps, forward.images.shape[2:], stride))
            return forward.task.decode(replace(maps, basis=forward.posterior.basis))

        try:
            yield from map(decoded, self.engine.draws(forward))
        except NoNoise:  # the first draw took a branch around the sites that earlier inputs had met
            yield from map(decoded, self.engine.draws(self.placed_afresh(forward)))

    def _augmented(self, call: Call) -> Iterator[Maps]:
        task, frame = call.forward.task, call.forward.images
        plan = self.plan_for(frame)
        allowed = (task.allowed(each, plan.channels if plan.gives_maps else None) for each in call.augmentations)
        for number, augmentation in enumerate(dict.fromkeys(allowed)):
            view = canvas = augmentation(frame)
            if view.shape != frame.shape and not self.takes(view):  # so the view is shrunk, and padded to the one size
                view = replace(augmentation, scale=min(augmentation.scale, 1 / augmentation.scale))(frame)
                canvas = padded(view, frame.shape[2:])
            forward = replace(self.forward_for(canvas, samples=1), captures=() if number else call.forward.captures)
            for maps in self._decoded(forward):
                yield task.undone(maps, augmentation.flip, view.shape[2:], forward.images.shape[2:], frame.shape[2:])


def check_input(images: Tensor) -> None:
    if not isinstance(images, Tensor):
        raise DubitoError(
            f"A predictor is called on a tensor, not a {type(images).__name__}; for a path, a PIL image "
            "or an array, use .predict()."
        )
    if images.ndim == 0 or images.numel() == 0:
        raise DubitoError(f"The input has shape {tuple(images.shape)}; give a batch of at least one image.")
    check_size(images.shape[2:], "The input")


def _check_finite(prediction: Prediction, images: Tensor) -> None:
    if not (prediction.total.sum().isfinite() or prediction.total.isfinite().all()):  # the sum is the faster test
        culprit = "its weights" if images.isfinite().all() else "the input, which holds NaN or infinity too"
        raise DubitoError(f"The model's output holds NaN or infinity; check {culprit}.")


def _summary_size(maps: Maps, input_size: torch.Size, stride: int) -> Sequence[int]:
    size = result_size(maps.shape[3:], input_size)
    is_small = len(size) == 2 and stride**2 * maps.values.shape[3:].numel() <= 1.1 * input_size.numel()
    return [math.ceil(side / stride) for side in size] if is_small and size == input_size else size


def _line_up(capture: FeatureCapture, forward: Forward, covered: Sequence[int]) -> None:
    """Features of an input that was mirrored at its edges are cut back to it."""
    if margins := forward.margins:
        size = forward.images.shape[2:]
        capture.features = {hook: margins.features_over(each, size) for hook, each in capture.features.items()}
    capture.input_size = tuple(covered)
