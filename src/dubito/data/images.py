"""Still images in any common format, as upright RGB arrays with their full range."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import TiffFileError

from dubito.core.errors import DubitoError, first_line
from dubito.core.limits import MAX_PIXELS, check_size
from dubito.core.opencv import cv2
from dubito.data.ranges import PixelRange, in_range
from dubito.data.tiffs import NO_DATA_TAG, TiffContent, check_no_data_value, is_tiff, opened_tiff

ImageSource = str | Path | Image.Image | np.ndarray

_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def read_image(source: ImageSource, pixel_range: PixelRange = None) -> np.ndarray:
    """An upright (H, W, 3) RGB array: uint8, uint16 for 16-bit sources, or else float32 in 0..1.

    Grey is repeated and alpha is dropped. An array that is already in this form is not copied. Values that fill a
    sliver of their type's range need a ``pixel_range``, and pixels that are marked as missing are refused.
    """
    if isinstance(source, np.ndarray):
        return _as_rgb(source, pixel_range, "The array")
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "The image"
        with decoding(name):
            if isinstance(source, TiffImageFile) and NO_DATA_TAG in source.tag_v2:
                check_no_data_value(np.asarray(source), source.tag_v2[NO_DATA_TAG], len(source.getbands()), name)
            return _as_rgb(_upright_pixels(source), pixel_range, name)
    if not isinstance(source, str | Path):
        raise DubitoError(f"Got a {type(source).__name__} as an image. Pass a path, a PIL image or an array.")
    with _flat_tiff(source) as tiff:
        if tiff and tiff.is_negative:
            raise DubitoError(f"{source} is a {tiff.page.bitspersample}-bit TIFF with 0 as white. Save it as PNG.")
        pixel_range = pixel_range or (tiff.own_range if tiff else None)
        if tiff and tiff.needs_tifffile:
            pixels = turn_upright(tiff.read_flat(), tiff.orientation)
            tiff.check_no_gaps(lambda: pixels)
            return _as_rgb(np.atleast_3d(pixels)[..., :3], pixel_range, source)
        with _by_pillow(source, tiff) as image:
            is_deep = is_16_bit_colour(image)
            pixels = _deep_colours(image, source) if is_deep else _upright_pixels(image)
            if tiff:  # its own reader may lack the codec
                tiff.check_no_gaps(lambda: pixels if is_deep else np.asarray(image))
            return _as_rgb(pixels, pixel_range, source)


def is_stack(path: str | Path) -> bool:
    """Whether a file is a TIFF that holds a volume."""
    if not is_tiff(path):
        return False
    with decoding(path), suppress(TiffFileError), opened_tiff(path) as content:
        return content.is_volume
    return False  # another format under that name, or none


def to_uint8(image: np.ndarray) -> np.ndarray:
    """A result of `read_image` for display, scaled by its type's range and never by its content."""
    if image.dtype == np.uint8:
        return image
    return np.rint(to_float(image) * 255).astype(np.uint8)


def to_float(image: np.ndarray) -> np.ndarray:
    """A result of `read_image` as float32 in 0..1."""
    return image / np.float32(np.iinfo(image.dtype).max) if image.dtype.kind == "u" else image


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    """A single image with only its header read. A failure to decode it inside the block names the file."""
    with _flat_tiff(path) as tiff:
        if tiff and tiff.needs_tifffile:
            yield _as_pillow(turn_upright(tiff.read_flat(), tiff.orientation), path)
        else:
            with _by_pillow(path, tiff) as image:
                yield image


def read_header(path: Path) -> tuple[tuple[int, int], int]:
    """The upright (H, W) of an image file and its EXIF orientation, without decoding the pixels."""
    with _flat_tiff(path) as tiff:
        if tiff and tiff.needs_tifffile:
            height, width = tiff.size
            return ((width, height) if tiff.orientation in _SIDEWAYS else (height, width)), tiff.orientation
        with _by_pillow(path, tiff) as image:
            # The PNG class's own method would decode everything to look for a misplaced tag.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
            sideways = orientation in _SIDEWAYS and image.format != "TIFF"  # TIFF sizes come upright.
            return (image.size if sideways else (image.height, image.width)), orientation


def load_orientation(image: Image.Image) -> int:
    """Decode the image and give the EXIF orientation still to be applied: Pillow turns TIFFs itself."""
    image.load()
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """A view of stored (H, W, ...) pixels as an EXIF orientation says they are to be shown."""
    if orientation in _SIDEWAYS:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


@contextmanager
def _flat_tiff(path: str | Path) -> Iterator[TiffContent | None]:
    """None for a stack, and for a file of another format under any name. Any failure inside names the file."""
    with decoding(path), ExitStack() as stack:
        content = None
        with suppress(TiffFileError):
            content = stack.enter_context(opened_tiff(path)) if is_tiff(path) else None
        if content:
            check_size(content.size, path)
        yield content if content and not content.is_volume else None


@contextmanager
def _by_pillow(path: str | Path, tiff: TiffContent | None) -> Iterator[Image.Image]:
    # Given a path, Pillow maps uncompressed TIFFs into memory, and then scrambles rotated ones.
    with Path(path).open("rb") as file, Image.open(file) as image:
        check_size(image.size[::-1], path)
        has_previews = tiff or image.format == "MPO"
        if not has_previews and (pages := getattr(image, "n_frames", 1)) > 1:
            raise DubitoError(f"{path} holds {pages} pages or frames, not one. Save each as its own file.")
        yield image


@contextmanager
def decoding(name: str | Path) -> Iterator[None]:
    """Turns any library's failure to read a file into one line that names it."""
    try:
        yield
    except DubitoError:
        raise
    except Image.DecompressionBombError as error:
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or 0))
        raise DubitoError(f"{name} has more than {limit:,} pixels. Cut it into parts.") from error
    except UnidentifiedImageError as error:
        raise DubitoError(f"{name} is not an image in a known format. Save it as PNG or JPEG.") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise DubitoError(f"Cannot open {name} ({error.strerror}). Check the path.") from error
    except (
        OSError,
        SyntaxError,
        ValueError,
        TypeError,
        EOFError,
        RuntimeError,
        zlib.error,
        struct.error,
        cv2.error,
    ) as error:
        if "imagecodecs" in str(error):
            raise DubitoError(
                f"{name} is compressed in a way that needs a package; run: pip install imagecodecs"
            ) from error
        raise DubitoError(f"{name} is damaged ({first_line(error)}). Copy or export it again.") from error


def _as_pillow(values: np.ndarray, name: str | Path) -> Image.Image:
    if values.ndim == 3 and values.dtype != np.uint8:
        raise DubitoError(f"{name} has {values.shape[2]} bands of {values.dtype}. Save the map as one band.")
    if values.ndim == 3:
        return Image.fromarray(values[..., :3] if values.shape[2] > 2 else values[..., 0])
    is_small = values.dtype.kind != "f" and np.abs(values).max() < 2**31
    return Image.fromarray(values.astype(np.int32 if is_small else np.float32))


def _deep_colours(image: Image.Image, path: str | Path) -> np.ndarray:
    image.load()  # Pillow keeps only the high byte, but explains damage where OpenCV does not.
    bgr = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)  # type: ignore[arg-type]


def is_16_bit_colour(image: Image.Image) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2[ExifTags.Base.BitsPerSample]
    return isinstance(image, PngImageFile) and ";16" in str(image.tile[0].args)


def _upright_pixels(image: Image.Image) -> np.ndarray:
    orientation = load_orientation(image)
    if not image.mode.startswith(("I", "F")) and image.mode != "RGB":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.asarray(image)
    if image.mode == "I":  # it holds 16 bits in 32
        if isinstance(image, TiffImageFile) and image.tag_v2.get(ExifTags.Base.BitsPerSample) == (16,):
            pixels = pixels.astype(np.int16)
        elif pixels.min() >= 0 and pixels.max() <= 65535:
            pixels = pixels.astype(np.uint16)
    return turn_upright(pixels, orientation)


def _as_rgb(pixels: np.ndarray, pixel_range: PixelRange, name: str | Path) -> np.ndarray:
    if pixels.ndim not in (2, 3) or pixels.size == 0 or np.atleast_3d(pixels).shape[2] > 4:
        raise DubitoError(
            f"{name} has shape {pixels.shape}, not HxW or HxWxC with 1 to 4 channels. "
            "Pass one image, with its channels last."
        )
    check_size(pixels.shape[:2], name)
    pixels = np.atleast_3d(pixels)
    return in_colour(in_range(pixels[..., : 3 if pixels.shape[2] >= 3 else 1], pixel_range, name))


def in_colour(pixels: np.ndarray) -> np.ndarray:
    """(H, W, channels) values with grey repeated, and any other channels as they are."""
    pixels = np.ascontiguousarray(pixels)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.shape[2] == 1 else pixels
