"""What a Markov chain sampler returns."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import needs

_MIXED_R_HAT = 1.05


class NotMixedWarning(UserWarning):
    """The chains disagree, so their samples are not yet those of the target."""


@dataclass(frozen=True)
class Chains:
    """Samples without the warm-up.

    Attributes:
        samples: (steps, chains, D).
        acceptance: (chains,) the share of the moves that each accepted.
        step_size: What the warm-up chose, in units of the spread that it measured.
    """

    samples: Tensor
    acceptance: Tensor
    step_size: float = math.nan

    @property
    def mixed(self) -> bool:
        """Whether every chain moved, and all their halves agree. Chains that all miss a mode also agree."""
        return bool(split_r_hat(self.samples).max() < _MIXED_R_HAT and self.acceptance.min() > 0)

    def to_arviz(self) -> Any:
        """With the samples as the variable ``x``, for ``arviz.summary`` and ``arviz.plot_trace``."""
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

    def reported(self) -> "Chains":
        if not self.mixed:
            warnings.warn(
                f"The chains have not mixed: R-hat is {split_r_hat(self.samples).max():.3g}, and the slowest accepted "
                f"{self.acceptance.min():.0%} of its moves. Run a longer warmup and more steps.",
                NotMixedWarning,
                stacklevel=3,
            )
        return self


def split_r_hat(samples: Tensor) -> Tensor:
    """(D,) the classic form, for the check after every run: importing ArviZ takes longer than most runs."""
    length = len(samples) // 2
    if length < 2:
        return samples.new_full(samples.shape[2:], math.inf)
    halves = torch.cat([samples[:length], samples[-length:]], 1).double()
    means = halves.mean(0)
    within = (halves - means).square().sum(0).mean(0) / (length - 1)
    return ((length - 1) / length + means.var(0) / within).sqrt().nan_to_num(math.inf, math.inf)


def _arviz() -> Any:
    with needs("arviz", "Diagnosing chains"):
        import arviz
    return arviz
