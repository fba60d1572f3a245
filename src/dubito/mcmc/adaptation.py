"""The loop that Metropolis-Hastings and HMC share: a warm-up that tunes the moves, then steps that leave them fixed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.float64 import near_float64
from dubito.mcmc.chains import Chains, collected

_WINDOW_ENDS = (0.1, 0.2, 0.4, 0.75)  # shares of the warm-up
_WIDEST_DENSE = 100


@dataclass
class Tuning:
    """``root @ root.T`` estimates the target's covariance. ``root`` is (D, D), or (D,) if it is diagonal."""

    step_size: float
    root: Tensor

    def coloured(self, white: Tensor) -> Tensor:
        return white @ self.root.T if self.root.ndim == 2 else white * self.root

    def whitened_gradient(self, gradient: Tensor) -> Tensor:
        return gradient @ self.root if self.root.ndim == 2 else gradient * self.root


Move = Callable[[Tuning], tuple[Tensor, Tensor]]
"""A ``Step`` under a given tuning."""


def run_chains(
    move: Move, init: Tensor, steps: int, warmup: int, step_size: float, acceptance: float, until_mixed: bool
) -> Chains:
    """Warm up, then sample. All chains share one tuning, so many chains need only a short warm-up."""
    tuning, ends = Tuning(step_size, init.new_ones(init.shape[1])), {int(share * warmup) for share in _WINDOW_ENDS}
    window: list[Tensor] = []
    for step in range(1, warmup + 1):
        points, moved = move(tuning)
        window.append(points)
        tuning.step_size *= math.exp((int(moved.sum()) / len(moved) - acceptance) * 2 / len(window) ** 0.6)
        if step in ends:
            # In the first half of a window the chains may not have reached the target yet.
            if (root := _covariance_root(torch.stack(window[len(window) // 2 :]))) is not None:
                tuning = Tuning(step_size, root)
            window.clear()
    return collected(lambda: move(tuning), steps, until_mixed, tuning.step_size)


def _covariance_root(window: Tensor) -> Tensor | None:
    """Measured within each chain, since chains in different modes would make it far too wide for any one mode."""
    rows = near_float64(window - window.mean(0)).flatten(0, 1).double()
    variances, dimensions = rows.square().mean(0), rows.shape[1]
    if len(window) < 5 or not (variances > 0).all():
        return None
    if dimensions > _WIDEST_DENSE:
        return variances.sqrt().to(window)
    shrinkage = dimensions / (dimensions + len(rows) / 10)
    return torch.linalg.cholesky((rows.T @ rows / len(rows)).lerp(variances.diag(), shrinkage)).to(window)
