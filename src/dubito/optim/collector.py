"""Keeping the samples of a chain over weights."""

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.modules import copied, tensors_in


class Collector:
    """Keeps samples of the weights. Call ``step`` after each optimizer step, then ``dubito.wrap`` the ``models()``.

    Args:
        burn_in: The number of steps to skip first.
        thinning: After them, one step in so many is kept.

    Attributes:
        samples: For each kept step, the parameters that train and the buffers, by name.
    """

    def __init__(self, model: nn.Module, burn_in: int = 0, thinning: int = 1) -> None:
        if burn_in < 0 or thinning < 1:
            raise DubitoError(f"burn_in is {burn_in} and thinning is {thinning}; give at least 0 and at least 1.")
        self.model, self.thinning = model, thinning
        self.samples: list[dict[str, Tensor]] = []
        self._counted = -burn_in

    def step(self, sampling: bool = True) -> None:
        """Steps that are not ``sampling``, such as those in which a cyclical schedule explores, do not count."""
        self._counted += sampling
        if sampling and self._counted > 0 and self._counted % self.thinning == 0:
            tensors = tensors_in(self.model).items()
            moving = {name: each for name, each in tensors if each.requires_grad or not isinstance(each, nn.Parameter)}
            self.samples.append({name: each.detach().clone() for name, each in moving.items()})

    @torch.no_grad()
    def models(self) -> list[nn.Module]:
        """A copy of the model for each sample."""
        if not self.samples:
            raise DubitoError("No sample has been kept yet; take more steps than burn_in + thinning.")
        models = [copied(self.model).eval() for _ in self.samples]
        for model, sample in zip(models, self.samples, strict=True):
            own = tensors_in(model)
            for name, value in sample.items():
                own[name].copy_(value)
        return models
