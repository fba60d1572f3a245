import sys

import nets
import numpy as np
import pytest
import torch
from PIL import Image

from dubito.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in a fresh folder, checks its exit status, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(command, *more, status=0):
        monkeypatch.setattr(sys, "argv", ["dubito", *command.split(), *map(str, more)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def tiny(tmp_path):
    """The options for a small home-made segmenter."""
    (tmp_path / "net.py").write_text("from nets import classifier, segmenter\n")
    torch.save(nets.segmenter().state_dict(), tmp_path / "net.pt")
    return "--model net.py:segmenter --weights net.pt --task segmentation --samples 4"


@pytest.fixture
def photo(tmp_path):
    def photo(name, seed=0, size=(30, 41)):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)).save(path)
        return path

    return photo
