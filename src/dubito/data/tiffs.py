"""What a TIFF file holds, by tifffile, which knows the stacks and the number types that Pillow does not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile

from dubito.core.errors import DubitoError


@dataclass(frozen=True)
class TiffContent:
    """``read`` gives values of ``size``, and then any channels.

    Attributes:
        is_volume: It has a third axis, or is a single slice with channels that are no colours.
        needs_tifffile: Pillow would refuse its numbers, or swap their bytes.
    """

    size: tuple[int, ...]
    is_volume: bool
    needs_tifffile: bool
    read: Callable[[], np.ndarray]


def is_tiff(path: str | Path) -> bool:
    return Path(path).suffix.lower() in (".tif", ".tiff")


@contextmanager
def opened_tiff(path: str | Path) -> Iterator[TiffContent]:
    with tifffile.TiffFile(path) as file:
        if not file.series:
            raise ValueError("it has no pages")
        first, *rest = (each for each in file.series if each is file.series[0] or not each.keyframe.is_reduced)
        channels = [axis for axis, name in enumerate(first.axes) if name in "CS"]
        spatial = [axis for axis in range(first.ndim) if axis not in channels]
        size, dtype = tuple(first.shape[axis] for axis in spatial), np.dtype(first.dtype)
        # Pages that were written one by one are a series each.
        are_slices = len(size) == 2 and all((each.shape, each.dtype) == (first.shape, dtype) for each in rest)
        if len(size) not in (2, 3) or (rest and not are_slices):
            shapes = ", ".join(f"{each.shape} ({each.axes})" for each in [first, *rest][:3])
            raise DubitoError(f"{path} holds {shapes}. Save each image or stack of three axes as its own file.")
        is_volume = len(size) == 3 or bool(rest) or "C" in first.axes
        is_swapped = file.byteorder == ">" and dtype.kind in "if"
        yield TiffContent(
            (1 + len(rest), *size) if is_volume and len(size) == 2 else size,
            is_volume,
            not channels and (is_swapped or dtype.name in ("float16", "float64", "int8", "int64", "uint32", "uint64")),
            lambda: np.stack([each.asarray().transpose(spatial + channels) for each in (first, *rest)]),
        )
