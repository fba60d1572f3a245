"""TIFFs as GDAL writes them: bands, and pixels that hold no data."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from dubito import DubitoError
from dubito.data.images import read_header, read_image, to_float
from dubito.data.volumes import read_pixels

BANDS = np.random.default_rng(0).uniform(0.1, 0.9, (6, 9, 13))
GEOREFERENCED = (34735, "H", 4, (1, 1, 0, 0), True)


def stored(dtype, count):
    return (BANDS[..., :count] * (np.iinfo(dtype).max if dtype[0] == "u" else 1)).astype(dtype)


def write(path, values, planes="contig", photometric="minisblack", no_data=None, tags=(), **options):
    tags = [*tags, *([] if no_data is None else [(42113, "s", 0, no_data, True)])]
    if values.ndim == 3:
        values, options = (
            (values if planes == "contig" else values.transpose(2, 0, 1)),
            {"planarconfig": planes, **options},
        )
    tifffile.imwrite(path, values, photometric=photometric, extratags=tags, metadata=None, **options)
    return path


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
@pytest.mark.parametrize(("photometric", "count"), [("minisblack", 3), ("rgb", 3), ("rgb", 4), ("rgb", 8)])
def test_three_bands_or_declared_colours_are_rgb(tmp_path, photometric, count, dtype, planes):
    values = stored(dtype, count)
    path = write(tmp_path / "a.tif", values, planes, photometric, extrasamples=[0] * (count - 3) or None)
    np.testing.assert_allclose(read_pixels(path), values[..., :3], atol=1e-6)
    assert read_header(path) == ((6, 9), 1)


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("count", [2, 4, 13])
def test_other_numbers_of_bands_are_refused_as_such(tmp_path, count, dtype, planes):
    with pytest.raises(DubitoError, match=f"has {count} bands"):
        read_pixels(write(tmp_path / "a.tif", stored(dtype, count), planes, extrasamples=[0] * (count - 1)))


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_alpha_is_no_band(tmp_path, dtype, planes):
    values = stored(dtype, 2)
    assert (read_image(write(tmp_path / "a.tif", values, planes, extrasamples=[2])) == values[..., :1]).all()


def test_bands_are_turned_upright(tmp_path):
    path = write(tmp_path / "a.tif", stored("u2", 3), tags=[(274, "H", 1, 6, True)])
    assert (read_image(path) == np.rot90(stored("u2", 3), -1)).all() and read_header(path) == ((9, 6), 6)


@pytest.mark.parametrize(
    ("dtype", "count", "value", "text"),
    [
        ("f4", 1, -9999, "-9999"),
        ("f4", 3, np.finfo("f4").min, "-3.40282e+38"),
        ("f8", 1, np.nan, "nan"),
        ("f4", 1, np.nan, None),
        ("u1", 1, 255, "255"),
        ("u1", 3, 0, "0"),
        ("u2", 3, 0, "0"),
    ],
)
@pytest.mark.parametrize("pixel_range", [None, (0, 1000)])
def test_missing_pixels_are_refused_but_the_tag_alone_is_not(tmp_path, dtype, count, value, text, pixel_range):
    values, options = stored(dtype, count).squeeze(), {"photometric": "rgb" if count == 3 else "minisblack"}
    read_pixels(write(tmp_path / "whole.tif", values, no_data=text, **options), pixel_range)
    values[:3] = value
    with pytest.raises(DubitoError, match=r"no data in 50\.0%"):
        read_pixels(write(tmp_path / "a.tif", values, no_data=text, **options), pixel_range)


def test_a_pure_colour_is_not_missing(tmp_path):
    red = np.full((4, 4, 3), (255, 0, 0), np.uint8)
    assert (read_image(write(tmp_path / "a.tif", red, photometric="rgb", no_data="0")) == red).all()


def test_the_other_ways_to_mark_pixels_as_missing(tmp_path):
    values, has_data = stored("u1", 4), np.arange(54).reshape(6, 9) >= 27
    values[~has_data] = 0
    tifffile.imwrite(tmp_path / "stack.tif", [values[..., 0]] * 5, extratags=[(42113, "s", 0, "0", True)])
    write(tmp_path / "alpha.tif", values, photometric="rgb", tags=[GEOREFERENCED])
    write(tmp_path / "deep.tif", values.astype("u2"), photometric="rgb", tags=[GEOREFERENCED])
    for name, mask in (("masked.tif", has_data), ("whole.tif", has_data | True)):
        with tifffile.TiffWriter(tmp_path / name) as file:
            file.write(values[..., :3], metadata=None)
            file.write(mask, photometric="mask", subfiletype=4, compression="zlib", metadata=None)
    with Image.open(write(tmp_path / "grey.tif", values[..., 0], no_data="0")) as opened:
        files = (tmp_path / f"{name}.tif" for name in ("stack", "alpha", "deep", "masked"))
        for source in (*files, opened, np.ma.masked_equal(values[..., 0], 0)):
            with pytest.raises(DubitoError, match=r"no data in 50\.0%"):
                read_pixels(source)
    assert (read_pixels(tmp_path / "whole.tif") == values[..., :3]).all()
    np.testing.assert_allclose(to_float(read_image(np.ma.masked_equal(BANDS[..., :3], 0))), BANDS[..., :3], atol=1e-6)
