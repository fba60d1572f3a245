"""How much the observer's opinion counts beside the model's own."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.network import SmallNetwork

PROVOKED_WEIGHT = 0.5
"""Of a provoked error, beside one on an image as it was given."""
_WEIGHTS = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9)
_LEAST_GAIN, _LEAST_NATS, _ROWS_JUDGED = 0.01, 4.0, 60_000
_FULLY_UNFAMILIAR = 0.25  # past the novelty threshold

Loss = Callable[[Tensor, Tensor], Tensor]
"""For each row, from a predicted error on the scale that the loss takes, and the true error."""


class Weights(NamedTuple):
    """The observer's share in the predicted error of familiar images, and of unfamiliar ones."""

    familiar: float = 0.0
    unfamiliar: float = 0.0


def chosen_weights(
    doubt_at: Callable[[float], Tensor], errors: Tensor, is_provoked: Tensor, loss: Loss, independent: float
) -> Weights:
    """Both are 0 unless the observer clearly helps.

    Args:
        doubt_at: Each row's predicted error, given the observer's weight.
        independent: About how many of the rows are independent.
    """
    some = torch.arange(len(errors)) % (1 + len(errors) // _ROWS_JUDGED) == 0
    groups = [(some & ~is_provoked, 1.0), (some & is_provoked, PROVOKED_WEIGHT)]
    groups = [(rows, share) for rows, share in groups if rows.any()]
    doubts, shares = [doubt_at(weight) for weight in _WEIGHTS], np.array([share for _, share in groups])
    losses = np.array([[_rescaled_loss(each[rows], errors[rows], loss) for rows, _ in groups] for each in doubts])
    # Gains count relative to each group's own loss, since provoked errors are many and real ones may be few.
    gains = (losses[0] - losses) / np.maximum(losses[0], 0.02) @ shares / shares.sum()
    best = int(gains.argmax())
    if gains[best] < _LEAST_GAIN or (losses[0] - losses[best]).mean() * independent < _LEAST_NATS:
        return Weights()
    # On images unlike any that it learned from, the risk has only the mix itself to go by.
    rows = groups[-1][0]
    return Weights(_WEIGHTS[best], _WEIGHTS[int(np.argmin([loss(each[rows], errors[rows]).mean() for each in doubts]))])


def unbiased(network: SmallNetwork, doubts: Tensor, errors: Tensor, loss: Loss) -> SmallNetwork:
    """With the offset, its first output, that is best for these rows. Provoked errors would otherwise inflate it."""
    from scipy.optimize import minimize_scalar

    offset = minimize_scalar(lambda by: float(loss(doubts + by, errors).sum()) + by**2 / 2, bounds=(-3, 3)).x
    return replace(network, bias=network.bias + torch.tensor([float(offset), 0.0]))


def distrust(image_novelty: Tensor, like: Tensor) -> Tensor:
    """0 for a familiar image, up to 1 for a clearly unfamiliar one. It broadcasts with (B, *) ``like``."""
    return ((image_novelty - 1) / _FULLY_UNFAMILIAR).clamp(0, 1).view(-1, *[1] * (like.ndim - 1))


def chance_loss(log_odds: Tensor, wrong: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(log_odds, wrong, reduction="none")


def size_loss(log_size: Tensor, errors: Tensor) -> Tensor:
    """Half the Poisson deviance, which is least where the size is the mean error."""
    return log_size.clamp(max=20).exp() - errors * (1 + log_size) + errors.xlogy(errors)


@torch.inference_mode(False)
@torch.enable_grad()
def _rescaled_loss(doubts: Tensor, errors: Tensor, loss: Loss) -> float:
    """The mean loss under the best offset and slope, so that only the order and the spacing of ``doubts`` count."""
    doubts, errors, line = doubts.clone(), errors.clone(), torch.tensor([0.0, 1.0], requires_grad=True)
    optimizer = torch.optim.LBFGS([line], max_iter=25, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss(line[0] + line[1] * doubts, errors).mean() + (line[0] ** 2 + (line[1] - 1) ** 2) / 8 / len(doubts)
        value.backward()
        return value

    optimizer.step(closure)
    return closure().item()
