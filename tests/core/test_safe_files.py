import errno
import subprocess
import sys
from pathlib import Path

import pytest

from dubito.core.errors import DubitoError
from dubito.core.files import check_writable, locked, refuse_replacing, replacing, same_file


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture(autouse=True)
def in_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("taken").write_text("mine")


@pytest.mark.parametrize("path", ["new", "a/b/c.txt", ".", "taken"])
def test_a_writable_place_is_left_as_it_was(path):
    check_writable(Path(path))
    assert names() == ["taken"] and Path("taken").read_text() == "mine"


@pytest.mark.parametrize(
    ("path", "kind"), [("taken/a/b", None), ("taken", "folder"), (".", "file"), ("new/" + "n" * 300, None)]
)
def test_a_place_that_cannot_be_written_is_refused(path, kind):
    with pytest.raises(DubitoError):
        check_writable(Path(path), kind)
    assert names() == ["taken"]


def test_one_file_is_known_under_all_its_names():
    Path("soft").symlink_to("taken"), Path("hard").hardlink_to("taken"), Path("here").symlink_to(".")
    for name in ("soft", "hard", "here/taken", "new/../taken", Path("taken").absolute()):
        assert same_file(name, "taken")
        with pytest.raises(DubitoError, match="replace the input taken"):
            refuse_replacing([Path("other"), Path(name)], ["taken"])
    assert same_file("caf\u00e9.json", "here/CAFE\u0301.json")
    assert not same_file("a", "b") and not same_file("a", "taken")


def test_a_busy_folder_is_refused_until_its_run_is_killed():
    code = "from dubito.core.files import *\nwith locked(Path('out')): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(DubitoError, match="Another run is writing to out;"), locked(Path("out")):
            pass
        first.kill()
    with locked(Path("out")), locked(Path("new/folder")):
        pass
    assert names() == ["out", "taken"] and names("out") == []


def test_a_full_disk_is_named_whatever_the_writer_raises():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as caught:
        try:
            with replacing(Path("taken"), keep_if=lambda: True) as partial:
                partial.write_bytes(bytes(100))
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
                raise RuntimeError("unexpected pos 64 vs 0")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, "taken")
    assert names() == ["taken"] and Path("taken").read_text() == "mine"
