"""The small training loop of everything that is fitted after a model's own training."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from dubito.core.errors import DivergedError
from dubito.core.seeds import RandomFunctions, unwatched

Batch = TypeVar("Batch")

_BLOWN_UP = 1e4  # times the least loss so far


def descend(
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Batch],
    loss_of: Callable[[Batch], Tensor],
    title: str,
    schedule: LRScheduler | None = None,
) -> Iterator[None]:
    """Take a step for each batch, and yield before the schedule moves on. ``title`` names the run in errors."""
    limit, watch = math.inf, RandomFunctions()
    for step, batch in enumerate(batches, 1):
        # Seeding random functions slows every operation, so it goes on only if the first step called one.
        with unwatched(), watch if step == 1 or watch.was_needed else nullcontext():
            loss = loss_of(batch)
        if not abs(value := loss.item()) < limit:
            cause = "the data or the model's output" if step == 1 else "learning_rate, which may be too high"
            raise DivergedError(
                f"Training {title} diverged in step {step}: the loss became {value:.3g}; check {cause}."
            )
        limit = min(limit, _BLOWN_UP * (abs(value) + 10))
        with unwatched():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield
        if schedule:
            schedule.step()


def minimise(
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Batch],
    loss_of: Callable[[Batch], Tensor],
    title: str,
    steps: int,
) -> None:
    """Run ``descend`` to the end, with the learning rate falling along a cosine over so many ``steps``."""
    for _ in descend(optimizer, batches, loss_of, title, CosineAnnealingLR(optimizer, steps)):
        pass
