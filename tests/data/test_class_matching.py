import numpy as np
import pytest

from dubito.core.errors import DubitoError
from dubito.data.class_matching import ModelClasses, model_labels
from dubito.data.label_kinds import LACKING as NO
from dubito.data.layouts import IGNORE, Split


def labels(task, ours, theirs, ids=None, parents=(), **model):
    """`theirs` are the model's names, or how many classes it has."""
    count, names = (theirs, None) if isinstance(theirs, int) else (theirs.count(",") + 1, theirs.split(","))
    split = Split("", task, [], None, ours and tuple(ours.split(",")), None, ids, parent_classes=frozenset(parents))
    return model_labels(split, ModelClasses(model.pop("count", count), names, **model))


@pytest.mark.parametrize("task", ["classification", "segmentation", "detection"])
@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("Blue,dark-red,GREEN", "dark_red,green,blue", [2, 0, 1]),
        ("ve\u0301lo,pieton", "piéton,vélo", [1, 0]),
        ("cats,dogs", "bird,dog,cat", [2, 1]),
        ("A,a", "a,A", [1, 0]),
        ("blue,grey,red", "gray,red,blue", [2, 0, 1]),
        ("blue,grey,yelow", "yellow,gray,blue", [2, 1, 0]),
        ("0_dog,1_cat", "cat,dog", [1, 0]),
        ("aeroplane,sofa", "couch,tv,airplane", [2, 0]),
        ("automobile,bird,ship", "car,bird,boat", [0, 1, 2]),
        ("crane,crane,owl", "owl,crane,crane", [1, 2, 0]),
        # What is left over is another class, or may be.
        ("cat,dog,horse", "bird,cat,dog", [1, 2, NO]),
        ("grey,hound", "dog,gray", [1, NO]),
        ("abnormal,blurred", "blurred,normal", [NO, 0]),
        ("class1,class2", "class0,class1", [1, NO]),
        ("cat,horse", "cat,dog,bird", [0, NO]),
    ],
)
def test_names_come_before_any_order(task, ours, theirs, expected):
    assert labels(task, ours, theirs) == expected


def test_the_only_name_of_a_one_logit_model_is_its_second_class():
    assert labels("classification", "cat,dog", "cat", count=2) == [1, 0]
    assert labels("classification", "cat,dog", "score", count=2) == [0, 1]


def test_folders_follow_the_order_of_the_models_library():
    assert labels("classification", "Zebu,class10,class2", 3) == [0, 1, 2]
    assert labels("classification", "Zebu,class10,class2", 3, numbering="natural") == [2, 1, 0]
    assert labels("classification", "1,10,2", 3, numbering="natural") == [0, 2, 1]
    assert labels("classification", "1,10,2", 11) == [1, 10, 2]
    assert labels("classification", "n01443537,n01440764", 1000) == [1, 0]
    with pytest.raises(DubitoError, match="--label-numbering natural"):
        labels("classification", "1,10,2", 3)


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "expected"),
    [
        ("void,sky,road", "road,sky", {}, [IGNORE, 1, 0]),
        ("background,sky,road", "road,sky", {}, [IGNORE, 1, 0]),
        ("crack,background", "bg,foreground", {}, [1, 0]),
        ("sky,road,unlabeled", 2, {}, [0, 1, IGNORE]),
        ("other,sky,road", 2, {"numbering": "reduced"}, [IGNORE, 0, 1]),
        ("sky,road", "sky,road", {"numbering": "reduced"}, [0, 1]),
        ("sky,road", 2, {"ids": (100, 200)}, [0, 1]),
        ("sky,road", 9, {"ids": (3, 7)}, [3, 7]),
        (None, 2, {"numbering": "reduced"}, [IGNORE, 0, 1]),
        (None, "2,0,1", {}, [1, 2, 0]),
        (None, "background,0,1", {}, [1, 2]),
        (None, "1,2,3", {}, [0, 1, 2]),
        (None, "0,1,many", {}, [0, 1, 2]),
    ],
)
def test_mask_ids(ours, theirs, options, expected):
    assert labels("segmentation", ours, theirs, **options) == expected


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "expected"),
    [
        ("carp,pike", 3, {"ids": (0, 1), "background_first": True}, [1, 2]),
        ("carp,pike", 3, {"ids": (1, 2), "background_first": True}, [1, 2]),
        ("carp,pike", 3, {"background_first": True}, [1, 2]),
        ("carp,pike", 2, {"ids": (0, 1), "background_first": True}, [0, 1]),
        ("carp,pike", 2, {"ids": (1, 2)}, [0, 1]),
        ("carp,pike", 2, {"ids": (4, 9), "category_ids": (9, 4)}, [1, 0]),
        ("fish,carp,pike", 3, {"ids": (0, 1, 2), "parents": [0], "background_first": True}, [0, 1, 2]),
        ("fish,carp,pike", 2, {"ids": (0, 1, 2), "parents": [0]}, [NO, 0, 1]),
        ("carp,carp", "carp,carp", {"ids": (0, 1), "parents": [0]}, [0, 1]),
        ("carp,carp,pike", "pike,carp", {"ids": (0, 1, 2), "parents": [0]}, [1, 1, 0]),
        ("carp", "carp,carp", {}, [1]),
        ("carp,pike", "cat,dog", {}, [NO, NO]),
    ],
)
def test_categories(ours, theirs, options, expected):
    np.testing.assert_array_equal(labels("detection", ours, theirs, **options), expected)
