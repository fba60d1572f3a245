import pytest
import torch

from dubito.core.processes import own_device

FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")


@pytest.mark.parametrize(
    ("rank", "gpus", "asked", "placed", "expected"),
    [
        (1, 2, "cuda", None, "cuda:1"),
        (1, 2, torch.device("cuda"), FIRST, "cuda:1"),
        (1, 2, None, FIRST, "cuda:1"),
        (0, 2, None, SECOND, "cuda:1"),
        (1, 2, "cuda:0", None, "cuda:0"),
        (3, 2, "cuda", None, "cuda:1"),
        (3, 1, "cuda", None, "cuda:0"),
        (1, 2, "cpu", FIRST, "cpu"),
        (1, 2, None, torch.device("cpu"), None),
    ],
)
def test_each_process_takes_its_own_gpu(monkeypatch, rank, gpus, asked, placed, expected):
    current = []
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: current.append(str(device)))
    assert own_device(asked, placed) == expected
    assert current == ([] if expected in (None, "cpu") else [expected])
