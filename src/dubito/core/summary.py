"""Running statistics over draws. The three uncertainties are defined here and nowhere else."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from dubito.core.prediction import ClassPrediction, Prediction, RegressionPrediction

Region = tuple[slice, ...]
"""Part of a (B, C, *) tensor. It spans all of C; the empty tuple is the whole tensor."""

_BITS_PER_NAT = math.log2(math.e)


class Summary(Protocol):
    """Statistics whose size does not depend on the number of draws."""

    def add(self, draws: Tensor, region: Region = ()) -> Tensor:
        """Take in (S, B, K, *) draws over ``region``, which it may overwrite, and return what each predicts."""

    def merge(self, other: Self) -> None: ...

    def result(self) -> Prediction: ...


class ClassSummary:
    """Sums of probabilities, of their squares and of entropies, from (S, B, C, *) logits."""

    def __init__(self, shape: Sequence[int], like: Tensor) -> None:
        self.count = like.new_zeros(shape[0], 1, *shape[2:])
        self.entropy = torch.zeros_like(self.count)
        self.probs = like.new_zeros(shape)
        self.squares = like.new_zeros(shape)

    def add(self, draws: Tensor, region: Region = ()) -> Tensor:
        # Softmax and entropy share one exponential, in base 2, which is twice as fast as base e.
        peak = draws.amax(2, keepdim=True).mul_(-_BITS_PER_NAT)
        bits = torch.add(peak, draws, alpha=_BITS_PER_NAT, out=draws)
        weights = bits.exp2()
        scale = weights.sum(2, keepdim=True).reciprocal_()
        # A class with a logit of minus infinity gives 0 * inf, which counts as 0.
        mean_bits = bits.mul_(weights).nansum(2, keepdim=True)
        negative_entropy = scale.log2().addcmul_(mean_bits, scale)
        probs = weights.mul_(scale)
        self.entropy[region].sub_(negative_entropy.sum(0), alpha=1 / _BITS_PER_NAT)
        self.probs[region].add_(probs.sum(0))
        self.squares[region].add_(torch.mul(probs, probs, out=draws).sum(0))
        self.count[region].add_(len(draws))
        return probs

    def merge(self, other: Self) -> None:
        for name, sums in vars(self).items():
            sums += getattr(other, name)

    def result(self) -> ClassPrediction:
        probs = self.probs / self.count
        scratch = probs.clamp(min=torch.finfo(probs.dtype).tiny).log_()
        total = scratch.mul_(probs).sum(1).neg_().clamp_(min=0)
        variance = torch.div(self.squares, self.count, out=scratch).addcmul_(probs, probs, value=-1)
        # Rounding alone must not show as disagreement where there was a single draw.
        several = self.count > 1
        epistemic = (total - (self.entropy / self.count)[:, 0]).clamp_(min=0).minimum(total) * several[:, 0]
        return ClassPrediction(
            probs=probs,
            class_variance=variance.clamp_(min=0).mul_(several),
            aleatoric=total - epistemic,
            epistemic=epistemic,
        )


class RegressionSummary:
    """The mean, its spread and the predicted noise, from (S, B, 2C, *) means followed by noise variances.

    The spread is kept centred (Chan's update), since raw second moments cancel in float32.
    """

    def __init__(self, shape: Sequence[int], like: Tensor) -> None:
        self.count = like.new_zeros(shape[0], 1, *shape[2:])
        self.mean = like.new_zeros(shape)
        self.spread = like.new_zeros(shape)
        self.noise = like.new_zeros(shape)

    def add(self, draws: Tensor, region: Region = ()) -> Tensor:
        means, variances = draws.chunk(2, dim=2)
        mean = means.mean(0)
        self._pool(region, len(draws), mean, (means - mean).square_().sum(0), variances.sum(0))
        return means

    def merge(self, other: Self) -> None:
        self._pool((), other.count, other.mean, other.spread, other.noise)

    def _pool(self, region: Region, count: Any, mean: Tensor, spread: Tensor, noise: Tensor) -> None:
        share = count / (self.count[region] + count).clamp(min=1)
        gap = mean - self.mean[region]
        self.spread[region].add_(spread).addcmul_(gap * self.count[region], gap * share)
        self.mean[region].addcmul_(gap, share)
        self.noise[region].add_(noise)
        self.count[region].add_(count)

    def result(self) -> RegressionPrediction:
        return RegressionPrediction(
            mean=self.mean.clone(), aleatoric=self.noise / self.count, epistemic=self.spread / self.count
        )
