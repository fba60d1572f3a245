"""Image encodings, against decoders and formulas other than Pillow's."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from dubito import DubitoError
from dubito.data.images import read_header, read_image
from dubito.data.masks import VOC_COLOURS, MaskReader, read_depth

BLOCKS = np.kron(np.random.default_rng(0).integers(0, 256, (2, 3, 3), dtype=np.uint8), np.ones((16, 16, 1), np.uint8))
DEEP = np.random.default_rng(1).integers(1, 65536, (6, 9), dtype=np.uint16)
# What each EXIF orientation does to the stored pixels.
SHOWN = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: np.rot90,
}


def save_turned(path, pixels, orientation, **options):
    tags = Image.Exif()
    tags[274] = orientation
    Image.fromarray(pixels).save(path, exif=tags, **options)
    return path


def by_opencv(path):
    return cv2.imread(str(path), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)[..., ::-1].copy()


@pytest.mark.parametrize("orientation", SHOWN)
@pytest.mark.parametrize(("name", "options"), [("a.jpg", {"subsampling": 0}), ("a.avif", {"subsampling": "4:4:4"})])
def test_lossy_formats_are_turned(tmp_path, name, options, orientation):
    path, expected = (
        save_turned(tmp_path / name, BLOCKS, orientation, quality=100, **options),
        SHOWN[orientation](BLOCKS),
    )
    np.testing.assert_allclose(read_image(path).astype(int), expected, atol=3)
    assert read_header(path) == (expected.shape[:2], orientation)


@pytest.mark.parametrize("orientation", SHOWN)
@pytest.mark.parametrize(("name", "options"), [("a.png", {}), ("a.tif", {}), ("a.tif", {"compression": "tiff_lzw"})])
def test_16_bit_images_masks_and_depth_are_turned_alike(tmp_path, name, options, orientation):
    path, expected = save_turned(tmp_path / name, DEEP, orientation, **options), SHOWN[orientation](DEEP)
    for found in (read_image(path)[..., 0], MaskReader(None, VOC_COLOURS)(path), read_depth(path, 1)):
        np.testing.assert_array_equal(found, expected)


def test_big_endian_tiff(tmp_path):
    Image.frombytes("I;16B", (9, 6), DEEP.astype(">u2").tobytes()).save(path := tmp_path / "a.tif")
    assert path.read_bytes().startswith(b"MM")
    np.testing.assert_array_equal(read_image(path), np.dstack([DEEP] * 3), strict=True)
    np.testing.assert_array_equal(MaskReader(None, VOC_COLOURS)(path), DEEP)
    np.testing.assert_array_equal(read_depth(path, 1), DEEP)


def test_16_bit_pgm(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 9 6 65535\n" + DEEP.astype(">u2").tobytes())
    np.testing.assert_array_equal(read_image(tmp_path / "a.pgm"), np.dstack([DEEP] * 3), strict=True)


@pytest.mark.parametrize("pixels", [BLOCKS, BLOCKS[..., 0], DEEP], ids=["colour", "grey", "deep"])
def test_a_transparent_colour_keeps_its_value(tmp_path, pixels):
    key = pixels[0, 0].tolist()
    Image.fromarray(pixels).save(tmp_path / "a.png", transparency=tuple(key) if pixels.ndim == 3 else key)
    assert (read_image(tmp_path / "a.png") == np.atleast_3d(pixels)).all()


def test_a_transparent_palette_entry_keeps_its_id(tmp_path):
    mask = Image.fromarray(np.uint8([[0, 1, 2]]))
    mask.putpalette(np.uint8(list(VOC_COLOURS)).tobytes())
    mask.save(tmp_path / "a.png", transparency=1)
    for by_colour in (False, True):
        assert MaskReader(None, VOC_COLOURS, by_colour=by_colour)(tmp_path / "a.png").tolist() == [[0, 1, 2]]


def test_cmyk_jpeg_with_black_ink(tmp_path):
    ink = np.dstack([BLOCKS, BLOCKS[::-1, :, 0] // 2])
    Image.frombytes("CMYK", (48, 32), ink.tobytes()).save(tmp_path / "a.jpg", quality=100)
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg"), (255 - ink[..., :3]) * (1 - ink[..., 3:] / 255), atol=2)


def test_every_sample_file_equals_opencv(real_data):
    paths = [path for path in (real_data / "formats").rglob("*") if path.suffix in (".png", ".jpg")]
    assert len(paths) == 36
    for path in paths:
        found, expected = read_image(path), by_opencv(path)
        assert (found.dtype, read_header(path)[0]) == (expected.dtype, expected.shape[:2])
        assert cv2.absdiff(found, expected).max() <= (2 if path.suffix == ".jpg" else 0), path.name


def test_what_would_be_misread_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "negative.tif", DEEP, photometric="miniswhite")
    with pytest.raises(DubitoError, match="16-bit TIFF"):
        read_image(tmp_path / "negative.tif")
    cv2.imwrite(str(tmp_path / "mask.png"), np.ones((2, 2, 3), np.uint16))
    with pytest.raises(DubitoError, match="16-bit colour"):
        MaskReader(None, VOC_COLOURS)(tmp_path / "mask.png")


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_grey_masks_of_few_bits_keep_their_ids(real_data, bits):
    ids = MaskReader(None, VOC_COLOURS)(real_data / f"formats/pngsuite/basn0g0{bits}.png")
    assert ids.min() == 0 < ids.max() < 2**bits
