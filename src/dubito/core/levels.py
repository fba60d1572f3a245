"""From a model's input to values in 0..1, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.records import record

_SAMPLED = 1_000_000


@record("levels")
@dataclass(frozen=True)
class Levels:
    """A channel's value times its ``scale``, plus its ``shift``, is 0 for black and 1 for white."""

    scale: Sequence[float]
    shift: Sequence[float]
    bgr: bool = False

    @classmethod
    def of(cls, batches: Sequence[Tensor], mean: Sequence[float], std: Sequence[float], bgr: bool) -> "Levels":
        """The declared normalisation if the images fit it. A user's own loader may have normalised in any way."""
        values = torch.cat([each.cpu().float().movedim(1, 0).flatten(1) for each in batches], 1)
        values = values[:, :: 1 + values.numel() // _SAMPLED]
        if len(mean) == len(values):
            low, high = (declared := cls(list(std), list(mean), bgr)).to_unit(values[None]).aminmax()
            if low > -0.05 and high < 1.05 and high - low > 0.7:
                return declared
        darkest, brightest = values.quantile(torch.tensor([0.001, 0.999])).tolist()
        scale = 1 / (brightest - darkest or 1.0)
        return cls([scale] * len(values), [-darkest * scale] * len(values), bgr)

    def to_unit(self, images: Tensor) -> Tensor:
        scale, shift = self._tensors(images)
        return images.float() * scale + shift

    def from_unit(self, values: Tensor) -> Tensor:
        scale, shift = self._tensors(values)
        return (values - shift) / scale

    def rgb(self, images: Tensor) -> Tensor:
        """(B, 3, *) in 0..1. Other numbers of bands are spread evenly over the three colours."""
        values, bands = self.to_unit(images).clamp(0, 1), images.shape[1]
        if bands != 3:
            groups = (range(bands * colour // 3, -(-bands * (colour + 1) // 3)) for colour in range(3))
            return torch.stack([values[:, each.start : each.stop].mean(1) for each in groups], 1)
        return values.flip(1) if self.bgr else values

    def _tensors(self, like: Tensor) -> Tensor:
        return torch.tensor([self.scale, self.shift], device=like.device).view(2, -1, *[1] * (like.ndim - 2))
