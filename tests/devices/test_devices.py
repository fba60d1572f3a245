"""Runs the files of cases beside this one in a process of their own, since the stand-in device cannot be removed.

pytest also takes them by name, as in ``DUBITO_DEVICE=mps pytest tests/devices/cases_*.py -k laplace``.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

REAL = os.environ.get("DUBITO_DEVICE") or ("cuda" if shutil.which("nvidia-smi") and torch.version.cuda else None)


def run_cases(device):
    cases = sorted(Path(__file__).parent.glob("cases_*.py"))
    settings = os.environ | {"DUBITO_DEVICE": device}
    if device == "cuda" and "DUBITO_GPUS" in settings:  # tests/conftest.py hid them
        settings["CUDA_VISIBLE_DEVICES"] = settings["DUBITO_GPUS"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *cases]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch takes no backend written in Python",
)
def test_the_stand_in_agrees_with_the_cpu_under_both_sets_of_rules():
    run_cases("standin")


@pytest.mark.skipif(REAL in (None, "standin"), reason="needs a GPU, or DUBITO_DEVICE")
def test_a_real_device_agrees_with_the_cpu():
    run_cases(REAL)
