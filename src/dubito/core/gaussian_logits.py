"""The softmax of Gaussian logits, in closed form."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


def mixed(matrix: Tensor, values: Tensor) -> Tensor:
    """A (C, R) matrix times (S, B, R, *) values, along their axis 2."""
    if values.ndim == 3:
        return values @ matrix.T
    return (matrix @ values.movedim(2, -2)).movedim(-2, 2)


@dataclass(frozen=True)
class GaussianLogits:
    """(S, B, C, *) ``means``, plus the columns of a (C, R) ``basis`` times noise of (S, B, R, *) ``stds``."""

    means: Tensor
    stds: Tensor
    basis: Tensor

    def softened(self) -> Tensor:
        """Logits whose softmax is nearly the mean softmax.

        MacKay's probit rule is applied to each class's gap from the leader. On the logits themselves it would count
        noise that they all share, which softmax ignores.
        """
        gaps = self.means - self.means.amax(2, keepdim=True)
        probs = _softmax(gaps)[0]
        gap_variances = self._spreads(probs) / (1 - probs).square().clamp(min=0.25)
        return gaps * (gap_variances * (math.pi / 8) + 1).rsqrt()

    def expected(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean probabilities, their entropy, and the ``_spreads`` under them."""
        gaps = self.softened()
        probs, sums = _softmax(gaps)
        return probs, sums.log() - (probs * gaps).sum(2, keepdim=True), self._spreads(probs)

    def _spreads(self, probs: Tensor) -> Tensor:
        """The variance of each logit less their mean under ``probs``."""
        basis = self.basis.to(probs)
        basis = basis - basis.mean(0)
        variances, centre = self.stds.square(), mixed(basis.T, probs)
        moved = variances * centre
        spreads = torch.add(mixed(basis.square(), variances), mixed(basis, moved), alpha=-2)
        return (spreads + (moved * centre).sum(2, keepdim=True)).clamp(min=0)


def _softmax(gaps: Tensor) -> tuple[Tensor, Tensor]:
    """And its denominator. torch's own would copy a tile into another layout."""
    weights = gaps.clamp(min=-80).exp()
    sums = weights.sum(2, keepdim=True)
    return weights / sums, sums
