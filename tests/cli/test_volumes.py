"""16-bit grey data, one-logit masks and volumes, as a medical researcher brings them."""

import csv
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import dubito
from dubito.data.images import read_image
from dubito.data.layouts import open_split
from dubito.data.volumes import nifti_like, read_pixels

# A voxel is foreground where it is brighter than the middle of its range.
SOURCE = """
from torch import nn

def threshold(convolution, dropout, channels=1):
    spread, head = convolution(channels, 8, 1), convolution(8, 1, 1, bias=False)
    nn.init.constant_(spread.weight, 1 / channels), nn.init.constant_(spread.bias, -0.5), nn.init.ones_(head.weight)
    return nn.Sequential(spread, dropout(0.25), head)

flat = lambda: threshold(nn.Conv2d, nn.Dropout2d)
deep = lambda: threshold(nn.Conv3d, nn.Dropout3d)
four = lambda: threshold(nn.Conv3d, nn.Dropout3d, 4)
"""
AFFINE = np.array([[0, -2, 0, 10], [0.5, 0, 0, -4], [0, 0, 3, 7], [0, 0, 0, 1.0]])


@pytest.fixture
def model(run):
    Path("net.py").write_text(SOURCE)
    return lambda name: f"--model net.py:{name} --task segmentation --samples 4"


def scan(seed=0, shape=(9, 12, 7)):
    return np.random.default_rng(seed).integers(4096, size=shape).astype(np.uint16)


def save(path, values, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in str(path).lower():
        nibabel.save(nibabel.Nifti1Image(values, AFFINE), path)
    else:
        tifffile.imwrite(path, values, **{"photometric": "minisblack"} | options)


@pytest.mark.parametrize("name", ["flat", "deep"])
def test_each_kind_of_file_gives_the_same_maps_on_its_own_axes(run, model, name):
    (
        save("in/a.nii.gz", scan()),
        save("in/b.NII", scan().astype(np.float32)),
        save("in/c.tif", scan(), compression="lzw"),
    )
    run(f"predict in {model(name)} --pixel-range 0,4095 --out out")
    first = np.load("out/a.npz")
    assert (first["labels"] == (scan() > 2047)).all() and first["epistemic"].max() > 0
    for other in "bc":
        np.testing.assert_allclose(np.load(f"out/{other}.npz")["total"], first["total"], atol=1e-6)
    for file, key in (("prediction", "labels"), ("total", "total"), ("epistemic", "epistemic")):
        saved = nibabel.load(f"out/a.{file}.nii.gz")
        assert (saved.get_fdata() == first[key]).all() and (saved.affine == AFFINE).all()
    out = dubito.load(f"net.py:{name}", task="segmentation", samples=4, pixel_range=(0, 4095)).predict("in/c.tif")
    np.testing.assert_allclose(out.total[0], first["total"], atol=1e-6)


def test_slices_are_the_last_axis_of_nifti_and_the_pages_of_a_tiff(tmp_path):
    save(tmp_path / "a.nii", 16 * scan()), save(tmp_path / "a.tif", 16 * scan())
    assert (read_pixels(tmp_path / "a.nii")[3][..., 0] == 16 * scan()[:, :, 3]).all()
    assert (read_pixels(tmp_path / "a.tif")[3][..., 0] == 16 * scan()[3]).all()


def test_channels_are_not_taken_for_slices(run, model):
    values = scan(shape=(5, 6, 7, 4))
    save("a.nii", values), save("b.tif", np.moveaxis(values, 3, 1), imagej=True, metadata={"axes": "ZCYX"})
    run(f"predict a.nii b.tif {model('four')} --pixel-range 0,4095 --out out")
    assert all((np.load(f"out/{name}.npz")["labels"] == (values.mean(3) > 2047.5)).all() for name in "ab")
    assert "4 channels" in run(f"predict a.nii {model('deep')} --pixel-range 0,4095 --out other", status=1)


def test_a_ct_window_follows_the_files_slope_and_clips(tmp_path):
    image = nibabel.Nifti1Image(np.array([0, 12, 362, 712, 2000], np.int16).reshape(1, 1, 5), AFFINE)
    image.header.set_slope_inter(2, -1024)
    nibabel.save(image, tmp_path / "ct.nii")
    assert read_pixels(tmp_path / "ct.nii", (-1000, 400)).voxels.ravel().tolist() == [0, 0, 0.5, 1, 1]
    with pytest.raises(dubito.DubitoError, match=r"from -1024.* to 2976.*--pixel-range"):
        read_pixels(tmp_path / "ct.nii")


def test_twelve_bits_with_their_range_are_the_same_picture(run, model):
    Image.fromarray(scan(shape=(20, 30))).save("a.png")
    run(f"predict a.png {model('flat')} --pixel-range 0,4095 --out out")
    assert (np.load("out/a.npz")["labels"] == (scan(shape=(20, 30)) > 2047)).all()
    assert np.asarray(Image.open("out/a.overlay.jpg"))[:300, :480].mean() > 60
    assert "0,4095 for 12-bit data" in run(f"predict a.png {model('flat')} --out dark", status=1)
    assert (read_image(np.full((2, 2), 200, np.uint8), (0, 4095)) == 200).all()


def test_a_tiff_packed_in_twelve_bits_knows_its_range(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0x0F00, 0xFF]], "<u2"), byteorder="<", metadata=None)  # 000 FFF
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as file:  # only a recent imagecodecs can pack them itself
        file.pages[0].tags["BitsPerSample"].overwrite(12)
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "images"), [("flat", 70), ("deep", 10), ("deep --tile 8x8x8", 10), ("deep --size 18x24x14", 10)]
)
def test_volumes_are_fitted_judged_and_ranked(run, model, quick_fits, name, images):
    for split, first in (("train", 0), ("val", 10)):
        for seed in range(first, first + 10):
            save(f"data/{split}/imagesTr/case{seed}_0000.nii.gz", scan(seed))
            save(f"data/{split}/labelsTr/case{seed}.nii.gz", (scan(seed) > 2047).astype(np.float32))
    run(f"fit {model(name)} --pixel-range 0,4095 --data data --out fitted")
    fitted = f"--model net.py:{name.split()[0]} --weights fitted"
    run(f"evaluate {fitted} --data data --split val --json metrics.json")
    metrics = json.loads(Path("metrics.json").read_text())
    assert metrics["images"] == images and metrics["accuracy"] > (0.8 if "size" in name else 0.999)
    run(f"rank data/val/imagesTr {fitted} --top 3 --frames chosen --out chosen.csv")
    with Path("chosen.csv").open() as file:
        assert {Path(row["source"]).name for row in csv.DictReader(file)} == {p.name for p in Path("chosen").iterdir()}
    assert "is a volume" in run("train --data data --pixel-range 0,4095 --out trained", status=1)


def paged(path, values):
    with tifffile.TiffWriter(path) as file:
        for page in values:
            file.write(page)


STACKS = {
    "one header": lambda path, values: tifffile.imwrite(
        path, values, imagej=True, truncate=True, metadata={"axes": "ZYX"}
    ),
    "volumetric": lambda path, values: save(path, values, volumetric=True, tile=(16, 16)),
    "page by page": paged,
    "doubles": lambda path, values: save(path, values.astype(float)),
    "Pillow": lambda path, values: Image.fromarray(values[0]).save(
        path, save_all=True, append_images=list(map(Image.fromarray, values[1:]))
    ),
}


@pytest.mark.parametrize("name", STACKS)
def test_no_slice_of_a_stack_is_lost(tmp_path, name):
    STACKS[name](tmp_path / "a.tif", scan())
    np.testing.assert_allclose(read_pixels(tmp_path / "a.tif", (0, 4095)).voxels[..., 0], scan() / 4095, atol=1e-6)


def test_two_stacks_in_one_file_are_refused_and_a_preview_is_passed_over(tmp_path):
    paged(tmp_path / "two.tif", [scan(), scan(shape=(5, 6, 7))])
    with pytest.raises(dubito.DubitoError, match="its own file"):
        read_pixels(tmp_path / "two.tif")
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(scan()[0]), file.write(scan()[0, ::2, ::2], subfiletype=1)
    assert (read_pixels(tmp_path / "a.tif", (0, 1))[..., 0] == (scan()[0] > 0)).all()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "i4", "i8", "u4"])
@pytest.mark.parametrize("order", "<>")
def test_every_number_type_of_a_tiff(tmp_path, dtype, order):
    values = scan()[0] // 2
    save(tmp_path / "a.tif", values.astype(dtype), byteorder=order, compression="zlib")
    np.testing.assert_allclose(read_image(tmp_path / "a.tif", (0, 4095))[..., 0], values / 4095, atol=1e-6)


def test_a_mask_is_laid_on_its_image_in_space(tmp_path):
    save(tmp_path / "images/a.nii", 16 * scan()), (tmp_path / "masks").mkdir()
    mask = nibabel.Nifti1Image((scan() > 2047).astype(float), AFFINE, dtype=np.int16)  # stored with a slope
    nibabel.save(mask.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "masks/a.nii")
    assert (open_split(tmp_path, None)[0].target == (scan() > 2047)).all()
    nibabel.save(nibabel.Nifti1Image(mask.get_fdata(), AFFINE + 9 * np.eye(4, k=3)), tmp_path / "masks/a.nii")
    with pytest.raises(dubito.DubitoError, match="elsewhere in space"):
        open_split(tmp_path, None).check()


def test_a_larger_map_covers_the_same_space_as_its_scan(tmp_path):
    save(tmp_path / "a.nii", scan())
    (tmp_path / "b.nii.gz").write_bytes(nifti_like(tmp_path / "a.nii", scan().repeat(2, 0).repeat(3, 2)))
    small, large = (nibabel.load(tmp_path / name) for name in ("a.nii", "b.nii.gz"))
    for share in (0, 1):
        corners = [each.affine @ [*(share * np.array(each.shape) - 0.5), 1] for each in (small, large)]
        np.testing.assert_allclose(*corners, atol=1e-4)


def test_a_mask_of_0_and_65535_is_black_and_white(tmp_path):
    save(tmp_path / "images/a.tif", 16 * scan()[0]), save(tmp_path / "masks/a.tif", (scan()[0] > 99) * np.uint16(65535))
    assert (open_split(tmp_path, None)[0].target == (scan()[0] > 99)).all()


def test_slices_are_shifted_and_values_are_judged(run, model):
    save("data/images/a.nii", scan()), save("data/masks/a.nii", (scan() > 2047).astype(np.uint8))
    save("data/depth/a.nii", np.full(scan().shape, 2, np.float32))
    options = "--pixel-range 0,4095 --data data"
    run(f"shift {model('flat')} {options} --levels 2")
    assert "not whole volumes" in run(f"shift {model('deep')} {options} --out other", status=1)
    run(f"evaluate {model('deep')} {options} --task regression --method none --depth-scale 1 --json depth.json")
    expected = np.abs(8 * (scan() / 4095 - 0.5) - 2).mean()
    assert json.loads(Path("depth.json").read_text())["mae"] == pytest.approx(expected, rel=1e-4)


def test_flat_images_do_not_stop_a_3d_model(run, model, photo):
    photo("in/1.png"), photo("in/2.png"), photo("in/3.png"), save("in/4.nii", scan())
    assert run(f"predict in {model('deep')} --pixel-range 0,4095 --out out", status=1).count("flat image") == 3
    assert Path("out/4.npz").exists()


def test_a_damaged_volume_is_named(run, model):
    save("in/a.nii.gz", scan()), save("in/b.nii.gz", scan())
    Path("in/b.nii.gz").write_bytes(Path("in/b.nii.gz").read_bytes()[:600]), Path("in/c.nii").write_text("text")
    errors = run(f"predict in {model('deep')} --pixel-range 0,4095 --out out", status=1).splitlines()
    assert ["in/b.nii.gz" in errors[0], "in/c.nii" in errors[1], Path("out/a.npz").exists()] == [True] * 3
