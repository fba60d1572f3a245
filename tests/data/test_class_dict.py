import numpy as np
import pytest
from data.test_layouts import PHOTO, build, mask_folders, targets
from PIL import Image

from dubito.core.errors import DubitoError
from dubito.data.layouts import IGNORE, open_split
from dubito.data.loader import checked_for

SKY, ROAD, BLACK, WHITE = (0, 0, 9), (9, 0, 0), (0, 0, 0), (255, 255, 255)


def opened(root, table, *masks, name="class_dict.csv", encoding="utf-8", **options):
    return open_split(build(mask_folders(root, *masks), {name: table.encode(encoding)}), None, **options)


def indexed(ids, *colours):
    mask = Image.fromarray(np.uint8([ids]))
    mask.putpalette(np.uint8(colours).tobytes())
    return mask


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("class_dict.csv", "name,r,g,b\nsky,0,0,9\nroad,9,0,0\n"),
        ("class_dict.csv", "sky,0,0,9\nroad,9,0,0"),
        ("class_dict.csv", "Classes;;;\nname;r;g;b\nsky;0;0;9\n;;;\nroad;9;0;0"),
        ("class_dict.csv", "ID,Class Name,Blue,Green,Red,note\n1,road,0,0,9,paved\n0,sky,9,0,0"),
        ("class_dict.csv", ",Klasse,R,G,B\n0,sky,0,0,9\n1,road,9,0,0"),
        ("class_dict.csv", "1,road,9,0,0\n0,sky,0,0,9"),
        ("classes.csv", 'label,name,color\n1,road,#090000\n0,sky,"(0, 0, 9)"'),
        ("labelmap.txt", "# label:color_rgb:parts:actions\r\nsky:0,0,9::\r\nroad:9,0,0::\r\n"),
        ("label_colors.txt", "0 0 9 sky\n9 0 0 road"),
    ],
)
def test_the_table_may_be_saved_in_any_usual_way(name, text, tmp_path):
    masks = [[SKY, ROAD, SKY]], [[0, 1, 0]], indexed([1, 0, 1], ROAD, SKY)
    split = opened(tmp_path, text, *masks, name=name)
    assert (split.class_names, split.palette, targets(split)) == (("sky", "road"), (SKY, ROAD), [[[0, 1, 0]]] * 3)


@pytest.mark.parametrize("name", ["class_dict.csv", "classes.txt"])
def test_text_from_windows_is_read_right_or_refused(tmp_path, name):
    text = "0,piéton\r\n1,vélo\r\n"
    for encoding in ("utf-8-sig", "utf-16"):
        assert opened(tmp_path, text, [[0, 1, 0]], name=name, encoding=encoding).class_names == ("piéton", "vélo")
    with pytest.raises(DubitoError, match=f"{name} .* UTF-8"):
        opened(tmp_path, text, [[0, 1, 0]], name=name, encoding="cp1252")


@pytest.mark.parametrize("text", ["id,name\n0,sky\n0,road", "sky,0,0,9,1\nroad,9,0,0,0", "name,r,g,b\nsky,0,0,300"])
def test_an_unclear_table_is_refused(tmp_path, text):
    with pytest.raises(DubitoError, match=r"Cannot read .*class_dict\.csv"):
        opened(tmp_path, text, [[0, 1, 0]])


def test_stated_ids_may_have_gaps_and_a_void(tmp_path):
    split = opened(tmp_path, "name,id\nroad,200\nvoid,255\nsky,7", [[200, 255, 7]], [[0, 7, 7]], ignore_index=0)
    assert (split.class_names, targets(split)) == (("sky", "road"), [[[1, IGNORE, 0]], [[IGNORE, 0, 0]]])


@pytest.mark.parametrize("road", [WHITE, ROAD])
def test_white_is_the_object_whichever_row_it_has(tmp_path, road):
    table = f"name,r,g,b\nroad,{','.join(map(str, road))}\nbackground,0,0,0"
    assert targets(opened(tmp_path, table, [[0, 255, 0]], [[BLACK, road, BLACK]])) == [[[1, 0, 1]]] * 2


def test_a_list_without_the_background_names_no_id(tmp_path):
    assert opened(tmp_path, "cat\ndog", [[0, 1, 2]], name="classes.txt").class_names is None
    split = open_split(tmp_path, None, label_numbering="reduced")
    assert targets(checked_for(split, 2, ["dog", "cat"], numbering="reduced")) == [[[IGNORE, 1, 0]]]


def test_masks_are_matched_to_the_model_by_name(tmp_path):
    split = opened(tmp_path, "name,r,g,b\nSky,0,0,9\nroad,9,0,0\nsea,1,1,9", [[SKY, ROAD, SKY]])
    matched = checked_for(split, 3, ["road", "car", "sky"])
    assert (targets(matched), matched.class_mapping) == ([[[2, 0, 2]]], (("Sky", "sky"), ("road", "road")))
    with pytest.raises(DubitoError, match=r"0\.png holds class 'road', .* 'car', give --class-names sea,road,sky"):
        checked_for(split, 3, ["sea", "car", "sky"])


def test_other_classes_in_the_folders_of_voc(tmp_path):
    build(tmp_path, {"JPEGImages/a.jpg": PHOTO, "SegmentationClass/a.png": [[0, 255, 0]]})
    assert targets(open_split(tmp_path, None)) == [[[0, 1, 0]]]
    build(tmp_path, {"SegmentationClass/a.png": [[0, 2, 1]]})
    assert targets(checked_for(open_split(tmp_path, None), 3, ["background", "rust", "leaf"])) == [[[0, 2, 1]]]
    labelmap = b"background:0,0,0::\nleaf:0,0,9::\nrust:9,0,0::\n"
    split = open_split(
        build(tmp_path, {"labelmap.txt": labelmap, "SegmentationClass/a.png": [[BLACK, ROAD, SKY]]}), None
    )
    assert (split.layout, split.check(), targets(split)) == ("voc", 3, [[[0, 2, 1]]])
    assert targets(checked_for(split, 3, ["background", "rust", "leaf"])) == [[[0, 1, 2]]]
