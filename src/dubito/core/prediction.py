"""What a predictor returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.top_class import top_class


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The uncertainty of a batch: entropy in nats for classes, variance for regression.

    Attributes:
        aleatoric: Noise that the model sees in the input, which more training data would not remove.
        epistemic: Disagreement between draws.
        draws: (S, B, C, *) probabilities or means of every draw, if they were asked for.
    """

    aleatoric: Tensor
    epistemic: Tensor
    draws: Tensor | None = None

    @cached_property
    def total(self) -> Tensor:
        return self.aleatoric + self.epistemic

    @property
    def is_map(self) -> bool:
        """Whether it has a value for each pixel, not for each image."""
        return self.aleatoric.ndim >= 3

    def scores(self) -> dict[str, Tensor]:
        """Every measure of doubt that has the shape of ``total``, by name."""
        return {"total": self.total, "aleatoric": self.aleatoric, "epistemic": self.epistemic}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """This prediction with ``change`` applied to each of its tensors."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: change(value) for name, value in values.items() if value is not None})

    def resized(self, size: Sequence[int]) -> Self:
        """This prediction with its 2-D maps at (H, W) ``size``."""
        if not self.is_map or self.aleatoric.shape[-2:] == tuple(size):
            return self
        return self.map(lambda maps: resize_maps(maps, size) if maps.ndim >= 3 else maps)


@dataclass(frozen=True, kw_only=True)
class ClassPrediction(Prediction):
    """Classes for each image or pixel.

    The uncertainties are (B, *): ``total`` is the predictive entropy, ``aleatoric`` the expected entropy
    and ``epistemic`` the mutual information.

    Attributes:
        probs: (B, C, *) mean probabilities.
        class_variance: (B, C, *) variance of each probability over the draws, if it was asked for.
    """

    probs: Tensor
    class_variance: Tensor | None = None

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
        return 1 - self.confidence

    @property
    def variance(self) -> Tensor:
        """(B, *) ``class_variance`` averaged over the classes."""
        if self.class_variance is None:
            raise DubitoError("The softmax variance was not computed; call the predictor with variance=True.")
        return self.class_variance.mean(1)


@dataclass(frozen=True, kw_only=True)
class RegressionPrediction(Prediction):
    """Values for each image or pixel. The uncertainties have the shape of ``mean``, in its units squared."""

    mean: Tensor

    @property
    def is_map(self) -> bool:
        return self.mean.ndim >= 4


def resize_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear resizing of the last two axes. Being linear, it keeps total = aleatoric + epistemic."""
    flat = F.interpolate(maps.reshape(1, -1, *maps.shape[-2:]), tuple(size), mode="bilinear")
    return flat.reshape(*maps.shape[:-2], *size)
