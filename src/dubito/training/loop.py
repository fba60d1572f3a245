"""The optimisation loop for segmentation."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.training.augment import augment

Pair = tuple[np.ndarray, np.ndarray]
"""An (H, W, 3) float32 image in 0..1 and its (H, W) labels."""

Source = Callable[[np.random.Generator], Pair]
"""Gives one pair each time it is called; every source is called once an epoch."""


@dataclass(frozen=True)
class Recipe:
    """AdamW on a one-cycle schedule. The pretrained encoder learns at a quarter of ``learning_rate``."""

    epochs: int = 40
    batch_size: int = 8
    crop: tuple[int, int] = (256, 288)
    learning_rate: float = 4e-3
    weight_decay: float = 0.05
    seed: int = 0


@dataclass(frozen=True)
class Step:
    """Where training stands. ``loss`` is the mean so far in this epoch, in nats a pixel."""

    epoch: int
    loss: float
    ends_epoch: bool
    done: int
    total: int


def train_steps(
    model: nn.Module, sources: Sequence[Source], normalise: Callable[[Tensor], Tensor], recipe: Recipe
) -> Iterator[Step]:
    """Train ``model`` in place, yielding after every step."""
    rng = np.random.default_rng(recipe.seed)
    device = next(model.parameters()).device
    batches = math.ceil(len(sources) / recipe.batch_size)
    total = recipe.epochs * batches
    optimizer = torch.optim.AdamW(_parameter_groups(model, recipe), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _one_cycle(step, total))
    for epoch in range(recipe.epochs):
        order = np.resize(rng.permutation(len(sources)), (batches, recipe.batch_size))
        summed_loss = 0.0
        for number, batch in enumerate(order, 1):
            pairs = (sources[index](rng) for index in batch)
            crops = [augment(image, labels, recipe.crop, rng) for image, labels in pairs]
            images, labels = (torch.from_numpy(np.stack(part)).to(device) for part in zip(*crops, strict=True))
            logits = model.train()(normalise(images.permute(0, 3, 1, 2)))
            loss = F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="sum")
            loss = loss / (labels != IGNORE).sum().clamp(min=1)
            if not loss.isfinite():
                raise DubitoError(f"The loss became {loss.item()} in epoch {epoch + 1}; try a lower learning rate.")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            summed_loss += loss.item()
            yield Step(epoch + 1, summed_loss / number, number == batches, epoch * batches + number, total)


def _one_cycle(step: int, total: int) -> float:
    warm_up = min(1.0, (step + 1) / (0.05 * total))
    return warm_up * (1 + math.cos(math.pi * step / total)) / 2


def _parameter_groups(model: nn.Module, recipe: Recipe) -> list[dict[str, object]]:
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        rate = recipe.learning_rate * (0.25 if name.startswith("encoder.") else 1)
        decay = recipe.weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((rate, decay), []).append(parameter)
    return [{"params": members, "lr": rate, "weight_decay": decay} for (rate, decay), members in groups.items()]
