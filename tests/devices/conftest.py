"""The fixtures that run a case on the device in DUBITO_DEVICE, by default the stand-in, and compare it with the CPU.

Cases marked ``exhaustive`` run only with DUBITO_ALL_CASES=1.
"""

import os

import pytest
import torch
from torch.testing import assert_close

DEVICE = os.environ.get("DUBITO_DEVICE") or "standin"
_ON_CPU = {}


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not os.environ.get("DUBITO_ALL_CASES"):
        pytest.skip("DUBITO_ALL_CASES is not set")


@pytest.fixture(params=["cuda_rules", "apple_rules"] if DEVICE == "standin" else [DEVICE])
def device(request, monkeypatch, quick_fits):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # its rounding would hide a small fault
    if DEVICE == "standin":
        from devices.standin import RULES

        monkeypatch.setattr(RULES, "has_float64", request.param == "cuda_rules")
    return DEVICE


@pytest.fixture
def run_on(tmp_path_factory, monkeypatch):
    """Calls ``case(device)`` in an empty folder, and gives its results as tensors on the CPU."""

    def run(case, device, global_seed=0):
        monkeypatch.chdir(tmp_path_factory.mktemp("case"))
        torch.manual_seed(global_seed)
        results = case(device)
        results = results if isinstance(results, list) else [results]
        return [None if each is None else torch.as_tensor(each).detach().cpu().double() for each in results]

    return run


@pytest.fixture
def agrees(request, device, run_on):
    """Asserts that ``case`` gives on the device what it gives on the CPU."""

    def check(case, tolerance=1e-3):
        options = {name: value for name, value in request.node.callspec.params.items() if name != "device"}
        key = request.function, repr(options)
        if key not in _ON_CPU:
            _ON_CPU[key] = run_on(case, "cpu")
        assert_close(run_on(case, device), _ON_CPU[key], atol=tolerance, rtol=tolerance)

    return check


@pytest.fixture
def repeats(device, run_on):
    """For a ``case`` that draws on the device, whose numbers are not the CPU's: its seed alone fixes its results."""

    def check(case):
        first, second = (run_on(case, device, global_seed) for global_seed in (1, 2))
        assert_close(first, second, atol=1e-3, rtol=1e-3)
        return first

    return check
