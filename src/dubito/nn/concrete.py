"""Concrete dropout (Gal, Hron and Kendall, 2017): a dropout rate that is learned with the weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.modules import LAYERS, channel_axis
from dubito.nn.masks import relaxed_masks


class ConcreteDropout(nn.Module):
    """Relaxed dropout on the input of a linear or convolutional ``layer``, in training mode.

    Args:
        rate: The initial dropout rate.
        channels: Drop whole channels rather than single values. This is the default for convolutions.
        length_scale: One over the standard deviation of the prior on the weights. Give them no other weight decay.
    """

    always_on = False

    def __init__(
        self, layer: nn.Module, rate: float = 0.1, channels: bool | None = None, length_scale: float = 1e-2
    ) -> None:
        if not isinstance(layer, LAYERS):
            raise DubitoError(f"Concrete dropout wraps a linear or convolutional layer, not a {type(layer).__name__}.")
        if not 0 < rate < 1:
            raise DubitoError(f"rate is {rate}; give a share between 0 and 1.")
        super().__init__()
        self.layer = layer
        self.channels = not isinstance(layer, nn.Linear) if channels is None else channels
        self.length_scale = length_scale
        self.rate_logit = nn.Parameter(layer.weight.detach().new_tensor(math.log(rate / (1 - rate))))

    def __getattr__(self, name: str) -> Any:
        """Code that reads the layer's attributes, such as ``head.weight.dtype``, still finds them."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "layer":
                raise
            return getattr(self.layer, name)

    @property
    def rate(self) -> Tensor:
        return self.rate_logit.sigmoid()

    def forward(self, features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.training or self.always_on:
            kept = (0, channel_axis(self.layer) % features.ndim)
            shape = [size if axis in kept or not self.channels else 1 for axis, size in enumerate(features.shape)]
            uniform = self.rate_logit.new_empty(shape).uniform_()
            features = features * relaxed_masks(uniform, self.rate_logit, relaxation_temperature(self.channels))
        return self.layer(features, *args, **kwargs)

    def penalty(self) -> Tensor:
        """KL(posterior || prior) in nats, up to a constant."""
        units = self.in_features if isinstance(self.layer, nn.Linear) else self.in_channels
        entropy = torch.nn.functional.softplus(self.rate_logit) - self.rate * self.rate_logit
        return self.length_scale**2 * self.weight.square().sum() / (2 * (1 - self.rate)) - units * entropy


def relaxation_temperature(channels: bool) -> float:
    return 2 / 3 if channels else 0.1
