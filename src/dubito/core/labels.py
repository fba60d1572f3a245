"""How a missing target is written, everywhere past the readers: IGNORE for classes, NaN for values."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

IGNORE = -1
OVERLAP = -2
"""In a map of instance ids, a pixel that belongs to several."""


def known(targets: "Tensor") -> "Tensor":
    return targets.isfinite() if targets.is_floating_point() else targets != IGNORE
