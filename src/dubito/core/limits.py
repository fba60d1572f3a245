"""The largest input that is taken. Each limit is checked before the work that it guards."""

import math
from collections.abc import Sequence

from dubito.core.errors import DubitoError

MAX_SAMPLES = 10_000
MAX_CLASSES = 2**16
MAX_PIXELS, MAX_VOXELS = 2**28, 2**29
MAX_PROBABILITIES = 2**32  # of one image: 17 GB


def check_size(size: Sequence[int], name: object) -> None:
    """Of one image or volume."""
    limit, unit = (MAX_VOXELS, "voxels") if len(size) > 2 else (MAX_PIXELS, "pixels")
    if math.prod(size) > limit:
        raise DubitoError(f"{name} is {'x'.join(map(str, size))}, more than {limit:,} {unit}. Cut it into parts.")


def check_classes(classes: int, size: Sequence[int]) -> None:
    """Of a model's output, with the ``size`` of its maps."""
    if classes > MAX_CLASSES:
        raise DubitoError(f"The model gives {classes:,} classes, more than {MAX_CLASSES:,}; check its output and task.")
    if classes * math.prod(size) > MAX_PROBABILITIES:
        raise DubitoError(
            f"{classes:,} classes at {'x'.join(map(str, size))} are more than {MAX_PROBABILITIES:,} probabilities; "
            "give a smaller size, or cut the image into parts."
        )
