"""Whether two ways of computing a result differ by no more than rounding."""

import torch
from torch import Tensor

# As a share of the size of the values. On CUDA, float32 convolutions round to TF32's 10 bits, which came
# to 6e-3 at most in the benchmark's models.
_FLOAT32, _TF32 = 1e-4, 8e-3
_ROUNDINGS = 8  # for narrower types, in units of their last place


def agrees(found: Tensor, expected: Tensor, bfloat16: bool = False) -> bool:
    """Of (B, K, *) results. Infinities and NaN must stand in the same places."""
    if found.shape != expected.shape:
        return False
    if not expected.numel():
        return True
    # Each channel has its own scale, or a single huge one would excuse any error in the others.
    sizes = expected.float().nan_to_num(0, 0, 0).abs().transpose(0, 1).flatten(1).amax(1)
    limits = _tolerance(expected, bfloat16) * sizes.maximum(sizes.cpu().quantile(0.5).to(sizes))
    is_close = (found.float() - expected.float()).abs() <= limits.view(-1, *[1] * (expected.ndim - 2))
    return bool((is_close | (found == expected) | (found.isnan() & expected.isnan())).all())


def _tolerance(values: Tensor, bfloat16: bool) -> float:
    if bfloat16 or values.itemsize < 4:
        return _ROUNDINGS * torch.finfo(torch.bfloat16 if bfloat16 else values.dtype).eps
    return _TF32 if values.is_cuda and values.dtype == torch.float32 else _FLOAT32
