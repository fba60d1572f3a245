"""Checks of input that would otherwise give a wrong number without an error."""

import math

from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE

ROUNDING = 0.01  # how far half precision, or a difference of entropies, may stray outside its range


def check_shape(name: str, values: Tensor, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise DubitoError(f"found {name} of shape {tuple(values.shape)}; expected {tuple(shape)}")


def check_ids(name: str, ids: Tensor, num_classes: int, *, lowest: int = IGNORE) -> None:
    if ids.is_floating_point():
        raise DubitoError(f"found {name} of type {ids.dtype}; expected integer class ids")
    for extreme in map(int, ids.aminmax() if ids.numel() else ()):
        if not lowest <= extreme < num_classes:
            unlabelled = f", or {IGNORE} where unlabelled" if lowest == IGNORE else ""
            raise DubitoError(f"found id {extreme} in {name}; expected 0 to {num_classes - 1}{unlabelled}")


def check_range(name: str, values: Tensor, rows: Tensor, low: float = 0, high: float = math.inf) -> None:
    """Check that `values` has the shape of `rows`, and is finite and in range wherever `rows` is not IGNORE."""
    check_shape(name, values, rows.shape)
    # Selecting pixels is slow, so it is done only if some value is out of range.
    if _stray(values, low, high) is not None and (stray := _stray(values[rows != IGNORE], low, high)) is not None:
        raise DubitoError(f"found {stray:g} in {name}; expected finite values from {low:g} to {high:g}")


def _stray(values: Tensor, low: float, high: float) -> float | None:
    for extreme in map(float, values.detach().aminmax() if values.numel() else ()):
        if not (math.isfinite(extreme) and low - ROUNDING <= extreme <= high + ROUNDING):
            return extreme
    return None
