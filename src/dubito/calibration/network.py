"""The two-layer network that the risk model and the probes are made of."""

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
    is_rectified: bool = False

    def __call__(self, rows: Tensor) -> Tensor:
        hidden = F.linear(rows, self.hidden_weight.to(rows), self.hidden_bias.to(rows))
        return F.linear(
            F.gelu(hidden) if self.is_rectified else hidden.tanh(), self.weight.to(rows), self.bias.to(rows)
        )

    @classmethod
    def blank(cls, inputs: int, hidden: int, outputs: int, rng: np.random.Generator) -> "SmallNetwork":
        """To train. It starts out giving zeros."""
        start = torch.from_numpy(rng.standard_normal((hidden, inputs)) / math.sqrt(inputs)).float()
        tensors = start, torch.zeros(hidden), torch.zeros(outputs, hidden), torch.zeros(outputs)
        return cls(*(each.requires_grad_() for each in tensors))  # type: ignore[arg-type]

    @property
    def tensors(self) -> list[Tensor]:
        return [self.hidden_weight, self.hidden_bias, self.weight, self.bias]

    def for_raw_rows(self, mean: Tensor, std: Tensor) -> "SmallNetwork":
        """Once it is trained on rows that were standardised with these."""
        first, first_bias, second, bias = (each.detach() for each in self.tensors)
        return SmallNetwork(first / std, first_bias - first @ (mean / std), second, bias, self.is_rectified)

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
    network = SmallNetwork.blank(rows.shape[1], schedule.hidden, outputs, rng)
    count, size = len(rows), schedule.batch_size
    batches = (rng.integers(count, size=size) if count > size else np.arange(count) for _ in range(schedule.steps))
    optimizer = torch.optim.Adam(network.tensors, schedule.learning_rate)
    minimise(optimizer, batches, lambda picks: loss(network, rows[picks], picks), "the calibration", schedule.steps)
    return network.for_raw_rows(mean, std)
