import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Commands take a GPU where there is one. Only the cases in tests/devices are written for that.
if "DUBITO_DEVICE" not in os.environ:
    os.environ.setdefault("DUBITO_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

os.environ.setdefault("DUBITO_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "dubito"))

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("DUBITO_DATA"):
        pytest.skip("DUBITO_DATA is not set")
    return Path(os.environ["DUBITO_DATA"])


@pytest.fixture
def torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch makes no TorchScript")


@pytest.fixture
def quick_fits(monkeypatch):
    from dubito.calibration import opinion, risk

    for module in (opinion, risk):
        monkeypatch.setattr(module, "SCHEDULE", replace(module.SCHEDULE, steps=20))
