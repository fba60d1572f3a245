"""Samplers for any log density, many chains at once."""

from dubito.mcmc.annealing import Annealed, anneal
from dubito.mcmc.chains import Chains, NotMixedError, NotMixedWarning
from dubito.mcmc.gibbs import gibbs
from dubito.mcmc.hamiltonian import hmc
from dubito.mcmc.independent import WeightedSamples, importance_sampling, rejection_sampling
from dubito.mcmc.metropolis import metropolis_hastings

__all__ = [
    "Annealed",
    "Chains",
    "NotMixedError",
    "NotMixedWarning",
    "WeightedSamples",
    "anneal",
    "gibbs",
    "hmc",
    "importance_sampling",
    "metropolis_hastings",
    "rejection_sampling",
]
