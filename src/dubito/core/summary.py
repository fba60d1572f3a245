"""Running statistics over draws, with one plain form of each formula. Engines may bring faster ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from dubito.core.gaussian_logits import GaussianLogits, mixed
from dubito.core.maps import Maps, Region
from dubito.core.prediction import ClassPrediction, Prediction, RegressionPrediction

# Stands in for minus infinity, which would turn a product with zero into NaN.
_LOWEST_LOGIT = -1e30
_TINY = 1e-20
_SMALL = 2_000_000  # values in a temporary tensor


class Summary(Protocol):
    """Statistics whose size does not depend on the number of draws. Each draw adds 1 to ``weight``."""

    weight: float

    @property
    def centre(self) -> Tensor:
        """(B, C, *), for its shape, type and device."""

    def add(self, draws: Maps) -> None: ...

    def merge(self, other: Self) -> None: ...

    def decay(self, keep: float) -> None:
        """Scale the weight of all that it holds."""

    def warp(self, move: Callable[[Tensor], Tensor]) -> None:
        """Apply a linear interpolation to each of its (B, K, *) maps."""

    def blend(self, other: Self, share: Tensor) -> None:
        """Decay and merge pixel by pixel: ``other``, of the same weight, gets the (B, 1, *) ``share`` of it."""

    def result(self) -> Prediction: ...


class ClassSummary:
    """Sums of probabilities and of entropies, from (S, B, C, *) logits.

    Args:
        variance: Also sum squared probabilities, which makes adding about a fifth slower.
    """

    def __init__(self, shape: Sequence[int], like: Tensor, variance: bool = False) -> None:
        self.count, self.weight = 0, 0.0
        self.entropy = like.new_zeros(shape[0], 1, *shape[2:])
        self.probs = like.new_zeros(shape)
        self.squares = like.new_zeros(shape) if variance else None

    @classmethod
    def of_sums(cls, probs: Tensor, entropy: Tensor, draws: int) -> Self:
        summary = cls(probs.shape, probs)
        summary.probs, summary.entropy, summary.count, summary.weight = probs, entropy, draws, draws
        return summary

    @property
    def centre(self) -> Tensor:
        return self.probs

    def add(self, draws: Maps) -> None:
        self._add_draws(draws)
        self.count += len(draws.values) if draws.basis is None else 2
        self.weight += len(draws.values)

    def _add_draws(self, draws: Maps) -> None:
        if draws.basis is not None:
            self._add_gaussians(draws, draws.basis)
        elif not draws.add_softmaxes(self.probs, self.entropy, self.squares):
            self._add_logits(draws)

    def _add_logits(self, draws: Maps) -> None:
        logits = _from_largest(draws.values.to(draws.dtype)).clamp_(min=_LOWEST_LOGIT)
        for region, gaps in replace(draws, values=logits).tiles():
            if draws.resizes:  # between two pixels that are sure of different classes, no logit is near 0
                gaps = _from_largest(gaps)
            weights = gaps.exp()
            total = weights.sum(2, keepdim=True)
            probs = weights / total
            self._add_sums(region, probs, total.log() - (probs * gaps).sum(2, keepdim=True))

    def _add_gaussians(self, draws: Maps, basis: Tensor) -> None:
        for region, tile in draws.tiles():
            logits = GaussianLogits(tile[:, :, : len(basis)], tile[:, :, len(basis) :], basis)
            probs, total, spreads = logits.expected()
            # Half the curvature-weighted variance to first order, and never more than the total.
            aleatoric = total * (1 + (probs * spreads).sum(2, keepdim=True) / (total + _TINY)).rsqrt()
            self._add_sums(region, probs, aleatoric)
            if self.squares is not None:
                rest = (1 - probs).clamp(min=1e-7)
                self.squares[region].add_((probs * rest * (1 - (1 + 2 * probs * spreads / rest).rsqrt())).sum(0))

    def _add_sums(self, region: Region, probs: Tensor, entropy: Tensor) -> None:
        self.entropy[region].add_(entropy[0] if len(entropy) == 1 else entropy.sum(0))
        self.probs[region].add_(probs[0] if len(probs) == 1 else probs.sum(0))
        if self.squares is not None:
            self.squares[region].add_(probs.square().sum(0))

    def merge(self, other: Self) -> None:
        for ours, theirs in self._paired(other):
            ours += theirs
        self.count += other.count
        self.weight += other.weight

    def decay(self, keep: float) -> None:
        for sums, _ in self._paired(self):
            sums *= keep
        self.weight *= keep

    def warp(self, move: Callable[[Tensor], Tensor]) -> None:
        self.probs, self.entropy = move(self.probs), move(self.entropy)
        self.squares = None if self.squares is None else move(self.squares)

    def blend(self, other: Self, share: Tensor) -> None:
        for ours, theirs in self._paired(other):
            ours.lerp_(theirs, share)
        self.count += other.count

    def _paired(self, other: "ClassSummary") -> list[tuple[Tensor, Tensor]]:
        pairs = [(self.probs, other.probs), (self.entropy, other.entropy)]
        if self.squares is None or other.squares is None:
            self.squares = None
            return pairs
        return [*pairs, (self.squares, other.squares)]

    def result(self) -> ClassPrediction:
        return ClassPrediction(**self._fields())

    def _entropy_of(self, probs: Tensor) -> Tensor:
        total = torch.zeros_like(self.entropy[:, 0])
        for part in probs.split(max(1, _SMALL // max(total.numel(), 1)), 1):
            total -= part.clamp(min=torch.finfo(probs.dtype).tiny).log_().mul_(part).sum(1)
        return total

    def _fields(self) -> dict[str, Any]:
        total = self._entropy_of(probs := self.probs / self.weight)
        # Rounding alone must not show as disagreement where there was a single draw.
        several = self.count > 1
        epistemic = (
            (total - self.entropy.reshape(total.shape) / self.weight)
            .clamp_(min=0)
            .minimum(total.clamp_(min=0))
            .mul_(several)
        )
        variance = None
        if self.squares is not None:
            variance = (self.squares / self.weight).addcmul_(probs, probs, value=-1).clamp_(min=0).mul_(several)
        return {"probs": probs, "class_variance": variance, "aleatoric": total - epistemic, "epistemic": epistemic}


class RegressionSummary:
    """The mean, its spread and the predicted noise, from (S, B, C, *) means.

    A further C channels, if there are any, are log variances. The spread is kept centred (Chan's update),
    since raw second moments cancel in float32.
    """

    def __init__(self, shape: Sequence[int], like: Tensor, noise_shape: str = "gaussian") -> None:
        self.weight, self.noise_shape = 0.0, noise_shape
        self.mean = like.new_zeros(shape)
        self.spread = like.new_zeros(shape)
        self.noise = like.new_zeros(shape)

    @property
    def centre(self) -> Tensor:
        return self.mean

    def add(self, draws: Maps) -> None:
        channels, count = self.mean.shape[1], len(draws.values)
        for region, tile in draws.tiles():
            means, log_vars = tile[:, :, :channels], tile[:, :, channels : draws.channels]
            mean = means.mean(0)
            spreads = (means - mean).square()
            if draws.basis is not None:
                variances = mixed(draws.basis.to(tile).square(), tile[:, :, draws.channels :].square())
                spreads = spreads + variances[:, :, :channels]
            self._pool(region, count, mean, spreads.sum(0))
            if draws.channels > channels:
                self.noise[region].add_(log_vars.exp().sum(0))
        self.weight += count

    def merge(self, other: Self) -> None:
        self._pool((), other.weight, other.mean, other.spread)
        self.noise += other.noise
        self.weight += other.weight

    def decay(self, keep: float) -> None:
        self.spread *= keep
        self.noise *= keep
        self.weight *= keep

    def warp(self, move: Callable[[Tensor], Tensor]) -> None:
        self.mean, self.spread, self.noise = map(move, (self.mean, self.spread, self.noise))

    def blend(self, other: Self, share: Tensor) -> None:
        self.spread.lerp_(other.spread, share).addcmul_(
            (other.mean - self.mean).square_(), share * (1 - share), value=self.weight
        )
        self.mean.lerp_(other.mean, share)
        self.noise.lerp_(other.noise, share)

    def _pool(self, region: Region, weight: float, mean: Tensor, spread: Tensor) -> None:
        share = weight / (self.weight + weight) if weight else 0.0
        gap = mean - self.mean[region]
        self.spread[region].add_(spread).addcmul_(gap * share, gap * self.weight)
        self.mean[region].add_(gap, alpha=share)

    def result(self) -> RegressionPrediction:
        aleatoric, epistemic = self.noise / self.weight, self.spread / self.weight
        return RegressionPrediction(
            mean=self.mean.clone(), aleatoric=aleatoric, epistemic=epistemic, noise=self.noise_shape
        )


def _from_largest(logits: Tensor) -> Tensor:
    """Softmax ignores this shift, after which no exponential overflows."""
    return logits - logits.detach().amax(2, keepdim=True)
