"""Volumes, from NIfTI files and TIFF stacks. Their axes stay in the order that nibabel and tifffile give."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dubito.core.errors import DubitoError, needs
from dubito.core.limits import check_size
from dubito.data.files import is_nifti
from dubito.data.images import ImageSource, decoding, in_colour, is_stack, read_image
from dubito.data.ranges import PixelRange, in_range
from dubito.data.tiffs import opened_tiff


@dataclass(frozen=True)
class Volume:
    """(*, channels) ``voxels`` on three axes, of a type that ``read_image`` gives. Slices lie along ``slice_axis``."""

    voxels: np.ndarray
    slice_axis: int = 0

    def __len__(self) -> int:
        return self.voxels.shape[self.slice_axis]

    def __getitem__(self, index: int) -> np.ndarray:
        """One (H, W, channels) slice. Grey is repeated, as in any image."""
        return in_colour(self.voxels[(slice(None),) * self.slice_axis + (index,)])

    def picture(self, index: int) -> np.ndarray:
        """One slice in RGB: its own colours, or else its first channel in grey."""
        values = self[index]
        return values if values.shape[2] == 3 else in_colour(values[..., :1])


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
        voxels = stored_voxels(source)
        if not is_nifti(source):
            with decoding(source), opened_tiff(source) as content:
                content.check_no_gaps(lambda: voxels)
                pixel_range = pixel_range or content.own_range
        return Volume(in_range(voxels, pixel_range, source), slice_axis_of(source))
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


def laid_like(values: np.ndarray, path: str | Path, image: str | Path) -> np.ndarray:
    """The ``values`` of the NIfTI file ``path``, on the axes of another, where both say how they lie in space."""
    import nibabel

    ours, theirs = _nifti(path), _nifti(image)
    if any(
        not (each.header["sform_code"] or each.header["qform_code"]) or (each.affine == np.eye(4)).all()
        for each in (ours, theirs)
    ):
        return values
    turn = nibabel.orientations.ornt_transform(*(nibabel.io_orientation(each.affine) for each in (ours, theirs)))
    affine = ours.affine @ nibabel.orientations.inv_ornt_aff(turn, values.shape)
    corners = np.vstack([np.diag(theirs.shape[:3]), np.zeros(3)]) if len(theirs.shape) > 2 else np.zeros((1, 3))
    moved = nibabel.affines.apply_affine(np.linalg.pinv(theirs.affine) @ affine, corners)
    if np.abs(moved - corners).max() > 0.5:
        raise DubitoError(
            f"{path} lies elsewhere in space than {image}. Resample it onto that grid, or copy its affine."
        )
    return nibabel.apply_orientation(values, turn)


def nifti_like(source: str | Path, values: np.ndarray) -> bytes:
    """A .nii.gz file that lies where ``source`` does in the scanner's space."""
    import nibabel

    original = _nifti(source)
    steps = np.divide((*original.shape, 1)[:3], values.shape[:3])  # below 1 where a model enlarges its input
    to_original = nibabel.affines.from_matvec(np.diag(steps), (steps - 1) / 2)
    image = nibabel.Nifti1Image(values, original.affine @ to_original)
    for get, put in ((original.get_qform, image.set_qform), (original.get_sform, image.set_sform)):
        affine, code = get(coded=True)
        put(None if affine is None else affine @ to_original, code)
    image.header.set_xyzt_units(original.header.get_xyzt_units()[0])
    return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)


@contextmanager
def _opened(path: str | Path) -> Iterator[tuple[tuple[int, ...], Any]]:
    """The size, and a function that reads the values with their channels last."""
    if is_nifti(path):
        stored = _nifti(path).dataobj
        with decoding(path):
            yield _checked((*stored.shape, 1)[: max(3, len(stored.shape))], path), lambda: np.asarray(stored)
    else:
        with decoding(path), opened_tiff(path) as content:
            yield _checked(content.size, path), content.read


def _nifti(path: str | Path) -> Any:
    with needs("nibabel", f"The volume {path}"):
        import nibabel
    try:
        with decoding(path):
            return nibabel.load(path)
    except (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError) as error:
        raise DubitoError(f"{path} is not a NIfTI file, or its header is damaged. Copy or export it again.") from error


def _checked(shape: tuple[int, ...], name: str | Path) -> tuple[int, ...]:
    if len(shape) < 3 or 0 in shape or sum(length > 1 for length in shape[3:]) > 1:
        raise DubitoError(f"{name} has shape {shape}. Give a volume of three axes, and any channels after them.")
    check_size(shape[:3], name)
    return shape[:3]
