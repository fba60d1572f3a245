"""Volumes, from NIfTI files and TIFF stacks. Their axes stay in the order that nibabel and tifffile give."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dubito.core.errors import DubitoError, first_line, needs
from dubito.core.limits import check_size
from dubito.data.files import is_nifti
from dubito.data.images import ImageSource, PixelRange, in_range, is_stack, read_image

_PACKAGES = "nibabel tifffile imagecodecs"


@dataclass(frozen=True)
class Volume:
    """(*, channels) ``voxels`` on three axes, of a type that ``read_image`` gives. Slices lie along ``slice_axis``."""

    voxels: np.ndarray
    slice_axis: int = 0

    def __len__(self) -> int:
        return self.voxels.shape[self.slice_axis]

    def __getitem__(self, index: int) -> np.ndarray:
        """One (H, W, channels) slice."""
        return np.ascontiguousarray(self.voxels[(slice(None),) * self.slice_axis + (index,)])

    def picture(self, index: int) -> np.ndarray:
        """One slice in RGB: its own colours, or else its first channel in grey."""
        return read_image(self[index][..., : 3 if self.voxels.shape[3] == 3 else 1])


Pixels = np.ndarray | Volume


def size_of(pixels: Pixels) -> tuple[int, ...]:
    return pixels.voxels.shape[:3] if isinstance(pixels, Volume) else pixels.shape[:2]


def is_volume(path: str | Path) -> bool:
    return is_nifti(path) or is_stack(path)


def slice_axis_of(path: str | Path) -> int:
    return 2 if is_nifti(path) else 0


def read_pixels(source: ImageSource, pixel_range: PixelRange = None) -> Pixels:
    """An image as ``read_image`` gives it, or the volume in a file."""
    if isinstance(source, str | Path) and is_volume(source):
        return Volume(in_range(stored_voxels(source), pixel_range, source), slice_axis_of(source))
    return read_image(source, pixel_range)


def as_volume(voxels: np.ndarray, pixel_range: PixelRange = None) -> Volume:
    """From (D, H, W) or (D, H, W, channels) values."""
    return Volume(in_range(voxels.reshape(*_checked(voxels.shape, "The array"), -1), pixel_range, "The array"))


def volume_size(path: str | Path) -> tuple[int, ...]:
    """From the header alone."""
    with _opened(path) as (size, _):
        return size


def stored_voxels(path: str | Path) -> np.ndarray:
    """(*, channels) values as the file has them, with NIfTI's slope and intercept applied."""
    with _opened(path) as (size, read):
        return read().reshape(*size, -1)


def nifti_like(source: str | Path, values: np.ndarray) -> bytes:
    """A .nii.gz file that lies where ``source`` does in the scanner's space."""
    import nibabel

    original: Any = nibabel.load(source)
    image = nibabel.Nifti1Image(values, original.affine)
    image.set_qform(*original.get_qform(coded=True))
    image.set_sform(*original.get_sform(coded=True))
    image.header.set_xyzt_units(original.header.get_xyzt_units()[0])
    return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)


@contextmanager
def _opened(path: str | Path) -> Iterator[tuple[tuple[int, ...], Any]]:
    """The size, and a function that reads the values with their channels last."""
    with needs(_PACKAGES, f"The volume {path}"):
        import nibabel
        import tifffile
    try:
        if is_nifti(path):
            stored = nibabel.load(path).dataobj  # type: ignore[attr-defined]
            yield _checked((*stored.shape, 1)[: max(3, len(stored.shape))], path), lambda: np.asarray(stored)
            return
        with tifffile.TiffFile(path) as file:
            stack = max(file.series, key=lambda series: series.size)
            channels = [axis for axis, name in enumerate(stack.axes) if name in "CS"]
            order = [axis for axis in range(stack.ndim) if axis not in channels]
            if len(order) != 3:
                raise DubitoError(
                    f"{path} holds pages of shape {stack.shape} ({stack.axes}), which are no single stack. "
                    "Save one image, or one stack of equal slices."
                )
            size = _checked(tuple(stack.shape[axis] for axis in order), path)
            yield size, lambda: stack.asarray().transpose(order + channels)
    except DubitoError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, nibabel.filebasedimages.ImageFileError) as error:
        raise DubitoError(f"Cannot read the volume {path} ({first_line(error)}). Copy or export it again.") from error


def _checked(shape: tuple[int, ...], name: str | Path) -> tuple[int, ...]:
    if len(shape) < 3 or 0 in shape or sum(length > 1 for length in shape[3:]) > 1:
        raise DubitoError(f"{name} has shape {shape}. Give a volume of three axes, and any channels after them.")
    check_size(shape[:3], name)
    return shape[:3]
