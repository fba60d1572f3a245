import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageOps

from dubito.core.errors import DubitoError
from dubito.data.images import read_header, read_image, to_uint8

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
RGB16 = np.random.default_rng(1).integers(0, 65536, (6, 9, 3), dtype=np.uint16)


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def as_shown(pixels, orientation):
    """Pillow's own turn, applied to pixel positions so that it serves any type."""
    positions = Image.fromarray(np.arange(54, dtype=np.uint8).reshape(6, 9))
    positions.info["exif"] = exif(orientation).tobytes()
    return pixels.reshape(54, -1)[np.asarray(ImageOps.exif_transpose(positions))]


@pytest.mark.parametrize(
    "mode, name",
    [("RGB", "é a.PNG"), ("RGB", "a.webp"), ("RGB", "a.bmp"), ("RGBA", "a.png"), ("CMYK", "a.tif")],
)
def test_colour_modes_equal_clean_rgb(tmp_path, mode, name):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / name, lossless=True)
    for source in (tmp_path / name, str(tmp_path / name), image):
        pixels = read_image(source)
        np.testing.assert_array_equal(pixels, RGB, strict=True)
        assert pixels.flags.c_contiguous and pixels.flags.writeable


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P"])
def test_grey_modes_equal_clean_rgb(tmp_path, mode):
    grey = np.where(RGB[..., 0] > 127, 255, 0).astype(np.uint8)
    options = {"transparency": bytes([9, 200])} if mode == "P" else {}
    Image.fromarray(grey).convert(mode).save(tmp_path / "a.png", **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), np.dstack([grey] * 3), strict=True)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [[0], [2, 1, 0], [2, 1, 0, 0]])
def test_16_bits_are_kept(tmp_path, name, channels):
    cv2.imwrite(str(tmp_path / name), RGB16[..., channels])
    expected = RGB16[..., [0, 0, 0]] if len(channels) == 1 else RGB16
    np.testing.assert_array_equal(read_image(tmp_path / name), expected, strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_every_orientation(tmp_path, name, orientation):
    for pixels in (RGB, RGB[..., 0]):
        Image.fromarray(pixels).save(tmp_path / name, exif=exif(orientation), lossless=True)
        expected = as_shown(pixels, orientation)
        assert (read_image(tmp_path / name) == expected).all()
        assert read_header(tmp_path / name) == (expected.shape[:2], orientation)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_colour_is_turned_too(tmp_path, orientation):
    png = cv2.imencode(".png", RGB16[..., ::-1])[1].tobytes()
    (tmp_path / "a.png").write_bytes(png[:33] + png_chunk(b"eXIf", exif(orientation).tobytes()[6:]) + png[33:])
    tags = {256: 9, 257: 6, 258: 16, 259: 1, 262: 2, 273: 122, 274: orientation, 277: 3, 279: RGB16.nbytes}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(b"II*\0\x08\0\0\0\x09\0" + entries + bytes(4) + RGB16.tobytes())
    for name in ("a.png", "a.tif"):
        np.testing.assert_array_equal(read_image(tmp_path / name), as_shown(RGB16, orientation), strict=True)


def test_float_tiff(tmp_path):
    grey = (RGB[..., 0] / 255).astype(np.float32)
    Image.fromarray(grey).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), np.dstack([grey] * 3), strict=True)


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2)))
def test_every_depth_displays_alike(grey):
    for pixels in (grey, grey.astype(np.uint16) * 257, (grey * np.uint16(257)).astype(">u2"), grey / 255):
        np.testing.assert_array_equal(to_uint8(read_image(pixels)), np.dstack([grey] * 3), strict=True)


@pytest.mark.parametrize(
    "source, message",
    [
        (RGB.transpose(2, 0, 1), "channels last"),
        (RGB[None], r"shape \(1, 6, 9, 3\)"),
        (RGB[:0], "shape"),
        (RGB.astype(np.int64), "int64"),
        (RGB.astype(np.float32), r"0\.\.1"),
        (np.full((2, 2), np.nan), "NaN"),
        ([[0]], "list"),
        ("missing.png", "Cannot open missing.png"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(DubitoError, match=message):
        read_image(source)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "16.png", "16.tif"])
@pytest.mark.parametrize("share", [0, 0.1, 0.7])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_truncated_files_are_named(tmp_path, name, share):
    whole = cv2.imencode(name, np.tile(RGB16 if "16" in name else RGB, (8, 8, 1)))[1].tobytes()
    (tmp_path / name).write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(DubitoError, match=name):
        read_image(tmp_path / name)


def test_stacks_are_refused_but_camera_previews_are_not(tmp_path):
    page = Image.fromarray(RGB)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page, page])
    page.save(tmp_path / "a.jpg", format="MPO", save_all=True, append_images=[page])
    assert read_image(tmp_path / "a.jpg").shape == RGB.shape
    with pytest.raises(DubitoError, match="3 pages"):
        read_image(tmp_path / "a.tif")


def test_pixel_limit_is_read_from_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 89_478_485)  # as Pillow has it; the command line raises it
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b""))
    with pytest.raises(DubitoError, match="more than 178,956,970 pixels"):
        read_image(tmp_path / "a.png")


def test_pngsuite_equals_opencv(real_data):
    paths = list((real_data / "formats/pngsuite").glob("*.png"))
    assert len(paths) == 30
    for path in paths:
        pixels = read_image(path)
        assert pixels.dtype == (np.uint16 if path.stem.endswith("16") else np.uint8)
        assert (pixels == cv2.imread(str(path), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)[..., ::-1]).all()


def test_real_photos_agree_once_upright(real_data):
    first, *others = (read_image(real_data / f"formats/exif/Landscape_{n}.jpg") for n in (1, 3, 6, 7))
    for other in others:
        assert cv2.absdiff(first, other).mean() < 5
