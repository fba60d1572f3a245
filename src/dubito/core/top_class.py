"""The most probable class, faster than `torch.max` finds it on a CPU."""

import torch
from torch import Tensor

from dubito.core.torch_internals import is_intercepted

_MIN_PLANE = 4096  # below this many values a class, the calls of the loop cost more than they save


def top_class(probs: Tensor) -> tuple[Tensor, Tensor]:
    """The same as `probs.max(dim=1)`: the first class wins a tie.

    Args:
        probs: (B, C, *) probabilities, or any scores. Contiguous is faster than channels-last.

    Returns:
        Confidence (B, *) and labels (B, *) int64. Where `probs` holds NaN, the confidence is NaN and
        the label is some valid class.
    """
    if (
        is_intercepted()  # a recording for export needs one operation in place of the loop
        or probs.device.type != "cpu"
        or probs.dtype not in (torch.float32, torch.float64)
        or probs.stride(1) == 1
        or probs.numel() < _MIN_PLANE * probs.shape[1]
    ):
        confidence, labels = probs.max(dim=1)
        return confidence, labels

    # torch vectorises a maximum only without its index, so count the classes before the first winner.
    confidence = probs.amax(dim=1)
    losers_in_a_row, loses = torch.zeros_like(confidence), torch.empty_like(confidence)
    for plane in reversed(probs.unbind(dim=1)[:-1]):
        torch.ne(plane, confidence, out=loses)
        torch.addcmul(loses, losers_in_a_row, loses, out=losers_in_a_row)
    return confidence, losers_in_a_row.long()
