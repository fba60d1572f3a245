"""A mirrored or resized view of a batch, for methods that vary the input between draws."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.maps import resized

_GRID = 32  # the coarsest stride of most networks


@dataclass(frozen=True)
class Augmentation:
    """The default changes nothing.

    Attributes:
        flip: Mirror the last axis.
        keeps_size: Resize back after scaling, so that detail is lost and nothing moves.
    """

    flip: bool = False
    scale: float = 1.0
    keeps_size: bool = False

    def size_for(self, size: Sequence[int]) -> tuple[int, ...]:
        """Long sides are rounded to a multiple of the usual strides, which spares the padding."""
        if self.scale == 1:
            return tuple(size)
        steps = (_GRID if side >= 6 * _GRID else 1 for side in size)
        return tuple(max(round(side * self.scale / step), 1) * step for side, step in zip(size, steps, strict=True))

    def __call__(self, images: Tensor) -> Tensor:
        if images.ndim not in (4, 5):
            raise DubitoError(f"An input of shape {tuple(images.shape)} is no image to mirror or resize; use dropout.")
        view = resized(images.float(), self.size_for(images.shape[2:]))
        view = resized(view, images.shape[2:]) if self.keeps_size else view
        return (view.flip(-1) if self.flip else view).to(images.dtype)
