"""Exact sums, on devices that may have no float64."""

from torch import Tensor


def near_float64(values: Tensor) -> Tensor:
    """``values`` where float64 arithmetic can be done: on their CUDA device, or else on the CPU. Apple's has none."""
    return values if values.is_cuda else values.cpu()
