"""Dropout masks at the sites of one pass."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.protocols import Noise, Sampling
from dubito.nn.masks import Masks


@dataclass(frozen=True)
class _SiteMasks(Masks):
    origin: str = ""
    by_channel: bool = False
    is_folded: bool = False

    def describe(self) -> str:
        return f"{'channel dropout' if self.by_channel else 'dropout'} at rate {self.rate:.3g}, {self.origin}"


def is_folded(noise: Noise) -> bool:
    """Of a site in a pass on one image: whether a batch would be mixed in with windows or tokens, in some order."""
    return isinstance(noise, _SiteMasks) and noise.is_folded


class Masker:
    """Sites are numbered as they are met, so a reused module gets several."""

    def __init__(self, sampling: Sampling, stratified: bool = True) -> None:
        self.sampling, self.stratified = sampling, stratified
        self.sites_met = 0

    def dropped(
        self, features: Tensor, rate: float, channel_axis: int | None, origin: str, temperature: float = 0.0
    ) -> Tensor:
        """Every image of the batch gets the same mask, so that its result does not depend on the others."""
        batch, shape = self.sampling.batch_size, list(features.shape)
        repeats, is_folded = 1, bool(shape) and shape[0] != batch
        if channel_axis is not None:
            shape = [size if axis == channel_axis % len(shape) else 1 for axis, size in enumerate(shape)]
            is_folded &= math.prod(shape) == 1  # what is taken for the channels may be the batch
        elif shape and shape[0] % batch == 0:
            shape[0], repeats = shape[0] // batch, batch if is_folded else 1
        masks = _SiteMasks(
            tuple(shape),
            rate,
            self.sampling.seed,
            self.sites_met,
            self.sampling.samples,
            self.stratified,
            features.device,
            features.dtype,
            temperature,
            origin=origin,
            by_channel=channel_axis is not None and features.ndim > 2,
            is_folded=is_folded,
        )
        self.sites_met += 1
        mask = self.sampling.inject(masks)
        return features * (mask if repeats == 1 else torch.cat([mask] * repeats))
