"""A small trained model for each task, with its data."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

import dubito
from dubito.posteriors import POSTERIORS
from dubito.tasks import TASKS

QUICK = {"steps": 20, "members": 3, "methods": ["laplace", "dropout"]}


@dataclass
class World:
    task: str
    model: nn.Module
    train: list
    val: list
    options: dict


class Upsampled(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU()
        )
        self.head = nn.Conv2d(8, outputs, 3, padding=1)

    def forward(self, images):
        return F.interpolate(self.head(self.trunk(images)), images.shape[2:], mode="bilinear")


def pooling(outputs):
    trunk = [nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*trunk, nn.Linear(8, outputs))


def _batches(kind, count):
    images = F.interpolate(torch.randn(count, 3, 2, 2), (12, 16), mode="bilinear")
    signal = images if kind in ("segmentation", "depth", "multilabel_segmentation") else 2 * images.mean((2, 3))
    noisy = signal + 0.4 * torch.randn_like(signal)
    targets = noisy[:, :1] if kind == "depth" else noisy[:, :2] if kind == "regression" else noisy.argmax(1)
    targets = (noisy > 0).long() if "multilabel" in kind else targets
    return list(zip(images.split(16), targets.split(16), strict=True))


# For each kind of output: its task, that task's options, and the model.
KINDS = {
    "classification": ("classification", {}, lambda: pooling(3)),
    "segmentation": ("segmentation", {}, lambda: Upsampled(3)),
    "multilabel_classification": ("multilabel_classification", {}, lambda: pooling(3)),
    "multilabel_segmentation": ("multilabel_segmentation", {}, lambda: Upsampled(3)),
    "regression": ("regression", {}, lambda: pooling(2)),
    "depth": ("regression", {"outputs": "mean_log_var"}, lambda: Upsampled(2)),
    "noisy logits": ("classification", {"outputs": "logits_log_var"}, lambda: pooling(6)),
}


@cache
def world(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        task, options, create = KINDS[kind]
        model = create()
        train, val = _batches(kind, 48), _batches(kind, 32)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for images, targets in train * 40:
            optimizer.zero_grad()
            TASKS[task](**options).nll(model(images), targets).mean().backward()
            optimizer.step()
        model.zero_grad()
    return World(task, model.eval(), train, val, options)


def wrapped(kind, method, model=None, **options):
    each = world(kind)
    quick = {name: value for name, value in QUICK.items() if hasattr(POSTERIORS[method], name)}
    quick |= (
        {"steps": 8, "leapfrogs": 3, "chains": 2, "where": "head", "learning_rate": 0.01} if method == "hmc" else {}
    )
    return dubito.wrap(model or each.model, each.task, method, **each.options | quick | options)


def fitted(kind, method, model=None, **options):
    return wrapped(kind, method, model, **options).fit(world(kind).train, world(kind).val)
