"""Input past a limit is refused from its shape alone: none of these could be held in memory."""

import struct
import zlib

import nets
import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import dubito
from dubito.data.volumes import read_pixels


def png_header(path, width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    return path


def test_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    predictor = dubito.wrap(nets.segmenter(), "segmentation")
    for source in (png_header(tmp_path / "a.png", 10**5, 10**5), np.broadcast_to(np.uint8(0), (10**5, 10**5, 3))):
        with pytest.raises(dubito.DubitoError, match="more than 268,435,456 pixels"):
            predictor.predict(source)
    with pytest.raises(dubito.DubitoError, match="more than 268,435,456 pixels"):
        predictor(torch.zeros(()).expand(1, 3, 10**5, 10**5))


@pytest.mark.parametrize("option", ["size", "tile"])
def test_a_size_that_is_asked_for(option):
    with pytest.raises(dubito.DubitoError, match="more than 268,435,456 pixels"):
        dubito.wrap(nets.segmenter(), "segmentation", **{option: (10**5, 10**5)})


def test_voxels(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((9000, 9000, 9000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(dubito.DubitoError, match="more than 536,870,912 voxels"):
        read_pixels(tmp_path / "a.nii")


def test_draws():
    with pytest.raises(dubito.DubitoError, match="1 to 10,000"):
        dubito.wrap(nets.segmenter(), "segmentation", samples=10_001)


def test_classes():
    assert dubito.wrap(nets.classifier(21_843), "classification")(nets.images(1)).probs.shape == (1, 21_843)
    with pytest.raises(dubito.DubitoError, match="more than 65,536"):
        dubito.wrap(nets.classifier(70_000), "classification")(nets.images(1))


def test_classes_times_pixels():
    coarse = nets.Custom(lambda net, x: net.head(net.drop_channels(net.stem(x[..., :2, :2]))).repeat(1, 10_000, 1, 1))
    with pytest.raises(dubito.DubitoError, match="4,294,967,296 probabilities"):
        dubito.wrap(coarse, "segmentation")(torch.zeros(1, 3, 1000, 1000))
