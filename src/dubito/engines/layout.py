"""Running a model's operations channels-last, where convolutions are fastest, without converting the model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dubito.core.seeds import is_random, run_seeded

aten = torch.ops.aten
CONVOLUTIONS = (aten.conv2d.default, aten.conv2d.padding)


def call(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return run_seeded(op, tuple(args), kwargs) if is_random(op) else _REPLACEMENTS.get(op, op)(*args, **kwargs)


def call_plainly(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """In whatever layout the arguments have."""
    return _ANY_LAYOUT.get(op, op)(*args, **kwargs)


def _channels_last(maps: Tensor) -> Tensor:
    """Through a flat tensor, which also mends the odd stride of a batch of one that torch reads as NCHW."""
    pixels = maps.permute(0, 2, 3, 1)
    return pixels.contiguous().view(-1).view(pixels.shape).permute(0, 3, 1, 2)


def _convolving(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A convolution passes the layout of its input on to all that follows."""
    return lambda maps, *args, **kwargs: op(_channels_last(maps) if maps.ndim == 4 else maps, *args, **kwargs)


def _upsample(maps: Tensor, *args: Any) -> Tensor:
    return aten.upsample_bilinear2d.vec(_channels_last(maps) if maps.stride(1) == 1 else maps, *args)


def _batch_norm(maps: Tensor, *args: Any) -> Tensor:
    """cuDNN's asks for the layout of its input, which vmap cannot tell."""
    return aten.native_batch_norm(maps, *args[:-1])[0] if maps.is_cuda else aten.batch_norm.default(maps, *args)


def _sum(values: Tensor, dim: Sequence[int] | None, keepdim: bool = False, **kwargs: Any) -> Tensor:
    """Over a stack of channels-last maps, torch would transpose as it adds."""
    if values.ndim != 5 or values.stride(2) != 1 or dim != [0] or keepdim:
        return aten.sum.dim_IntList(values, dim, keepdim, **kwargs)
    return values.movedim(2, -1).sum(0, **kwargs).movedim(-1, 1)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if dim or tensors[0].ndim != 4 or tensors[0].stride(1) != 1:
        return torch.stack(list(tensors), dim)
    return torch.stack([tensor.movedim(1, -1) for tensor in tensors]).movedim(-1, 2)


# The model's author counted on the usual layout, in which these views exist.
_ANY_LAYOUT: dict[Callable[..., Any], Callable[..., Any]] = {
    aten.view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{op: _convolving(op) for op in (*CONVOLUTIONS, aten.conv_transpose2d.input)},
    aten.upsample_bilinear2d.vec: _upsample,
    aten.batch_norm.default: _batch_norm,
    aten.stack.default: _stack,
    aten.sum.dim_IntList: _sum,
    **_ANY_LAYOUT,
}
