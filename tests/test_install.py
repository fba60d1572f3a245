"""Installing beside a user's own OpenCV and ONNX Runtime, and running without them."""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

import hatch_build

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
ONNX_RUNTIME, OPENCV = BACKENDS = PROJECT["optional-dependencies"]["backends"]


def test_only_their_own_extra_requires_them():
    extras = {name: each for name, each in PROJECT["optional-dependencies"].items() if name != "backends"}
    required = " ".join(sum(extras.values(), PROJECT["dependencies"]))
    assert not any(name in required for name in ("opencv", "onnxruntime", "backends"))


def test_pip_adds_those_that_the_target_has_from_no_distribution(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=sys.platform != "win32")
    paths = sysconfig.get_paths("venv", {"base": tmp_path, "platbase": tmp_path})
    python, packages = Path(paths["scripts"], "python"), Path(paths["purelib"])
    # As pip hides the installed packages from a build.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.path[:] = [p for p in sys.path if 'site-' not in p]")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (packages / "cv2").mkdir()  # an uninstall may leave the folder
    assert hatch_build.missing(BACKENDS, python) == [ONNX_RUNTIME, OPENCV]
    (packages / "cv2/__init__.py").touch()
    assert hatch_build.missing(BACKENDS, python) == [ONNX_RUNTIME]
    (packages / "onnxruntime.py").touch()
    assert hatch_build.missing(BACKENDS, python) == []


@pytest.mark.parametrize(
    ("command", "expected"),
    [("python -m pip -q install wheel .", True), ("python bin/pip wheel . -w install", False), ("uv build", False)],
)
def test_a_wheel_for_others_gains_nothing(command, expected):
    assert hatch_build.is_install(command.split()) == expected


def test_a_missing_opencv_is_one_line(tmp_path):
    program = "import sys, runpy; sys.modules['cv2'] = None; runpy.run_module('dubito', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", program, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "pip install opencv-python-headless" in done.stderr
