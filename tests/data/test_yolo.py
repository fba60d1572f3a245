import tracemalloc

import numpy as np
import pytest
from data.test_layouts import build

from dubito.cli.labelled import usual_splits
from dubito.core.errors import DubitoError
from dubito.data.layouts import open_split
from dubito.data.loader import checked_for

PHOTO, BOX = np.zeros((10, 10, 3), np.uint8), b"1 0.5 0.5 0.2 0.2"


def described(root, yaml, *folders, **files):
    for folder in folders:
        name = folder.replace("/", "-")
        build(root, {f"{folder}/{name}.png": PHOTO, f"{folder.replace('images', 'labels')}/{name}.txt": BOX})
    return build(root, {"data.yaml": f"{yaml}\nnames: [cat, dog]".encode(), **files})


def stems(split):
    return [record.source.replace("\\", "/").rpartition("/")[2].removesuffix(".png") for record in split.records]


@pytest.mark.parametrize(
    ("yaml", "expected"),
    [
        ("val: ../b/images\ntest: ../gone/images", ["b-images"]),
        ("path: set\nval: images/c", ["set-images-c"]),
        ("path: /content/gone\nval: [a/images, b]", ["a-images", "b-images"]),
        (r"val: C:\Users\me\pets\b\images", ["b-images"]),
        ("path: .\nval: lists/some.txt", ["b-images", "set-images-c"]),
    ],
)
def test_the_description_says_where_a_split_is(tmp_path, yaml, expected):
    listed = {"lists/some.txt": "../b/images/b-images.png\r\n\r\ndata/set/images/c/set-images-c.png".encode("utf-16")}
    described(tmp_path, yaml, "a/images", "b/images", "set/images/c", "val/images", **listed)
    for root in (tmp_path, tmp_path / "data.yaml"):
        split = open_split(root, "val")
        assert (stems(split), split.class_names) == (expected, ("cat", "dog"))
        assert all(example.target.labels.tolist() == [1] for example in split)


def test_what_the_description_lacks_is_named(tmp_path):
    described(tmp_path, "val: val.txt", "images", **{"val.txt": b"images/images.png\nimages/gone.png"})
    with pytest.raises(DubitoError, match=r"val\.txt lists images/gone\.png"):
        open_split(tmp_path, "val")
    with pytest.raises(DubitoError, match=r"data\.yaml lists gone under 'val'"):
        open_split(described(tmp_path, "val: [images, gone]"), "val")


def test_training_images_are_not_held_out_under_another_name(tmp_path):
    described(tmp_path, "train: images/all\nval: images/all", "images/all")
    assert usual_splits(tmp_path, "detection") == ("train", None)
    assert len(open_split(tmp_path, None)) == len(open_split(tmp_path, "val")) == 1


def test_other_yaml_files_are_passed_over(tmp_path):
    described(tmp_path, "", "images", **{"a.yaml": b"# nothing yet", "b.yml": b"- [", "c.yaml": b"names: [x]"})
    assert open_split(tmp_path, None).class_names == ("cat", "dog")
    (tmp_path / "data.yaml").rename(tmp_path / "pets.yaml")
    with pytest.raises(DubitoError, match=r"c\.yaml and .*pets\.yaml describe"):
        open_split(tmp_path, None)


@pytest.mark.parametrize(("shape", "points"), [("2, 2", b" 0.1 0.1 0.9 0.9"), ("2, 3", b" 0.1 0.1 2 0 0 0")])
def test_key_points_are_no_outline(tmp_path, shape, points):
    described(tmp_path, f"kpt_shape: [{shape}]", "images", **{"labels/images.txt": BOX + points})
    objects = open_split(tmp_path, None)[0].target
    assert (objects.boxes.round().tolist(), objects.masks) == ([[4, 4, 6, 6]], None)
    with pytest.raises(DubitoError, match="kpt_shape"):
        open_split(build(tmp_path, {"labels/images.txt": BOX + points * 2}), None).check()


def test_labels_without_names_come_after_a_detectors_background(tmp_path):
    split = open_split(build(tmp_path, {"images/a.png": PHOTO, "labels/a.txt": BOX}), None)
    for classes, label in ((3, 2), (2, 1)):
        assert checked_for(split, classes, None, background_first=True)[0].target.labels.tolist() == [label]


def test_small_outlines_take_little_memory(tmp_path):
    squares = [(x, y, x + 0.01, y + 0.01) for x in np.arange(10) / 10 for y in np.arange(10) / 10]
    text = "".join(f"0 {a} {b} {c} {b} {c} {d} {a} {d}\n" for a, b, c, d in squares)
    split = open_split(
        build(tmp_path, {"images/a.png": np.zeros((1000, 1000), np.uint8), "labels/a.txt": text.encode()}), None
    )
    split.check()  # with its imports
    tracemalloc.start()
    objects = split.target_of(split.records[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 1000
    np.testing.assert_allclose([crop.box for crop in objects.crops], objects.boxes, atol=1.01)
