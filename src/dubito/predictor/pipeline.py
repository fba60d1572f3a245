"""One call, from a batch to its prediction: tile, pad, draw, summarise, add the signals, and calibrate.

``run`` and ``with_evidence`` take these steps in order. The model itself is called in ``engine.draws``. How a new shape
is padded is settled in ``planner.py``, and where the noise enters in ``placement.py``.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dubito.core.augmentation import Augmentation
from dubito.core.errors import DubitoError
from dubito.core.evidence import Evidence, Observation
from dubito.core.limits import check_size
from dubito.core.maps import Maps, cropped, result_size, unpadded_size
from dubito.core.memory import naming_lack_of_memory
from dubito.core.prediction import Prediction
from dubito.core.protocols import Signal
from dubito.core.summary import Summary
from dubito.engines.forward import Forward, NoNoise
from dubito.engines.hooks import FeatureCapture
from dubito.predictor.planner import padded
from dubito.predictor.request import Request
from dubito.predictor.state import PredictorState
from dubito.predictor.tiling import Tile, stitched, within

_DEFAULTS = Request()


@dataclass(frozen=True)
class Call:
    """A call on one tile, once it is planned.

    Attributes:
        images: The tile, without padding.
        forward: What an engine needs to compute the draws, including the padded images.
        augmentations: One for each draw, where the posterior varies the input.
        captures: They receive features from the first draw. The first is for the signals, and any other the caller's.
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
    """The steps are public because streams and ``calibrate`` add steps of their own between them."""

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

        def run_tile(tile: Tile, request: Request) -> Prediction:
            return self._run(within(tile, images), request)

        with naming_lack_of_memory(images.shape):
            if tiles := self.tiles_for(images):
                return stitched(images.shape[2:], tiles, run_tile, request)
            return self._run(images, request)

    def _run(self, images: Tensor, request: Request) -> Prediction:
        return self.calibrated(*self.with_evidence(images, request))

    def with_evidence(self, images: Tensor, request: Request = _DEFAULTS) -> tuple[Prediction, Evidence]:
        """All the steps for one tile but the last, ``calibrated``."""
        call = self.start(images, request)
        groups = list(self.draw(call)) if request.draws else self.draw(call)
        prediction = self.summarise(call, groups).result()
        if request.draws:
            prediction = replace(prediction, draws=torch.cat([self.task.each_draw(maps) for maps in groups]))
        return self.with_signals(call, prediction)

    def start(self, images: Tensor, request: Request = _DEFAULTS) -> Call:
        """Pad the images and place the noise. Only the first call on a shape has to try the model for that."""
        images, samples = self.on_device(images), self.draw_count(request.samples)
        self.last_shape = tuple(images.shape)
        captures = [FeatureCapture(self.hooks), *filter(None, [request.capture])]
        forward = replace(self.forward_for(images, request.seed, samples), captures=captures)
        if request.draws and forward.posterior.basis is not None:
            raise DubitoError("A closed form has no draws to give; for Laplace, wrap the model with closed_form=False.")
        if augmentations := self.posterior.augmentations[:samples]:
            forward = replace(forward, samples=1)  # each augmentation is one pass without noise
        return Call(images, request, forward, augmentations, captures)

    def draw(self, call: Call, stride: int = 1) -> Iterator[Maps]:
        """Run the model. This gives groups of decoded draws over the padded input, divided by any temperature.

        Args:
            stride: Give maps at 1 / stride of the input's size, where the model's own maps have no more detail.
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

    def with_signals(
        self, call: Call, prediction: Prediction, observation: Observation | None = None
    ) -> tuple[Prediction, Evidence]:
        """Let each signal add its scores, and take the padding off. The evidence is for the risk to read.

        Args:
            observation: The observer's, where a stream has it already.
        """
        size, map_size = call.images.shape[2:], prediction.map_size
        is_dense = call.forward.task.is_dense(prediction.shape, call.forward.images.shape)
        evidence = _evidence(self.signals, call, map_size if is_dense else call.padded_size)
        observations = filter(None, (signal.observe(evidence) for signal in self.signals))
        evidence = replace(evidence, observation=observation or next(observations, None))
        for signal in self.signals:
            prediction = signal.added_to(prediction, evidence)
        if is_dense:
            kept, is_enlarged = (
                unpadded_size(map_size, call.padded_size, size),
                math.prod(map_size) > call.padded_size.numel(),
            )
            prediction = (
                prediction.map(lambda maps: cropped(maps, kept).contiguous())
                if size != call.padded_size
                else prediction
            )
            prediction = prediction.with_added(is_enlarged=is_enlarged)
        elif not map_size:
            prediction = prediction.resized(size)  # this turns boxes from shares of the image into pixels
        _check_finite(prediction, call.images)
        self.task.check(prediction, self.class_names)
        return prediction, evidence

    def calibrated(self, prediction: Prediction, evidence: Evidence) -> Prediction:
        """With the risk and the conformal limits, once ``calibrate`` has learned them."""
        calibration = self.calibration_in_use
        return calibration.after(prediction, evidence) if calibration else self.task.uncalibrated(prediction)

    def _decoded(self, forward: Forward, stride: int = 1) -> Iterator[Maps]:
        def decoded(maps: Maps) -> Maps:
            if forward.task.is_dense(maps.shape[1:], forward.images.shape):
                maps = maps.resized(_summary_size(maps, forward.images.shape[2:], stride))
            return forward.task.decode(replace(maps, basis=forward.posterior.basis))

        try:
            yield from map(decoded, self.engine.draws(forward))
        except NoNoise:  # the model's code skipped, for this input, the layers where earlier inputs met the noise
            yield from map(decoded, self.engine.draws(self.placed_afresh(forward)))

    def _augmented(self, call: Call) -> Iterator[Maps]:
        """One draw for each augmentation that the task can undo, mapped back to the input."""
        task, images, plan = call.forward.task, call.forward.images, self.plan_for(call.forward.images)
        allowed = [task.allowed(each, plan.channels if plan.gives_maps else None) for each in call.augmentations]
        captures = call.forward.captures
        for augmentation in dict.fromkeys(allowed):  # without repeats
            augmented = given = augmentation(images)
            if augmented.shape != images.shape and not self.takes(augmented):
                # A model of one fixed size gets a smaller image, padded to that size.
                augmented = replace(augmentation, scale=min(augmentation.scale, 1 / augmentation.scale))(images)
                given = padded(augmented, images.shape[2:])
            forward, captures = replace(self.forward_for(given, samples=1), captures=captures), ()
            for maps in self._decoded(forward):
                yield task.undone(
                    maps, augmentation.flip, augmented.shape[2:], forward.images.shape[2:], call.padded_size
                )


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
    """The size at which draws are summed. The 10% allow for a model whose strides round its map up."""
    size = result_size(maps.shape[3:], input_size)
    is_coarse = len(size) == 2 and stride**2 * maps.values.shape[3:].numel() <= 1.1 * input_size.numel()
    return [math.ceil(side / stride) for side in size] if is_coarse and size == input_size else size


def _evidence(signals: Sequence[Signal], call: Call, map_size: Sequence[int]) -> Evidence:
    """It also lines the call's captured features up with a prediction whose maps have ``map_size``."""
    covered = result_size(map_size, call.padded_size)
    for capture in call.captures:
        capture.input_size = covered
        if margins := call.forward.margins:  # the model saw a rim of reflected pixels too
            capture.features = {
                hook: margins.features_over(x, call.padded_size) for hook, x in capture.features.items()
            }
    size = unpadded_size(covered, call.padded_size, call.images.shape[2:])
    stride = max((round(pixels / cells) for pixels, cells in zip(covered, map_size, strict=True)), default=1)
    bfloat16 = call.forward.bfloat16 or call.request.quick_observer
    return Evidence(signals, call.captures[0].features, covered, size, stride, None, call.forward.images, bfloat16)
