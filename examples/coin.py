"""61 heads in 100 tosses: the prior, the exact posterior, its mode, and five samplers. Writes coin.png."""

import torch
from matplotlib.figure import Figure
from torch.distributions import Beta, Uniform

from dubito import mcmc

HEADS, TAILS, PRIOR = 61, 39, 10


def log_prob(points: torch.Tensor) -> torch.Tensor:
    """NaN outside 0..1, which the samplers take as outside the support."""
    return (HEADS + PRIOR - 1) * points[:, 0].log() + (TAILS + PRIOR - 1) * (1 - points[:, 0]).log()


mode = (HEADS + PRIOR - 1) / (HEADS + TAILS + 2 * PRIOR - 2)
start, flat = torch.linspace(0.1, 0.9, 32)[:, None], Uniform(0.0, 1.0)
weighted = mcmc.importance_sampling(log_prob, flat, 100_000)
samplers = {
    "Metropolis-Hastings": (mcmc.metropolis_hastings(log_prob, start).samples, None),
    "HMC": (mcmc.hmc(log_prob, start, steps=500).samples, None),
    "Gibbs": (mcmc.gibbs(log_prob, start, steps=500).samples, None),
    "Rejection": (mcmc.rejection_sampling(log_prob, flat, float(log_prob(torch.tensor([[mode]])))), None),
    "Importance": (weighted.samples, weighted.weights),
}

figure, grid = Figure((12, 2.6), layout="constrained"), torch.linspace(0.3, 0.8, 200)
for axes, (name, (samples, weights)) in zip(figure.subplots(1, 5, sharey=True), samplers.items(), strict=True):
    axes.hist(samples.flatten(), bins=50, range=(0.3, 0.8), density=True, weights=weights, color="lightsteelblue")
    axes.plot(grid, Beta(PRIOR, PRIOR).log_prob(grid).exp(), ":", color="grey", label="prior")
    axes.plot(grid, Beta(HEADS + PRIOR, TAILS + PRIOR).log_prob(grid).exp(), color="black", label="posterior")
    axes.axvline(mode, color="firebrick", label="MAP")
    axes.set(title=name, xlabel="chance of heads")
figure.axes[0].legend(frameon=False, fontsize="small")
figure.savefig("coin.png", dpi=90)
