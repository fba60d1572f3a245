import numpy as np
import pytest
from PIL import Image

from dubito.data.layouts import open_split


@pytest.mark.parametrize(
    "text",
    [
        "name,r,g,b\nsky,0,0,9\nroad,9,0,0\n",
        "sky,0,0,9\nroad,9,0,0",
        "Classes;;;\nname;r;g;b\nsky;0;0;9\n;;;\nroad;9;0;0",
    ],
)
def test_the_table_may_be_saved_in_any_usual_way(text, tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        Image.fromarray(np.array([[[0, 0, 9], [9, 0, 0]]], np.uint8)).save(tmp_path / folder / "a.png")
    (tmp_path / "class_dict.csv").write_text(text)
    split = open_split(tmp_path, None)
    assert (split.class_names, split[0].target.tolist()) == (("sky", "road"), [[0, 1]])
