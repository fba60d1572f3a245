"""The two-layer network that the risk model and the feature probe are made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.records import record
from dubito.optim.descent import minimise


@record("network")
@dataclass(frozen=True)
class SmallNetwork:
    """Plain tensors, so that it is saved with the rest and never touches torch's generator."""

    hidden_weight: Tensor
    hidden_bias: Tensor
    weight: Tensor
    bias: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        hidden = F.linear(rows, self.hidden_weight.to(rows), self.hidden_bias.to(rows)).tanh()
        return F.linear(hidden, self.weight.to(rows), self.bias.to(rows))

    def squared_weights(self) -> Tensor:
        return self.hidden_weight.square().sum() + self.weight.square().sum()


@dataclass(frozen=True)
class Schedule:
    """Adam, with the learning rate falling along a cosine."""

    hidden: int
    steps: int
    batch_size: int
    learning_rate: float


Loss = Callable[[SmallNetwork, Tensor, np.ndarray], Tensor]
"""From the network, a batch of standardised rows, and their indices."""


@torch.inference_mode(False)
@torch.enable_grad()
def fit_network(rows: Tensor, outputs: int, loss: Loss, schedule: Schedule, rng: np.random.Generator) -> SmallNetwork:
    """A network that starts out giving zeros. It learns on standardised ``rows``, and then takes raw ones."""
    mean, std = rows.mean(0), rows.std(0, correction=0).clamp(min=0.25)
    rows = (rows - mean) / std
    start = torch.from_numpy(rng.standard_normal((schedule.hidden, rows.shape[1])) / math.sqrt(rows.shape[1])).float()
    tensors = [start, torch.zeros(schedule.hidden), torch.zeros(outputs, schedule.hidden), torch.zeros(outputs)]
    network = SmallNetwork(*(each.requires_grad_() for each in tensors))
    count, size = len(rows), schedule.batch_size
    batches = (rng.integers(count, size=size) if count > size else np.arange(count) for _ in range(schedule.steps))
    optimizer = torch.optim.Adam(tensors, schedule.learning_rate)
    minimise(optimizer, batches, lambda picks: loss(network, rows[picks], picks), "the calibration", schedule.steps)
    first, first_bias, second, bias = (each.detach() for each in tensors)
    return SmallNetwork(first / std, first_bias - first @ (mean / std), second, bias)
