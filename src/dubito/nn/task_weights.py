"""Weighing several tasks' losses by their learned noise (Kendall, Gal and Cipolla, 2018)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError

# For each kind of loss L, the term is factor * exp(-power * s) * L + s / 2, where s is the log variance.
_KINDS = {"classes": (1.0, 1.0), "gaussian": (0.5, 1.0), "laplace": (math.sqrt(2), 0.5)}


class LearnedTaskWeights(nn.Module):
    """Sums named losses. Give its parameters to the optimizer, without weight decay.

    Args:
        kinds: For each name, ``"classes"`` for a mean cross-entropy, ``"gaussian"`` for a mean squared error, or
            ``"laplace"`` for a mean absolute error.

    Example:
        >>> weights = LearnedTaskWeights({"labels": "classes", "depth": "gaussian"})
        >>> weights({"labels": torch.tensor(1.0), "depth": torch.tensor(4.0)}).item()
        3.0
    """

    def __init__(self, kinds: Mapping[str, str]) -> None:
        super().__init__()
        if not kinds or not set(kinds.values()) <= _KINDS.keys():
            raise DubitoError(f"kinds is {dict(kinds)}; give each task one of {', '.join(_KINDS)}.")
        self.kinds = dict(kinds)
        self.log_vars = nn.Parameter(torch.zeros(len(kinds)))

    def weights(self) -> dict[str, Tensor]:
        """What each loss is multiplied by."""
        pairs = zip(self.kinds.items(), self.log_vars, strict=True)
        return {name: _KINDS[kind][0] * (-_KINDS[kind][1] * log_var).exp() for (name, kind), log_var in pairs}

    def forward(self, losses: Mapping[str, Tensor]) -> Tensor:
        """Leave out a task for which the batch has no labels: a loss of 0 would drive its variance to 0."""
        if not losses or not losses.keys() <= self.kinds.keys():
            raise DubitoError(f"The losses are called {list(losses)}; give some of {list(self.kinds)}.")
        weights, log_vars = self.weights(), dict(zip(self.kinds, self.log_vars, strict=True))
        return torch.stack([weights[name] * loss + log_vars[name] / 2 for name, loss in losses.items()]).sum()
