"""Still images in any common format, as upright RGB arrays with their full range."""

import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import TiffFileError

from dubito.core.errors import DubitoError, first_line
from dubito.core.limits import MAX_PIXELS, check_size
from dubito.data.tiffs import is_tiff, opened_tiff

ImageSource = str | Path | Image.Image | np.ndarray
PixelRange = Sequence[float] | None
"""The stored values of black and of white, where they are not the ends of the type's range."""


def read_image(source: ImageSource, pixel_range: PixelRange = None) -> np.ndarray:
    """An upright (H, W, 3) RGB array: uint8, uint16 for 16-bit sources, or else float32 in 0..1.

    Grey is repeated and alpha is dropped. An array that is already in this form is not copied.
    """
    if isinstance(source, np.ndarray):
        return _as_rgb(source, pixel_range, "The array")
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "The image"
        with decoding(name):
            return _as_rgb(_upright_pixels(source), pixel_range, name)
    if not isinstance(source, str | Path):
        raise DubitoError(f"Got a {type(source).__name__} as an image. Pass a path, a PIL image or an array.")
    with open_image(source) as image:
        _check_tiff(image, source)
        if is_16_bit_colour(image):
            image.load()  # Pillow keeps only the high byte, but explains damage where OpenCV does not.
            bgr = cv2.imdecode(np.fromfile(source, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
            return in_range(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), pixel_range, source)  # type: ignore[arg-type]
        is_packed = isinstance(image, TiffImageFile) and image.tag_v2.get(ExifTags.Base.BitsPerSample) == (12,)
        return _as_rgb(_upright_pixels(image), pixel_range or ((0, 4095) if is_packed else None), source)


def in_range(pixels: np.ndarray, pixel_range: PixelRange, name: str | Path) -> np.ndarray:
    """Stored values in a type whose range is theirs. ``pixel_range`` clips, and is not for 8-bit images."""
    if pixels.dtype.kind == "b":
        return pixels * np.uint8(255)
    if pixels.dtype == np.uint8 or (pixels.dtype.kind == "u" and pixels.itemsize == 2 and not pixel_range):
        return np.require(pixels, f"u{pixels.itemsize}", ["C", "W"])
    if pixels.dtype.kind not in "uif":
        raise DubitoError(f"{name} holds values of type {pixels.dtype}. Convert it to plain integers or floats.")
    low, high = pixels.min(), pixels.max()
    if not np.isfinite([low, high]).all():
        raise DubitoError(f"{name} holds {pixels.dtype} values that are NaN or infinite. Replace them.")
    if pixel_range:
        scaled = np.subtract(pixels, pixel_range[0], dtype=np.float32, order="C")
        return np.divide(scaled, pixel_range[1] - pixel_range[0], out=scaled).clip(0, 1, out=scaled)
    if pixels.dtype.kind == "f" and low >= 0 and high <= 1:
        return np.require(pixels, np.float32, ["C", "W"])
    raise DubitoError(
        f"{name} holds {pixels.dtype} values from {low} to {high}. Say which are black and white, as in training, "
        "with --pixel-range LOW,HIGH (pixel_range= in Python), or convert it to uint8, uint16 or floats in 0..1."
    )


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
    with _opened(path) as image:
        pages = getattr(image, "n_frames", 1)
        has_previews = pages > 1 and (image.format == "MPO" or (is_tiff(path) and not is_stack(path)))
        if pages > 1 and not has_previews:
            raise DubitoError(f"{path} holds {pages} pages or frames, not one. Save each as its own file.")
        yield image


def read_header(path: Path) -> tuple[tuple[int, int], int]:
    """The upright (H, W) of an image file and its EXIF orientation, without decoding the pixels."""
    with open_image(path) as image:
        # The PNG class's own method would decode everything to look for a misplaced tag.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        sideways = orientation in (5, 6, 7, 8) and image.format != "TIFF"  # TIFF sizes come upright.
        return (image.size if sideways else (image.height, image.width)), orientation


def load_orientation(image: Image.Image) -> int:
    """Decode the image and give the EXIF orientation still to be applied: Pillow turns TIFFs itself."""
    image.load()
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """A view of stored (H, W, ...) pixels as an EXIF orientation says they are to be shown."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    if is_tiff(path):
        with decoding(path), suppress(TiffFileError), opened_tiff(path) as content:
            check_size(content.size, path)
            if content.needs_tifffile and not content.is_volume:
                values = content.read()[0]
                is_small = values.dtype.kind != "f" and np.abs(values).max() < 2**31
                yield Image.fromarray(values.astype(np.int32 if is_small else np.float32))
                return
    # Given a path, Pillow maps uncompressed TIFFs into memory, and then scrambles rotated ones.
    with decoding(path), Path(path).open("rb") as file, Image.open(file) as image:
        check_size(image.size[::-1], path)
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


def _check_tiff(image: Image.Image, name: str | Path) -> None:
    """Refuses two 16-bit layouts that Pillow and OpenCV misread without a word."""
    tags: Mapping[int, Any] = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    if 16 in tags.get(ExifTags.Base.BitsPerSample, ()) and (is_planar or is_inverted):
        layout = "a plane for each colour" if is_planar else "0 as white"
        raise DubitoError(f"{name} is a 16-bit TIFF with {layout}. Save it as PNG.")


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
    if image.mode == "I" and pixels.min() >= 0 and pixels.max() <= 65535:  # 16 bits held in 32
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
    pixels = in_range(pixels[..., : 3 if pixels.shape[2] >= 3 else 1], pixel_range, name)
    return pixels if pixels.shape[2] == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
