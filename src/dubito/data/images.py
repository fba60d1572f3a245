"""Still images in any common format, as upright RGB arrays with their full range."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from dubito.core.errors import DubitoError, first_line

ImageSource = str | Path | Image.Image | np.ndarray


def read_image(source: ImageSource) -> np.ndarray:
    """An upright (H, W, 3) RGB array: uint8, uint16 for 16-bit sources, float32 in 0..1 for float ones.

    Grey is repeated and alpha is dropped. An array that is already in this form is not copied.
    """
    if isinstance(source, np.ndarray):
        return _as_rgb(source, "The array")
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "The image"
        with _decoding(name):
            return _as_rgb(_upright_pixels(source), name)
    if not isinstance(source, str | Path):
        raise DubitoError(f"Got a {type(source).__name__} as an image. Pass a path, a PIL image or an array.")
    with open_image(source) as image:
        if _is_16_bit_colour(image):
            image.load()  # Pillow keeps only the high byte, but explains damage where OpenCV does not.
            bgr = cv2.imdecode(np.fromfile(source, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
            return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)  # type: ignore[arg-type]
        return _as_rgb(_upright_pixels(image), source)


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
    # Given a path, Pillow maps uncompressed TIFFs into memory, and then scrambles rotated ones.
    with _decoding(path), Path(path).open("rb") as file, Image.open(file) as image:
        pages = getattr(image, "n_frames", 1)
        if pages > 1 and image.format != "MPO":  # MPO is a camera's JPEG with a preview attached.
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
def _decoding(name: str | Path) -> Iterator[None]:
    try:
        yield
    except DubitoError:
        raise
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise DubitoError(f"{name} has more than {limit:,} pixels. Cut it into tiles.") from error
    except UnidentifiedImageError as error:
        raise DubitoError(f"{name} is not an image in a known format. Save it as PNG or JPEG.") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise DubitoError(f"Cannot open {name} ({error.strerror}). Check the path.") from error
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, cv2.error) as error:
        raise DubitoError(f"{name} is damaged ({first_line(error)}). Copy or export it again.") from error


def _is_16_bit_colour(image: Image.Image) -> bool:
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


def _as_rgb(pixels: np.ndarray, name: str | Path) -> np.ndarray:
    if pixels.ndim not in (2, 3) or pixels.size == 0 or np.atleast_3d(pixels).shape[2] > 4:
        raise DubitoError(
            f"{name} has shape {pixels.shape}, not HxW or HxWxC with 1 to 4 channels. "
            "Pass one image, with its channels last."
        )
    pixels = np.atleast_3d(pixels)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)
    if pixels.dtype.kind == "b":
        pixels = pixels * np.uint8(255)
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return np.require(pixels, f"u{pixels.itemsize}", ["C", "W"])
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind == "f" and low >= 0 and high <= 1:  # NaN fails both comparisons.
        return np.require(pixels, np.float32, ["C", "W"])
    raise DubitoError(
        f"{name} holds {pixels.dtype} values from {low} to {high}. "
        "Convert it to uint8, uint16, or finite floats in 0..1."
    )
