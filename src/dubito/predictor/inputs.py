"""From a file or an array to the model's tensors. A 3-D model takes a volume whole, and any other slice by slice."""

from collections.abc import Iterator
from typing import TypeGuard

import numpy as np
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.modules import takes_volumes
from dubito.core.prediction import Prediction
from dubito.data.files import is_nifti
from dubito.data.images import ImageSource
from dubito.data.volumes import Pixels, Volume, as_volume, read_pixels, size_of
from dubito.predictor.pipeline import Pipeline
from dubito.predictor.request import Request
from dubito.predictor.tiling import Tile, slices_along, stitched


def read_for(predictor: Pipeline, source: ImageSource) -> Pixels:
    """For a 3-D model, an array is a volume: (D, H, W) or (D, H, W, channels)."""
    if isinstance(source, np.ndarray) and takes_volumes(predictor.model):
        return as_volume(source, predictor.preprocess.pixel_range)
    pixels = read_pixels(source, predictor.preprocess.pixel_range)
    if isinstance(pixels, Volume):
        found, taken = pixels.voxels.shape[3], len(predictor.preprocess.mean)
        if found != taken and (found, taken) != (1, 3) and ((found, taken) != (3, 1) or is_nifti(str(source))):
            raise DubitoError(
                f"{source} has {found} channels, and the model takes {taken}; split them, or save them as slices if "
                "they are such."
            )
    elif takes_volumes(predictor.model):
        raise DubitoError(f"{source} is a flat image, and the model takes volumes; give a NIfTI file or a TIFF stack.")
    return pixels


def tensors_for(predictor: Pipeline, pixels: Pixels) -> Iterator[Tensor]:
    if _is_sliced(pixels, predictor):
        yield from (predictor.prepare(pixels[index]) for index in range(len(pixels)))
    else:
        yield predictor.prepare(pixels.voxels if isinstance(pixels, Volume) else pixels)


def run_on(predictor: Pipeline, pixels: Pixels, request: Request) -> Prediction:
    """At the working size, or from slices at the volume's own."""
    if not _is_sliced(pixels, predictor):
        return predictor.run(next(tensors_for(predictor, pixels)), request)
    axis, size = pixels.slice_axis, size_of(pixels)

    def predict(tile: Tile, request: Request) -> Prediction:
        image = pixels[tile.region[axis].start]
        part = predictor.run(predictor.prepare(image), request)
        return part.resized(image.shape[:2]).map(lambda maps: maps.unsqueeze(axis - 3)) if part.map_size else part

    return stitched(size, slices_along(size, axis), predict, request)


def _is_sliced(pixels: Pixels, predictor: Pipeline) -> TypeGuard[Volume]:
    return isinstance(pixels, Volume) and not takes_volumes(predictor.model)
