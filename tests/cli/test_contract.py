"""Every registered task goes through every command, and so does one that only subclasses another."""

import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from cli import driver
from cli.test_judging import rows, save, scene
from cli.test_nothing_lost import stop_at
from cli.test_scale import write_pan

from dubito.evaluation.comparison import Comparison
from dubito.tasks import TASKS
from dubito.tasks.regression import Regression

MODELS = """
import torch
from torch import nn

def segmentation(outputs=3):
    torch.manual_seed(0)
    layer = nn.Conv2d(3, outputs, 1, bias=False)
    layer.weight.data = 3 * torch.eye(3)[:outputs, :, None, None]
    return nn.Sequential(nn.Dropout2d(0.3), layer)

def classification():
    return nn.Sequential(segmentation(), nn.AdaptiveAvgPool2d(1), nn.Flatten())

def regression():
    return segmentation(1)

class detection(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = segmentation()

    def forward(self, images):
        box, mask = torch.tensor([[0.0, 0, 16, 16]]), torch.zeros(1, *images.shape[2:])
        mask[:, :16, :16] = 1
        found = {"boxes": box, "labels": torch.zeros(1), "masks": mask}
        return [found | {"scores": 0.5 + each.mean().sigmoid()[None] / 2} for each in self.scores(images)]

instances = detection
multilabel_classification, multilabel_segmentation = classification, segmentation
"""
OPTIONS = {"detection": "--classes 1", "instances": "--classes 1"}


class LogDepth(Regression):
    name: ClassVar[str] = "log_depth"

    def select(self, output, images):
        return super().select(output, images).exp()


def write_example(kind, seed):
    kind = kind.removeprefix("multilabel_")  # class folders and masks are read as one-hot
    image, ids = scene(seed), np.zeros((24, 32), np.uint8)
    ids[:16, : 15 + seed % 2] = 1
    save(f"data/{seed % 3 if kind == 'classification' else 'images'}/{seed}.png", image)
    labels = {
        "segmentation": ("masks", image.argmax(2).astype(np.uint8)),
        "regression": ("depth", 1000 + image[..., 0].astype(np.uint16)),
    }
    if kind != "classification":
        folder, pixels = labels.get(kind, ("instances", ids))
        save(f"data/{folder}/{seed}.png", pixels)


@pytest.fixture(params=[*TASKS.values(), LogDepth], ids=lambda task: task.name)
def task(request, run, monkeypatch):
    monkeypatch.setitem(TASKS, request.param.name, request.param)
    Path("models.py").write_text(MODELS)
    for seed in range(6):
        write_example(request.param.label_kind, seed)
        save(f"in/{seed}.png", scene(seed))
    return request.param()


def options(task):
    kind = task.label_kind
    return f"--model models.py:{kind} --task {task.name} --method dropout --samples 8 {OPTIONS.get(kind, '')}"


def labelled(task):
    return f"--data data {options(task)} {'--depth-scale 1000' * (task.label_kind == 'regression')}"


def test_predict_writes_what_the_view_names(run, task):
    write_pan("in/pan.mp4", 3)
    run(f"predict in --out out {options(task)}")
    unit = "variance" if isinstance(task, Regression) else "entropy in nats"
    assert f"uncertainty ({unit})" in Path("out/report.html").read_text()
    assert len(table := rows("out/summary.csv")) == 9 and all(float(row["epistemic"]) > 0 for row in table)
    assert {task.view().answer, "total"} <= set(arrays := np.load("out/0.npz"))
    assert arrays["total"].mean() == pytest.approx(float(table[0]["total"]), rel=1e-4)
    assert Path("out/detections.json").exists() == task.finds_objects


def test_rank_scores_as_predict_does(run, task):
    run(f"predict in --out out {options(task)}"), run(f"rank in {options(task)}")
    totals = {row["source"]: float(row["total"]) for row in rows("out/summary.csv")}
    assert {row["source"]: float(row["score"]) for row in rows("to-label.csv")} == pytest.approx(totals, rel=1e-4)


def test_evaluate_resumes_and_gives_a_verdict(run, task, monkeypatch):
    for (module, name), value in driver.SHORT.items():
        monkeypatch.setattr(module, name, value)
    with monkeypatch.context() as patch:
        stop_at(patch, Comparison, "add_all", 3)
        run(f"evaluate --json m.json {labelled(task)}", status=130)
    calls = stop_at(monkeypatch, Comparison, "add_all", None)
    run(f"evaluate --json m.json {labelled(task)}")
    metrics, page = json.loads(Path("m.json").read_text()), Path("m.html").read_text()
    assert len(calls) == 4 and metrics["images"] == metrics["plain"]["images"] == 6
    assert metrics["settings"]["task"] == task.name and "<b>Reliability</b>" in page
    assert task.judge().wording.rival in " ".join(metrics["verdict"])


def test_shift_measures_all_but_objects(run, task):
    command = f"shift --kind noise --levels 2 {labelled(task)}"
    if task.finds_objects:
        assert "not objects" in run(command, status=1)
        return
    run(command)
    clean, noisy = rows("dubito-shift/shift.csv")
    assert float(clean["epistemic"]) > 0 and clean["total"] != noisy["total"] and float(noisy["error"]) > 0
