"""Exact sums, on devices that may have no float64."""

import torch
from torch import Tensor


def near_float64(values: Tensor) -> Tensor:
    """``values`` where float64 arithmetic can be done: on their CUDA device, or else on the CPU. Apple's has none."""
    return values if values.is_cuda else values.cpu()


def moved(tensor: Tensor, device: torch.device | None) -> Tensor:
    """To ``device``, in float32 where that has no float64."""
    return (tensor.float() if tensor.dtype == torch.float64 and not has_float64(device) else tensor).to(device)


def has_float64(device: torch.device | None) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64).to(device)
    except (TypeError, RuntimeError):
        return False
    return True
