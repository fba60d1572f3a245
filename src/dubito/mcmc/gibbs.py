"""Gibbs sampling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.mcmc.chains import Chains, collected
from dubito.mcmc.target import LogProb, Noise, checked_start, evaluated, seeded_run

Conditional = Callable[[Tensor], Tensor]

_MOST_STEPS_OUT, _MOST_SHRINKS = 32, 200


@torch.no_grad()
def gibbs(
    target: LogProb | Sequence[Conditional],
    init: Any,
    steps: int = 1000,
    *,
    seed: int = 0,
    warmup: int = 100,
    until_mixed: bool = True,
) -> Chains:
    """Draw each block of coordinates given the newest values of the others.

    Args:
        target: A function for each block, in order, that takes the (chains, D) points and draws the block's (chains,)
            or (chains, size) values. Or a log density, each of whose coordinates is then drawn by slice sampling.
        until_mixed: Run up to 31 times as long until the chains agree, and raise ``NotMixedError`` if they never do.
    """
    points = checked_start(init, steps, warmup)
    widths, moved = points.new_ones(points.shape[1]), points.new_ones(len(points))

    def step() -> tuple[Tensor, Tensor]:
        nonlocal points
        points = _slice_sweep(target, points, widths, noise) if callable(target) else _sweep(target, points)
        return points, moved

    with seeded_run(target if callable(target) else None, points, seed, others_draw=not callable(target)) as noise:
        for _ in range(warmup):
            before = points
            widths.lerp_(3 * (step()[0] - before).abs().mean(0), 0.3)
        return collected(step, steps, until_mixed)


def _sweep(conditionals: Sequence[Conditional], points: Tensor) -> Tensor:
    points, start = points.clone(), 0
    for number, conditional in enumerate(conditionals):
        values = torch.as_tensor(conditional(points))
        block = values[:, None] if values.ndim == 1 else values
        end = start + block.shape[1] if block.ndim == 2 else start
        if block.shape != points[:, start:end].shape or not block.isfinite().all():
            raise DubitoError(
                f"Conditional {number} gave shape {tuple(values.shape)} for points of shape {tuple(points.shape)}; "
                "give finite values of its own block for each chain."
            )
        points[:, start:end] = block
        start = end
    if start != points.shape[1]:
        raise DubitoError(f"The conditionals draw {start} of {points.shape[1]} coordinates; give one for every block.")
    return points


def _slice_sweep(log_prob: LogProb, points: Tensor, widths: Tensor, noise: Noise) -> Tensor:
    points = points.clone()
    for axis, width in enumerate(widths.tolist()):
        points[:, axis] = _slice_draw(log_prob, points, axis, width, noise)
    return points


def _slice_draw(log_prob: LogProb, points: Tensor, axis: int, width: float, noise: Noise) -> Tensor:
    """Draw one coordinate of all chains at once, by stepping out and shrinking (Neal, 2003)."""
    start, trial = points[:, axis], points.clone()
    level = evaluated(log_prob, points) + noise.uniform(start).log()

    def inside(values: Tensor) -> Tensor:
        trial[:, axis] = values
        return evaluated(log_prob, trial) >= level

    low, to_left = start - width * noise.uniform(start), (_MOST_STEPS_OUT * noise.uniform(start)).floor()
    high = low + width
    for end, step, left in ((low, -width, to_left), (high, width, _MOST_STEPS_OUT - 1 - to_left)):
        while (goes_on := (left > 0) & inside(end)).any():
            end += step * goes_on
            left -= goes_on.to(left)
    drawn, is_open = start.clone(), torch.ones_like(start, dtype=torch.bool)
    for _ in range(_MOST_SHRINKS):
        values = low.lerp(high, noise.uniform(start))
        hit = inside(values) & is_open
        drawn, is_open = values.where(hit, drawn), is_open & ~hit
        if not is_open.any():
            break
        low, high = values.where(values < start, low), values.where(values >= start, high)
    return drawn
