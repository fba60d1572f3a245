"""Markov chains over any state."""

from dubito.mcmc.annealing import Annealed, anneal

__all__ = ["Annealed", "anneal"]
