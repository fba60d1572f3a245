import json
import re

import numpy as np
import pytest
from data.test_layouts import build

NET = """import torch
def build():  # the class is the brightest channel
    layer = torch.nn.Conv2d(3, 3, 1, bias=False)
    layer.weight.data = torch.eye(3)[..., None, None]
    return layer
"""
COLOURS = np.uint8(255 * np.eye(3))
IDS = np.random.default_rng(0).integers(3, size=(4, 8, 8), dtype=np.uint8)


@pytest.fixture
def evaluate(run, tmp_path):
    """Gives the accuracy, or the refusal."""
    (tmp_path / "net.py").write_text(NET)

    def evaluate(options, status=0):
        command = "evaluate --model net.py:build --method none --data data --json m.json --overwrite"
        printed = run(f"{command} {options}", status=status)
        return printed if status else json.loads((tmp_path / "m.json").read_text())["accuracy"]

    return evaluate


def masks(root, stored):
    for number, ids in enumerate(IDS):
        build(root / "data", {f"images/{number}.png": COLOURS[ids], f"masks/{number}.png": np.uint8(stored)[ids]})


def test_the_advice_puts_class_folders_in_order(evaluate, tmp_path):
    for name, colour in zip(("red", "green", "blue"), COLOURS, strict=True):
        build(tmp_path / "data", {f"{name}/{number}.png": colour[None, None] for number in range(8)})
    advice = re.search(r"--class-names \S+", evaluate("--task classification", status=1))[0]
    assert (advice, evaluate(f"--task classification {advice}")) == ("--class-names red,green,blue", 1)


def test_the_advice_renumbers_masks_without_names(evaluate, tmp_path):
    masks(tmp_path, [2, 0, 1])
    assert "--class-names 2,0,1" in evaluate("--task segmentation", status=1)
    assert evaluate("--task segmentation --class-names 2,0,1") == 1


def test_masks_that_count_from_one(evaluate, tmp_path):
    masks(tmp_path, [1, 2, 3])
    for options in ("", "--ignore-index 3"):
        assert "--label-numbering reduced" in evaluate(f"--task segmentation {options}", status=1)
    assert "id 1 is the model's class 0" in evaluate(
        "--task segmentation --label-numbering reduced --ignore-index 0", 1
    )
    masks(tmp_path, [1, 0, 3])
    assert evaluate("--task segmentation --label-numbering reduced") == 1
