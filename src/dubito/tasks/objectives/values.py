"""Training for depth and other real values."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from dubito.core.labels import known
from dubito.tasks.objectives.base import Objective, Options

if TYPE_CHECKING:
    from dubito.data.layouts import Split


class ValueObjective(Objective):
    target = "values"
    recipe: ClassVar = {"zoom": (1.0, 1.3)}
    architectures = ("light_fpn", "segnet", "segnet_basic", "unet")
    metrics = ("rmse",)
    loss_kind = "laplace"

    def defaults(self, preset: Mapping[str, Any], changes: Mapping[str, Any]) -> Mapping[str, Any]:
        if changes.get("depth"):
            return preset or self.recipe
        # Nothing says what a mirror, a zoom or another light does to other values, so none is used unasked.
        return {"augment": any(changes.get(name) for name in ("zoom", "flip", "crop")), "flip": False, **preset}

    def loss(self, selected: Tensor, targets: Tensor, class_weights: Tensor | None, is_joint: bool) -> Tensor:
        if is_joint:  # the learned task weight stands for the noise
            return (selected - targets.nan_to_num()).abs() * known(targets)
        return self.task.nll(selected, targets)

    def error(self, metrics: Mapping[str, Any]) -> float:
        return metrics["rmse"]

    def model_for(
        self, split: "Split", classes: int, size: tuple[int, int], aleatoric: bool | None
    ) -> tuple[Options, Options]:
        if aleatoric is False:
            return {"num_classes": 1}, {"noise": "laplace"}
        return {"num_classes": 2}, {"noise": "laplace", "outputs": "mean_log_var"}

    @torch.no_grad()
    def initialise(self, model: nn.Module, split: "Split") -> None:
        """Start at the mean and variance of the targets, so that training need not first find their unit."""
        indices = range(0, len(split), math.ceil(len(split) / 16))
        values = np.concatenate([np.ravel(split[index].target) for index in indices])
        bias = model.get_parameter("classifier.bias")
        if np.isfinite(values).any():
            bias.copy_(torch.tensor([np.nanmean(values), np.log(np.nanvar(values) + 1e-6)][: len(bias)]))
