"""Hamiltonian Monte Carlo over a small network's weights: the reference for the other methods."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.protocols import FitContext
from dubito.core.seeds import seeded
from dubito.mcmc import NotMixedWarning, hmc
from dubito.mcmc.chains import split_r_hat
from dubito.posteriors.parts.layers import Where
from dubito.posteriors.parts.members import Members
from dubito.posteriors.parts.trainer import fresh_leaves
from dubito.posteriors.parts.weights import WeightSets

MOST_WEIGHTS = 50_000
_MIXED_R_HAT = 1.2


@dataclass(frozen=True, kw_only=True)
class Hamiltonian(Members):
    """Every step reads all the data, up to ``leapfrogs`` times. There are as many ``steps`` again for the warm-up.

    Attributes:
        prior_std: Of a Gaussian around zero on every weight.
    """

    where: Where = "all"
    members: int = 128
    steps: int = 200
    chains: int = 8
    leapfrogs: int = 32
    prior_std: float = 1.0

    name: ClassVar[str] = "hmc"
    positive_options: ClassVar = (*Members.positive_options, "chains", "leapfrogs", "prior_std")

    def fitted(self, fit: FitContext) -> Self:
        trainer, names = self.trainer(fit)
        start = {name: each.detach() for name, each in fresh_leaves(fit.model, names).items()}
        sizes, everything = [each.numel() for each in start.values()], range(len(trainer.batches))
        if sum(sizes) > MOST_WEIGHTS:
            raise DubitoError(
                f"HMC takes at most {MOST_WEIGHTS:,} weights, not {sum(sizes):,}; choose fewer with where=."
            )

        def named(flat: Tensor) -> dict[str, Tensor]:
            return {name: part.view_as(start[name]) for name, part in zip(names, flat.split(sizes), strict=True)}

        def log_posterior(flat: Tensor) -> Tensor:
            return -trainer.observations * trainer.nll(everything, named(flat)) - flat.square().sum() / (
                2 * self.prior_std**2
            )

        def of_chains(flats: Tensor) -> Tensor:
            # A likelihood that draws random numbers must draw the same ones each time, or energy is not conserved.
            with seeded():
                return torch.vmap(log_posterior, randomness="same")(flats)

        init = torch.cat([each.flatten() for each in start.values()]).expand(self.chains, -1)
        with warnings.catch_warnings(action="ignore", category=NotMixedWarning):
            options = {"warmup": self.steps, "step_size": self.learning_rate or 0.1, "max_leapfrogs": self.leapfrogs}
            chains = hmc(of_chains, init, self.steps, seed=int(torch.randint(2**31, ())), until_mixed=False, **options)  # type: ignore[arg-type]
        # Hidden units can swap places, so chains are compared by what they predict.
        kept = chains.samples[:: math.ceil(self.steps / 50)]
        outputs = torch.stack([trainer.outputs(0, named(each)).flatten()[:64] for each in kept.flatten(0, 1)])
        r_hat = float(split_r_hat(outputs.unflatten(0, kept.shape[:2])).median())
        verdict = "" if r_hat < _MIXED_R_HAT else " The chains have not mixed; give more steps or leapfrogs."
        fit.note(
            f"HMC accepted {chains.acceptance.mean():.0%} of its moves; R-hat of its outputs is {r_hat:.2f}.{verdict}"
        )
        flats = chains.samples.transpose(0, 1).flatten(0, 1)
        spaced = torch.linspace(0, len(flats) - 1, min(self.members, len(flats))).long()
        return replace(
            self, learned=WeightSets.of([named(each) for each in flats[spaced[torch.randperm(len(spaced))]]])
        )
