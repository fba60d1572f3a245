import gzip
import json
import pickle
import struct
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from dubito.cli.labelled import held_back
from dubito.core.errors import DubitoError
from dubito.data.layouts import IGNORE, LAYOUTS, camvid, open_split
from dubito.data.layouts.listing import OVERLAY_MARK

PHOTO = np.full((1, 3, 3), 90, np.uint8)
IDS = [[0, 2, 255]]


def build(root, files):
    """Write arrays and nested lists as images, and anything else as it is."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif isinstance(content, Image.Image):
            content.save(path, exif=content.getexif())
        else:
            Image.fromarray(np.uint8(content) if isinstance(content, list) else content).save(path)
    return root


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def targets(split):
    return [np.asarray(example.target).tolist() for example in split]


MNIST = {
    "t10k-images-idx3-ubyte.gz": gzip.compress(idx(PHOTO[None, ..., 0])),
    "t10k-labels-idx1-ubyte": idx(np.uint8([7])),
}
# The files of a test split with one example, its target, and the number of classes.
SAMPLES = {
    "cityscapes": (
        {
            "leftImg8bit/test/ulm/ulm_000001_000019_leftImg8bit.png": PHOTO,
            "gtFine/test/ulm/ulm_000001_000019_gtFine_labelIds.png": [[7, 33, 9]],
            "gtFine/test/ulm/ulm_000001_000019_gtFine_color.png": PHOTO,
        },
        [[0, 18, IGNORE]],
        19,
    ),
    "voc": (
        {
            **{f"VOCdevkit/VOC2012/JPEGImages/{name}.jpg": PHOTO for name in "abc"},
            **{f"VOCdevkit/VOC2012/SegmentationClass/{name}.png": IDS for name in "ab"},
            "VOCdevkit/VOC2012/ImageSets/Segmentation/test.txt": b"b\r\n\r\n",
        },
        [[0, 2, IGNORE]],
        21,
    ),
    "camvid": ({"test/a_1.jpg": PHOTO, "testannot/a_1.png": [[0, 10, 11]]}, [[0, 10, IGNORE]], 11),
    "mask_folders": ({"test/images/a.jpg": PHOTO, "test/masks/a.png": IDS}, [[0, 2, IGNORE]], 3),
    "sunrgbd": (
        {
            "test/kv2/set/scene/image/0001.jpg": PHOTO,
            "test/kv2/set/scene/depth/0002.png": np.uint16([[0, 12000, (9000 << 3) % 65536 + 1]]),
        },
        [[np.nan, 1.5, 9]],
        0,
    ),
    "depth_folders": (
        {"test/rgb/rgb_1.jpg": PHOTO, "test/depth/depth_1.png": np.uint16([[0, 1500, 9000]])},
        [[np.nan, 1.5, 9]],
        0,
    ),
    "mnist": (MNIST, 7, 8),
    "class_folders": ({"test/dog/a.JPG": PHOTO, "train/cat/a.png": PHOTO, "train/dog/a.png": PHOTO}, 1, 2),
}


# For the layouts of objects, see tests/cli/test_objects.py, and for multi-label test_multilabel.py.
@pytest.mark.parametrize(
    "layout",
    [each for each in LAYOUTS if each.task in ("classification", "segmentation", "regression")],
    ids=lambda layout: layout.name,
)
def test_contract(tmp_path, layout):
    files, target, num_classes = SAMPLES[layout.name]
    build(tmp_path, files)
    for path in list(tmp_path.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"clutter")
    scale = 1000 if layout.name == "depth_folders" else None
    split = pickle.loads(pickle.dumps(open_split(tmp_path, "test", depth_scale=scale)))
    assert (split.layout, split.task, len(split), split.check()) == (layout.name, layout.task, 1, num_classes)
    assert split.palette is None or len(split.palette) == len(split.class_names)
    np.testing.assert_array_equal(split[0].image, PHOTO, strict=True)
    np.testing.assert_array_equal(split[0].target, target)
    assert np.asarray(split[0].target).dtype == (np.float32 if layout.task == "regression" else np.int64)
    with pytest.raises(DubitoError, match=r"no labelled split 'val'. Choose from: test"):
        open_split(tmp_path, "val")
    with pytest.raises(DubitoError, match=f"holds {layout.task} data"):
        open_split(tmp_path, "test", task="regression" if num_classes else "classification")


@pytest.mark.parametrize(
    "image, mask, split",
    [
        ("images/a.jpg", "masks/a.png", None),
        ("Images/patient 1/é.v2.tif", "Labels/patient 1/é.v2_mask.png", None),
        ("val/imgs/a_img.png", "val/gt/a-seg.png", None),
        ("images/validation/a.jpg", "annotations/validation/a.png", "validation"),
        ("fold1/images/image_01.jpg", "fold1/masks/mask_01.png", "fold1"),
        ("val_images/eye_L.jpg", "val_masks/eye_L.png", "val"),
        ("val/a.jpg", "val_labels/a.png", "val"),
    ],
)
def test_usual_folder_and_file_names(tmp_path, image, mask, split):
    opened = open_split(build(tmp_path, {image: PHOTO, mask: IDS}), split)
    assert (opened.layout, opened.class_names) == ("mask_folders", None)
    assert (opened[0].source, targets(opened)) == (str(tmp_path / image), [[[0, 2, IGNORE]]])


def mask_folders(root, *masks):
    for number, mask in enumerate(masks):
        build(root, {f"images/{number}.png": PHOTO, f"masks/{number}.png": mask})
    return root


@pytest.mark.parametrize("ignore_index", [None, 255])
def test_white_is_the_object_in_black_and_white_masks(tmp_path, ignore_index):
    mask_folders(tmp_path, [[0, 0, 0]], [[0, 255, 0]], [[[255] * 3] * 3])
    split = open_split(tmp_path, None, ignore_index=ignore_index)
    assert targets(split) == [[[0, 0, 0]], [[0, 1, 0]], [[1, 1, 1]]]
    assert split.check() == split.check(1) == 2


def test_white_is_void_once_any_mask_has_another_id(tmp_path):
    mask_folders(tmp_path, [[0, 255, 0]], [[0, 1, 9]])
    assert targets(open_split(tmp_path, None, ignore_index=9)) == [[[0, IGNORE, 0]], [[0, 1, IGNORE]]]


def test_class_dict_gives_names_and_colours(tmp_path):
    mask_folders(tmp_path, [[(9, 9, 200), (0, 255, 0), (9, 9, 200)]])
    split = open_split(build(tmp_path, {"class_dict.csv": b"name,r,g,b\nland,0,255,0\nsea, 9, 9, 200\n"}), None)
    assert (split.class_names, split.palette[1], targets(split)) == (
        ("land", "sea"),
        (9, 9, 200),
        [[[1, 0, 1]]],
    )


@pytest.mark.parametrize("mask_is_upright", [True, False])
def test_masks_follow_a_rotated_photo(tmp_path, mask_is_upright):
    stored = np.uint8([[0, 1, 2], [3, 4, 5]])
    photo = Image.fromarray(stored)
    photo.getexif()[274] = 6
    mask = np.rot90(stored, -1) if mask_is_upright else stored
    split = open_split(build(tmp_path, {"images/a.png": photo, "masks/a.png": mask}), None)
    assert split.check() == 6
    assert split[0].target.tolist() == split[0].image[..., 0].tolist() == [[3, 0], [4, 1], [5, 2]]


@pytest.mark.parametrize(
    "files, message",
    [
        ({"images/a.jpg": PHOTO, "masks/a.png": IDS, "masks/b.png": IDS}, "b.png has no image"),
        ({"images/a.jpg": PHOTO, "images/b.jpg": PHOTO, "masks/a.png": IDS}, "b.jpg has no mask"),
        ({"images/a.jpg": PHOTO, "masks/a.png": IDS, "masks/a_mask.png": IDS}, "both belong to"),
        ({"val/.keep": b"", "valannot/.keep": b""}, "'val' .* is empty"),
        ({"val/cat/.keep": b""}, "'val' .* is empty"),
        ({"images/a.jpg": PHOTO, "depth/a.png": IDS}, "depth scale"),
        ({"images/a.jpg": PHOTO, "drawings/a.png": IDS}, "tried: cityscapes .* class_folders"),
        ({"train/a.jpg": PHOTO, "val/a.jpg": PHOTO}, "tried"),
        ({"train/cat/a.jpg": PHOTO, "val/cat/a.jpg": PHOTO}, "several splits. Choose from: train, val"),
        ({**MNIST, "t10k-labels-idx1-ubyte": idx(np.uint8([1, 2]))}, "1 images but .* 2 labels"),
        ({**MNIST, "t10k-labels-idx1-ubyte": idx(np.uint8([1, 2]))[:-1]}, "Cannot read .*t10k-labels"),
        ({**SAMPLES["voc"][0], "VOCdevkit/VOC2012/ImageSets/Segmentation/test.txt": b"c"}, "lists c, "),
    ],
)
def test_refused_on_opening(tmp_path, files, message):
    with pytest.raises(DubitoError, match=message):
        open_split(build(tmp_path, files), None)


@pytest.mark.parametrize(
    "mask, num_classes, message",
    [
        ([[0, 1]], None, r"masks.1.png is 1x2 but .*images.1.png is 1x3"),
        ([[0, 7, 7]], 3, r"masks.1.png holds id 7 \(2 px\), but the 3 classes end at 2"),
        ([[0, 128, 255]], None, r"masks.1.png holds 128, which looks like a shade of grey"),
    ],
)
def test_refused_by_check(tmp_path, mask, num_classes, message):
    split = open_split(mask_folders(tmp_path, IDS, mask), None)
    with pytest.raises(DubitoError, match=message):
        split.check(num_classes)


def test_a_split_without_any_label_is_refused(tmp_path):
    split = open_split(build(tmp_path, {"val/a.png": PHOTO, "valannot/a.png": [[11, 11, 11]]}), "val")
    with pytest.raises(DubitoError, match="Every pixel is ignored"):
        split.check()


def test_the_default_split_applies_only_to_divided_data(tmp_path):
    assert len(open_split(mask_folders(tmp_path / "whole", IDS), None, default="train")) == 1
    mask_folders(tmp_path / "divided/test", IDS)
    with pytest.raises(DubitoError, match="no labelled split 'train'"):
        open_split(tmp_path / "divided", None, default="train")
    mask_folders(tmp_path / "divided/train", IDS, IDS)
    assert len(open_split(tmp_path / "divided", None, default="train")) == 2


def test_missing_root(tmp_path):
    with pytest.raises(DubitoError, match=r"Cannot list .*gone"):
        open_split(tmp_path / "gone", None)


def test_camvid_colours_and_times(tmp_path):
    colours = Image.fromarray(np.uint8([[(64, 192, 0), (192, 0, 192), (0, 0, 0)]]))
    for name, mask in {"Seq05VD_f00090": colours, "0016E5_07959": colours.quantize(3)}.items():
        build(tmp_path, {f"701_StillsRaw_full/{name}.png": PHOTO, f"LabeledApproved_full/{name}_L.png": mask})
    split = open_split(tmp_path, None)
    assert targets(split) == [[[1, 10, IGNORE]]] * 2
    assert [(example.clip, example.time) for example in split] == [("0016E5", 7959 / 30), ("Seq05VD", 3)]


def test_task_chooses_between_labels_and_depth(tmp_path):
    build(mask_folders(tmp_path, IDS), {"depth/0.png": np.uint16([[256, 512, 128]])})
    assert open_split(tmp_path, None).task == "segmentation"
    assert open_split(tmp_path, None, task="segmentation", depth_scale=256).task == "segmentation"
    assert targets(open_split(tmp_path, None, task="regression", depth_scale=256)) == [[[1, 2, 0.5]]]
    with pytest.raises(DubitoError, match="1000 for millimetres"):
        open_split(tmp_path, None, depth_scale=0.001)


def test_classes_are_numbered_as_image_folder_does(tmp_path):
    split = open_split(build(tmp_path, {f"{name}/a.png": PHOTO for name in ("2", "10", "Z", "train")}), None)
    assert (split.class_names, targets(split)) == (("10", "2", "Z", "train"), [0, 1, 2, 3])
    with pytest.raises(DubitoError, match=r"train.a.png is in class 3"):
        split.check(3)
    with pytest.raises(DubitoError, match="leave the split out"):
        open_split(tmp_path, "val")


def test_a_class_unseen_in_training_is_named(tmp_path):
    with pytest.raises(DubitoError, match="dgo is not a class"):
        open_split(build(tmp_path, {"train/dog/a.png": PHOTO, "val/dgo/a.png": PHOTO}), "val")


def test_input_layer_does_not_import_torch():
    code = "import sys, dubito.data.video, dubito.data.layouts; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "folder, name, options, expected",
    [
        ("camvid", "val", {}, ("camvid", 101, 11)),
        ("voc", None, {}, ("voc", 40, 21)),
        ("nyuv2", "test", {"task": "segmentation"}, ("mask_folders", 654, 39)),
        ("nyuv2", "test", {"depth_scale": 1000}, ("depth_folders", 654, 0)),
        ("mnist", "test", {}, ("mnist", 10_000, 10)),
    ],
)
def test_real_data_sets(real_data, folder, name, options, expected):
    split = open_split(real_data / folder, name, **options)
    assert (split.layout, len(split), split.check()) == expected


def test_real_camvid_colours_agree_with_segnet_ids(real_data):
    original = open_split(real_data / "formats/camvid_colour", "val")[0]
    segnet = open_split(real_data / "camvid", "train")[6]
    assert (original.clip, original.time) == (segnet.clip, segnet.time) == ("0001TP", 229)
    halved = cv2.resize(original.target.astype(np.int16), (480, 360), interpolation=cv2.INTER_NEAREST_EXACT)
    assert (halved == segnet.target).mean() > 0.97


def test_masks_that_mix_one_and_white_are_refused(tmp_path):
    mask_folders(tmp_path, [[0, 1, 0]], [[0, 0, 0]], [[0, 255, 0]])
    with pytest.raises(DubitoError, match=r"0\.png holds 0 and 1, but .*2\.png holds 0 and white"):
        open_split(tmp_path, None)
    assert targets(open_split(tmp_path, None, ignore_index=255))[2] == [[0, IGNORE, 0]]
    build(tmp_path, {"class_dict.csv": b"id,name\n0,background\n1,crack\n255,void"})
    assert targets(open_split(tmp_path, None))[2] == [[0, IGNORE, 0]]


NOISE = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
HALVES = np.uint8(np.indices((8, 8))[0] > 3)


@pytest.mark.parametrize(
    "image, mask, split",
    [("scans/a.jpg", "drawn/a.png", None), ("val/Raw/a.png", "val/GT (v2)/a_mask.png", "val")],
)
def test_masks_under_unusual_names_are_no_class(tmp_path, image, mask, split):
    opened = open_split(build(tmp_path, {image: NOISE, mask: HALVES * 255}), split)
    assert (opened.task, targets(opened)) == ("segmentation", [HALVES.tolist()])
    assert open_split(tmp_path, split, task="classification").check() == 2


def test_folders_that_may_be_masks_or_classes_need_the_task(tmp_path):
    build(tmp_path, {"photos/1.png": NOISE, "painted/1.png": HALVES[..., None] * np.uint8([128, 0, 0])})
    with pytest.raises(DubitoError, match=r"painted looks like the targets for photos.* --task classification"):
        open_split(tmp_path, None)
    assert targets(open_split(tmp_path, None, task="segmentation")) == [HALVES.tolist()]
    for other in (NOISE[::-1], NOISE * 0, NOISE[..., 0]):
        assert open_split(build(tmp_path, {"painted/1.png": other}), None).layout == "class_folders"


@pytest.mark.parametrize("folder", ["maps", "targets", "anomaly"])
def test_maps_that_are_not_depth_keep_zeros_and_negatives(tmp_path, folder):
    values = np.float32(NOISE[..., 0]).clip(100) / 8 - 20
    values[0, :2] = 0, np.nan
    values[1:, 4:] = np.random.default_rng(0).normal(size=(7, 4))
    build(tmp_path, {"images/a.png": NOISE, f"{folder}/a.tif": values})
    for task in (None, "regression"):
        split = open_split(tmp_path, None, task=task)
        assert (split.task, split.is_depth) == ("regression", False)
        np.testing.assert_array_equal(split[0].target, values, strict=True)
    (tmp_path / folder).rename(tmp_path / "depth")
    with pytest.raises(DubitoError, match="not depth"):
        open_split(tmp_path, None, depth_scale=1).check()


def test_results_are_no_examples(tmp_path):
    pictures = "cat/a.png dog/a.overlay.jpg out/dog/a.overlay.jpg run/curves/loss.png shift/fog.gif"
    marks = dict.fromkeys(["out/.dubito-settings.json", "run/dubito.json", "shift/shift.csv"], b"")
    build(tmp_path / "a", dict.fromkeys(pictures.split(), PHOTO) | marks)
    Image.fromarray(PHOTO).save(tmp_path / "a/cat/copied.overlay.jpg", comment=OVERLAY_MARK)
    split = open_split(tmp_path / "a", None)
    assert (split.class_names, len(split)) == (("cat", "dog"), 2)
    build(mask_folders(tmp_path / "b", IDS), {"images/0.overlay.jpg": PHOTO, ".dubito-settings.json": b""})
    assert len(open_split(tmp_path / "b", None)) == 1


def test_camvids_class_table_is_for_a_model_with_as_many_classes(tmp_path):
    colours = sorted(colour for group in camvid.CLASSES.values() for colour in group)
    table = "".join(f"c{number},{r},{g},{b}\n" for number, (r, g, b) in enumerate(colours))
    build(tmp_path, {"val/a.png": PHOTO, "val_labels/a_L.png": [colours[:3]], "class_dict.csv": table.encode()})
    assert targets(open_split(tmp_path, "val")) == [[[2, 4, 6]]]
    assert targets(open_split(tmp_path, "val", num_classes=len(colours))) == [[[0, 1, 2]]]


def test_a_class_may_be_capitalised_in_one_split(tmp_path):
    build(tmp_path, {"train/cat/a.png": PHOTO, "train/dog/a.png": PHOTO, "val/Dog/a.png": PHOTO})
    assert targets(open_split(tmp_path, "val")) == [1]


def test_a_clip_is_held_back_whole_and_0_is_one(tmp_path):
    images = [{"id": number, "file_name": "a.png", "video_id": number // 7} for number in range(10)]
    content = {"categories": [{"id": 1, "name": "cat"}], "images": images}
    split = open_split(build(tmp_path, {"a.png": PHOTO, "labels.json": json.dumps(content).encode("utf-16")}), None)
    assert split[0].clip == "0" and held_back(split, 5)[1] == [7, 8, 9]
