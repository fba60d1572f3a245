"""Priors over weights, each with the KL divergence from a Gaussian posterior, in nats summed over the weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.errors import DubitoError

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class GaussianPrior:
    std: float = 1.0

    def __post_init__(self) -> None:
        if not self.std > 0:
            raise DubitoError(f"The prior's std is {self.std}; give a number above 0.")

    def divergence(self, mean: Tensor, std: Tensor) -> Tensor:
        ratio = std / self.std
        return ((ratio.square() + (mean / self.std).square() - 1) / 2 - ratio.log()).sum()


@dataclass(frozen=True)
class ScaleMixturePrior:
    """A ``share`` of wide weights and a spike of narrow ones (Blundell et al., 2015)."""

    share: float = 0.5
    wide_std: float = 1.0
    narrow_std: float = math.exp(-6)

    def __post_init__(self) -> None:
        if not (0 < self.share < 1 and self.wide_std > 0 and self.narrow_std > 0):
            raise DubitoError(f"{self} is no mixture; give a share between 0 and 1, and stds above 0.")

    def log_prob(self, weights: Tensor) -> Tensor:
        squares = weights.square()
        wide, narrow = (
            squares * (-0.5 / std**2) + (math.log(share / std) - _LOG_ROOT_TWO_PI)
            for share, std in ((self.share, self.wide_std), (1 - self.share, self.narrow_std))
        )
        # Far from 0 the narrow component's odds would underflow, which is slow on a CPU.
        return wide + torch.nn.functional.softplus((narrow - wide).clamp(min=-20))

    def divergence(self, mean: Tensor, std: Tensor) -> Tensor:
        """An unbiased estimate from one sample, since there is no closed form."""
        entropy = std.log().sum() + std.numel() * (0.5 + _LOG_ROOT_TWO_PI)
        return -entropy - self.log_prob(torch.addcmul(mean, std, torch.randn_like(std))).sum()


Prior = GaussianPrior | ScaleMixturePrior
