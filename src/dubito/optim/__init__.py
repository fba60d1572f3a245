"""Stochastic-gradient MCMC as ordinary torch optimizers, and a collector for their samples."""

from dubito.optim.collector import Collector
from dubito.optim.cyclical import CyclicalSchedule
from dubito.optim.langevin import PSGLD, SGHMC, SGLD

__all__ = ["PSGLD", "SGHMC", "SGLD", "Collector", "CyclicalSchedule"]
