import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.data.masks import VOC_COLOURS, MaskReader, read_depth

PALETTE = np.array(list(VOC_COLOURS), np.uint8)
READER = MaskReader(None, VOC_COLOURS, ignore=[255])


def saved(path, pixels, dtype=np.uint8):
    Image.fromarray(np.array(pixels, dtype)).save(path)
    return path


def test_voc_colours():
    assert PALETTE[[1, 2, 15, 255]].tolist() == [[128, 0, 0], [0, 128, 0], [192, 128, 128], [224, 224, 192]]


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2), elements=st.sampled_from([*range(21), 255])))
def test_every_encoding_of_the_same_ids_reads_equal(ids):
    grey, colour, indexed = Image.fromarray(ids), Image.fromarray(PALETTE[ids]), Image.fromarray(ids)
    indexed.putpalette(PALETTE.tobytes())
    wide = Image.fromarray(ids.astype(np.uint16))
    expected = np.where(ids == 255, IGNORE, ids.astype(np.int64))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mask.png")
        for mask in (
            grey,
            grey.convert("LA"),
            grey.convert("RGB"),
            wide,
            indexed,
            colour,
            colour.convert("RGBA"),
        ):
            mask.save(path)
            np.testing.assert_array_equal(READER(path), expected, strict=True)


def test_one_bit_signed_and_float_masks(tmp_path):
    assert READER(saved(tmp_path / "a.png", [[0, 1]], bool)).tolist() == [[0, 1]]
    assert READER(saved(tmp_path / "a.tif", [[-1, 300]], np.int32)).tolist() == [[IGNORE, 300]]
    assert READER(saved(tmp_path / "a.tif", [[0, 2]], np.float32)).tolist() == [[0, 2]]
    with pytest.raises(DubitoError, match="whole numbers"):
        READER(saved(tmp_path / "a.tif", [[0, 0.5]], np.float32))


def test_unknown_colours_are_counted_and_named(tmp_path):
    path = saved(tmp_path / "odd.png", [[(128, 0, 0), (1, 2, 3), (255, 254, 0), (255, 254, 0)]])
    with pytest.raises(DubitoError, match=r"odd.png has 3 pixels .* \[255, 254, 0\] \(2 px\), \[1, 2, 3\]"):
        READER(path)


def test_ignore_means_the_class_and_not_the_id_stored_for_it(tmp_path):
    reader = MaskReader({7: 0, 8: 7}, VOC_COLOURS, ignore=[7, 99])
    assert reader(saved(tmp_path / "a.png", [[7, 8, 99]])).tolist() == [[0, IGNORE, IGNORE]]
    with pytest.raises(DubitoError, match=r"a.png .* 9 \(2 px\)"):
        reader(saved(tmp_path / "a.png", [[7, 9, 9]]))


def test_jpeg_masks_are_refused(tmp_path):
    with pytest.raises(DubitoError, match="JPEG"):
        READER(saved(tmp_path / "a.jpg", [[0, 1]]))


def test_depth(tmp_path):
    depth = read_depth(saved(tmp_path / "a.png", [[0, 1500, 65000]], np.uint16), 1000)
    np.testing.assert_array_equal(depth, np.float32([[np.nan, 1.5, 65]]), strict=True)
    depth = read_depth(saved(tmp_path / "a.tif", [[np.inf, -1, 2.5]], np.float32), 1)
    np.testing.assert_array_equal(depth, [[np.nan, np.nan, 2.5]])
    with pytest.raises(DubitoError, match="16-bit"):
        read_depth(saved(tmp_path / "a.png", [[1, 2]]), 1000)
