"""A state dict as plain tensors and JSON. Quantised layers and ``get_extra_state`` put other things into one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.torch_internals import quantised_tensor


def packed(state: Mapping[str, object]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Split ``state`` into its plain tensors, and JSON that describes every other entry."""
    tensors: dict[str, Tensor] = {}

    def pack(value: object, name: str) -> Any:
        if isinstance(value, Tensor) and value.is_quantized:
            return {"quantised": pack(_quantised_parts(value), name)}
        # A subclass with a dispatch of its own, such as torchao's, keeps its values elsewhere.
        if isinstance(value, Tensor) and value.layout == torch.strided and not hasattr(value, "__tensor_flatten__"):
            tensors[name] = value.as_subclass(Tensor)
            return {"tensor": name}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, (list, tuple)):
            parts = [pack(part, f"{name}.{index}") for index, part in enumerate(value)]
            return parts if isinstance(value, list) else {"tuple": parts}
        if isinstance(value, dict):
            return {"dict": pack(list(value.items()), name)}
        if value is None or isinstance(value, (int, float, str)):
            return value
        raise DubitoError(
            f"The model cannot be saved: its {name} is a {type(value).__name__} that is no plain tensor; "
            "save the model as it was before it was quantised or made sparse."
        )

    entries = {name: pack(value, name) for name, value in state.items()}
    return tensors, {name: entry for name, entry in entries.items() if entry != {"tensor": name}}


def unpacked(tensors: Mapping[str, Tensor], entries: Mapping[str, Any]) -> dict[str, Any]:
    left = dict(tensors)

    def unpack(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return list(map(unpack, entry)) if isinstance(entry, list) else entry
        ((kind, content),) = entry.items()
        if kind == "tensor":
            return left.pop(content)
        if kind == "dtype":
            return {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}[content]
        return {"tuple": tuple, "dict": dict, "quantised": quantised_tensor}[kind](unpack(content))  # type: ignore[operator]

    others = {name: unpack(entry) for name, entry in entries.items()}
    return left | others


def _quantised_parts(value: Tensor) -> list[object]:
    if value.qscheme() == torch.per_tensor_affine:
        return [value.int_repr(), value.q_scale(), value.q_zero_point()]
    scales, zeros = value.q_per_channel_scales(), value.q_per_channel_zero_points()
    return [value.int_repr(), scales, zeros, value.q_per_channel_axis()]
