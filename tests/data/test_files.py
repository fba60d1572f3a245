import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dubito.core.errors import DubitoError
from dubito.data.files import find_inputs, natural_key


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [root / name for name in names]


def names(paths, **options):
    return [str(item.name) for item in find_inputs(paths, **options)]


def test_natural_order():
    ordered = ["2", "10", "frame02", "frame2", "Frame3", "frame10", "x²"]
    assert sorted(set(ordered), key=natural_key) == ordered


def test_folders_are_mirrored_without_clutter(tmp_path):
    touch(tmp_path, "f10.JPG", "f2.png", "sub/é v1.2.MOV", "notes.txt", ".DS_Store", "._f2.png", ".git/a.png")
    touch(tmp_path, "out/f2.overlay.jpg")
    inputs = find_inputs([tmp_path], exclude=tmp_path / "out")
    assert [(item.path, str(item.name), item.is_video) for item in inputs] == [
        (tmp_path / "f2.png", "f2", False),
        (tmp_path / "f10.JPG", "f10", False),
        (tmp_path / "sub/é v1.2.MOV", "sub/é v1.2", True),
    ]


@pytest.mark.parametrize(
    "files, expected",
    [
        (["1.jpg", "1.png", "2.jpg"], ["1.jpg", "1.png", "2"]),
        (["a/1.jpg", "b/1.jpg", "b/2.jpg"], ["a/1", "b/1", "2"]),
        (["a/x/1.jpg", "b/x/1.jpg"], ["a/x/1", "b/x/1"]),
        (["a/1.jpg", "b/1.jpg", "b/1.png"], ["a/1.jpg", "b/1.jpg", "1.png"]),
        (["1.jpg", "1.png", "1.jpg.png"], ["1.jpg", "1.png", "1.jpg.png"]),
        (["a.jpg", "A.png"], ["a.jpg", "A.png"]),
        (["a.jpg", "A.jpg", "a~2.jpg"], ["a", "A~3", "a~2"]),
    ],
)
def test_clashing_names_grow(tmp_path, files, expected):
    assert names(touch(tmp_path, *files)) == expected


PIECES = [["", "a/", "A/", "b/", "a/b/"], ["x", "X", "x.png", "x~2"], [".png", ".PNG", ".jpg", ".mp4"]]


@given(st.lists(st.tuples(*map(st.sampled_from, PIECES)).map("".join), min_size=1, unique=True))
def test_no_result_is_lost(files):
    with tempfile.TemporaryDirectory() as folder:
        paths = touch(Path(folder, "in"), *files)
        found = names([*paths[::2], Path(folder)])
        assert len({name.casefold() for name in found}) == len({path.stat().st_ino for path in paths})
        assert len(found) == len(set(found))


def test_a_file_counts_once_however_it_is_reached(tmp_path):
    (image,) = touch(tmp_path, "a/1.jpg")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "link.jpg").symlink_to(image)
    assert names([image, tmp_path / "a/../a", tmp_path, image]) == ["1"]


def test_names_stay_inside_the_output_folder(tmp_path, monkeypatch):
    touch(tmp_path, "a/1.jpg", "a/b/1.jpg")
    monkeypatch.chdir(tmp_path / "a/b")
    assert names([Path("../1.jpg"), Path()]) == ["a/1", "b/1"]


def test_nothing_to_do_is_an_error(tmp_path):
    with pytest.raises(DubitoError, match="gone does not exist"):
        find_inputs([tmp_path / "gone"])
    with pytest.raises(DubitoError, match="no images or videos"):
        find_inputs([tmp_path])
    with pytest.raises(DubitoError, match="outside the output folder"):
        find_inputs(touch(tmp_path, "drive.mp4"), exclude=tmp_path)
