"""Test-time augmentation: each draw is the plain model on a mirrored or resized input, which the task then undoes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import nn

from dubito.core.augmentation import Augmentation
from dubito.core.errors import DubitoError
from dubito.core.protocols import FindSites, FitContext, Posterior, Sampling
from dubito.posteriors.point import PointEstimate

_SCALES = 0.25, 4.0


@dataclass(frozen=True)
class Augmented(Posterior):
    """It needs no access to the model's insides, and costs a whole pass for each draw.

    Attributes:
        flip: Also show the model each view mirrored. By default it does, unless ``fit`` finds that this does harm, as
            it does for digits and text.
        scales: The sizes that are tried beside the input's own.
    """

    flip: bool | None = None
    scales: Sequence[float] = (0.75, 1.25)

    name: ClassVar[str] = "tta"

    def __post_init__(self) -> None:
        scales = [self.scales] if isinstance(self.scales, (int, float)) else self.scales
        if not all(isinstance(each, (int, float)) and _SCALES[0] <= each <= _SCALES[1] for each in scales):
            raise DubitoError(f"scales is {self.scales!r}; give factors from {_SCALES[0]} to {_SCALES[1]:g}.")
        object.__setattr__(self, "scales", tuple(scales))
        if self.flip not in (None, True, False):
            raise DubitoError(f"flip is {self.flip!r}; give True or False.")
        if len(self.augmentations) == 1:
            raise DubitoError("With no flip and no other scale, every draw is the same; use method='none'.")

    @property
    def augmentations(self) -> list[Augmentation]:
        flips = (False,) if self.flip is False else (False, True)
        return [Augmentation(flip, scale) for scale in dict.fromkeys((1, *self.scales)) for flip in flips]

    @property
    def distinct_draws(self) -> int:
        return len(self.augmentations)

    def placed(self, model: nn.Module, find_sites: FindSites) -> Posterior:
        return PointEstimate()

    def fitted(self, fit: FitContext) -> Posterior:
        if self.flip is not None or not fit.has_labels or set(self.scales) <= {1}:
            return self
        nlls = {flip: fit.score(replace(self, flip=flip), quick=True).nll for flip in (True, False)}
        best = min(nlls, key=nlls.__getitem__)
        fit.note(f"fit chose flip={best}: NLL {nlls[best]:.4f}, against {nlls[not best]:.4f}.")
        return replace(self, flip=best)

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        return nullcontext()
