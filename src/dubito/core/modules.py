"""Copying a user's model."""

import copy

from torch import Tensor, nn


def copied(model: nn.Module) -> nn.Module:
    """A deep copy, also of tensors that are computed from parameters (weight norm), which torch refuses."""
    values = (value for module in model.modules() for value in vars(module).values())
    return copy.deepcopy(
        model, {id(each): each.detach().clone() for each in values if isinstance(each, Tensor) and not each.is_leaf}
    )
