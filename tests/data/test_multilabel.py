import json
import pickle

import numpy as np
import pytest
from data.test_layouts import PHOTO, build, targets

from dubito.core.errors import DubitoError
from dubito.data.layouts import open_split, split_names
from dubito.data.loader import checked_for

LABELS, REGIONS = "multilabel_classification", "multilabel_segmentation"
IMAGES = {f"images/{name}.jpg": PHOTO for name in "abc"}
MARKS = [[1, 0], [1, 1], [0, 0]]


def table(root, text, split=None, files=IMAGES):
    return open_split(build(root, {"labels.csv": text.encode(), **files}), split, task=LABELS)


@pytest.mark.parametrize(
    "text",
    [
        "filename, cat, dog\na.jpg, 1, 0\nb.jpg, 1, 1\nc.jpg, 0, 0\n",
        "\ufeffPets;;\r\n\r\nFile Name;cat;dog\r\nimages\\a.jpg;1,0;0,0\r\nimages/b.jpg;TRUE;yes\r\nc;no;0\r\n;;\r\n",
        ",cat,age,path,dog\n0,1E+00,34,a.jpg,0\n1,1,51,b.jpg,1\n2,0,7,c.jpg,0\n",
        "image\tcat\tdog\na\tx\t\nb\tx\tx\nc\n",
        "image_id,cat,dog\na.jpg,1,-1\nb.jpg,1,1\nc.jpg,-1,-1\n",
        "image_name,tags\na,cat\nb,dog cat\nc,\n",
        "Image Index,Finding Labels,Follow-up #\na.jpg,cat,0\nb.jpg,dog|cat,1\nc.jpg,,0\n",
        "file,animals\na.jpg,['cat']\nb.jpg,\"['cat', 'dog']\"\nc.jpg,[]\n",
        "file,label\na.jpg,cat\nb.jpg,dog\nb.jpg,cat\nc.jpg,\n",
        "file,labels\na,['cat']\nb,['cat' 'dog']\nc,[]\n",
        "file,labels\na,\"('cat',)\"\nb,\"('cat', 'dog')\"\nc,()\n",
        "file,cat,fold,dog,is_valid\na,1,0,0,True\nb,1,1,1,False\nc,0,1,0,False\n",
    ],
)
def test_every_form_of_a_table_gives_the_same_labels(text, tmp_path):
    split = pickle.loads(pickle.dumps(table(tmp_path, text)))
    assert (split.task, split.class_names, split.check(), targets(split)) == (LABELS, ("cat", "dog"), 2, MARKS)
    assert [record.source[-5] for record in split.records] == list("abc")


@pytest.mark.parametrize("form", ['"[{}, {}]"', "[{}. {}.]", "{} {}"])
def test_a_list_of_zeros_and_ones_has_a_place_for_each_class(form, tmp_path):
    rows = "".join(f"\n{name},{form.format(*marks)}" for name, marks in zip("abc", MARKS, strict=True))
    assert targets(table(tmp_path, f"file,labels{rows}")) == MARKS


def test_columns_take_the_order_of_the_training_table(tmp_path):
    build(tmp_path, IMAGES | {"train.csv": b"file,dog,cat\na,1,0", "val.csv": b"file,Cat,dog\nb,1,0"})
    assert targets(checked_for(open_split(tmp_path, "val"), 2, None)) == [[0, 1]]


def test_beside_zeros_an_empty_cell_is_unlabelled(tmp_path):
    assert targets(table(tmp_path, "file,cat,dog\na,1,\nb,0,-1\nc,NA,1")) == [[1, -1], [0, -1], [-1, 1]]


def test_names_keep_their_spaces_and_numbers_their_order(tmp_path):
    assert table(tmp_path, "file,labels\na,stop sign\nb,car; stop sign").class_names == ("car", "stop sign")
    assert table(tmp_path, "file,label\na,stop sign\nb,car\nb,red car").class_names == ("car", "red car", "stop sign")
    split = table(tmp_path, "Id,Target\na,10 2\nb,0\nc,2")
    assert targets(checked_for(split, 11, None))[0] == [0, -1, 1, *[-1] * 7, 1]


def test_splits_come_from_folders_file_names_or_a_column(tmp_path):
    header = b"filename,cat,dog\n"
    files = {"train/a.jpg": PHOTO, "valid/a.jpg": PHOTO}
    build(
        tmp_path / "1", files | {"train/_classes.csv": header + b"a.jpg,1,0", "valid/_classes.csv": header + b"a,0,1"}
    )
    build(tmp_path / "2", files | {"train.csv": b"id,tags\na,cat", "valid_labels.csv": b"id,tags\na,dog"})
    build(tmp_path / "3", files | {"all.csv": b"id,split,tags\na,train,cat\na,valid,dog"})
    for root in tmp_path.iterdir():
        split = open_split(root, "valid")
        assert split_names(root, LABELS) == ["train", "valid"] and targets(split) == [[0, 1]]
        assert split.records[0].source == str(root / "valid/a.jpg")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,cat,dog\na,1,0\nb,2,0\nc,0,1", "line 3, has '2' under 'cat'"),
        ("file,cat,dog\na,1,0\n\nd,0,1", "line 4, names 'd', which is not in"),
        ("file,cat,dog\na,1,0\na.jpg,0,1", "line 3, gives a.jpg other labels"),
        ("file,labels\na,\nb,", "gives no image a label"),
        ("file,label,present\na,cat,1\na,dog,0", "under 'present', which may say whether it applies"),
        ("file,label\na,stop sign\nb,car", "'stop' and 'sign' only occur side by side"),
        ("file,cat,cat\na,1,0", "two columns called 'cat'"),
        ("file,labels\na,cat,dog", "line 2, has more cells"),
    ],
)
def test_a_bad_table_is_refused_by_its_line(text, message, tmp_path):
    with pytest.raises(DubitoError, match=message):
        table(tmp_path, text)


def test_what_could_mean_two_things_is_refused(tmp_path):
    with pytest.raises(DubitoError, match="could mean"):
        table(tmp_path / "1", "file,cat\na,1", files={"x/a.jpg": PHOTO, "y/a.jpg": PHOTO})
    with pytest.raises(DubitoError, match="both hold labels"):
        table(tmp_path / "2", "file,cat\na,1", files=IMAGES | {"old.csv": b"file,cat\na,0"})
    assert targets(open_split(tmp_path / "2/old.csv", None)) == [[0]]
    with pytest.raises(DubitoError, match="give --multilabel"):
        open_split(tmp_path / "2", None, task="classification")


def test_classes_are_matched_by_name(tmp_path):
    split = table(tmp_path, "file,cat,dog,Unlabeled\na,1,0,0\nb,1,1,0\nc,0,0,1")
    assert targets(checked_for(split, 3, ["Dogs", "bird", "cat"]))[0] == [0, -1, 1]
    assert targets(checked_for(split, 1, ["dog"])) == [[0], [1], [0]]
    assert targets(checked_for(split, 2, None)) == MARKS
    with pytest.raises(DubitoError, match=r"class 'dog', which the model lacks"):
        checked_for(split, 3, ["hound", "bird", "cat"])
    with pytest.raises(DubitoError, match=r"3 classes \(cat, dog, Unlabeled\) and the model 5"):
        checked_for(split, 5, None)


def test_a_mask_folder_for_each_class(tmp_path):
    files = {"images/a.jpg": PHOTO, "images/b.jpg": PHOTO, "masks/cup/a_mask.png": [[0, 255, 0]]}
    build(tmp_path, files | {"masks/disc/a.png": [[1, 1, 255]], "masks/disc/b.png": [[0, 1, 0]]})
    split = pickle.loads(pickle.dumps(open_split(tmp_path, None)))
    assert (split.task, split.class_names, split.check()) == (REGIONS, ("cup", "disc"), 2)
    assert targets(split) == [[[[0, 1, 0]], [[1, 1, -1]]], [[[0, 0, 0]], [[0, 1, 0]]]]
    assert targets(checked_for(split, 2, ["disc", "cup"]))[0] == [[[1, 1, -1]], [[0, 1, 0]]]
    with pytest.raises(DubitoError, match="give --multilabel"):
        open_split(tmp_path, None, task="segmentation")
    with pytest.raises(DubitoError, match=r"c\.jpg has no mask"):
        open_split(build(tmp_path, {"images/c.jpg": PHOTO}), None)


def test_the_slices_of_a_volume_keep_their_channels(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    core, whole = np.zeros((2, 4, 5, 3), np.uint8)
    core[0, 0, 1], whole[0, :, 1:] = 1, 1
    for folder, voxels in (("images", whole * 200), ("masks/core", core), ("masks/whole", whole)):
        (tmp_path / folder).mkdir(parents=True)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), tmp_path / folder / "a.nii.gz")
    assert targets(open_split(tmp_path, None).sliced()) == np.moveaxis([core, whole], 3, 0).tolist()


@pytest.mark.parametrize("paint", [[0], [255], [0, 0, 0], [255, 255, 255]])
def test_paint_on_a_transparent_layer_is_the_region(paint, tmp_path):
    files = {
        "images/a.jpg": PHOTO,
        "masks/cup/a.png": [[0, 255, 0]],
        "masks/disc/a.png": [[[*paint, a] for a in (255, 250, 0)]],
    }
    assert targets(open_split(build(tmp_path, files), None)) == [[[[0, 1, 0]], [[1, 1, 0]]]]


def test_a_mask_that_is_no_image_does_not_count_as_absent(tmp_path):
    files = {"images/a.jpg": PHOTO, "masks/cup/a.png": [[0, 255, 0]], "masks/disc/a.npy": b"array"}
    with pytest.raises(DubitoError, match=r"a\.npy is no image"):
        open_split(build(tmp_path, files), None)


def test_coco_objects_are_regions_or_labels_of_the_image(tmp_path):
    pytest.importorskip("pycocotools")

    def found(category, left):
        outline = [left, 0, left + 4, 0, left + 4, 4, left, 4]
        return {"image_id": 1, "category_id": category, "bbox": [left, 0, 4, 4], "segmentation": [outline]}

    categories = [{"id": number, "name": name, "supercategory": "all"} for number, name in enumerate("abc", 1)]
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 0, "name": "all"}, *categories],
        "annotations": [found(1, 0), found(3, 2), found(1, 6)],
    }
    build(tmp_path, {"annotations.json": json.dumps(content).encode(), "images/a.png": np.zeros((4, 10, 3), np.uint8)})
    regions = open_split(tmp_path, None, task=REGIONS)
    assert regions.class_names == ("a", "b", "c")
    assert regions[0].target[:, 1].tolist() == [[1] * 4 + [0] * 2 + [1] * 4, [0] * 10, [0] * 2 + [1] * 4 + [0] * 4]
    assert targets(checked_for(open_split(tmp_path, None, task=LABELS), 2, ["c", "b"])) == [[1, 0]]


def test_class_folders_and_masks_become_one_hot(tmp_path):
    folders = open_split(build(tmp_path / "1", {"cat/a.png": PHOTO, "dog/a.png": PHOTO}), None, task=LABELS)
    assert targets(checked_for(folders, 2, ["dog", "cat"])) == [[0, 1], [1, 0]]
    masks = open_split(build(tmp_path / "2", {"images/a.png": PHOTO, "masks/a.png": [[1, 2, 255]]}), None, task=REGIONS)
    assert targets(checked_for(masks, 3, None)) == [[[[0, 0, -1]], [[1, 0, -1]], [[0, 1, -1]]]]
    assert targets(checked_for(masks, 2, None)) == [[[[1, 0, -1]], [[0, 1, -1]]]]  # 0 is then the background
    assert targets(checked_for(masks, 3, None, numbering="reduced"))[0][2] == [[0, 0, -1]]
    with pytest.raises(DubitoError, match="numbered from 0 to 2, and the model has 5"):
        checked_for(masks, 5, None)
