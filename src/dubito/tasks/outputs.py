"""Finding the tensor of interest in a tensor, tuple, dict or output object."""

from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor

from dubito.core.errors import DubitoError

_USUAL_KEYS = ("logits", "out", "predicted_depth")
FIRST_THAT_FITS = "*"
"""The ``output_key`` that takes a tuple's first suitable tensor."""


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
    """The tensor under ``key``; without one, the tensor that ``fits``. Of several, position alone chooses none."""
    if batch_size == 1 and isinstance(output, Tensor) and output.ndim < 2:
        output = output.reshape(1, -1)  # a closing squeeze() took the batch axis too
    tensors = named_tensors(output)
    fitting = {
        name: tensor
        for name, tensor in tensors.items()
        if key in (None, FIRST_THAT_FITS, name)
        and tensor.shape[:1] == (batch_size,)
        and tensor.is_floating_point()
        and fits(tensor)
    }
    if usual := next((name for name in _USUAL_KEYS if name in fitting), None):
        return fitting[usual]
    if fitting and key == FIRST_THAT_FITS and isinstance(output, (tuple, list)):
        return next(iter(fitting.values()))
    if len(best := _finest({id(each): each for each in fitting.values()}.values())) == 1:
        return best[0]
    if isinstance(output, Tensor):
        found = _describe(output)
    else:
        parts = ", ".join(f"{name!r}: {_describe(tensor)}" for name, tensor in tensors.items())
        found = f"a {type(output).__name__} with {parts or 'no tensor'}"
    if fitting or (key not in (None, FIRST_THAT_FITS) and key not in tensors):
        raise DubitoError(f"The model returned {found}; say which to use with output_key= or --output-key.")
    raise DubitoError(f"The model returned {found} for a batch of {batch_size}, but {wanted}.")


def _finest(tensors: Collection[Tensor]) -> list[Tensor]:
    """Deep supervision gives the same channels at several sizes, of which the largest is the result."""
    if len({(each.ndim, each.shape[:2]) for each in tensors}) != 1:
        return list(tensors)
    most = max(each.numel() for each in tensors)
    return [each for each in tensors if each.numel() == most]


def refuse_query_masks(output: object) -> None:
    """Mask2Former and its relatives give a mask for each query, beside a table of the queries' classes."""
    if isinstance(output, Tensor):
        return
    tensors = named_tensors(output)
    queries = {each.shape[1] for each in tensors.values() if each.ndim == 4}
    tables = [each for each in tensors.values() if each.ndim == 3 and each.shape[1] in queries]
    sizes = {each.shape[2:] for each in tensors.values() if each.ndim == 4}
    if any(each.shape[1:] not in sizes for each in tables) or any("masks_queries" in str(name) for name in tensors):
        raise DubitoError(
            "The model gives a mask for each query, and queries are not classes; wrap a module that turns them into "
            "(B, C, H, W) class probabilities that sum to 1."
        )


def check_names(class_names: Sequence[str] | None, classes: int, least: int = 1) -> None:
    if class_names and max(len(class_names), least) != classes:
        raise DubitoError(f"There are {len(class_names)} class names for {classes} classes; give one for each.")


def _describe(tensor: Tensor) -> str:
    return f"shape {tuple(tensor.shape)}" + ("" if tensor.is_floating_point() else f" of {tensor.dtype}")
