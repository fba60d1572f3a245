"""Samplers that need no chain, but a proposal that covers the target."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution

from dubito.core.errors import DubitoError
from dubito.core.float64 import near_float64
from dubito.core.seeds import seeded
from dubito.mcmc.target import LogProb, evaluated

_BATCH, _MOST_PROPOSALS = 2**16, 10**8


@dataclass(frozen=True)
class WeightedSamples:
    """(N, D) ``samples``, their (N,) ``weights`` that sum to 1, and an estimate of the log of the target's integral."""

    samples: Tensor
    weights: Tensor
    log_evidence: float

    @property
    def effective_samples(self) -> float:
        """The effective sample size. If it is far below N, the proposal fits the target badly."""
        return 1 / float(self.weights.square().sum())

    def mean(self) -> Tensor:
        return self.weights @ self.samples.to(self.weights)


@torch.no_grad()
def importance_sampling(
    log_prob: LogProb, proposal: Distribution, count: int = 10_000, *, seed: int = 0
) -> WeightedSamples:
    """``proposal`` is a torch distribution over one point, with tails at least as heavy as the target's."""
    with seeded(seed):
        samples, log_weights = _proposed(log_prob, proposal, count)
    if not log_weights.isfinite().any():
        raise DubitoError("The target's density is 0 or NaN at every proposal; give a proposal that covers it.")
    weights = log_weights.softmax(0)
    weights = weights if weights.device == samples.device else weights.float().to(samples.device)
    return WeightedSamples(samples, weights, float(log_weights.logsumexp(0)) - math.log(count))


@torch.no_grad()
def rejection_sampling(
    log_prob: LogProb, proposal: Distribution, log_bound: float, count: int = 10_000, *, seed: int = 0
) -> Tensor:
    """Draw (count, D) exact samples. ``log_bound`` must be at least ``log_prob - proposal.log_prob`` everywhere."""
    kept: list[Tensor] = []
    with seeded(seed):
        for _ in range(_MOST_PROPOSALS // _BATCH):
            samples, log_weights = _proposed(log_prob, proposal, _BATCH)
            if log_weights.max() > log_bound + 1e-5 * (1 + abs(log_bound)):
                raise DubitoError(
                    f"The target exceeds the proposal by {log_weights.max():.6g} in log density, more than log_bound; "
                    "raise it."
                )
            kept.append(samples[torch.rand_like(log_weights).log() < log_weights - log_bound])
            if sum(map(len, kept)) >= count:
                return torch.cat(kept)[:count]
    raise DubitoError(f"Only {sum(map(len, kept))} of {_MOST_PROPOSALS:,} proposals were accepted; give a closer one.")


def _proposed(log_prob: LogProb, proposal: Distribution, count: int) -> tuple[Tensor, Tensor]:
    if count < 1:
        raise DubitoError(f"count is {count}; give at least 1.")
    drawn = proposal.sample(torch.Size([count]))
    samples, of_proposal = drawn.reshape(count, -1), proposal.log_prob(drawn).reshape(count, -1).sum(1)
    log_weights = near_float64(evaluated(log_prob, samples) - of_proposal).double()
    return samples, log_weights.nan_to_num(-torch.inf, torch.inf, -torch.inf)
