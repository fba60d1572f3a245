"""Multi-label data through the commands. Each label is a colour, so the right answers are known."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from cli.test_judging import rows, save

import dubito
from dubito.tasks import TASKS

pytestmark = pytest.mark.usefixtures("quick_fits")

COLOURS = ["red", "green", "blue"]
MODEL = """
import torch
from torch import nn

def regions():
    layer = nn.Conv2d(3, 3, 1, bias=False)
    layer.weight.data = 3 * torch.eye(3)[:, :, None, None]
    return nn.Sequential(layer)

def labels():
    return nn.Sequential(nn.AdaptiveMaxPool2d(1), regions(), nn.Flatten())
"""


@pytest.fixture
def data(run):
    Path("models.py").write_text(MODEL)
    rng = np.random.default_rng(0)
    for split, count in (("train", 24), ("valid", 12)):
        lines = ["filename, blue, red, green"]
        for number in range(count):
            regions = np.zeros((32, 32, 3), bool)
            for channel in np.flatnonzero(rng.random(3) < 0.6):
                top, left = rng.integers(12, size=2)
                regions[top : top + 20, left : left + 20, channel] = True
            image = (regions * 200 + rng.integers(40, size=regions.shape)).astype(np.uint8)
            save(f"labels/{split}/{number}.png", image), save(f"regions/{split}/images/{number}.png", image)
            lines.append(f"{number}.png, " + ", ".join(str(int(regions[..., each].any())) for each in (2, 0, 1)))
            for channel, name in enumerate(COLOURS):
                save(f"regions/{split}/masks/{name}/{number}.png", regions[..., channel] * np.uint8(255))
        Path(f"labels/{split}/_classes.csv").write_text("\n".join(lines))


@pytest.mark.parametrize(("kind", "task"), [("labels", "classification"), ("regions", "segmentation")])
def test_fit_and_evaluate_match_the_classes_by_name(kind, task, run, data):
    model = f"--model models.py:{kind} --task {task} --multilabel --class-names red,green,blue"
    run(f"fit {model} --method laplace --data {kind} --out fitted")
    run(f"evaluate --model models.py:{kind} --weights fitted --data {kind} --split valid --json m.json")
    metrics = json.loads(Path("m.json").read_text())
    assert metrics["map"] == metrics["f1"] == 1 and metrics["settings"]["task"] == f"multilabel_{task}"


@pytest.mark.parametrize(
    ("kind", "options", "metric"),
    [
        ("labels", "--multilabel --epochs 25 --batch-size 8 --no-augment", "map"),
        ("regions", "--encoder test_resnet --no-pretrained --width 16 --epochs 15 --learning-rate 0.02", "miou"),
    ],
)
def test_train_learns_overlapping_labels(kind, options, metric, run, data):
    run(f"train --data {kind} --out run --precision float32 {options}")
    assert max(float(row[metric]) for row in rows("run/curves.csv")) > 0.75
    trained = dubito.load("run")
    yellow = trained.predict(np.full((32, 32, 3), (220, 220, 20), np.uint8)).probs[0].reshape(3, -1).mean(1)
    assert {name for name, prob in zip(trained.class_names, yellow, strict=True) if prob > 0.5} == {"red", "green"}


def test_what_multilabel_cannot_train_is_refused(run, data):
    for options, message in (
        ("--task depth", "not for regression"),
        ("--balance", "balance"),
        ("--aleatoric", "aleatoric"),
    ):
        assert message in run(f"train --data labels --out run --multilabel {options}", status=1)


def test_the_overlap_loss_has_its_known_value():
    logits = torch.tensor([[[9.0, 9, -9, 9], [9, 9, 9, 9], [9, -9, -9, -9]]]) * 3
    targets = torch.tensor([[[1, 0, 1, -1], [1, 1, 1, 1], [0, 0, 0, 0]]])
    loss = TASKS["multilabel_segmentation"]().objective().overlap_loss(logits, targets, lambda sums: sums)
    assert loss == pytest.approx((1 - 1 / 3) / 2)
