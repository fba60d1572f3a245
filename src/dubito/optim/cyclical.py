"""Cyclical SG-MCMC (Zhang et al., 2020): large steps leave one mode, and small ones sample the next."""

import math
from typing import Any

import torch

from dubito.core.errors import DubitoError
from dubito.optim.langevin import SGLD


class CyclicalSchedule(torch.optim.lr_scheduler.LRScheduler):
    """A cosine step size that restarts every ``cycle`` steps. The first ``exploration`` share of each has no noise."""

    def __init__(self, optimizer: SGLD, cycle: int, exploration: float = 0.8) -> None:
        if cycle < 2 or not 0 <= exploration < 1:
            raise DubitoError(
                f"cycle is {cycle} and exploration is {exploration}; give at least 2 steps, and a share below 1."
            )
        self.cycle, self.exploration = cycle, exploration
        self.temperatures = [group["temperature"] for group in optimizer.param_groups]
        super().__init__(optimizer)

    @property
    def sampling(self) -> bool:
        """Whether the optimizer's steps have noise just now, so that their results are samples."""
        return self._elapsed >= self.exploration

    @property
    def _elapsed(self) -> float:
        return self.last_epoch % self.cycle / self.cycle

    def get_lr(self) -> list[Any]:
        for group, temperature in zip(self.optimizer.param_groups, self.temperatures, strict=True):
            group["temperature"] = temperature * self.sampling
        return [rate * (1 + math.cos(math.pi * self._elapsed)) / 2 for rate in self.base_lrs]
