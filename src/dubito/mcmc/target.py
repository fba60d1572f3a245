"""The user's log density, and its checks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import DubitoError, first_line

LogProb = Callable[[Tensor], Tensor]
"""From (chains, D) points to their (chains,) log densities, up to a constant. Outside the support, minus infinity."""


def checked_start(init: Any, steps: int, warmup: int) -> Tensor:
    points = torch.as_tensor(init).detach()
    if points.ndim != 2 or not points.numel() or not points.isfinite().all():
        raise DubitoError(f"init has shape {tuple(points.shape)}; give finite values of shape (chains, dimensions).")
    if steps < 1 or warmup < 0:
        raise DubitoError(f"steps is {steps} and warmup is {warmup}; give at least 1 and at least 0.")
    return points.clone() if points.is_floating_point() else points.float()


def evaluated(log_prob: LogProb, points: Tensor) -> Tensor:
    try:
        values = torch.as_tensor(log_prob(points))
    except DubitoError:
        raise
    except (ValueError, RuntimeError, IndexError) as error:
        raise DubitoError(
            f"log_prob failed on points of shape {tuple(points.shape)} ({first_line(error)}); it must take a row for "
            "each chain, and give minus infinity outside its support rather than raise."
        ) from error
    if values.shape != points.shape[:1]:
        raise DubitoError(
            f"log_prob gave shape {tuple(values.shape)} for points of shape {tuple(points.shape)}; give one value "
            "for each row, as by .sum(-1)."
        )
    return values


def check_finite(values: Tensor, what: str) -> None:
    if len(bad := (~values.isfinite()).nonzero()):
        raise DubitoError(
            f"{what} is {values[tuple(bad[0])].item()} at the start of chain {int(bad[0, 0])}; start every chain where "
            "it is finite."
        )


def chance_of(log_ratio: Tensor) -> Tensor:
    """Of accepting a move. NaN, and an infinite density, count as outside the support."""
    return log_ratio.nan_to_num(-1e3, -1e3, -1e3).clamp_(max=0).exp_()
