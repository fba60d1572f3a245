"""What a predictor returns."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.maps import resized, result_size
from dubito.core.opencv import cv2
from dubito.core.top_class import top_class


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The uncertainty of a batch: entropy in nats for classes, variance for regression.

    Attributes:
        aleatoric: Noise that the model sees in the input, which more training data would not remove.
        epistemic: Disagreement between draws.
        risk: After ``calibrate``, for classes: the probability that the predicted class is wrong.
        novelty: After ``fit``: how unlike the training images the features are.
        image_novelty: (B,) novelty of each whole image. Above 1, it counts as unfamiliar.
        draws: (S, B, C, *) probabilities or means of every draw, if they were asked for.
        is_enlarged: The model's maps are larger than its input, as in super-resolution.
    """

    aleatoric: Tensor
    epistemic: Tensor
    risk: Tensor | None = None
    novelty: Tensor | None = None
    image_novelty: Tensor | None = None
    draws: Tensor | None = None
    is_enlarged: bool = field(default=False, repr=False)

    @cached_property
    def total(self) -> Tensor:
        return self.aleatoric + self.epistemic

    @property
    def unfamiliar(self) -> Tensor:
        """(B,) whether each image passes the novelty threshold."""
        if self.image_novelty is None:
            raise DubitoError("There is no novelty score yet; call fit on the training images first.")
        return self.image_novelty > 1

    @property
    def shape(self) -> torch.Size:
        """(B, C, *) of the probabilities or the means."""
        return self.aleatoric.shape

    @property
    def map_size(self) -> tuple[int, ...]:
        """The spatial size, which is empty where there is one prediction for each image."""
        return tuple(self.shape[2:]) if len(self.shape) >= 4 else ()

    def scores(self) -> dict[str, Tensor]:
        """Every measure of uncertainty that this prediction has, by name. The first is the best guide to errors."""
        names = ("risk", "total", "aleatoric", "epistemic", "novelty")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def image_scores(self) -> dict[str, Tensor]:
        """(B,) the mean of each of ``scores`` over each image. For novelty it is ``image_novelty``."""
        means = {name: values.reshape(len(values), -1).mean(1) for name, values in self.scores().items()}
        return means if self.image_novelty is None else means | {"novelty": self.image_novelty}

    def with_added(self, **added: Any) -> Self:
        """A copy with these fields set. Cached properties are kept, so none of them may depend on these fields."""
        other = copy.copy(self)
        vars(other).update(added)
        return other

    def with_novelty(self, for_images: Tensor, for_pixels: Tensor | None) -> Self:
        """From (B,) scores, and (B, 1, *) ones if there are any. Without them each pixel has that of its image."""
        shape = self.total.shape
        novelty = for_images.view(-1, *[1] * (len(shape) - 1)) if for_pixels is None else for_pixels
        novelty = novelty if novelty.ndim == len(shape) else novelty[:, 0]
        return self.with_added(novelty=novelty.expand(shape).contiguous(), image_novelty=for_images)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """This prediction with ``change`` applied to each tensor but ``image_novelty``."""
        values = {each.name: getattr(self, each.name) for each in fields(self)} | {"image_novelty": None}
        changed: dict[str, Any] = {name: change(value) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **changed)

    def size_for(self, image_size: Sequence[int]) -> tuple[int, ...]:
        """The size of the maps that are given for an image: its own, unless that would shrink an enlarged map."""
        return result_size(self.map_size, image_size) if self.is_enlarged else tuple(image_size)

    def resized(self, size: Sequence[int]) -> Self:
        """This prediction with its maps at ``size``."""
        if self.map_size in ((), tuple(size)):
            return self
        return self.map(lambda maps: resize_maps(maps, size))


@dataclass(frozen=True, kw_only=True)
class ClassPrediction(Prediction):
    """Classes for each image or pixel.

    The uncertainties are (B, *): ``total`` is the predictive entropy, ``aleatoric`` the expected entropy
    and ``epistemic`` the mutual information.

    Attributes:
        probs: (B, C, *) mean probabilities.
        class_variance: (B, C, *) variance of each probability over the draws, if it was asked for.
        set_limit: The highest ``nonconformity`` that ``sets`` takes in. ``mask_limits`` are the same for ``mask``.
    """

    probs: Tensor
    class_variance: Tensor | None = None
    set_limit: float | None = None
    mask_limits: Sequence[float | None] = ()

    @property
    def shape(self) -> torch.Size:
        return self.probs.shape

    @cached_property
    def _top(self) -> tuple[Tensor, Tensor]:
        return top_class(self.probs)

    @property
    def confidence(self) -> Tensor:
        """(B, *) mean probability of the predicted class."""
        return self._top[0]

    @property
    def labels(self) -> Tensor:
        """(B, *) predicted class."""
        return self._top[1]

    @property
    def variation_ratio(self) -> Tensor:
        """(B, *) chance that a label drawn from ``probs`` is not the predicted one."""
        return (1 - self.confidence).clamp_(min=0)

    @property
    def variance(self) -> Tensor:
        """(B, *) ``class_variance`` averaged over the classes."""
        if self.class_variance is None:
            raise DubitoError("The softmax variance was not computed; call the predictor with variance=True.")
        return self.class_variance.mean(1)

    @property
    def sets(self) -> Tensor:
        """(B, C, *) conformal sets: they hold the predicted class, and the true one at the calibrated coverage."""
        return (nonconformity(self.probs) <= calibrated(self.set_limit)).scatter_(1, self.labels[:, None], True)

    def covers(self, targets: Tensor) -> Tensor:
        """(B, *) whether ``sets`` holds each target, without making them."""
        return self.set_scores(targets) <= calibrated(self.set_limit)

    def set_scores(self, targets: Tensor) -> Tensor:
        """(B, *) the least ``set_limit`` that would take each target in."""
        targets = targets.to(self.probs.device)
        scores = nonconformity(self.probs.gather(1, targets.clamp(min=0)[:, None])[:, 0])
        return scores.masked_fill_(self.labels == targets, -torch.inf)

    def mask(self, label: int) -> Tensor:
        """(B, *) conformal mask: it holds the calibrated share of that class's images, or on average of its pixels."""
        return nonconformity(self.probs[:, label]) <= mask_limit(self.mask_limits, self.set_limit, label)


@dataclass(frozen=True, kw_only=True)
class RegressionPrediction(Prediction):
    """Values for each image or pixel. The uncertainties have the shape of ``mean``, in its units squared.

    Attributes:
        interval_stds: Half the width of ``interval``, in standard deviations.
        noise: The shape of the distribution around ``mean``: ``"gaussian"`` or ``"laplace"``.
    """

    mean: Tensor
    interval_stds: float | None = None
    noise: str = "gaussian"

    @property
    def interval(self) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of conformal intervals, which hold the truth at the calibrated coverage."""
        reach = calibrated(self.interval_stds) * self.total.sqrt()
        return self.mean - reach, self.mean + reach

    def covers(self, targets: Tensor) -> Tensor:
        """Whether ``interval`` holds each target."""
        (lower, upper), targets = self.interval, targets.to(self.mean.device)
        return (lower <= targets) & (targets <= upper)


def nonconformity(probs: Tensor) -> Tensor:
    """The log odds against a class, kept finite."""
    return ((1 - probs).clamp_(min=1e-7) / probs.clamp(min=1e-30)).log_()


def resize_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Linear resizing of the last axes. Being linear, it keeps total = aleatoric + epistemic."""
    planes = maps.reshape(1, -1, *maps.shape[-len(size) :])
    if planes.shape[2:] == tuple(size) or len(size) != 2 or not maps.is_cpu:
        return resized(planes, size).reshape(*maps.shape[: -len(size)], *size)
    # OpenCV computes the same, twice as fast as torch does for planes.
    result = maps.new_empty(*maps.shape[:-2], *size)
    for plane, target in zip(planes[0].numpy(), result.view(-1, *size).numpy(), strict=True):
        cv2.resize(plane, (size[1], size[0]), target)
    return result


def mask_limit(limits: Sequence[float | None], set_limit: float | None, label: int) -> float:
    limit = limits[label] if limits else None
    if limit is None and set_limit is not None:
        raise DubitoError(
            f"Class {label} was in too few of the images or clips that calibrate saw for a conformal mask; "
            "calibrate on data with more of that class."
            if limits
            else "This calibration has no limit for each class; calibrate again."
        )
    return calibrated(limit)


def calibrated(limit: float | None) -> float:
    if limit is None:
        raise DubitoError(
            "There is no conformal guarantee for this yet; calibrate on enough images or clips that the model was not "
            "trained on."
        )
    return limit
