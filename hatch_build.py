"""Adds OpenCV and ONNX Runtime to the dependencies, where pip installs into an environment that has no build of them.

Builds such as opencv-python and onnxruntime-gpu install the same files under another name. No static dependency can
say "any of these", so one would overwrite the build that the user chose.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.requirements import Requirement

_MODULES = {"onnxruntime": "onnxruntime", "opencv-python-headless": "cv2"}
# A folder that an uninstall left behind has a spec too, but no origin.
_FIND = "import sys, importlib.util as u; print(*(m for m in sys.argv[1:] if getattr(u.find_spec(m), 'origin', None)))"


class BackendsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if _sees_target():
            build_data["dependencies"] += missing(self.metadata.core.optional_dependencies["backends"], sys.executable)


def missing(requirements: Iterable[str], python: str) -> list[str]:
    """Those of ``requirements`` whose module the interpreter ``python`` has from no distribution."""
    # Build isolation hides the installed packages by PYTHONPATH and PYTHONNOUSERSITE, which -E sets aside.
    found = subprocess.check_output([python, "-EP", "-c", _FIND, *_MODULES.values()], text=True).split()
    return [each for each in requirements if _MODULES[Requirement(each).name] not in found]


def is_install(command: Iterable[str]) -> bool:
    """``pip wheel`` builds in the same way, but for other environments."""
    return next((word for word in command if word in ("install", "wheel", "download")), None) == "install"


def _sees_target() -> bool:
    """Whether this wheel is for the interpreter that builds it. uv, and pip's venv-isolation, build in another."""
    if "PIP_BUILD_TRACKER" not in os.environ or Path(sys.prefix).name.startswith("pip-build-env"):
        return False
    try:
        commands = (parent.cmdline() for parent in psutil.Process().parents())
        # On Windows, a launcher with this process's own arguments stands between it and pip.
        return is_install(next((each for each in commands if not any("_in_process" in word for word in each)), []))
    except psutil.Error:
        return False
