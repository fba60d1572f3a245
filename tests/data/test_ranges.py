"""Values that fill a sliver of their type's range, in every reader."""

import av
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from torch import nn

import dubito
from dubito.data.images import read_image, to_float
from dubito.data.video import VideoReader
from dubito.data.volumes import as_volume, read_pixels

SHARES = np.random.default_rng(0).random((6, 80, 90))
TWELVE_BITS = (SHARES * 4096).astype(np.uint16)
DARK_BYTES = (SHARES[0] * 9).astype(np.uint8)


def with_hot_pixel(values):
    values = values.copy()
    values[0, 0] = 65535
    return values


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (TWELVE_BITS[0], "0,4095 for 12-bit data, or 0,65535"),
        (with_hot_pixel(TWELVE_BITS[0]), "0,4095"),
        (TWELVE_BITS[0] // 16, "0,255 for 8-bit"),
        (TWELVE_BITS[0] // 4, "0,1023"),
        (TWELVE_BITS[0] * 4, "0,16383"),
        (TWELVE_BITS[0] // 2 + 29000, "from 29000 to 31047"),  # a thermal camera's hundredths of a kelvin
        (TWELVE_BITS[0].astype(np.int16), "int16"),
        (TWELVE_BITS[0].astype(np.int16) - 1024, "from -1024"),
        (TWELVE_BITS[0].astype(np.int32), "0,4095|int32"),
        (TWELVE_BITS[0] / np.float32(65535), "sliver of 0..1"),
        (np.float32(SHARES[0] * 1e-6), "sliver of 0..1"),
    ],
)
def test_a_sliver_is_refused_until_it_has_a_range(tmp_path, values, advice):
    tifffile.imwrite(tmp_path / "a.tif", values)
    low, high = float(values.min()), float(values.max())
    for source in (values, tmp_path / "a.tif"):
        with pytest.raises(dubito.DubitoError, match=advice) as caught:
            read_image(source)
        assert "--pixel-range" in str(caught.value) and "pixel_range=" in str(caught.value)
        np.testing.assert_allclose(read_image(source, (low, high))[..., 0], (values - low) / (high - low), atol=1e-5)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (DARK_BYTES, DARK_BYTES / 255),
        (DARK_BYTES * np.uint16(257), DARK_BYTES / 255),
        (DARK_BYTES * np.uint16(256), DARK_BYTES * 256.0 / 65535),
        *[(DARK_BYTES / dtype(255), DARK_BYTES / 255) for dtype in (np.float16, np.float32, np.float64)],
        *[(np.zeros((4, 4), dtype), 0) for dtype in ("u1", "u2", "i2", "f4")],
        (np.full((4, 4), 30000, np.uint16), 30000 / 65535),
        (np.eye(4, dtype=np.uint16) * 65535, np.eye(4)),
        (SHARES[0] * 0.2, SHARES[0] * 0.2),
    ],
)
def test_dark_pictures_of_a_known_range_are_read(values, expected):
    np.testing.assert_allclose(to_float(read_image(values))[..., 0], expected, atol=1e-4)


def test_one_bright_spot_shows_that_all_bits_are_in_use():
    values = TWELVE_BITS[0].copy()
    values[3, 4] = 50000
    assert (read_image(values)[..., 0] == values).all()


def test_a_volume_is_judged_whole(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", TWELVE_BITS)
    nibabel.save(nibabel.Nifti1Image(TWELVE_BITS, np.eye(4)), tmp_path / "a.nii")
    for read in (lambda: as_volume(TWELVE_BITS), *(lambda path=path: read_pixels(path) for path in tmp_path.iterdir())):
        with pytest.raises(dubito.DubitoError, match="sliver"):
            read()
    values = np.stack([0 * TWELVE_BITS[0], TWELVE_BITS[1] // 99, TWELVE_BITS[2] * 16])
    for volume in (as_volume(values), as_volume(values, (0, 65535))):
        for index, expected in enumerate(values):
            np.testing.assert_allclose(to_float(volume[index])[..., 2], expected / 65535, atol=1e-6)
            assert volume.picture(index).shape == (80, 90, 3)


def test_every_way_to_predict_refuses():
    p = dubito.wrap(nn.Conv2d(1, 2, 1), "segmentation", "none")
    for call in (p.predict, p.start_stream().push, lambda values: p.predict(Image.fromarray(values))):
        with pytest.raises(dubito.DubitoError, match="sliver"):
            call(TWELVE_BITS[0])


def write_video(path, frames):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", rate=30, width=90, height=80, pix_fmt="gray16le")
        for values in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(values, "gray16le")))
        container.mux(stream.encode(None))
    return path


def test_a_video_is_judged_by_the_first_frame_that_shows_anything(tmp_path):
    frames = [0 * TWELVE_BITS[0], TWELVE_BITS[1]]
    path = write_video(tmp_path / "a.mkv", frames)
    with VideoReader(path) as video, pytest.raises(dubito.DubitoError, match="0,4095"):
        list(video)
    with VideoReader(path, (0, 4095)) as video:
        np.testing.assert_allclose([each.image[..., 0] for each in video], np.stack(frames) / 4095 * 255, atol=0.6)
    with VideoReader(write_video(tmp_path / "fade.mkv", [frames[0], frames[1] * 16, frames[1]])) as video:
        assert len(list(video)) == 3
