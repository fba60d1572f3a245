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


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    """A tiny untrained DINOv2. Its features still tell the colours of a patch."""
    from transformers import Dinov2Config, Dinov2Model

    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=8, image_size=32)
        Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("encoder"))
    return folder


@pytest.fixture
def small_observers(monkeypatch):
    from dubito.calibration import risk
    from dubito.predictor import observing
    from dubito.signals.observer import probe

    monkeypatch.setattr(observing, "_LEAST_PATCHES", 4)
    monkeypatch.setattr(observing, "_LEAST_PATCHES_FOR_MAPS", 36)
    monkeypatch.setattr(
        probe, "SCHEDULE", replace(probe.SCHEDULE, hidden=32, steps=120, batch_size=256, learning_rate=0.02)
    )
    monkeypatch.setattr(risk, "SCHEDULE", replace(risk.SCHEDULE, steps=60, batch_size=1024))
