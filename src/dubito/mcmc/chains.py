"""What a Markov chain sampler returns."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import DubitoError, needs
from dubito.core.float64 import near_float64

_MIXED_R_HAT, _THINNINGS = 1.05, (1, 2, 4, 8, 16)
_LEAST_TO_JUDGE = 100  # R-hat of fewer steps often exceeds its limit even for independent draws

Step = Callable[[], tuple[Tensor, Tensor]]
"""One step of all chains. It returns their (chains, D) points, and which of them moved."""


class NotMixedWarning(UserWarning):
    """Given with ``until_mixed=False`` when the chains disagree, so their samples are not yet those of the target."""


@dataclass(frozen=True)
class Chains:
    """Samples without the warm-up.

    Attributes:
        samples: (steps, chains, D).
        acceptance: (chains,) the share of the moves that each accepted.
        step_size: The one that the warm-up chose, in units of the target's standard deviation as measured there.
        thinning: The steps from one sample to the next: more than 1 where the chains needed a longer run to mix.
        worst_r_hat: The largest split R-hat of any coordinate over that run.
    """

    samples: Tensor
    acceptance: Tensor
    step_size: float = math.nan
    thinning: int = 1
    worst_r_hat: float | None = None

    @property
    def mixed(self) -> bool:
        """Whether every chain moved, and all their halves agree. Chains that all miss a mode also agree."""
        r_hat = self.worst_r_hat or split_r_hat(self.samples).max()
        return bool(r_hat < _MIXED_R_HAT and self.acceptance.min() > 0)

    def to_arviz(self) -> Any:
        """Convert to ArviZ data with one variable, ``x``, for ``arviz.summary`` and ``arviz.plot_trace``."""
        groups = {"posterior": {"x": self.samples.transpose(0, 1).cpu().numpy()}}
        arviz = _arviz()
        with warnings.catch_warnings(action="ignore"):  # it suspects swapped axes where chains outnumber steps
            return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)

    def r_hat(self) -> Tensor:
        """(D,) ArviZ's rank-normalised R-hat, which should be under 1.01."""
        return torch.as_tensor(_arviz().rhat(self.to_arviz())["x"].values)

    def effective_samples(self) -> Tensor:
        """(D,) ArviZ's bulk effective sample size."""
        return torch.as_tensor(_arviz().ess(self.to_arviz())["x"].values)


class NotMixedError(DubitoError):
    """The chains still disagreed at the end of the longest run, which is kept as ``chains``."""

    chains: Chains


def collected(step: Step, steps: int, until_mixed: bool, step_size: float = math.nan) -> Chains:
    """Collect ``steps`` samples. Until the chains have mixed, repeat with twice the run and twice the thinning."""
    for thinning in _THINNINGS:
        count = max(steps, _LEAST_TO_JUDGE) if until_mixed else steps
        points, moved = zip(*islice(iter(step, None), thinning - 1, count * thinning, thinning), strict=True)
        samples, acceptance = torch.stack(points), torch.stack(moved).float().mean(0)
        r_hat = float(split_r_hat(samples).max())
        chains = Chains(samples[:steps], acceptance, step_size, thinning, r_hat)
        if chains.mixed:
            return chains
        found = f"R-hat is {r_hat:.3g}, and the slowest accepted {acceptance.min():.0%} of its moves"
        if not until_mixed:
            warnings.warn(f"The chains have not mixed: {found}.", NotMixedWarning, stacklevel=2)
            return chains
    error = NotMixedError(
        f"The chains have not mixed in a run of {count * thinning:,} steps: {found}. Give a longer warmup and more "
        "steps, or until_mixed=False to inspect chains that are not yet samples of the target."
    )
    error.chains = chains
    raise error


def split_r_hat(samples: Tensor) -> Tensor:
    """(D,) classic split R-hat. Every run is checked with it, since importing ArviZ takes longer than most runs."""
    length = len(samples) // 2
    if length < 2:
        return samples.new_full(samples.shape[2:], math.inf)
    halves = near_float64(torch.cat([samples[:length], samples[-length:]], 1)).double()
    means = halves.mean(0)
    within = (halves - means).square().sum(0).mean(0) / (length - 1)
    # A coordinate with one value throughout gives 0 / 0, and its chains do agree.
    r_hat = ((length - 1) / length + (means.var(0) / within).nan_to_num(0, math.inf)).sqrt()
    return r_hat.where(halves.isfinite().all(0).all(0), math.inf)


def _arviz() -> Any:
    with needs("arviz", "Diagnosing chains"):
        import arviz
    return arviz
