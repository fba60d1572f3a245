"""Reading and copying a user's model."""

import copy

from torch import Tensor, nn


def input_channels(model: nn.Module) -> int:
    """Those of its first convolution, or 3 if it has none."""
    return next((module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)), 3)


def copied(model: nn.Module) -> nn.Module:
    """A deep copy, also of tensors that are computed from parameters (weight norm), which torch refuses."""
    values = (value for module in model.modules() for value in vars(module).values())
    return copy.deepcopy(
        model, {id(each): each.detach().clone() for each in values if isinstance(each, Tensor) and not each.is_leaf}
    )
