"""What a TIFF file holds, by tifffile, which knows the stacks, bands and number types that Pillow does not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from dubito.core.errors import DubitoError
from dubito.data.ranges import PixelRange, check_no_gaps

NO_DATA_TAG = 42113  # GDAL's
_BEYOND_PILLOW = ("float16", "float64", "int8", "int64", "uint32", "uint64")


@dataclass(frozen=True)
class TiffContent:
    """``read`` gives values of ``size``, and then any channels.

    Attributes:
        is_volume: It has a third axis, or is a single slice with channels that are no colours.
        page: The first, whose tags hold for all.
        masks: GDAL's pages that are 0 where there is no data.
    """

    path: str | Path
    size: tuple[int, ...]
    is_volume: bool
    page: tifffile.TiffPage
    masks: list[tifffile.TiffPageSeries]
    read: Callable[[], np.ndarray]

    @property
    def needs_tifffile(self) -> bool:
        """Whether Pillow would refuse its numbers, swap their bytes or drop some of its bands."""
        page, dtype = self.page, np.dtype(self.page.dtype)
        is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG and page.samplesperpixel <= 4
        if page.samplesperpixel == 1:
            is_swapped = page.parent.byteorder == ">" and dtype.kind in "if"
            return is_swapped or dtype.name in _BEYOND_PILLOW or page.bitspersample in (10, 14)
        if page.photometric == PHOTOMETRIC.RGB:
            if dtype == np.uint8:
                return not is_interleaved and EXTRASAMPLE.UNSPECIFIED in page.extrasamples
            # OpenCV reads the plain 16-bit ones, but drops the alpha that may mark what is missing.
            may_hide_gaps = self._has_alpha and page.is_geotiff
            return not is_interleaved or dtype != np.uint16 or bool(self.own_range) or may_hide_gaps
        is_grey_and_alpha = page.samplesperpixel == 2 and self._has_alpha and dtype == np.uint8 and is_interleaved
        return page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE) and not is_grey_and_alpha

    @property
    def is_negative(self) -> bool:
        """Whether 0 is white, and its reader would not turn that round."""
        return self.page.photometric == PHOTOMETRIC.MINISWHITE and (self.page.bitspersample > 8 or self.needs_tifffile)

    @property
    def own_range(self) -> PixelRange:
        """Where its values are packed into fewer bits than their type has."""
        bits = self.page.bitspersample
        return (0, 2**bits - 1) if self.page.dtype == np.uint16 and 8 < bits < 16 else None

    @property
    def orientation(self) -> int:
        return int(self.page.tags.valueof("Orientation", 1))

    def read_flat(self) -> np.ndarray:
        """(H, W) or (H, W, bands) stored values, of which the first one or three are grey or RGB."""
        bands = self.page.samplesperpixel - self._has_alpha
        if self.page.photometric != PHOTOMETRIC.RGB and bands not in (1, 3):
            raise DubitoError(
                f"{self.path} has {bands} bands, and images are read as one band of grey or three of RGB. Save those "
                "that the model takes as a file of their own, or call the predictor on a tensor of all the bands."
            )
        return self.read()[0]

    def check_no_gaps(self, stored: Callable[[], np.ndarray]) -> None:
        """Refuses pixels that are declared to hold no data. ``stored`` gives the values, with any bands last."""
        if (declared := self.page.tags.valueof(NO_DATA_TAG)) is not None:
            check_no_data_value(stored(), declared, self.page.samplesperpixel - self._has_alpha, self.path)
        if self._has_alpha and self.page.is_geotiff:
            check_no_gaps(stored()[..., -1] == 0, "transparent in a GeoTIFF", self.path)
        for mask in self.masks:
            check_no_gaps(mask.asarray() == 0, "by its no-data mask", self.path)

    @property
    def _has_alpha(self) -> bool:
        return any(each != EXTRASAMPLE.UNSPECIFIED for each in self.page.extrasamples[-1:])


def check_no_data_value(values: np.ndarray, declared: str, bands: int, name: str | Path) -> None:
    """``declared`` is the text of the tag. NaN, which is refused wherever it stands, equals nothing here."""
    value = float(str(declared).replace(",", ".").strip("\0 ") or "nan")
    # The text of a float is rounded.
    missing = np.isclose(values, value, rtol=2e-6, atol=0) if values.dtype.kind == "f" else values == value
    if bands > 1 and values.dtype == np.uint8:  # a pure colour has 0 or 255 in some of its bands
        missing = missing[..., :bands].all(-1)
    check_no_gaps(missing, f"its no-data value {value:g}", name)


def is_tiff(path: str | Path) -> bool:
    return Path(path).suffix.lower() in (".tif", ".tiff")


@contextmanager
def opened_tiff(path: str | Path) -> Iterator[TiffContent]:
    with tifffile.TiffFile(path) as file:
        if not file.series:
            raise ValueError("it has no pages")
        first, *others = (each for each in file.series if each is file.series[0] or not each.keyframe.is_reduced)
        masks, rest = ([each for each in others if each.keyframe.is_mask == wanted] for wanted in (True, False))
        channels = [axis for axis, name in enumerate(first.axes) if name in "CS"]
        spatial = [axis for axis in range(first.ndim) if axis not in channels]
        size = tuple(first.shape[axis] for axis in spatial)
        # Pages that were written one by one are a series each.
        are_slices = len(size) == 2 and all((each.shape, each.dtype) == (first.shape, first.dtype) for each in rest)
        if len(size) not in (2, 3) or (rest and not are_slices):
            shapes = ", ".join(f"{each.shape} ({each.axes})" for each in [first, *rest][:3])
            raise DubitoError(f"{path} holds {shapes}. Save each image or stack of three axes as its own file.")
        is_volume = len(size) == 3 or bool(rest) or "C" in first.axes
        yield TiffContent(
            path,
            (1 + len(rest), *size) if is_volume and len(size) == 2 else size,
            is_volume,
            first.keyframe,
            masks,
            lambda: np.stack([each.asarray().transpose(spatial + channels) for each in (first, *rest)]),
        )
