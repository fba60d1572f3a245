"""Finding the tensor of interest in a tensor, tuple, dict or output object."""

from collections.abc import Callable, Mapping

from torch import Tensor

from dubito.core.errors import DubitoError

_USUAL_KEYS = ("logits", "out", "predicted_depth")


def named_tensors(output: object) -> dict[object, Tensor]:
    """The tensors at the top level of ``output``, by key, position or attribute."""
    if isinstance(output, Tensor):
        return {0: output}
    if isinstance(output, Mapping):
        parts = dict(output)
    elif isinstance(output, (tuple, list)):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        parts = dict(getattr(output, "__dict__", {}))
    return {key: value for key, value in parts.items() if isinstance(value, Tensor)}


def pick_tensor(
    output: object, key: str | int | None, batch_size: int, fits: Callable[[Tensor], bool], wanted: str
) -> Tensor:
    """The tensor under ``key``; without one, the tensor that ``fits``, by a usual name or first in a tuple."""
    if batch_size == 1 and isinstance(output, Tensor) and output.ndim < 2:
        output = output.reshape(1, -1)  # a closing squeeze() took the batch axis too
    tensors = named_tensors(output)
    fitting = {
        name: tensor
        for name, tensor in tensors.items()
        if key in (None, name) and tensor.shape[:1] == (batch_size,) and tensor.is_floating_point() and fits(tensor)
    }
    usual = next((name for name in _USUAL_KEYS if name in fitting), None)
    if usual or len(fitting) == 1 or (fitting and isinstance(output, (tuple, list))):
        return fitting[usual] if usual else next(iter(fitting.values()))
    if isinstance(output, Tensor):
        found = _describe(output)
    else:
        parts = ", ".join(f"{name!r}: {_describe(tensor)}" for name, tensor in tensors.items())
        found = f"a {type(output).__name__} with {parts or 'no tensor'}"
    if fitting or (key is not None and key not in tensors):
        raise DubitoError(f"The model returned {found}; say which to use with output_key=.")
    raise DubitoError(f"The model returned {found} for a batch of {batch_size}, but {wanted}.")


def _describe(tensor: Tensor) -> str:
    return f"shape {tuple(tensor.shape)}" + ("" if tensor.is_floating_point() else f" of {tensor.dtype}")
